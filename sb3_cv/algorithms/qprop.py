"""Q-Prop with one gradient step per rollout."""

from collections.abc import Mapping
from typing import Any, ClassVar

from sb3_cv.algorithms.a2c_base import A2CBase


class QPropPG(A2CBase):
    """The policy gradient with the critic's first-order Taylor expansion as a control variate (Gu et al., 2017).

    Its parameters are those of ``A2CBase``. ``control_variate`` defaults to ``"linear"``.
    """

    algorithm_name = "QPropPG"
    option_defaults: ClassVar[Mapping[str, Any]] = {**A2CBase.option_defaults, "control_variate": "linear"}
    default_rollout_size = 32
    default_gamma = 0.995
    scales_learning_rate = True
    initial_relative_std = 0.75
