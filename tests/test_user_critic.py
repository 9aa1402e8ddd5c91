"""A user's critic class, and privileged state."""

import subprocess
import sys

import gymnasium as gym
import pytest
import torch as th
from gymnasium.vector import SyncVectorEnv
from stable_baselines3.common.vec_env import VecNormalize

from sb3_cv import QPropPG, SteinPPO, SteinTRPO
from sb3_cv.diagnostics import measure_variance

from custom_components import ActionValue, CategoryValues, LinearExtractor
from envs import (
    ACTION_SPACES,
    StepCounterEnv,
    TargetActionEnv,
    make_box,
    make_small_model,
    make_test_vec_env,
    predict_action,
)


class ReportingEnv(StepCounterEnv):
    """Reports its observation, negated, as privileged state."""

    def reset(self, **kwargs):
        observation, _ = super().reset(**kwargs)
        return observation, {"state": -observation}

    def step(self, action):
        observation, *results, _ = super().step(action)
        return observation, *results, {"state": -observation}


@pytest.mark.parametrize("cls", [SteinPPO, SteinTRPO, QPropPG])
def test_users_critic_learns_and_explains_the_rewards(cls):
    env = make_test_vec_env(TargetActionEnv, 8, action_space=make_box(-4, 4, (1,)))
    options = {"critic_class": ActionValue, "critic_updates_per_step": 0.25}
    model = make_small_model(cls, env, n_steps=16, gamma=0.0, learning_rate=3e-3, **options).learn(3000)
    assert predict_action(model).item() == pytest.approx(0.5, abs=0.25)
    assert model.logger.name_to_value["cv/agreement"] > 0.25


def test_users_critic_is_saved_and_the_parent_needs_none_of_its_code():
    options = {"critic_class": ActionValue, "critic_kwargs": {"width": 5}}
    model = make_small_model(SteinPPO, make_test_vec_env(), **options).learn(64)
    model.save("model")
    loaded = SteinPPO.load("model", model.get_env(), device="cpu")
    th.testing.assert_close(loaded.critic.network.state_dict(), model.critic.network.state_dict())
    sizes = {"n_rollouts": 4, "rollout_steps": 16, "fit_steps": 64, "fit_updates": 4, "reference_rollouts": 4}
    assert "SteinPPO" in measure_variance(loaded, progress=False, **sizes).gradients
    script = "import sys; sys.modules['custom_components'] = sys.modules['sb3_cv'] = None\n"
    subprocess.run([sys.executable, "-c", script + "from stable_baselines3 import PPO; PPO.load('model')"], check=True)


def test_local_class_must_be_passed_to_load():
    class LocalCritic(ActionValue):
        pass

    make_small_model(SteinPPO, make_test_vec_env(), critic_class=LocalCritic).learn(32).save("model")
    with pytest.raises(ValueError, match="pass the class as critic_class"):
        SteinPPO.load("model")
    assert SteinPPO.load("model", critic_class=LocalCritic).critic.trainer.update_count == 4


class DetachedValue(ActionValue):
    def forward(self, features, actions):
        return super().forward(features, actions.detach())


@pytest.mark.parametrize(
    "action_type, options, message",
    [
        ("discrete", {"critic_class": ActionValue}, r"must implement forward\(features\) ->"),
        ("box", {"critic_class": CategoryValues}, r"must implement forward\(features, actions\)"),
        ("box", {"critic_class": DetachedValue}, "no gradient in the actions"),
        ("box", {"critic_class": dict}, "not a subclass of torch.nn.Module"),
        ("box", {"critic_class": ActionValue, "control_variate": "quadratic"}, "both define Q"),
        ("box", {"critic_kwargs": {"width": 3}}, "which is None"),
        ("box", {"privileged_info": ["state"]}, "privileged_info="),
    ],
)
def test_invalid_critic_is_named(action_type, options, message):
    with pytest.raises(ValueError, match=message):
        make_small_model(SteinPPO, make_test_vec_env(action_space=ACTION_SPACES[action_type]), **options)


@pytest.mark.parametrize(
    "make_env",
    [
        lambda: VecNormalize(make_test_vec_env(ReportingEnv, 2)),
        lambda: SyncVectorEnv([ReportingEnv] * 2),
        lambda: SyncVectorEnv([ReportingEnv] * 2, autoreset_mode="SameStep"),
        lambda: gym.wrappers.vector.RecordEpisodeStatistics(SyncVectorEnv([ReportingEnv] * 2)),
    ],
)
def test_privileged_state_belongs_to_the_observation_of_its_row(make_env):
    policy_kwargs = {"features_extractor_class": LinearExtractor}
    model = make_small_model(
        SteinPPO, make_env(), "MlpPolicy", n_steps=10, privileged_info={"state": 2}, policy_kwargs=policy_kwargs
    )
    inputs = model.learn(80).replay_buffer.copy_transitions().inputs
    assert (inputs.observations[:, 1] == 7).any()  # the final state of a truncated episode
    th.testing.assert_close(inputs.privileged_state["state"], -inputs.observations)


@pytest.mark.parametrize(
    "sizes, message",
    [({"speed": 2}, r"'speed', which the info of env.reset\(\) lacks"), ({"state": 3}, "has 2 values")],
)
def test_missing_privileged_state_is_named(sizes, message):
    with pytest.raises(ValueError, match=message):
        make_small_model(SteinPPO, make_test_vec_env(ReportingEnv), privileged_info=sizes).learn(32)


@pytest.mark.parametrize("options", [{"critic_class": ActionValue}, {"privileged_info": {"state": 2}}])
def test_structure_cannot_be_removed_after_construction(options):
    model = make_small_model(SteinPPO, make_test_vec_env(ReportingEnv), **options)
    with pytest.raises(ValueError, match="cannot be assigned after construction"):
        setattr(model, *options, None)


class DropoutValue(ActionValue):
    def forward(self, features, actions):
        return super().forward(th.nn.functional.dropout(features, training=self.training), actions)


def test_dropout_in_the_critic_leaves_the_global_generator():
    models = [
        make_small_model(SteinPPO, make_test_vec_env(), critic_class=critic_class, critic_weight=0.0).learn(96)
        for critic_class in (ActionValue, DropoutValue)
    ]
    th.testing.assert_close(*(model.policy.state_dict() for model in models))


def test_privileged_state_with_statistics_loaded_onto_more_environments():
    VecNormalize(make_test_vec_env(ReportingEnv, 2)).save("statistics")
    env = VecNormalize.load("statistics", make_test_vec_env(ReportingEnv, 4))
    inputs = (
        make_small_model(SteinPPO, env, privileged_info={"state": 2}).learn(128).replay_buffer.copy_transitions().inputs
    )
    th.testing.assert_close(inputs.privileged_state["state"], -inputs.observations, atol=1e-3, rtol=0)
