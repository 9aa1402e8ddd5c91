"""Logged transitions in the critic's replay buffer."""

import warnings
from dataclasses import replace
from functools import partial

import gymnasium as gym
import minari
import numpy as np
import pandas as pd
import pytest
import torch as th
from minari.data_collector import EpisodeBuffer
from stable_baselines3 import SAC

from sb3_cv import LoggedData, MaskableSteinPPO, RecurrentSteinPPO, SteinPPO
from sb3_cv.batches import map_tensors, select_rows
from sb3_cv.critic.reward_check import _predict_rewards
from sb3_cv.estimators.returns import compute_retrace_targets

from envs import (
    ACTION_SPACES,
    OBSERVATION_SPACES,
    NoisyRewardEnv,
    RandomObservationEnv,
    StepCounterEnv,
    TargetActionEnv,
    get_weights,
    make_box,
    make_small_model,
    make_test_vec_env,
)
from hidden_state import CueEnv, make_model


def record_data(env, step_count):
    observation, _ = env.reset(seed=0)
    env.action_space.seed(0)
    rows = []
    for _ in range(step_count):
        action = env.action_space.sample()
        next_observation, reward, terminated, truncated, _ = env.step(action)
        row = LoggedData(
            observations=observation,
            actions=action,
            rewards=np.float64(reward).reshape(1),
            next_observations=next_observation,
            terminations=terminated,
            truncations=truncated,
        )
        rows.append(row)
        observation = env.reset()[0] if terminated or truncated else next_observation
    return map_tensors(lambda *values: np.array(values), *rows)


def load_rows(data, env=None):
    model = make_small_model(SteinPPO, env or make_test_vec_env(StepCounterEnv))
    model.add_logged_data(data)
    return model.replay_buffer.copy_transitions()


def assert_step_counter_rows(rows, transition_count):
    """Assert that each row's reward and next state are those of its state, (episode, time)."""
    states = rows.inputs.observations
    is_transition = rows.is_transition
    assert is_transition.sum() == transition_count
    th.testing.assert_close(rows.rewards[is_transition], (100 * states[:, 0] + states[:, 1] + 1)[is_transition])
    assert th.equal(rows.terminated, is_transition & (states[:, 1] == 6) & (states[:, 0] % 2 == 1))
    is_continued = is_transition & ~rows.terminated
    assert not is_continued[-1]
    assert (states.diff(dim=0)[is_continued[:-1]] == th.tensor([0, 1])).all()


def test_arrays_become_rows_with_one_step_targets():
    rows = load_rows(record_data(StepCounterEnv(), 17))
    assert_step_counter_rows(rows, 17)
    ones = th.ones(len(rows))
    targets = compute_retrace_targets(ones, 2 * ones, -ones, rows, gamma=0.5, critic_lambda=1.0)
    th.testing.assert_close(targets[rows.is_transition], (rows.rewards + ~rows.terminated)[rows.is_transition])


def test_log_probs_are_kept_and_shuffled_rows_need_truncations():
    data = replace(record_data(StepCounterEnv(), 17), log_probs=-np.arange(17.0))
    rows = load_rows(data)
    assert rows.log_probs[rows.is_transition].tolist() == data.log_probs.tolist()
    shuffled = select_rows(data, np.random.default_rng(0).permutation(17))
    with pytest.raises(ValueError, match="sort the rows"):
        load_rows(shuffled)
    assert_step_counter_rows(load_rows(replace(shuffled, truncations=np.ones(17))), 17)


@pytest.mark.parametrize("buffer_size", [24, 100])
def test_sb3_replay_buffer_is_unrolled_and_unscaled(buffer_size):
    env = make_test_vec_env(StepCounterEnv, 2)
    env.action_space = env.envs[0].unwrapped.action_space = env.envs[1].unwrapped.action_space = make_box(2, 6, (2,))
    source = SAC("MlpPolicy", env, buffer_size=buffer_size, learning_starts=1000, seed=0).learn(20).learn(20)
    rows = load_rows(LoggedData.from_replay_buffer(source.replay_buffer), env)
    assert_step_counter_rows(rows, min(buffer_size, 40))
    assert 2 <= rows.actions.min() < 3 < 5 < rows.actions.max() <= 6


def test_minari_dataset(monkeypatch, tmp_path):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    env = StepCounterEnv()
    data = record_data(env, 14)
    episodes = [select_rows(data, rows) for rows in (slice(7), slice(7, 14))]
    buffers = [
        EpisodeBuffer(
            observations=np.concatenate([episode.observations, episode.next_observations[-1:]]),
            actions=episode.actions,
            rewards=list(episode.rewards.ravel()),
            terminations=list(episode.terminations),
            truncations=list(episode.truncations),
        )
        for episode in episodes
    ]
    spaces = {"action_space": env.action_space, "observation_space": env.observation_space}
    with warnings.catch_warnings(action="ignore"):  # about missing descriptions
        minari.create_dataset_from_buffers("counter-v0", buffers, data_format="arrow", **spaces)
    assert_step_counter_rows(load_rows(LoggedData.from_minari(minari.load_dataset("counter-v0"))), 14)


@pytest.mark.parametrize("observation_type", OBSERVATION_SPACES)
@pytest.mark.parametrize("action_type", ["box", "multibinary", "discrete"])
def test_all_spaces_pretrain_the_critic_and_leave_the_first_update_on_policy(observation_type, action_type):
    spaces = {"observation_space": OBSERVATION_SPACES[observation_type], "action_space": ACTION_SPACES[action_type]}
    plain_model = make_small_model(SteinPPO, make_test_vec_env(**spaces)).learn(32)
    model = make_small_model(SteinPPO, make_test_vec_env(**spaces))
    model.add_logged_data(record_data(RandomObservationEnv(**spaces), 20), pretraining_steps=28)
    assert model.learn(32)._critic_trial.candidate.trainer.update_count == 32
    np.testing.assert_array_equal(get_weights(model), get_weights(plain_model))  # no critic has weight yet


def set_entry(name, index, value):
    def modify_data(data):
        column = getattr(data, name).astype(float)
        column[index] = value
        return replace(data, **{name: column})

    return modify_data


@pytest.mark.parametrize(
    "modify_data, message",
    [
        (set_entry("rewards", 3, np.nan), "Row 3 of rewards is NaN"),
        (set_entry("observations", 4, 1e300), "Row 4 of observations is NaN or infinite"),
        (set_entry("actions", 5, 9), r"Row 5 of actions is outside Discrete"),
        (set_entry("actions", 5, 0.5), r"Row 5 of actions is outside Discrete"),
        (set_entry("terminations", 2, 0.5), "Row 2 of terminations is neither"),
        (lambda data: replace(data, truncations=None), r"next_observations\[13\] differs"),
        (lambda data: replace(data, actions=data.actions[1:]), r"actions has the shape \(19,\)"),
        (lambda data: replace(data, observations=data.observations[:, 1:]), r"need \(20, 3\)"),
        (lambda data: replace(data, observations={"state": data.observations}), "observation space is Box"),
        (lambda data: replace(data, rewards=["1"] * 20), "rewards must hold numbers"),
        (lambda data: select_rows(data, slice(0)), "no transitions"),
    ],
)
def test_fault_is_named_and_changes_nothing(modify_data, message):
    model = make_small_model(SteinPPO, make_test_vec_env(action_space=ACTION_SPACES["discrete"])).learn(32)
    previous_rows = repr(model.replay_buffer.copy_transitions())
    with pytest.raises(ValueError, match=message):
        model.add_logged_data(modify_data(record_data(RandomObservationEnv(None, ACTION_SPACES["discrete"]), 20)))
    assert repr(model.replay_buffer.copy_transitions()) == previous_rows
    assert "cv/logged_variance_ratio" not in model.learn(32).logger.name_to_value


def test_masks_are_required_and_memory_is_rejected():
    data = record_data(CueEnv(), 20)
    model = make_model(MaskableSteinPPO, make_test_vec_env(CueEnv))
    with pytest.raises(ValueError, match="needs the action_masks"):
        model.add_logged_data(data)
    masks = np.arange(3) != (data.actions[:, None] + 1) % 3
    with pytest.raises(ValueError, match="excludes the action that was taken"):
        model.add_logged_data(replace(data, action_masks=~masks))
    model.add_logged_data(replace(data, action_masks=masks))
    assert model.replay_buffer.copy_transitions().inputs.action_masks.tolist() == masks.tolist()

    single_steps = replace(data, action_masks=masks, terminations=np.zeros(20), truncations=np.ones(20))
    model = make_model(MaskableSteinPPO, make_test_vec_env(CueEnv))
    with pytest.raises(ValueError, match="needs next_action_masks"):
        model.add_logged_data(single_steps)
    model.add_logged_data(replace(single_steps, next_action_masks=~masks))
    rows = model.replay_buffer.copy_transitions()
    assert rows.is_transition.tolist() == [True, False] * 20
    assert rows.inputs.action_masks[1::2].tolist() == (~masks).tolist()
    with pytest.raises(ValueError, match="no recurrent or privileged state"):
        make_model(RecurrentSteinPPO, make_test_vec_env(CueEnv)).add_logged_data(data)


@pytest.mark.parametrize("reward_sign", [1, -1])
def test_only_mislabelled_data_is_discarded(reward_sign):
    action_space = make_box(-2, 2, (2,))
    data = record_data(TargetActionEnv(action_space, reward_scale=reward_sign), 4000)
    env = make_test_vec_env(TargetActionEnv, 32, action_space=action_space)
    options = {
        "replay_size": 30_000,
        "critic_updates_per_step": 1 / 16,
        "critic_arch": [32, 32],
        "critic_batch_size": 64,
    }
    model = make_small_model(SteinPPO, env, gamma=0.0, learning_rate=0.0, n_epochs=1, **options)
    model.add_logged_data(data, pretraining_steps=500)
    with warnings.catch_warnings(record=True, action="always") as records:
        model.learn(12 * 1024)
    is_discarded = reward_sign < 0
    assert ["was discarded" in str(record.message) for record in records] == [True] * is_discarded
    assert model.replay_buffer.copy_transitions().is_transition.sum() == 12 * 1024 + 4000 * (not is_discarded)


def test_untested_data_is_not_saved_and_survives_set_parameters():
    model = make_small_model(SteinPPO, make_test_vec_env()).learn(32)
    model.save("before")
    row_count = len(model.replay_buffer)
    model.add_logged_data(record_data(RandomObservationEnv(), 50), pretraining_steps=64)
    with pytest.warns(UserWarning, match="add it again after loading"):
        model.save("model")
    model.save_replay_buffer("replay")
    loaded = SteinPPO.load("model", make_test_vec_env(), device="cpu")
    loaded.load_replay_buffer("replay")
    assert len(loaded.replay_buffer) == row_count
    assert loaded.learn(32).critic.trainer.update_count == 8

    model.set_parameters("before")
    assert "cv/logged_variance_ratio" in model.learn(32).logger.name_to_value
    assert model._critic_trial.candidate.trainer.update_count >= 64


def test_rare_goal_rewards_of_a_small_dataset_are_not_outliers():
    data = record_data(RandomObservationEnv(length=50), 250)
    model = make_small_model(SteinPPO, make_test_vec_env())
    model.add_logged_data(replace(data, rewards=np.where(data.terminations | data.truncations, 100, -0.1)))
    assert model.replay_buffer.recurring_reward_magnitude == 100


def test_table_columns_are_accepted():
    data = record_data(StepCounterEnv(), 17)
    table = pd.DataFrame({name: list(column) for name, column in vars(data).items() if column is not None})
    assert_step_counter_rows(load_rows(LoggedData(**table)), 17)


REWARD_FAULTS = {
    "negated": np.negative,
    "shifted": lambda rewards: rewards + 5,
    "scaled": lambda rewards: rewards * 0.1,
    "shuffled": np.random.default_rng(0).permutation,
}


@pytest.mark.parametrize(
    "env_id, fault", [("Acrobot-v1", "negated"), *(("Pendulum-v1", fault) for fault in REWARD_FAULTS)]
)
def test_wrong_rewards_leave_the_run_equal_to_one_without_data(env_id, fault):
    data = record_data(gym.make(env_id), 3000)
    create_model = partial(SteinPPO, "MlpPolicy", env_id, seed=0, n_epochs=1, critic_updates_per_step=1 / 64)
    expected_weights = get_weights(create_model().learn(2048))
    model = create_model()
    model.add_logged_data(replace(data, rewards=REWARD_FAULTS[fault](data.rewards)), pretraining_steps=0)
    with pytest.warns(UserWarning, match="rewards differ from those of training"):
        model.learn(2048)
    th.testing.assert_close(get_weights(model), expected_weights, rtol=0, atol=0)


@pytest.mark.parametrize("noise_std", [0, 3])
def test_rounded_or_noisy_rewards_are_not_wrong(noise_std):
    def create_env():
        rng = np.random.default_rng(0)
        return gym.wrappers.TransformReward(
            gym.make("Acrobot-v1"), lambda reward: reward / 3 + noise_std * rng.normal()
        )

    data = record_data(create_env(), 3000)
    model = SteinPPO("MlpPolicy", create_env(), seed=0, n_epochs=1, critic_updates_per_step=1 / 64)
    model.add_logged_data(replace(data, rewards=data.rewards.round(3)), pretraining_steps=0)
    assert not model.learn(2048)._critic_trial.has_wrong_rewards


@pytest.mark.parametrize("seed", range(4))
def test_noisy_rewards_at_equal_states_are_not_wrong(seed):
    data = record_data(NoisyRewardEnv(ACTION_SPACES["discrete"]), 1000)
    env = make_test_vec_env(NoisyRewardEnv, 32, action_space=ACTION_SPACES["discrete"])
    model = SteinPPO("MlpPolicy", env, seed=seed, n_epochs=1, critic_updates_per_step=1 / 256)
    model.add_logged_data(data, pretraining_steps=0)
    (check,) = model.learn(1024)._critic_trial.reward_checks
    assert check.better_count > 40
    assert check.worse_count < 2 * check.better_count


def test_equal_states_get_different_neighbors():
    references = th.stack([th.zeros(200), th.arange(200.0)], 1)  # one state with many rewards
    _, errors = _predict_rewards(th.zeros(50, 2), references)
    assert len(errors.unique()) > 10


def test_detected_change_does_not_delete_data_during_the_trial():
    env = make_test_vec_env(NoisyRewardEnv, 32, action_space=ACTION_SPACES["discrete"])
    model = SteinPPO("MlpPolicy", env, seed=0, n_epochs=1, critic_updates_per_step=1 / 256)
    model.add_logged_data(record_data(NoisyRewardEnv(ACTION_SPACES["discrete"]), 500), pretraining_steps=0)
    model.learn(2048)
    for each in env.envs:
        each.unwrapped.reward_noise = 1000.0
    trial = model._critic_trial
    model.learn(2048, reset_num_timesteps=False)
    assert trial.control.replay_buffer.copy_transitions().is_transition.sum() <= 2048
    assert trial.candidate.replay_buffer.copy_transitions().is_transition.sum() > 4500
