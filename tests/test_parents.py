"""Without a control variate each class equals its SB3 parent, and REINFORCE and Q-Prop are special cases."""

import inspect
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch as th
from stable_baselines3.common.vec_env import VecNormalize

from sb3_cv import QPropPG, SteinPPO, SteinTRPO, VanillaPG
from sb3_cv.batches import PolicyInput

from envs import (
    ACTION_SPACES,
    CLASSES,
    OBSERVATION_SPACES,
    PARENT_CLASSES,
    get_policy_name,
    get_weights,
    make_small_model,
    make_test_vec_env,
)
from parents import assert_same_training, get_default_arguments

# Each value is (environment kwargs, model kwargs).
CONFIGURATIONS = {
    **{name: ({"action_space": space}, {}) for name, space in ACTION_SPACES.items()},
    "dict": ({"observation_space": OBSERVATION_SPACES["dict"]}, {}),
    "gsde": ({}, {"use_sde": True, "sde_sample_freq": 4}),
    "squashed_gsde": ({}, {"use_sde": True, "policy_kwargs": {"squash_output": True, "log_std_init": -2}}),
    "relu": ({}, {"policy_kwargs": {"activation_fn": th.nn.ReLU, "share_features_extractor": False}}),
    "elu": ({}, {"policy_kwargs": {"activation_fn": th.nn.ELU}}),
}


def train_model_and_parent(cls, *, env_kwargs=None, shared_kwargs=None, critic_options=None, rollout_count=2):
    """Train ``cls`` and its parent with the same seed, and return both models and the parent's initial weights.

    :param shared_kwargs: Overrides of the parent's default arguments, passed to both models.
    :param critic_options: Passed to ``cls`` only. By default they disable the control variate.
    """
    parent_class = PARENT_CLASSES[cls]
    env_kwargs = env_kwargs or {}
    model_kwargs = get_default_arguments(parent_class) | {"n_steps": 32, "seed": 3, "device": "cpu"}
    model_kwargs |= shared_kwargs or {}
    if critic_options is None:
        critic_options = {} if cls is VanillaPG else {"control_variate": None}

    def make_model(model_class, **options):
        env = VecNormalize(make_test_vec_env(n_envs=4, **env_kwargs), norm_obs="observation_space" not in env_kwargs)
        return model_class(get_policy_name(env.observation_space), env, **model_kwargs, **options)

    # The constructor seeds the global generators, so each model trains before the next is constructed.
    model = make_model(cls, **critic_options)
    model.learn(128 * rollout_count, log_interval=None)
    parent_model = make_model(parent_class)
    initial_weights = get_weights(parent_model)
    parent_model.learn(128 * rollout_count, log_interval=None)
    return model, parent_model, initial_weights


@pytest.mark.parametrize("configuration_name", CONFIGURATIONS)
@pytest.mark.parametrize("cls", CLASSES)
def test_update_equals_parent_update_without_critic(cls, configuration_name):
    env_kwargs, model_kwargs = CONFIGURATIONS[configuration_name]
    if cls is SteinTRPO:
        # Each conjugate gradient iteration amplifies rounding errors.
        model_kwargs = model_kwargs | {"cg_max_steps": 4}
    if cls is SteinPPO and configuration_name == "dict":
        model_kwargs = model_kwargs | {"n_epochs": 1, "learning_rate": 1e-4}
    rollout_count = 1 if configuration_name == "dict" else 2
    model, parent_model, initial_weights = train_model_and_parent(
        cls, env_kwargs=env_kwargs, shared_kwargs=model_kwargs, rollout_count=rollout_count
    )
    assert_same_training(model, parent_model, initial_weights)


@pytest.mark.parametrize(
    "cls, kwargs",
    [
        (SteinPPO, {"clip_range_vf": 0.05, "ent_coef": 0.1, "vf_coef": 2.0, "max_grad_norm": 5}),
        (SteinPPO, {"target_kl": 0.002, "learning_rate": 3e-3}),
        (SteinPPO, {"normalize_advantage": False, "clip_range": lambda remaining: 0.01 + 0.05 * remaining}),
        (SteinTRPO, {"sub_sampling_factor": 2, "target_kl": 0.3, "cg_max_steps": 4}),
        (VanillaPG, {"normalize_advantage": True, "ent_coef": 0.1, "gae_lambda": 0.7}),
    ],
)
def test_update_equals_parent_update_with_non_default_arguments(cls, kwargs):
    model, parent_model, initial_weights = train_model_and_parent(cls, shared_kwargs=kwargs)
    assert_same_training(model, parent_model, initial_weights)


def test_stein_trpo_update_equals_trpo_update_with_default_cg_max_steps():
    model, parent_model, initial_weights = train_model_and_parent(SteinTRPO, rollout_count=1)
    assert_same_training(model, parent_model, initial_weights, tolerance=0.02)


@pytest.mark.parametrize("cls", [SteinPPO, QPropPG])
def test_zero_critic_weight_preserves_parent_update_and_random_stream(cls):
    """For ``QPropPG`` this also shows that the A2C gradient is the Stein estimator with φ = 0."""
    critic_options = {"control_variate": "mlp", "critic_weight": 0.0, "stabilize": False, "critic_batch_size": 16}
    model, parent_model, initial_weights = train_model_and_parent(cls, critic_options=critic_options)
    assert model.critic.trainer.update_count > 0
    assert_same_training(model, parent_model, initial_weights)


def run_single_sgd_step(cls, **kwargs):
    """Train a linear policy with a zero value function on 8 complete episodes of 7 steps.

    The update is one SGD step with learning rate 1, so the change of the parameters equals the policy gradient.
    Return the model and differentiable copies of its initial parameters.
    """
    model = make_small_model(
        cls,
        make_test_vec_env(n_envs=8),
        n_steps=7,
        gamma=0.9,
        gae_lambda=1.0,
        learning_rate=1.0,
        max_grad_norm=float("inf"),
        normalize_advantage=False,
        policy_kwargs={"optimizer_class": th.optim.SGD, "net_arch": []},
        **kwargs,
    )
    for parameter in model.policy.value_net.parameters():
        parameter.data.zero_()
    initial_parameters = {name: tensor.clone().requires_grad_() for name, tensor in model.policy.state_dict().items()}
    model.learn(56)
    return model, initial_parameters


def compute_reference_terms(rollout_buffer, parameters):
    """Return the means and actions [sample, action], and the log-probabilities and rewards-to-go [sample].

    Samples are ordered by environment, then by time.
    """
    observations = th.tensor(rollout_buffer.observations)
    actions = th.tensor(rollout_buffer.actions)
    means = observations @ parameters["action_net.weight"].T + parameters["action_net.bias"]
    log_probs = th.distributions.Normal(means, parameters["log_std"].exp()).log_prob(actions).sum(-1)
    rewards_to_go = []
    for env_index in range(8):
        for time in range(7):
            future_rewards = rollout_buffer.rewards[time:, env_index]
            rewards_to_go.append(sum(0.9**delay * reward for delay, reward in enumerate(future_rewards)))
    return means, actions, log_probs, th.tensor(rewards_to_go).float()


def assert_update_equals_gradient(model, initial_parameters, objective):
    names = ["action_net.weight", "action_net.bias", "log_std"]
    expected_gradients = th.autograd.grad(objective, [initial_parameters[name] for name in names])
    for name, expected_gradient in zip(names, expected_gradients, strict=True):
        parameter_change = model.policy.get_parameter(name).detach() - initial_parameters[name].detach()
        th.testing.assert_close(parameter_change, expected_gradient, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    "cls, kwargs",
    [
        (
            QPropPG,
            {
                "control_variate": "mlp",
                "critic_updates_per_step": 0,
                "trace_lambda": 1.0,
                "critic_weight": 1.0,
                "stabilize": False,
            },
        ),
        (VanillaPG, {"baseline": "none"}),
    ],
)
def test_estimator_with_zero_critic_equals_reinforce(cls, kwargs):
    model, initial_parameters = run_single_sgd_step(cls, **kwargs)
    _, _, log_probs, rewards_to_go = compute_reference_terms(model.rollout_buffer, initial_parameters)
    assert_update_equals_gradient(model, initial_parameters, (log_probs * rewards_to_go).mean())


@pytest.mark.parametrize("eta", ["fixed", "conservative", "aggressive"])
def test_estimator_with_linear_control_variate_equals_qprop(eta):
    model, initial_parameters = run_single_sgd_step(QPropPG, eta=eta, stabilize=False, critic_updates_per_step=1)
    means, actions, log_probs, advantages = compute_reference_terms(model.rollout_buffer, initial_parameters)

    # The control variate is the first-order Taylor expansion of Q around the mean action.
    network = model.critic.network
    observations = th.tensor(model.rollout_buffer.observations)
    mean_actions = means.detach().requires_grad_()
    features = network.compute_features(PolicyInput(observations=observations))
    q_values = network.compute_q_values(features, mean_actions)
    (q_gradients,) = th.autograd.grad(q_values.sum(), mean_actions)
    taylor_advantages = (q_gradients * (actions - means.detach())).sum(-1)
    assert taylor_advantages.std() > 0.05

    covariances = advantages * taylor_advantages
    eta_values = {
        "fixed": 1.0,
        "conservative": (covariances > 0).float(),
        "aggressive": covariances.sign(),
    }[eta]
    score_function_terms = log_probs * (advantages - eta_values * taylor_advantages)
    analytic_terms = eta_values * (q_gradients * means).sum(-1)
    assert_update_equals_gradient(model, initial_parameters, (score_function_terms + analytic_terms).mean())


@pytest.mark.parametrize("cls", CLASSES)
def test_positional_parameters_match_parent_signature(cls):
    parent_class = PARENT_CLASSES[cls]
    assert issubclass(cls, parent_class)
    parameters = inspect.signature(cls).parameters.values()
    positional_names = [parameter.name for parameter in parameters if parameter.kind is parameter.POSITIONAL_OR_KEYWORD]
    assert positional_names == list(inspect.signature(parent_class).parameters)


GLOBAL_STATE_SCRIPT = """
import sys
import warnings

import numpy as np
import torch as th
from sb3_contrib import TRPO
from stable_baselines3 import A2C, PPO


def get_global_state():
    return {
        "thread count": th.get_num_threads(),
        "default dtype": th.get_default_dtype(),
        "grad mode": th.is_grad_enabled(),
        "warning filters": list(warnings.filters),
        "NumPy error handling": np.geterr(),
    }


# The first training run imports modules lazily, and some of them add warning filters.
for parent_class in (PPO, TRPO, A2C):
    parent_class("MlpPolicy", "Pendulum-v1", n_steps=128, device="cpu").learn(128)
# The test suite sets OMP_NUM_THREADS=1, which would hide a call of set_num_threads(1).
th.set_num_threads(2)
assert "sb3_cv" not in sys.modules
expected_state = get_global_state()

sys.path.insert(0, sys.argv[1])
from envs import CLASSES, make_small_model, make_test_vec_env

for cls in CLASSES:
    make_small_model(cls, make_test_vec_env()).learn(64)
    for name, value in get_global_state().items():
        assert value == expected_state[name], f"{cls.__name__} changed the {name}: {expected_state[name]} -> {value}"
"""


def test_import_and_training_do_not_change_global_state():
    """Runs in a new interpreter, because in this one an earlier test may already have made an idempotent change."""
    tests_directory = str(Path(__file__).parent)
    subprocess.run([sys.executable, "-c", GLOBAL_STATE_SCRIPT, tests_directory], check=True, timeout=300)


@pytest.mark.parametrize("cls", CLASSES)
def test_update_logs_only_train_and_cv_keys(cls):
    model = make_small_model(cls, make_test_vec_env()).learn(64)
    key_prefixes = {key.split("/")[0] for key in model.logger.name_to_value}
    assert key_prefixes <= {"train", "cv"}


@pytest.mark.parametrize("cls", [SteinPPO, QPropPG])
def test_gradient_norm_does_not_exceed_max_grad_norm(cls):
    policy_kwargs = {"optimizer_class": th.optim.SGD}
    kwargs = {"n_epochs": 1} if cls is SteinPPO else {}
    env = make_test_vec_env(reward_scale=100.0)
    model = make_small_model(cls, env, policy_kwargs=policy_kwargs, learning_rate=1.0, max_grad_norm=0.01, **kwargs)
    initial_weights = get_weights(model)
    assert np.linalg.norm(get_weights(model.learn(32)) - initial_weights) == pytest.approx(0.01, rel=1e-3)


@pytest.mark.parametrize("cls", [SteinPPO, SteinTRPO])
@pytest.mark.parametrize("n_envs, batch_size, expected_n_steps", [(8, 256, 128), (8, 4096, 512), (3, 2048, 2048)])
def test_default_rollout_consists_of_complete_minibatches(cls, n_envs, batch_size, expected_n_steps):
    assert cls("MlpPolicy", make_test_vec_env(n_envs=n_envs), batch_size=batch_size).n_steps == expected_n_steps
