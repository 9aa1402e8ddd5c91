"""Training on a Gymnasium ``VectorEnv``, compared with a ``DummyVecEnv`` of the same environments."""

import zipfile
from contextlib import closing
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.wrappers import vector as vector_wrappers
from stable_baselines3 import PPO
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecMonitor, VecNormalize

from sb3_cv import GymnasiumVecEnv, QPropPG, SteinPPO, VanillaPG
from sb3_cv.algorithms.policy_update import PolicyUpdate
from sb3_cv.diagnostics import measure_variance
from sb3_cv.rollout.builder import build_trajectories

from envs import (
    ACTION_SPACES,
    CLASSES,
    OBSERVATION_SPACES,
    PARENT_CLASSES,
    RandomObservationEnv,
    StepCounterEnv,
    get_policy_name,
    get_weights,
    make_small_model,
)

EPISODE_LENGTHS = (3, 5)
FACTORIES = [partial(StepCounterEnv, length) for length in EPISODE_LENGTHS]


class UnmaskedVectorEnv(VectorEnv):
    """Behaves as a natively vectorized environment: it ignores ``reset_mask``, and reuses its observation array."""

    def __init__(self, factories, autoreset_mode=AutoresetMode.NEXT_STEP):
        self.inner_env = SyncVectorEnv(factories, copy=False, autoreset_mode=autoreset_mode)
        for name in ("num_envs", "metadata", "single_observation_space", "single_action_space"):
            setattr(self, name, getattr(self.inner_env, name))

    def reset(self, *, seed=None, options=None):
        return self.inner_env.reset(seed=seed)

    def step(self, actions):
        return self.inner_env.step(actions)


class InfoEnv(StepCounterEnv):
    def step(self, action):
        *result, _ = super().step(action)
        info = {"time": self.time, "state": {"observation": self.observe()}}
        if self.time == self.length:
            info["is_success"] = self.episode == 1
        return *result, info


class CustomBuffer(RolloutBuffer):
    def get(self, batch_size=None):
        yield from super().get(batch_size)


def make_recorded_env(factories, **kwargs):
    return vector_wrappers.RecordEpisodeStatistics(SyncVectorEnv(factories, **kwargs))


make_async_env = partial(AsyncVectorEnv, context="fork")
EXACT_ENVS = {
    "next_step": partial(SyncVectorEnv, copy=False),
    "same_step": partial(SyncVectorEnv, autoreset_mode=AutoresetMode.SAME_STEP),
    "disabled": partial(SyncVectorEnv, autoreset_mode=AutoresetMode.DISABLED),
    "async_next_step": make_async_env,
    "async_same_step": partial(make_async_env, autoreset_mode=AutoresetMode.SAME_STEP),
    "stateless_wrapper": lambda factories: vector_wrappers.ClipReward(SyncVectorEnv(factories), -1e6, 1e6),
    "recorded_same_step": partial(make_recorded_env, autoreset_mode=AutoresetMode.SAME_STEP),
    "recorded_disabled": partial(make_recorded_env, autoreset_mode=AutoresetMode.DISABLED),
}
RESET_STEP_ENVS = {
    "native": UnmaskedVectorEnv,
    "stateful_wrapper": make_recorded_env,
    "async_without_shared_memory": partial(make_async_env, shared_memory=False),
}
pytestmark = pytest.mark.filterwarnings("ignore:This process .* is multi-threaded:DeprecationWarning")


def make_model(cls, env, **kwargs):
    return make_small_model(cls, env, "MlpPolicy", **kwargs)


def make_dummy_env(factories):
    return DummyVecEnv([lambda factory=factory: Monitor(factory()) for factory in factories])


def get_episodes(model):
    return sorted((episode["r"], episode["l"]) for episode in model.ep_info_buffer)


def get_replay_rows(model):
    """Return (observation, reward, terminated, next observation or None) for each transition in the replay buffer."""
    rows = model.critic.replay_buffer.copy_transitions()
    observations = rows.inputs.observations.round().tolist()
    return [
        (
            observations[index],
            round((rows.rewards[index] + rows.reward_offsets[index]).item(), 2),
            bool(rows.terminated[index]),
            None if rows.terminated[index] else observations[index + 1],
        )
        for index in rows.is_transition.nonzero()[:, 0].tolist()
    ]


@pytest.mark.parametrize("name", EXACT_ENVS)
def test_steps_equal_those_of_dummy_vec_env(name):
    factories = [partial(InfoEnv, length) for length in EPISODE_LENGTHS]
    expected_env = make_dummy_env(factories)
    actions = np.zeros((2, 2), np.float32)
    with closing(GymnasiumVecEnv(EXACT_ENVS[name](factories))) as env:
        assert not env.has_reset_steps
        np.testing.assert_array_equal(env.reset(), expected_env.reset(), strict=True)
        steps = [env.step(actions) for _ in range(16)]
    for *arrays, infos in steps:
        *expected_arrays, expected_infos = expected_env.step(actions)
        for array, expected_array in zip(arrays, expected_arrays, strict=True):
            np.testing.assert_array_equal(array, expected_array, strict=True)
        for info in (*infos, *expected_infos):
            info.setdefault("TimeLimit.truncated", False)
            info.get("episode", {}).pop("t", None)
        np.testing.assert_equal(infos, expected_infos)


@pytest.mark.parametrize("cls", CLASSES)
def test_seeded_training_equals_that_on_dummy_vec_env(cls):
    factories = [partial(RandomObservationEnv, length=length) for length in EPISODE_LENGTHS]
    expected_weights = get_weights(make_model(cls, make_dummy_env(factories)).learn(128))
    np.testing.assert_array_equal(get_weights(make_model(cls, SyncVectorEnv(factories)).learn(128)), expected_weights)


@pytest.mark.parametrize("name", RESET_STEP_ENVS)
@pytest.mark.parametrize("n_steps", [1, 4, 24])
def test_reset_steps_do_not_reach_replay_buffer(name, n_steps):
    with closing(RESET_STEP_ENVS[name](FACTORIES)) as env:
        model = make_model(QPropPG, env, n_steps=n_steps).learn(48)
    # 24 steps hold 6 episodes of 3 steps or 4 episodes of 5 steps, each with its reset step.
    short_model = make_model(QPropPG, make_dummy_env(FACTORIES[:1]), n_steps=18).learn(18)
    long_model = make_model(QPropPG, make_dummy_env(FACTORIES[1:]), n_steps=20).learn(20)
    expected_rows = get_replay_rows(short_model) + get_replay_rows(long_model)
    assert sorted(get_replay_rows(model), key=str) == sorted(expected_rows, key=str)
    assert get_episodes(model) == sorted(get_episodes(short_model) + get_episodes(long_model))


def test_reset_steps_under_normalization_and_frame_stack():
    def train_model(env, n_steps):
        env = VecNormalize(VecFrameStack(env, 2))
        return make_model(SteinPPO, env, n_steps=n_steps).learn(n_steps)

    model = train_model(GymnasiumVecEnv(UnmaskedVectorEnv(FACTORIES[:1])), 24)
    assert get_replay_rows(model) == get_replay_rows(train_model(make_dummy_env(FACTORIES[:1]), 18))


@pytest.mark.parametrize("buffer_class", [None, CustomBuffer])
@pytest.mark.parametrize("cls", CLASSES)
def test_minibatches_equal_those_without_reset_steps(cls, buffer_class, monkeypatch):
    minibatches = []
    iterate_minibatches = PolicyUpdate.iterate_minibatches

    def record_minibatches(update, batch_size):
        minibatches.extend(iterate_minibatches(update, None))
        return iterate_minibatches(update, batch_size)

    def collect_samples(env, n_steps):
        minibatches.clear()
        make_model(cls, env, n_steps=n_steps, rollout_buffer_class=buffer_class).learn(n_steps)
        samples = minibatches[0]
        assert (samples.correction is None) == (cls is VanillaPG)
        columns = [samples.sample_indices, samples.inputs.observations, samples.advantages, samples.returns]
        return [column[samples.sample_indices.argsort()] for column in columns]

    monkeypatch.setattr(PolicyUpdate, "iterate_minibatches", record_minibatches)
    expected_samples = collect_samples(make_dummy_env(FACTORIES[:1]), 14)
    th.testing.assert_close(collect_samples(UnmaskedVectorEnv(FACTORIES[:1]), 18), expected_samples)


def test_reset_steps_have_zero_advantage_in_buffer():
    model = make_model(SteinPPO, UnmaskedVectorEnv(FACTORIES[:1]), n_steps=12).learn(12)
    assert np.flatnonzero(model.rollout_buffer.advantages == 0).tolist() == [3, 7, 11]


def test_episode_quotas_ignore_reset_steps():
    model = make_model(VanillaPG, UnmaskedVectorEnv(FACTORIES), n_episodes=4, returns="reward_to_go")
    _, callback = model._setup_learn(1)
    model.collect_rollouts(model.env, callback, model.rollout_buffer, model.n_steps)
    trajectories = build_trajectories(model._collection_metadata, "cpu")
    assert trajectories.episode_steps[trajectories.loss_mask].tolist() == [0, 1, 2] * 2 + [0, 1, 2, 3, 4] * 2
    model.train()


@pytest.mark.parametrize("make_env", [SyncVectorEnv, UnmaskedVectorEnv])
def test_evaluate_policy_reports_raw_episodes(make_env):
    env = VecNormalize(GymnasiumVecEnv(make_env(FACTORIES)))
    returns, lengths = evaluate_policy(make_model(SteinPPO, env), env, 4, return_episode_rewards=True)
    assert sorted(zip(returns, lengths, strict=True)) == [(306, 3), (515, 5), (606, 3), (1015, 5)]


def test_inner_episode_statistics_take_precedence():
    env = vector_wrappers.ClipReward(SyncVectorEnv([lambda: Monitor(StepCounterEnv(3))]), 0, 1)
    assert get_episodes(make_model(VanillaPG, env, n_steps=6).learn(6)) == [(306, 3), (606, 3)]


@pytest.mark.parametrize("make_env", [SyncVectorEnv, EXACT_ENVS["same_step"], UnmaskedVectorEnv])
@pytest.mark.parametrize(
    "observation_name, action_name", [("dict", "multibinary"), ("image", "discrete"), ("discrete", "multidiscrete")]
)
def test_spaces(observation_name, action_name, make_env):
    space = OBSERVATION_SPACES[observation_name]
    factories = [partial(RandomObservationEnv, space, ACTION_SPACES[action_name], 2)]

    def collect_observations(env, n_steps):
        model = make_small_model(QPropPG, env, get_policy_name(space), n_steps=n_steps).learn(n_steps)
        return model.critic.replay_buffer.copy_transitions().inputs.observations

    observations = collect_observations(make_env(factories), 6 if make_env is UnmaskedVectorEnv else 4)
    th.testing.assert_close(observations, collect_observations(make_dummy_env(factories), 4), rtol=0, atol=0)


@pytest.mark.parametrize("cls", CLASSES)
def test_defaults_saving_and_set_env(cls, tmp_path):
    model = cls("MlpPolicy", UnmaskedVectorEnv(FACTORIES * 4), device="cpu")
    expected_model = cls("MlpPolicy", make_dummy_env(FACTORIES * 4), device="cpu")
    assert model.n_steps == expected_model.n_steps
    assert getattr(model, "batch_size", None) == getattr(expected_model, "batch_size", None)

    path = tmp_path / "model.zip"
    model = make_model(cls, UnmaskedVectorEnv(FACTORIES)).learn(64)
    model.save(path)
    with zipfile.ZipFile(path) as archive:
        assert b"vector_env" not in archive.read("data")
    np.testing.assert_array_equal(get_weights(PARENT_CLASSES[cls].load(path, device="cpu")), get_weights(model))
    model = cls.load(path, UnmaskedVectorEnv(FACTORIES * 2), device="cpu").learn(1)
    assert model.num_timesteps == 128
    env = SyncVectorEnv(FACTORIES * 2)
    model.set_env(env)
    model.learn(1).get_env().close()
    assert env.closed


@pytest.mark.parametrize("cls", [SteinPPO, PPO])
def test_measure_variance(cls):
    model = cls("MlpPolicy", StepCounterEnv(), seed=0, device="cpu")
    sizes = {"n_rollouts": 4, "rollout_steps": 24, "fit_steps": 24, "fit_updates": 1, "reference_rollouts": 4}
    estimators = {"GAE": {"returns": "gae"}, "critic": {"critic_arch": [8], "critic_batch_size": 8}}
    report = measure_variance(model, estimators, UnmaskedVectorEnv(FACTORIES), progress=False, **sizes)
    assert report.rollout_steps == 19  # 12 steps per environment, with 3 and 2 reset steps


def test_learns_natively_vectorized_cartpole():
    model = SteinPPO("MlpPolicy", gym.make_vec("CartPole-v1", 8), seed=0, device="cpu").learn(8192)
    assert model.get_env().has_reset_steps
    assert all(episode_return == length for episode_return, length in get_episodes(model))
    env = GymnasiumVecEnv(gym.make_vec("CartPole-v1", 8, max_episode_steps=200))
    env.seed(1)
    mean_return, _ = evaluate_policy(model, env, 8)
    assert mean_return > 150  # a random policy gets 22


@pytest.mark.parametrize("make_env", [SyncVectorEnv, make_async_env])
def test_sub_environment_access(make_env):
    with closing(GymnasiumVecEnv(make_env([lambda: Monitor(StepCounterEnv(3))] * 2))) as env:
        assert not env.has_attr("missing_attribute")
        env.set_attr("length", 4)
        assert env.get_attr("length", 1) == [4]
        env.reset()
        assert env.env_method("reward", None) == [100.0, 100.0]
        assert env.env_is_wrapped(gym.wrappers.TimeLimit) == [False, False]
        assert env._has_inner_monitor


def test_invalid_environments_are_rejected():
    with pytest.raises(TypeError, match="VectorEnv, not StepCounterEnv"):
        GymnasiumVecEnv(StepCounterEnv())
    with pytest.raises(ValueError, match="observation space Tuple"):
        make_model(SteinPPO, SyncVectorEnv([partial(RandomObservationEnv, spaces.Tuple([spaces.Discrete(2)]))]))
    with pytest.raises(TypeError, match="remove DictInfoToList"):
        GymnasiumVecEnv(vector_wrappers.DictInfoToList(SyncVectorEnv(FACTORIES))).reset()
    with pytest.raises(ValueError, match=r"outside options\['reset_mask'\]"):
        make_model(SteinPPO, UnmaskedVectorEnv(FACTORIES, AutoresetMode.DISABLED)).learn(1)
    with pytest.raises(ValueError, match="can only address all"):
        GymnasiumVecEnv(UnmaskedVectorEnv(FACTORIES)).set_attr("length", 4, indices=0)
    with pytest.warns(UserWarning, match="already wrapped"), pytest.raises(ValueError, match="VecMonitor would count"):
        make_model(SteinPPO, VecMonitor(GymnasiumVecEnv(UnmaskedVectorEnv(FACTORIES))))

    env = UnmaskedVectorEnv([partial(StepCounterEnv, 1)], AutoresetMode.SAME_STEP)
    env.metadata = {}
    with pytest.warns(UserWarning, match="assuming"), pytest.raises(ValueError, match="correct its metadata"):
        make_model(SteinPPO, env).learn(1)


def test_partial_resets_keep_the_raw_returns_of_an_inner_statistics_wrapper():
    factories = [partial(StepCounterEnv, length) for length in (2, 5)]
    wrappers = gym.wrappers.vector
    recorded_env = wrappers.RecordEpisodeStatistics(SyncVectorEnv(factories, autoreset_mode=AutoresetMode.DISABLED))
    env = GymnasiumVecEnv(wrappers.ClipReward(recorded_env, -1, 1))
    env.reset()
    episodes = [info["episode"] for _ in range(5) for info in env.step(np.zeros((2, 2)))[3] if "episode" in info]
    assert [(episode["r"], episode["l"]) for episode in episodes] == [(203, 2), (403, 2), (515, 5)]
