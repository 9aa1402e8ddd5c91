"""``MaskableSteinPPO`` and ``RecurrentSteinPPO``."""

import inspect
import json
import warnings
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from sb3_contrib import MaskablePPO, RecurrentPPO
from sb3_contrib.common.maskable.buffers import MaskableRolloutBuffer
from sb3_contrib.common.maskable.callbacks import MaskableEvalCallback
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from sb3_cv import MaskableSteinPPO, RecurrentSteinPPO, SteinPPO
from sb3_cv.batches import select_rows
from sb3_cv.critic.targets import SEGMENT_LENGTH, evaluate_policy_on_segments
from sb3_cv.diagnostics import GradientNoiseCallback
from sb3_cv.policies.factory import create_policy_adapter
from sb3_cv.policies.masks import mask_logits

from envs import (
    ACTION_SPACES,
    RandomObservationEnv,
    StepCounterEnv,
    get_weights,
    make_box,
    make_small_model,
    make_test_vec_env,
)
from hidden_state import CueEnv, RandomMaskEnv, make_model
from parents import assert_same_training

PAIRS = [(MaskableSteinPPO, MaskablePPO), (RecurrentSteinPPO, RecurrentPPO)]
CLASSES = [MaskableSteinPPO, RecurrentSteinPPO]
DISCRETE_TYPES = ["discrete", "multidiscrete", "multibinary"]
DICT_SPACE = spaces.Dict(vector=make_box(-5, 5, (2,)), flag=spaces.Discrete(2))

pytestmark = pytest.mark.filterwarnings("error:.*no control variate")


class CustomMaskablePolicy(MaskableActorCriticPolicy):
    pass


class CustomRecurrentPolicy(RecurrentActorCriticPolicy):
    pass


class CustomMaskableBuffer(MaskableRolloutBuffer):
    pass


def make_masked_env(action_type="discrete", **kwargs):
    return make_test_vec_env(RandomMaskEnv, 2, action_space=ACTION_SPACES[action_type], **kwargs)


def assert_equals_parent(cls, parent_class, make_env, **kwargs):
    parent_model = make_model(parent_class, make_env(), **kwargs)
    initial_weights = get_weights(parent_model)
    parent_model.learn(144)
    model = make_model(cls, make_env(), control_variate=None, **kwargs).learn(144)
    assert_same_training(model, parent_model, initial_weights)


@pytest.mark.parametrize("action_type", DISCRETE_TYPES)
@pytest.mark.parametrize(
    "observation_space, kwargs",
    [
        (None, {"ent_coef": 0.01}),
        (DICT_SPACE, {"batch_size": None}),
        (None, {"policy": CustomMaskablePolicy, "rollout_buffer_class": CustomMaskableBuffer}),
    ],
)
def test_masked_update_equals_the_parents(action_type, observation_space, kwargs):
    def make_env():
        return make_masked_env(action_type, observation_space=observation_space)

    assert_equals_parent(MaskableSteinPPO, MaskablePPO, make_env, **kwargs)


@pytest.mark.parametrize(
    "action_type, observation_space, kwargs",
    [
        ("box", None, {"ent_coef": 0.01}),
        ("box", None, {"use_sde": True, "batch_size": None}),
        ("discrete", DICT_SPACE, {"policy_kwargs": {"n_lstm_layers": 2}}),
        ("multidiscrete", None, {"policy_kwargs": {"shared_lstm": True, "enable_critic_lstm": False}}),
        ("box", None, {"policy_kwargs": {"enable_critic_lstm": False}, "clip_range_vf": 0.1}),
        ("discrete", None, {"policy": CustomRecurrentPolicy}),
    ],
)
def test_recurrent_update_equals_the_parents(action_type, observation_space, kwargs):
    def make_env():
        return make_test_vec_env(n_envs=2, action_space=ACTION_SPACES[action_type], observation_space=observation_space)

    assert_equals_parent(RecurrentSteinPPO, RecurrentPPO, make_env, **kwargs)


@pytest.mark.parametrize("cls, parent_class", PAIRS)
def test_arguments_are_the_parents(cls, parent_class):
    for name in ("__init__", "learn", "predict", "collect_rollouts"):
        expected_names = list(inspect.signature(getattr(parent_class, name)).parameters)
        assert list(inspect.signature(getattr(cls, name)).parameters)[: len(expected_names)] == expected_names


@pytest.mark.parametrize("cls", CLASSES)
@pytest.mark.parametrize("action_type", DISCRETE_TYPES)
@pytest.mark.parametrize("is_custom", [False, True])
def test_masked_actions_are_never_taken_and_have_no_weight(cls, action_type, is_custom):
    policy = (CustomMaskablePolicy if cls is MaskableSteinPPO else CustomRecurrentPolicy) if is_custom else None
    model = make_model(cls, VecNormalize(make_masked_env(action_type)), policy, critic_weight=1.0)
    evaluation = MaskableEvalCallback(VecNormalize(make_masked_env(action_type)), n_eval_episodes=2, eval_freq=30)
    model.learn(144, [evaluation, GradientNoiseCallback(2)])
    assert evaluation.last_mean_reward > -np.inf
    assert model.logger.name_to_value["cv/gae_variance"] >= 0
    masks = th.as_tensor(model.rollout_buffer.action_masks).bool()
    masks = masks if masks.dim() == 2 else masks.transpose(0, 1).flatten(0, 1)
    probabilities = model.last_correction.gradients.old_distribution.mean
    assert th.equal(probabilities > 0, masks)
    stored_masks = model.replay_buffer.copy_transitions().inputs.action_masks
    assert ((~stored_masks).sum(1) == (~masks[0]).sum()).all()  # also at the final states


def test_masks_hold_for_extreme_logits_and_empty_components():
    logits = th.tensor([[-1e12, 1e12, -2e12], [1.0, 2.0, 3.0]])
    masks = th.tensor([[True, False, True], [False, False, False]])
    th.testing.assert_close(mask_logits(logits, masks).softmax(1), th.tensor([[1, 0, 0], [1 / 3] * 3]))


def test_truncation_under_masks_bootstraps_from_the_value_function():
    model = make_model(MaskableSteinPPO, make_masked_env(reward_scale=0.0), learning_rate=0.0)
    with th.no_grad():
        model.policy.value_net.weight.zero_()
        model.policy.value_net.bias.fill_(2.0)
    rows = model.learn(48).replay_buffer.copy_transitions()
    # In each environment, the second of three complete episodes is truncated.
    assert rows.total_rewards[rows.terminated].tolist() == pytest.approx([0, 0.9 * 2, 0] * 2)


@pytest.mark.parametrize("cls", CLASSES)
def test_use_masking_false_ignores_the_masks(cls):
    with pytest.raises(AssertionError, match="a masked action was taken"):
        make_model(cls, make_masked_env()).learn(48, use_masking=False)


@pytest.mark.parametrize("cls", CLASSES)
def test_mask_of_the_wrong_size_is_named(cls):
    env = make_masked_env()
    env.envs[0].action_masks = env.envs[1].action_masks = lambda: [True] * 7
    with pytest.raises(ValueError, match=r"action_masks\(\) returned the shape \(7,\)"):
        make_model(cls, env).learn(48)


def test_other_classes_name_the_class_for_masks_and_memory():
    model = make_small_model(SteinPPO, make_test_vec_env(CueEnv))
    with warnings.catch_warnings(record=True, action="always") as records:
        model.learn(32).learn(32)
    assert ["use MaskableSteinPPO" in str(record.message) for record in records] == [True]
    for policy, name in ((CustomMaskablePolicy, "MaskableSteinPPO"), (CustomRecurrentPolicy, "RecurrentSteinPPO")):
        with pytest.raises(ValueError, match=f"use {name}"):
            SteinPPO(policy, make_test_vec_env(CueEnv))


@pytest.mark.parametrize("cls, parent_class", PAIRS)
@pytest.mark.parametrize("is_custom", [False, True])
def test_zips_go_both_ways_and_replay_survives(cls, parent_class, is_custom):
    policy = (CustomMaskablePolicy if cls is MaskableSteinPPO else CustomRecurrentPolicy) if is_custom else None
    model = make_model(cls, make_test_vec_env(CueEnv, 2), policy, privileged_info={"cue": 1}).learn(96)
    model.save("model")
    model.save_replay_buffer("replay")
    loaded = cls.load("model", make_test_vec_env(CueEnv, 3), device="cpu")
    loaded.load_replay_buffer("replay")
    th.testing.assert_close(loaded.critic.network.state_dict(), model.critic.network.state_dict())
    expected_rows, rows = (repr(each.replay_buffer.copy_transitions()) for each in (model, loaded))
    assert rows == expected_rows
    loaded.learn(72, reset_num_timesteps=False)

    parent_model = parent_class.load("model", make_test_vec_env(CueEnv), device="cpu")
    np.testing.assert_array_equal(get_weights(parent_model), get_weights(model))
    parent_model.save("parent")
    assert cls.load("parent", make_test_vec_env(CueEnv), device="cpu").learn(48).last_correction is not None
    with pytest.raises(ValueError, match=f"saved by {parent_class.__name__}"):
        SteinPPO.load("parent")


@pytest.mark.parametrize("make_env", [make_masked_env, partial(make_test_vec_env, n_envs=2)])
def test_replayed_segments_reproduce_the_collected_distributions(make_env):
    """The weights do not change, so unrolling from any stored state must give the stored log-probabilities."""
    model = make_model(RecurrentSteinPPO, make_env(), learning_rate=0.0, policy_kwargs={"ortho_init": False})
    segments, _ = model.learn(144).replay_buffer.sample_segments(np.random.default_rng(0), SEGMENT_LENGTH, 9, 0, 1)
    memory = segments.inputs.memory
    previous_rows = slice(-9)
    is_continued = (segments.is_transition & ~segments.terminated)[previous_rows]
    memory.actor_states[9:][is_continued] = th.nan  # these must be computed, not read
    adapter = create_policy_adapter(model.policy)
    distribution, _ = evaluate_policy_on_segments(adapter, segments, keeps_features=False)
    th.testing.assert_close(
        distribution.compute_log_probs(adapter.encode_actions(segments.actions)), segments.log_probs
    )


@pytest.mark.parametrize("cls, burn_in_length", [(MaskableSteinPPO, 0), (RecurrentSteinPPO, 8)])
def test_only_recurrent_segments_have_a_burn_in(cls, burn_in_length, monkeypatch):
    """Each segment starts at the oldest row, and all of its rows but the last could be targets."""
    model = make_model(cls, make_masked_env(length=100), n_steps=48, critic_batch_size=2)

    def select_first_segment(*_):
        return select_rows(model.replay_buffer.storage, slice(SEGMENT_LENGTH)), np.ones(SEGMENT_LENGTH, bool)

    monkeypatch.setattr(model.replay_buffer, "sample_segments", select_first_segment)
    with patch.object(model.critic.network, "adapt_to_targets", wraps=model.critic.network.adapt_to_targets) as method:
        model.learn(96)
    assert len(method.call_args.args[0]) == SEGMENT_LENGTH - 1 - burn_in_length


def test_history_continues_across_rollouts_and_into_final_states():
    model = make_model(RecurrentSteinPPO, make_test_vec_env(StepCounterEnv, 2), n_steps=5, batch_size=10).learn(40)
    rows = model.replay_buffer.copy_transitions()
    observations = rows.inputs.observations  # (episode, time)
    history = rows.inputs.history.unflatten(1, (8, -1))
    times = observations[:, 1]
    assert (times == 7).any()
    th.testing.assert_close(history[:, 0, :2], observations)
    th.testing.assert_close(history[:, 1:5, 1], (times[:, None] > th.arange(4)).float())
    th.testing.assert_close(history[:, 5, 1], times - 7 * (1 - (7 / 8) ** times))
    th.testing.assert_close(history[:, 7, :2], observations * th.tensor([1, 0]))
    is_continued = (rows.is_transition & ~rows.terminated)[:-1]
    th.testing.assert_close(history[1:, 0, 2:][is_continued], rows.actions[:-1][is_continued])
    assert not history[times == 0, 0, 2:].any()


@pytest.mark.parametrize("cls", CLASSES)
def test_fixtures_with_all_optional_state_load_and_resume(cls):
    """Model format 4 with a user's critic, and replay format 2. Never regenerate these fixtures."""
    path = Path(__file__).parent / "fixtures/format_4/extra_inputs" / cls.__name__
    model = cls.load(path.with_suffix(".zip"), make_test_vec_env(CueEnv), device="cpu")
    model.load_replay_buffer(path.with_suffix(".pkl"))
    rows = model.replay_buffer.copy_transitions()
    network = model.critic.network
    actions = create_policy_adapter(model.policy).encode_actions(rows.actions)
    q_values = network.compute_q_values(network.compute_features(rows.inputs), actions[None])[0]
    distribution = create_policy_adapter(model.policy).compute_detached_distribution(rows.inputs, rows.actions)
    actual = {"q": q_values.tolist(), "entropy": distribution.compute_entropy().tolist()}
    for name, expected_values in json.loads(path.with_suffix(".json").read_text()).items():
        assert actual[name] == pytest.approx(expected_values, abs=1e-4)
    assert model.learn(24, reset_num_timesteps=False).last_correction is not None


def test_recurrent_model_never_drops_masks_silently():
    make_model(RecurrentSteinPPO, make_masked_env()).learn(48).save("model")
    with pytest.warns(UserWarning, match="predict got none"):
        RecurrentSteinPPO.load("model").predict(np.zeros(3))
    factories = [
        partial(env_class, None, ACTION_SPACES["discrete"]) for env_class in (RandomMaskEnv, RandomObservationEnv)
    ]
    with pytest.raises(AttributeError, match="action_masks"):
        make_model(RecurrentSteinPPO, DummyVecEnv(factories)).learn(48)


class ReshapingExtractor(BaseFeaturesExtractor):
    def __init__(self, observation_space):
        super().__init__(observation_space, 1)

    def forward(self, observations):
        return observations.reshape(-1, 1)


@pytest.mark.parametrize("cls", [SteinPPO, RecurrentSteinPPO])
@pytest.mark.parametrize("space", [spaces.Box(-1, 1, ()), spaces.Box(0, 999, (1,), np.uint16)])
def test_scalar_and_unsigned_observations_get_a_correction(cls, space):
    policy = "MlpPolicy" if cls is SteinPPO else "MlpLstmPolicy"
    env = make_test_vec_env(n_envs=2, observation_space=space)
    policy_kwargs = {"features_extractor_class": ReshapingExtractor}
    model = cls(policy, env, n_steps=16, n_epochs=1, policy_kwargs=policy_kwargs).learn(64)
    assert model.last_correction.phi.isfinite().all()
