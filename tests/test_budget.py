"""The critic's default budget, and the features that it reads."""

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

from sb3_cv import QPropPG, SteinPPO, SteinTRPO
from sb3_cv.critic.budget import NetworkSizes, ParentWork, resolve_budget
from sb3_cv.critic.trainer import CriticTrainer

from custom_components import LinearExtractor
from envs import ACTION_SPACES, OBSERVATION_SPACES, get_weights, make_box, make_small_model, make_test_vec_env


def get_rows_per_sample(model, explained_variance=0.6, agreement=0.5):
    """At the default validation results, the critic gets exactly its share."""
    model.critic.monitor.explained_variance.add_sums(explained_variance, 1.0, 1000)
    model.critic.monitor.agreement.add_sums(agreement, 1.0, 1000)
    config = model._resolve_config()
    return config["critic_updates_per_step"] * config["critic_batch_size"]


@pytest.mark.parametrize("cls", [SteinPPO, SteinTRPO, QPropPG])
def test_one_small_environment_gets_the_full_budget(cls):
    model = cls("MlpPolicy", make_test_vec_env())
    config = model._resolve_config()
    assert (config["critic_updates_per_step"], config["critic_batch_size"]) == (1 / 8, 256)
    assert model.replay_buffer.capacity == 200_000


def test_budget_follows_the_parents_cost_and_the_cost_per_row():
    env = make_test_vec_env(n_envs=64)
    default_rows = get_rows_per_sample(SteinPPO("MlpPolicy", env))
    assert get_rows_per_sample(SteinPPO("MlpPolicy", env, batch_size=512, n_epochs=4)) < default_rows / 4
    assert get_rows_per_sample(SteinPPO("MlpPolicy", env, critic_arch=[512, 512])) < default_rows / 4
    wide_env = make_test_vec_env(observation_space=make_box(-1, 1, (5000,)))
    assert get_rows_per_sample(SteinPPO("MlpPolicy", wide_env)) < default_rows / 4


def test_large_rollouts_get_larger_batches_and_replay():
    model = SteinPPO("MlpPolicy", make_test_vec_env(n_envs=64), n_steps=2048)
    config = model._resolve_config()
    assert config["critic_batch_size"] > 256
    assert 256 <= config["critic_updates_per_step"] * 64 * 2048 < 512
    assert model.replay_buffer.capacity == 8 * 64 * 2048


@settings(derandomize=True)
@given(
    env_count=st.integers(1, 10**5),
    n_steps=st.integers(1, 10**4),
    epoch_count=st.integers(1, 30),
    minibatch_size=st.integers(1, 10**5),
    multiplications=st.lists(st.integers(1, 10**9), min_size=3, max_size=3),
)
def test_budget_is_bounded_and_keeps_explicit_values(env_count, n_steps, epoch_count, minibatch_size, multiplications):
    work = ParentWork(
        env_count=env_count,
        rollout_size=env_count * n_steps,
        epoch_count=epoch_count,
        minibatches_per_sample=epoch_count / minibatch_size,
    )
    names = ("policy_multiplications", "critic_multiplications", "observation_size")
    sizes = NetworkSizes(**dict(zip(names, multiplications, strict=True)), epochs_per_refresh=2)
    updates_per_step, batch_size = resolve_budget("auto", "auto", work, sizes)
    assert 1 <= updates_per_step * batch_size <= 32
    assert 256 <= batch_size <= 4096
    assert resolve_budget(0.3, "auto", work, sizes) == (0.3, 256)
    assert resolve_budget(0.3, 7, work, sizes) == (0.3, 7)


def test_small_budget_refreshes_the_targets_every_rollout(monkeypatch):
    step_counts = []
    monkeypatch.setattr(CriticTrainer, "_run_gradient_steps", lambda *arguments: step_counts.append(arguments[3]))
    make_small_model(SteinPPO, make_test_vec_env(), n_steps=1024, critic_updates_per_step=1 / 128).learn(3072)
    assert step_counts == [8, 8, 8]


def make_image_model(**kwargs):
    env = make_test_vec_env(observation_space=OBSERVATION_SPACES["image"], action_space=ACTION_SPACES["discrete"])
    return make_small_model(SteinPPO, env, **kwargs)


def test_only_an_expensive_extractor_is_shared_by_default():
    assert make_image_model().critic_features == "policy"
    assert make_image_model(critic_features="own").critic.network.observation_encoder.has_learned_features
    small_extractor = {"features_extractor_class": LinearExtractor}
    assert make_small_model(SteinPPO, make_test_vec_env(), policy_kwargs=small_extractor).critic_features == "own"


def test_policy_features_cost_one_pass_per_row_and_get_no_gradient_from_the_critic():
    model = make_image_model(learning_rate=0.0, n_epochs=1, critic_updates_per_step=1, n_steps=128, batch_size=128)
    initial_weights = get_weights(model)
    row_counts = []
    model.policy.features_extractor.cnn.register_forward_hook(lambda *call: row_counts.append(len(call[2])))
    model.learn(128)
    np.testing.assert_array_equal(get_weights(model), initial_weights)
    assert model.critic.trainer.update_count == 128
    target_count = 128 * 16 // 4
    # The collection, the rollout with its final states, and the epoch take one pass each.
    assert 3 * 128 + target_count < sum(row_counts) < 3.5 * 128 + target_count


@pytest.mark.parametrize("features", ["own", "policy"])
def test_critic_features_survive_saving(features):
    model = make_image_model(critic_features=features).learn(64)
    model.save("model")
    loaded = SteinPPO.load("model", model.get_env(), device="cpu")
    assert loaded.critic_features == features
    th.testing.assert_close(loaded.critic.network.state_dict(), model.critic.network.state_dict())
    with pytest.raises(ValueError, match=r"critic_features=.* cannot be assigned"):
        loaded.critic_features = "own" if features == "policy" else "policy"


class AttentionExtractor(LinearExtractor):
    """Passes a parameter to a submodule, on which torch's counter of multiplications fails without gradients."""

    def __init__(self, observation_space):
        super().__init__(observation_space)
        self.query = th.nn.Parameter(th.ones(1, 1, 4))
        self.attention = th.nn.MultiheadAttention(4, 1, batch_first=True)

    def forward(self, observations):
        tokens = self.encoder(observations)[:, None]
        return self.attention(self.query.expand(len(tokens), -1, -1), tokens, tokens)[0][:, 0]


def test_extractor_with_attention_is_copied():
    model = make_small_model(
        SteinPPO, make_test_vec_env(), policy_kwargs={"features_extractor_class": AttentionExtractor}
    )
    assert type(model.critic.network.observation_encoder.extractor) is AttentionExtractor


def test_policy_features_are_followed_by_the_standardized_vector_parts():
    env = make_test_vec_env(observation_space=OBSERVATION_SPACES["dict"])
    model = make_small_model(SteinPPO, env, n_steps=128).learn(128)
    inputs = model.replay_buffer.copy_transitions().inputs
    vectors = model.critic.network.compute_features(inputs, th.ones(len(inputs.observations["vector"]), 5))[:, 5:]
    assert vectors.std(0).tolist() == pytest.approx([1, 1], abs=0.1)
    assert th.corrcoef(th.stack([vectors[:, 1], inputs.observations["vector"][:, 1]]))[0, 1] > 0.999


@pytest.mark.parametrize("env_count, expected_rate", [(1, 1e-3), (8, 4e-3), (128, 6e-3)])
def test_qprop_default_learning_rate_grows_with_the_environments(env_count, expected_rate):
    env = make_test_vec_env(n_envs=env_count)
    assert QPropPG("MlpPolicy", env).learning_rate == pytest.approx(expected_rate)
    assert QPropPG("MlpPolicy", env, learning_rate=1e-3).learning_rate == 1e-3


@pytest.mark.parametrize("n_epochs, expected_size", [(1, 64), (2, 128), (3, 128), (4, 256), (10, 256)])
def test_default_minibatch_shrinks_with_few_epochs(n_epochs, expected_size):
    assert SteinPPO("MlpPolicy", make_test_vec_env(), n_epochs=n_epochs).batch_size == expected_size


def get_validated_budget(explained_variance, agreement, **env_kwargs):
    model = SteinPPO("MlpPolicy", make_test_vec_env(n_envs=64, **env_kwargs), n_steps=32, batch_size=512, n_epochs=5)
    return get_rows_per_sample(model, explained_variance, agreement)


@pytest.mark.parametrize(
    "explained_variance, agreement, expected_factor", [(0.2, 0.5, 2), (-1, 0.5, 2.5), (0.95, 0.5, 0.5), (0, -0.1, 1)]
)
def test_budget_follows_the_error_on_new_data(explained_variance, agreement, expected_factor):
    factor = get_validated_budget(explained_variance, agreement) / get_validated_budget(0.6, 0.5)
    assert factor == pytest.approx(expected_factor)


def test_budget_of_discrete_actions_is_constant():
    action_space = spaces.Discrete(3)
    assert len({get_validated_budget(value, 0.5, action_space=action_space) for value in (0.0, 0.9)}) == 1
