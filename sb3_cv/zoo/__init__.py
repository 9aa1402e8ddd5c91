"""This package's algorithms in the RL Baselines3 Zoo. Needs ``sb3_cv[zoo]``."""

import importlib
from collections import ChainMap
from functools import partial
from typing import Any

import rl_zoo3
from rl_zoo3.hyperparams_opt import HYPERPARAMS_CONVERTER, HYPERPARAMS_SAMPLER, convert_onpolicy_params

from sb3_cv.zoo.manager import ALGORITHM_CLASSES, ZooManager
from sb3_cv.zoo.masks import EnjoyHooks
from sb3_cv.zoo.samplers import sample_params
from sb3_cv.zoo.saved_runs import get_model_path

__all__ = ["register"]


def register() -> None:
    """Add the algorithms of ``ALGORITHM_CLASSES``, with their configs and search spaces.

    Call it before ``rl_zoo3.train.train`` or ``rl_zoo3.enjoy.enjoy``, which list the algorithms in their parsers.
    """
    rl_zoo3.ALGOS.update(ALGORITHM_CLASSES)
    for algorithm in ALGORITHM_CLASSES:
        HYPERPARAMS_SAMPLER[algorithm] = partial(sample_params, algorithm, {})
        HYPERPARAMS_CONVERTER[algorithm] = convert_onpolicy_params
    vars(importlib.import_module("rl_zoo3.train"))["ExperimentManager"] = ZooManager
    hooks = EnjoyHooks()
    loaders: dict[str, Any] = {name: hooks.wrap_class(model_class) for name, model_class in ALGORITHM_CLASSES.items()}
    vars(importlib.import_module("rl_zoo3.enjoy")).update(
        get_model_path=get_model_path, create_test_env=hooks.create_test_env, ALGOS=ChainMap(loaders, rl_zoo3.ALGOS)
    )
