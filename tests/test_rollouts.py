"""Rollout collection: the values that callbacks receive, and the transitions that the replay buffer stores."""

from unittest.mock import patch

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import PPO
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnvWrapper, VecFrameStack, VecMonitor, VecNormalize

from sb3_cv import SteinPPO, VanillaPG
from sb3_cv.batches import map_tensors
from sb3_cv.policies.factory import create_policy_adapter
from sb3_cv.policies.numpy_sampler import NumpySampler
from sb3_cv.rollout.builder import build_trajectories
from sb3_cv.rollout.env_step import create_step_function
from sb3_cv.rollout.normalization import NormalizationHistory

from custom_components import FunctionCallback
from envs import (
    ACTION_SPACES,
    CLASSES,
    CRITIC_CLASSES,
    OBSERVATION_SPACES,
    RandomObservationEnv,
    StepCounterEnv,
    TargetActionEnv,
    get_policy_name,
    get_weights,
    make_box,
    make_small_model,
    make_test_vec_env,
    predict_action,
)


@pytest.mark.parametrize("action_space", ACTION_SPACES.values(), ids=ACTION_SPACES)
def test_callback_locals_match_sb3(action_space):
    local_names = [
        "obs_tensor",
        "actions",
        "values",
        "log_probs",
        "clipped_actions",
        "new_obs",
        "rewards",
        "dones",
        "n_steps",
    ]

    def collect_callback_locals(cls, **kwargs):
        """Return one {name: (type, value)} snapshot for each invocation of the callback."""
        snapshots = []

        def record_locals(callback):
            variables = callback.locals
            assert variables["self"] is callback.model
            assert len(variables["infos"]) == 2
            assert variables["rollout_buffer"].pos == variables["n_steps"]
            snapshot = {name: (type(variables[name]), np.asarray(variables[name]).copy()) for name in local_names}
            snapshots.append(snapshot)

        env = make_test_vec_env(n_envs=2, action_space=action_space)
        model = cls("MlpPolicy", env, n_steps=32, seed=0, **kwargs)
        model.learn(64, FunctionCallback(on_step=record_locals, on_rollout_end=record_locals))
        return snapshots

    actual_snapshots = collect_callback_locals(SteinPPO, stabilize=False)
    expected_snapshots = collect_callback_locals(PPO)
    assert len(actual_snapshots) == len(expected_snapshots) == 33
    for actual_snapshot, expected_snapshot in zip(actual_snapshots, expected_snapshots, strict=True):
        for name in local_names:
            actual_type, actual_value = actual_snapshot[name]
            expected_type, expected_value = expected_snapshot[name]
            assert actual_type is expected_type, name
            np.testing.assert_allclose(actual_value, expected_value, atol=1e-5, err_msg=name, strict=True)


def assert_valid_transitions(transitions, episode_length=7, tolerance=0.0):
    """Assert that each transition of ``StepCounterEnv`` has the correct reward and is followed by its next state.

    Return the indices of the rows at which a transition starts.
    """
    transitions = map_tensors(np.asarray, transitions)
    row_indices = np.flatnonzero(transitions.is_transition)
    episodes, times = transitions.inputs.observations[:, [-2, -1]].T
    start_episodes = episodes[row_indices].round()
    start_times = times[row_indices].round()

    expected_terminated = (start_times == episode_length - 1) & (start_episodes % 2 == 1)
    assert (transitions.terminated[row_indices] == expected_terminated).all()
    assert expected_terminated.any()

    nonterminal_indices = row_indices[~expected_terminated]
    np.testing.assert_allclose(episodes[nonterminal_indices + 1], episodes[nonterminal_indices], atol=tolerance)
    np.testing.assert_allclose(times[nonterminal_indices + 1], times[nonterminal_indices] + 1, atol=tolerance)
    np.testing.assert_allclose(transitions.rewards[row_indices], 100 * start_episodes + start_times + 1, atol=1e-3)
    np.testing.assert_allclose(transitions.reward_offsets, 0, atol=1e-2)
    return row_indices


WRAPPERS = {
    "unwrapped": lambda env: env,
    "normalize": VecNormalize,
    "monitor_outside_normalize": lambda env: VecMonitor(VecNormalize(env, norm_reward=False)),
    "frame_stack_inside_normalize": lambda env: VecNormalize(VecFrameStack(env, 2)),
    "frame_stack_outside_normalize": lambda env: VecFrameStack(VecNormalize(env), 2),
}


@pytest.mark.filterwarnings("ignore:The environment is already wrapped")
@pytest.mark.parametrize("wrapper_name", WRAPPERS)
@pytest.mark.parametrize("n_envs", [1, 3])
def test_replay_buffer_stores_unnormalized_transitions(wrapper_name, n_envs):
    env = WRAPPERS[wrapper_name](make_test_vec_env(StepCounterEnv, n_envs))
    model = make_small_model(SteinPPO, env, n_steps=20).learn(100 * n_envs)
    transitions = model.replay_buffer.copy_transitions()
    row_indices = assert_valid_transitions(transitions, tolerance=1e-3)
    assert len(row_indices) == 100 * n_envs
    assert (transitions.inputs.observations[:, -1].round() == 7).any()  # the final observations of truncated episodes


def test_replayed_transitions_are_normalized_with_current_statistics():
    observation_space = spaces.Dict(
        scaled=make_box(10, 20, (2,)), unscaled=make_box(10, 20, (2,)), flag=spaces.Discrete(3)
    )
    env = VecNormalize(
        make_test_vec_env(observation_space=observation_space, reward_scale=50),
        norm_obs_keys=["scaled"],
        clip_obs=1.5,
        clip_reward=0.5,
    )
    model = make_small_model(SteinPPO, env).learn(128)
    transitions = model.replay_buffer.copy_transitions()
    assert transitions.inputs.observations["unscaled"].min() >= 10
    assert transitions.inputs.observations["scaled"].min() >= 10 - 1e-3

    normalizer = NormalizationHistory(env).create_normalizer(transitions.inputs.observations)
    normalized_transitions = normalizer.normalize_transitions(transitions)
    for key, expected in env.normalize_obs(map_tensors(np.asarray, transitions.inputs.observations)).items():
        np.testing.assert_allclose(normalized_transitions.inputs.observations[key], expected, atol=1e-5)

    normalized_rewards = normalized_transitions.rewards / normalizer.reward_scale
    np.testing.assert_allclose(normalized_rewards, env.normalize_reward(transitions.rewards.numpy()), atol=1e-5)
    assert normalized_rewards.abs().max() == pytest.approx(0.5)


def stop_training_mid_rollout(model):
    stop_callback = FunctionCallback(on_step=lambda callback: callback.n_calls < 5)
    model.learn(100, stop_callback, reset_num_timesteps=False)


INTERRUPTIONS = {
    "callback_stop": stop_training_mid_rollout,
    "evaluation": lambda model: evaluate_policy(model, model.get_env(), 1),
    "reset": lambda model: model.learn(1),
    "set_env": lambda model: model.set_env(make_test_vec_env(StepCounterEnv)),
}


@pytest.mark.parametrize("interruption_name", INTERRUPTIONS)
def test_transitions_are_valid_after_interruption(interruption_name):
    model = make_small_model(SteinPPO, make_test_vec_env(StepCounterEnv)).learn(32)
    INTERRUPTIONS[interruption_name](model)
    model.learn(32, reset_num_timesteps=False)
    row_indices = assert_valid_transitions(model.replay_buffer.copy_transitions())
    assert len(row_indices) >= 63


def test_segments_have_no_transition_across_write_position():
    model = make_small_model(SteinPPO, make_test_vec_env(StepCounterEnv, 2), replay_size=90).learn(320)
    replay_buffer = model.replay_buffer
    assert len(replay_buffer) == 90 < model.num_timesteps

    segment_length = 32
    segment_count = 200
    rng = np.random.default_rng(0)
    time_major, is_transition = replay_buffer.sample_segments(rng, segment_length, segment_count, 50, 64)
    np.testing.assert_array_equal(is_transition, time_major.is_transition)
    # [time * segment, ...] -> [segment, time, ...]
    segment_major = map_tensors(lambda column: column.unflatten(0, (segment_length, -1)).swapaxes(0, 1), time_major)
    segment_major.is_transition[:, -1] = False  # the next state of the last row is outside the segment
    assert_valid_transitions(map_tensors(lambda column: column.flatten(0, 1), segment_major))


class VecDropTerminalObservation(VecEnvWrapper):
    def reset(self):
        return self.venv.reset()

    def step_wait(self):
        observations, rewards, dones, infos = self.venv.step_wait()
        infos = [{key: value for key, value in info.items() if key != "terminal_observation"} for info in infos]
        return observations, rewards, dones, infos


def test_truncation_without_terminal_observation_is_excluded_from_transitions():
    env = VecDropTerminalObservation(make_test_vec_env(StepCounterEnv))
    model = make_small_model(SteinPPO, env).learn(64)
    row_indices = assert_valid_transitions(model.replay_buffer.copy_transitions())
    assert len(row_indices) == 64 - 4


def modify_step_rewards(callback):
    callback.locals["rewards"] += 3 * callback.locals["clipped_actions"].sum(-1)


def modify_buffer_advantages(callback):
    buffer = callback.model.rollout_buffer
    buffer.advantages += 3 * buffer.actions.sum(-1)


def modify_buffer_rewards(callback):
    buffer = callback.model.rollout_buffer
    buffer.rewards += 3 * buffer.actions.sum(-1)
    buffer.compute_returns_and_advantage(callback.locals["values"], callback.locals["dones"])


@pytest.mark.parametrize("cls", CLASSES)
@pytest.mark.parametrize(
    "callback_kwargs, expected_sign",
    [
        pytest.param({}, -1, id="unmodified"),
        pytest.param({"on_step": modify_step_rewards}, 1, id="step_rewards"),
        pytest.param({"on_rollout_end": modify_buffer_advantages}, 1, id="buffer_advantages"),
        pytest.param({"on_rollout_end": modify_buffer_rewards}, 1, id="buffer_rewards"),
    ],
)
def test_update_uses_rewards_and_advantages_modified_by_callback(cls, callback_kwargs, expected_sign):
    env = VecNormalize(make_test_vec_env(TargetActionEnv, 4, target=-0.5), norm_obs=False)
    estimator_options = {"critic_weight": 1.0} if cls in CRITIC_CLASSES else {"baseline": "time"}
    model = make_small_model(cls, env, gamma=0.5, learning_rate=3e-3, **estimator_options)
    model.learn(1500, FunctionCallback(**callback_kwargs))
    assert (expected_sign * predict_action(model) > 0.1).all()


@pytest.mark.filterwarnings("ignore:.*did not sample the actions")
def test_sampler_uses_weights_modified_during_rollout():
    def check_outputs_and_modify_weights(callback):
        policy = callback.model.policy
        variables = callback.locals
        values, log_probs, _ = policy.evaluate_actions(variables["obs_tensor"], th.as_tensor(variables["actions"]))
        th.testing.assert_close(variables["values"], values, atol=1e-4, rtol=1e-4)
        th.testing.assert_close(variables["log_probs"], log_probs, atol=1e-4, rtol=1e-4)
        if callback.n_calls % 2:
            policy.load_from_vector(policy.parameters_to_vector() + 0.01)  # replaces the parameters' storage
        else:
            policy.log_std.data -= 0.1  # modifies the storage in place

    model = make_small_model(SteinPPO, make_test_vec_env())
    assert isinstance(create_policy_adapter(model.policy).create_sampler(1), NumpySampler)
    model.learn(32, FunctionCallback(on_step=check_outputs_and_modify_weights))


class VariableLengthEnv(StepCounterEnv):
    """Each episode has 1 or 12 steps, with equal probability."""

    def reset(self, **kwargs):
        observation, info = super().reset(**kwargs)
        self.length = int(self.np_random.choice([1, 12]))
        return observation, info


@pytest.mark.parametrize("n_envs, n_episodes", [(1, 1), (1, 5), (3, 1), (3, 7)])
def test_n_episodes_collects_complete_episodes_without_length_bias(n_envs, n_episodes):
    env = make_test_vec_env(VariableLengthEnv, n_envs)
    model = make_small_model(VanillaPG, env, n_episodes=n_episodes, n_steps=4, returns="total", baseline="time")
    episode_lengths = []
    while len(episode_lengths) < 200:
        _, callback = model._setup_learn(1, reset_num_timesteps=False)
        model.collect_rollouts(env, callback, model.rollout_buffer, model.n_steps)
        rollout = build_trajectories(model._collection_metadata, "cpu")
        model.train()
        loss_mask = rollout.loss_mask
        times = rollout.episode_steps[loss_mask]
        observations = th.as_tensor(model.rollout_buffer.observations)[loss_mask]
        assert (times == 0).sum() == n_episodes
        assert (observations[:, 1] == times).all()
        # The rewards contain no bootstrap value.
        th.testing.assert_close(rollout.rewards[loss_mask], 100 * observations[:, 0] + times + 1)
        is_last_step = ~rollout.continues[loss_mask]
        episode_lengths.extend((times[is_last_step] + 1).tolist())

    assert set(episode_lengths) == {1, 12}
    standard_error = 5.5 / np.sqrt(len(episode_lengths))
    assert abs(np.mean(episode_lengths) - 6.5) < 4 * standard_error


class EarlyTerminationEnv(RandomObservationEnv):
    """The reward is 1 per step. Action 0 terminates the episode, which is otherwise truncated after three steps.

    If action 1 has probability p, the expected return is J = 1 + γp + γ²p².
    """

    def step(self, action):
        self.time += 1
        return np.zeros(3, np.float32), 1.0, action == 0, self.time == 3, {}


def test_reinforce_on_complete_episodes_matches_exact_gradient():
    gamma = 0.5
    env = make_test_vec_env(
        EarlyTerminationEnv, 3, action_space=spaces.Discrete(2), observation_space=make_box(0, 0, (3,))
    )
    model = make_small_model(
        VanillaPG,
        env,
        n_episodes=2,
        baseline="time",
        discount_weighting=True,
        gamma=gamma,
        learning_rate=0.0,
        max_grad_norm=float("inf"),
        policy_kwargs={"optimizer_class": th.optim.SGD, "net_arch": []},
    )
    gradients = []
    model.policy.action_net.bias.register_hook(lambda loss_gradient: gradients.append(-loss_gradient[1].item()))
    model.learn(9000)

    # dJ/dlogit = dJ/dp · p(1 - p)
    probability = 0.5
    exact_gradient = (gamma + 2 * gamma**2 * probability) * probability * (1 - probability)
    standard_error = np.std(gradients) / np.sqrt(len(gradients))
    assert abs(np.mean(gradients) - exact_gradient) < 4 * standard_error < 0.2 * exact_gradient


@pytest.mark.parametrize("cls", CLASSES)
def test_seed_determines_trained_weights(cls):
    def train_and_get_weights(seed):
        model = make_small_model(cls, VecNormalize(make_test_vec_env(n_envs=2)), seed=seed)
        return get_weights(model.learn(256))

    reference_weights = train_and_get_weights(seed=1)
    assert (train_and_get_weights(seed=1) == reference_weights).all()
    assert (train_and_get_weights(seed=2) != reference_weights).any()


@pytest.mark.parametrize("n_envs, dtype", [(1, np.float32), (1, np.float64), (5, np.float32)])
def test_optimized_step_equals_vec_normalize_step(n_envs, dtype):
    observation_space = make_box(-3, 9, (2, 2), dtype)

    def make_normalized_env():
        env = make_test_vec_env(RandomObservationEnv, n_envs, observation_space=observation_space, reward_scale=30.0)
        return VecNormalize(env, clip_obs=1.5, clip_reward=0.8, gamma=0.9)

    def get_outputs_and_state(env, step_result):
        observations, rewards, dones, infos = step_result
        terminal_observations = [info.get("terminal_observation", 0) for info in infos]
        statistics = [*vars(env.obs_rms).values(), *vars(env.ret_rms).values()]
        cached_values = [env.returns, env.old_obs, env.old_reward]
        return [observations, rewards, dones, *terminal_observations, *statistics, *cached_values]

    optimized_env = make_normalized_env()
    reference_env = make_normalized_env()
    optimized_step = create_step_function(optimized_env)
    assert optimized_step != optimized_env.step
    np.testing.assert_equal(optimized_env.reset(), reference_env.reset())

    rng = np.random.default_rng(0)
    for step_index in range(60):
        is_training = not 30 < step_index < 40
        optimized_env.training = is_training
        reference_env.training = is_training
        actions = rng.uniform(-1, 1, (n_envs, 2)).astype(np.float32)
        actual_values = get_outputs_and_state(optimized_env, optimized_step(actions))
        expected_values = get_outputs_and_state(reference_env, reference_env.step(actions))
        for actual, expected in zip(actual_values, expected_values, strict=True):
            np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=1e-6, strict=True)


class MutableInfoEnv(RandomObservationEnv):
    """Reuses one ``info`` dictionary. At every third step it contains a list that later steps also mutate."""

    def __init__(self):
        super().__init__()
        self.info = {}
        self.times = []

    def step(self, action):
        observation, reward, terminated, truncated, _ = super().step(action)
        self.times.append(self.time)
        self.info.clear()
        self.info["time"] = np.float64(self.time)
        if self.time % 3 == 0:
            self.info["times"] = self.times
        return observation, reward, terminated, truncated, self.info


def test_optimized_step_equals_dummy_vec_env_step():
    optimized_env = DummyVecEnv([MutableInfoEnv] * 3)
    reference_env = DummyVecEnv([MutableInfoEnv] * 3)
    for env in (optimized_env, reference_env):
        env.seed(0)
        env.reset()
    optimized_step = create_step_function(optimized_env)
    assert optimized_step != optimized_env.step

    action_sequence = np.random.default_rng(0).uniform(-1, 1, (30, 3, 2)).astype(np.float32)  # [time, env, action]
    actual_results = [optimized_step(actions) for actions in action_sequence]
    expected_results = [reference_env.step(actions) for actions in action_sequence]
    np.testing.assert_equal(actual_results, expected_results)


@pytest.mark.parametrize("observation_type", OBSERVATION_SPACES)
def test_batched_bootstraps_equal_sb3s(observation_type):
    def collect_rewards(cls):
        env = make_test_vec_env(n_envs=3, length=3, observation_space=OBSERVATION_SPACES[observation_type])
        policy_kwargs = {"log_std_init": 0}
        model = cls(
            get_policy_name(env.observation_space),
            env,
            n_steps=8,
            batch_size=8,
            gamma=0.9,
            seed=0,
            policy_kwargs=policy_kwargs,
        )
        _, callback = model._setup_learn(1)
        model.collect_rollouts(model.env, callback, model.rollout_buffer, 8)
        return model.rollout_buffer.rewards

    np.testing.assert_allclose(collect_rewards(SteinPPO), collect_rewards(PPO), atol=1e-5)


def test_refresh_size_is_bounded_by_the_replayed_rows():
    model = make_small_model(SteinPPO, make_test_vec_env(length=1000), critic_batch_size=256)
    with patch.object(model.replay_buffer, "sample_segments", wraps=model.replay_buffer.sample_segments) as method:
        model.learn(32)
    _, segment_length, segment_count, *_ = method.call_args.args
    assert segment_length * segment_count == 128  # the default is 4,096
