"""Random compositions of spaces, extractors, distributions, wrappers and callbacks, against the parent classes."""

import warnings

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from hypothesis import HealthCheck, Phase, assume, given, settings
from hypothesis import strategies as st
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from sb3_cv import SteinPPO, SteinTRPO, VanillaPG

import custom_components as custom
from envs import ACTION_SPACES, CLASSES, PARENT_CLASSES, get_weights, make_box, make_test_vec_env
from parents import assert_same_training, get_default_arguments

VECTOR = make_box(-5, 5, (3,))
OBSERVATION_SPACES = {
    "vector": VECTOR,
    "float64": make_box(-5, 5, (3,), np.float64),
    "uint16": make_box(0, 9, (3,), np.uint16),
    "discrete": spaces.Discrete(4),
    "dict": spaces.Dict(vector=VECTOR, flag=spaces.MultiBinary(2)),
}
# Each value is the policy class, its action space and the model's arguments.
DISTRIBUTIONS = {
    **{name: (None, space, {}) for name, space in ACTION_SPACES.items()},
    "gsde": (None, ACTION_SPACES["box"], {"use_sde": True, "sde_sample_freq": 2}),
    "squashed": (None, ACTION_SPACES["box"], {"use_sde": True, "policy_kwargs": {"squash_output": True}}),
    "shifted": (custom.ShiftedMeanPolicy, ACTION_SPACES["box"], {}),
    "mixed": (custom.MixedActionPolicy, ACTION_SPACES["box"], {}),
    "autoregressive": (custom.AutoregressivePolicy, spaces.MultiDiscrete([2, 2]), {}),
}
EXTRACTORS = {
    "stock": lambda space: {},
    "separate": lambda space: {"share_features_extractor": False},
    "linear": lambda space: {"features_extractor_class": custom.LinearExtractor},
    "checkpointed": lambda space: {"features_extractor_class": custom.CheckpointedExtractor},
    "instance": lambda space: {
        "features_extractor_class": custom.InstanceExtractor,
        "features_extractor_kwargs": {"encoder": th.nn.Linear(spaces.flatdim(space), 4)},
    },
}
CUSTOM_EXTRACTORS = ("linear", "checkpointed", "instance")
WRAPPERS = {
    "none": lambda env: env,
    "list_rewards": custom.ListRewardWrapper,
    "normalize": lambda env: VecNormalize(env, norm_obs=env.observation_space.dtype in (np.float32, np.float64)),
    "stack": lambda env: VecFrameStack(env, 2) if isinstance(env.observation_space, spaces.Box) else env,
}


def add_step_bonus(callback):
    callback.locals["rewards"][0] += 1.0


def replace_rewards(callback):
    buffer = callback.model.rollout_buffer
    buffer.rewards[:] = buffer.actions[..., 0]
    buffer.compute_returns_and_advantage(callback.locals["values"], callback.locals["dones"])


def read_minibatch(callback):
    next(callback.model.rollout_buffer.get(4))


def halve_advantages(callback):
    callback.model.rollout_buffer.advantages /= 2


CALLBACKS = {
    "none": {},
    "step_bonus": {"on_step": add_step_bonus},
    "replace_rewards": {"on_rollout_end": replace_rewards},
    "read_minibatch": {"on_rollout_end": read_minibatch},
    "halve_advantages": {"on_rollout_end": halve_advantages},
}
compositions = st.fixed_dictionaries(
    {
        "observation": st.sampled_from(list(OBSERVATION_SPACES)),
        "distribution": st.sampled_from(list(DISTRIBUTIONS)),
        "extractor": st.sampled_from(list(EXTRACTORS)),
        "wrappers": st.lists(st.sampled_from(list(WRAPPERS)), max_size=2, unique=True),
        "callback": st.sampled_from(list(CALLBACKS)),
        "buffer_class": st.sampled_from([None, None, custom.NegatedAdvantageBuffer]),
        "n_envs": st.sampled_from([1, 2]),
    }
)


def train_composition(cls, parent_class, composition, **overrides):
    """Train for two rollouts, and return the model and its initial weights."""
    th.manual_seed(0)
    policy, action_space, kwargs = DISTRIBUTIONS[composition["distribution"]]
    observation_space = OBSERVATION_SPACES[composition["observation"]]
    env = make_test_vec_env(
        n_envs=composition["n_envs"], observation_space=observation_space, action_space=action_space
    )
    for wrapper_name in composition["wrappers"]:
        env = WRAPPERS[wrapper_name](env)
    policy_kwargs = {"net_arch": [8], **kwargs.get("policy_kwargs", {})}
    policy_kwargs |= EXTRACTORS[composition["extractor"]](env.observation_space)
    if kwargs.get("use_sde") and overrides.get("learning_rate") == 0:
        policy_kwargs["log_std_init"] = 0.0  # otherwise the first update initializes σ, at any learning rate
    kwargs = get_default_arguments(parent_class) | kwargs | {"policy_kwargs": policy_kwargs} | overrides
    kwargs |= {"n_steps": 16, "seed": 0, "device": "cpu", "rollout_buffer_class": composition["buffer_class"]}
    kwargs |= {name: 2 for name in ("n_epochs", "cg_max_steps", "n_critic_updates") if name in kwargs}
    model = cls(policy or ("MultiInputPolicy" if composition["observation"] == "dict" else "MlpPolicy"), env, **kwargs)
    initial_weights = get_weights(model)
    callback = custom.FunctionCallback(**CALLBACKS[composition["callback"]])
    return model.learn(32 * env.num_envs, callback, log_interval=None), initial_weights


@pytest.mark.parametrize("cls", CLASSES)
@settings(
    max_examples=40,
    derandomize=True,
    deadline=None,
    database=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
@given(composition=compositions)
def test_composition_trains_as_the_parent_does(cls, composition):
    parent_class = PARENT_CLASSES[cls]
    with warnings.catch_warnings(action="ignore"):
        try:
            parent_model, initial_weights = train_composition(parent_class, parent_class, composition)
        except Exception:
            assume(False)  # the parent does not accept this composition
        assume(np.isfinite(get_weights(parent_model)).all())
        critic_off = {} if cls is VanillaPG else {"control_variate": None}
        model, _ = train_composition(cls, parent_class, composition, **critic_off)
        assert_same_training(model, parent_model, initial_weights, tolerance=5e-3)
        if cls is VanillaPG:
            return

        small_critic = {"critic_arch": [8], "critic_batch_size": 8, "critic_weight": 1.0}
        model, _ = train_composition(cls, parent_class, composition, **small_critic)
        assert np.isfinite(get_weights(model)).all()
        # SB3 passes one-hot observations with a further axis, which only the stock extractors flatten.
        has_further_axis = composition["observation"] == "discrete" and composition["extractor"] in CUSTOM_EXTRACTORS
        is_unsupported = has_further_axis or composition["distribution"] in ("mixed", "autoregressive")
        assert (model.last_correction is None) == is_unsupported
        # TRPO's learning rate is the value function's. Its policy step is bounded by target_kl.
        no_step = {"learning_rate": 0.0} | ({"target_kl": 1e-30} if cls is SteinTRPO else {})
        model, initial_weights = train_composition(cls, parent_class, composition, **small_critic, **no_step)
        np.testing.assert_allclose(get_weights(model), initial_weights, rtol=0, atol=1e-9 * (cls is SteinTRPO))
        if cls is SteinPPO and not has_further_axis:
            assert model.logger.name_to_value["train/clip_fraction"] == 0
