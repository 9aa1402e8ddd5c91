"""Action masks in the Zoo's evaluations and in ``enjoy``, which call ``predict`` without them."""

from types import SimpleNamespace
from typing import Any

from sb3_contrib.common.maskable import evaluation as maskable_evaluation
from sb3_contrib.common.maskable.utils import get_action_masks
from stable_baselines3.common import evaluation
from stable_baselines3.common.vec_env import VecEnv

from sb3_cv.rollout.extra_inputs import requires_action_masks
from sb3_cv.zoo.saved_runs import create_test_env


def evaluate_policy(model: Any, env: VecEnv, **kwargs: Any) -> Any:
    """Call SB3's ``evaluate_policy``, or sb3-contrib's if the model takes the environment's masks.

    :param model: The model.
    :param env: The evaluation environment.
    :param kwargs: As in both functions.
    """
    module: Any = maskable_evaluation if requires_action_masks(model, env) else evaluation
    return module.evaluate_policy(model, env, **kwargs)


class EnjoyHooks:
    """Connects the model that ``enjoy`` loads with the environment that it has created before."""

    env: VecEnv

    def create_test_env(self, env_id: str, **kwargs: Any) -> VecEnv:
        """Return the environment, and keep it.

        :param env_id: A registered id.
        :param kwargs: As in the Zoo's function.
        """
        self.env = create_test_env(env_id, **kwargs)
        return self.env

    def wrap_class(self, model_class: Any) -> SimpleNamespace:
        """Return an object whose ``load`` returns a model that fetches the masks in ``predict``.

        :param model_class: A class with SB3's interface.
        """

        def load_model(*args: Any, **kwargs: Any) -> Any:
            model = model_class.load(*args, **kwargs)
            if requires_action_masks(model, self.env):
                predict = model.predict
                model.predict = lambda *args, **kwargs: predict(
                    *args, action_masks=get_action_masks(self.env), **kwargs
                )
            return model

        return SimpleNamespace(load=load_model)
