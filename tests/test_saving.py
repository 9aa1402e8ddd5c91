"""Saving, loading and resuming models and replay buffers."""

import io
import json
import os
import subprocess
import sys
import zipfile
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch as th
from sb3_contrib import TRPO, RecurrentPPO
from stable_baselines3 import PPO, SAC

import sb3_cv
from sb3_cv import QPropPG, SteinPPO, SteinTRPO, VanillaPG
from sb3_cv.batches import PolicyInput, map_tensors
from sb3_cv.files import replace_atomically
from sb3_cv.serialization.model_state import serialize_critic

from envs import (
    ACTION_SPACES,
    CLASSES,
    CRITIC_CLASSES,
    OBSERVATION_SPACES,
    PARENT_CLASSES,
    StepCounterEnv,
    TargetActionEnv,
    get_weights,
    make_small_model,
    make_test_vec_env,
    predict_action,
)

FIXTURE_DIRECTORY = Path(__file__).parent / "fixtures"


def assert_same_critic_state(first_model, second_model):
    first_state = serialize_critic(first_model.critic)
    second_state = serialize_critic(second_model.critic)
    # assert_close supports only tensors and numbers, so compare the other entries separately.
    assert first_state.pop("rng") == second_state.pop("rng")
    # The learning rate is set before each use.
    first_group, second_group = (state["optimizer"].pop("param_groups")[0] for state in (first_state, second_state))
    assert first_group | {"lr": None} == second_group | {"lr": None}
    th.testing.assert_close(first_state, second_state, rtol=0, atol=0)


@pytest.mark.parametrize("cls", CRITIC_CLASSES)
def test_loaded_model_trains_identically_to_original(cls):
    original_model = make_small_model(cls, make_test_vec_env(), trace_lambda=0.6).learn(96)
    original_model.save("model")
    original_model.save_replay_buffer("replay")
    loaded_model = cls.load("model", make_test_vec_env())
    loaded_model.load_replay_buffer("replay")
    assert_same_critic_state(original_model, loaded_model)

    for model in (original_model, loaded_model):
        model.set_env(make_test_vec_env())
        model.set_random_seed(5)
        model.learn(64, reset_num_timesteps=False)
    assert (get_weights(original_model) == get_weights(loaded_model)).all()
    assert loaded_model.trained_steps == 160
    assert loaded_model.trace_lambda == 0.6


def train_in_loop_and_in_single_call(make_model, call_count, timesteps_per_call):
    """Return one model trained by ``call_count`` calls of ``learn``, and one trained as long by a single call."""
    # The constructor seeds the global generators, so each model trains before the next is constructed.
    loop_model = make_model()
    for _ in range(call_count):
        loop_model.learn(timesteps_per_call, reset_num_timesteps=False)
    single_call_model = make_model()
    single_call_model.learn(call_count * timesteps_per_call)
    return loop_model, single_call_model


@pytest.mark.parametrize("cls", CRITIC_CLASSES)
def test_learn_loop_equals_single_call_without_critic(cls):
    def make_model():
        env = make_test_vec_env(n_envs=2)
        return make_small_model(cls, env, control_variate=None, stabilize=True, decay_steps=100)

    loop_model, single_call_model = train_in_loop_and_in_single_call(make_model, call_count=3, timesteps_per_call=128)
    np.testing.assert_array_equal(get_weights(loop_model), get_weights(single_call_model))
    assert (get_weights(loop_model) != get_weights(make_model())).any()


def count_transitions_by_step_index(model, episode_length=7):
    """Count the replayed transitions of ``StepCounterEnv`` by their step index since the environment was created."""
    transitions = model.replay_buffer.copy_transitions()
    episodes, times = transitions.inputs.observations[transitions.is_transition].int().T
    step_indices = (episodes - 1) * episode_length + times
    return Counter(step_indices.tolist())


@pytest.mark.parametrize("cls", CRITIC_CLASSES)
@pytest.mark.parametrize("n_envs", [1, 3])
def test_resumed_learn_excludes_first_transition_of_each_env_from_replay_buffer(cls, n_envs):
    """Other code may step the environments between two calls, so a resumed call's first observation may be stale."""

    def make_model():
        return make_small_model(cls, make_test_vec_env(StepCounterEnv, n_envs), n_steps=20)

    # Each call collects two rollouts, so the resumed calls start at the step indices 40 and 80.
    loop_model, single_call_model = train_in_loop_and_in_single_call(
        make_model, call_count=3, timesteps_per_call=40 * n_envs
    )
    expected_counts = dict.fromkeys(range(120), n_envs)
    assert count_transitions_by_step_index(single_call_model) == expected_counts
    del expected_counts[40]
    del expected_counts[80]
    assert count_transitions_by_step_index(loop_model) == expected_counts


def test_learn_loop_with_critic_converges_with_same_learning_rate_as_single_call():
    def make_model():
        env = make_test_vec_env(TargetActionEnv, length=5)
        return SteinPPO("MlpPolicy", env, n_steps=256, seed=0, decay_steps=500)

    loop_model, single_call_model = train_in_loop_and_in_single_call(make_model, call_count=6, timesteps_per_call=256)
    loop_rate = loop_model.logger.name_to_value["train/learning_rate"]
    single_call_rate = single_call_model.logger.name_to_value["train/learning_rate"]
    assert loop_rate == single_call_rate < loop_model.learning_rate
    for model in (loop_model, single_call_model):
        assert predict_action(model) == pytest.approx([0.5, 0.5], abs=0.15)


@pytest.mark.parametrize("cls", CLASSES)
def test_model_files_are_interchangeable_with_parent(cls):
    parent_class = PARENT_CLASSES[cls]
    parent_model = parent_class("MlpPolicy", make_test_vec_env(), n_steps=128, seed=0).learn(128)
    parent_model.save("parent")
    model = cls.load("parent", make_test_vec_env())
    assert (get_weights(model) == get_weights(parent_model)).all()
    assert model.n_steps == 128

    model.learn(256, reset_num_timesteps=False).save("subclass")
    reloaded_parent_model = parent_class.load("subclass", make_test_vec_env())
    assert (get_weights(reloaded_parent_model) == get_weights(model)).all()

    reloaded_parent_model.learn(128).save("retrained_parent")
    if cls in CRITIC_CLASSES:
        # The parent does not train the critic, so its file must not restore the stale critic.
        assert model.critic.trainer.update_count > 0
        assert cls.load("retrained_parent").critic.trainer.update_count == 0


def compute_mean_episode_return(model):
    return np.mean([episode_info["r"] for episode_info in model.ep_info_buffer])


def test_resuming_ppo_model_does_not_degrade_return():
    parent_model = PPO(
        "MlpPolicy",
        make_test_vec_env(TargetActionEnv, 4, length=5),
        n_steps=64,
        learning_rate=1e-3,
        policy_kwargs={"log_std_init": -1.5},
        seed=0,
    )
    parent_model.learn(6000).save("parent")
    minimum_return = 1.3 * compute_mean_episode_return(parent_model)  # returns are negative
    assert minimum_return > -1.5  # the untrained policy's return is about -3

    model = SteinPPO.load("parent", make_test_vec_env(TargetActionEnv, 4, length=5))
    for _ in range(6):
        model.learn(256)
        assert compute_mean_episode_return(model) > minimum_return


LOAD_WITHOUT_SB3_CV_SCRIPT = """
import sys
import warnings

sys.modules["sb3_cv"] = None  # makes every import of sb3_cv raise ModuleNotFoundError

import numpy as np
from sb3_contrib import TRPO
from stable_baselines3 import A2C, PPO

warnings.simplefilter("error")
for name, parent_class in {"SteinPPO": PPO, "SteinTRPO": TRPO, "QPropPG": A2C, "VanillaPG": A2C}.items():
    action, _ = parent_class.load(name).predict(np.ones(3), deterministic=True)
    assert (action == np.load(name + ".npy")).all()
"""


def test_parent_loads_model_file_without_sb3_cv_installed():
    for cls in CLASSES:
        model = make_small_model(cls, make_test_vec_env()).learn(32)
        model.save(cls.__name__)
        np.save(cls.__name__, predict_action(model, observation_size=3))
    subprocess.run([sys.executable, "-c", LOAD_WITHOUT_SB3_CV_SCRIPT], check=True)


@pytest.mark.parametrize(
    "saving_class, loading_class",
    [
        (TRPO, SteinPPO),
        (PPO, SteinTRPO),
        (SteinTRPO, SteinPPO),
        (QPropPG, VanillaPG),
        (PPO, QPropPG),
        (RecurrentPPO, SteinPPO),
        (SAC, SteinPPO),
    ],
)
def test_load_rejects_file_of_incompatible_algorithm(saving_class, loading_class):
    policy_name = "MlpLstmPolicy" if saving_class is RecurrentPPO else "MlpPolicy"
    saving_class(policy_name, make_test_vec_env()).save("other")
    algorithm_name = "an off-policy algorithm" if saving_class is SAC else saving_class.__name__
    expected_message = f"other was saved by {algorithm_name}, which {loading_class.__name__} cannot load"
    with pytest.raises(ValueError, match=expected_message):
        loading_class.load("other")


@pytest.mark.parametrize("cls", CLASSES)
def test_load_accepts_different_n_envs_and_n_steps(cls):
    numpy_scalar_kwargs = {"n_steps": np.int64(32), "learning_rate": np.float32(1e-3), "gamma": np.float64(0.9)}
    model = make_small_model(cls, make_test_vec_env(), **numpy_scalar_kwargs).learn(32)
    model_file = io.BytesIO()
    model.save(model_file)
    loaded_model = cls.load(model_file, make_test_vec_env(n_envs=3), n_steps=16)
    assert loaded_model.learn(48).num_timesteps == 48
    with pytest.raises(ValueError, match="n_steps=0"):
        cls.load(model_file, n_steps=0)


def test_load_overrides_saved_options():
    make_small_model(SteinPPO, make_test_vec_env()).learn(64).save("model")
    assert SteinPPO.load("model", control_variate=None).critic is None
    assert SteinPPO.load("model", custom_objects={"trace_lambda": 0.5})._resolve_config()["trace_lambda"] == 0.5
    with pytest.raises(ValueError, match="The critic in model does not fit"):
        SteinPPO.load("model", critic_arch=[5])


def test_replay_buffer_loads_into_any_model_with_same_spaces():
    dict_space = OBSERVATION_SPACES["dict"]
    source_model = make_small_model(SteinPPO, make_test_vec_env(observation_space=dict_space)).learn(64)
    replay_file = io.BytesIO()
    source_model.save_replay_buffer(replay_file)
    target_model = make_small_model(QPropPG, make_test_vec_env(n_envs=3, observation_space=dict_space), replay_size=20)
    target_model.load_replay_buffer(replay_file)

    def assert_newest_rows_equal(source_column, target_column):
        np.testing.assert_array_equal(source_column[-20:], target_column)

    map_tensors(
        assert_newest_rows_equal,
        source_model.replay_buffer.copy_transitions(),
        target_model.replay_buffer.copy_transitions(),
    )
    target_model.learn(96)

    box_observation_model = make_small_model(SteinPPO, make_test_vec_env())
    with pytest.raises(ValueError, match="holds rows shaped"):
        box_observation_model.load_replay_buffer(replay_file)


def test_empty_replay_buffer_can_be_saved_and_loaded():
    model = make_small_model(SteinPPO, make_test_vec_env())
    model.save_replay_buffer("empty")
    model.learn(32)
    model.load_replay_buffer("empty")
    assert len(model.replay_buffer) == 0
    model.learn(32)
    assert len(model.replay_buffer) > 0


@pytest.mark.parametrize("method_name, file_name", [("save", "file.zip"), ("save_replay_buffer", "file.pkl")])
def test_interrupted_save_preserves_previous_file(method_name, file_name, monkeypatch, tmp_path):
    model = make_small_model(SteinPPO, make_test_vec_env()).learn(32)
    save_file = getattr(model, method_name)
    save_file("file")
    previous_content = (tmp_path / file_name).read_bytes()

    def interrupt_fsync(file_descriptor):
        # A SIGKILL at this point would also leave the previous file intact.
        assert (tmp_path / file_name).read_bytes() == previous_content
        raise KeyboardInterrupt

    monkeypatch.setattr(os, "fsync", interrupt_fsync)
    model.learn(32)
    with pytest.raises(KeyboardInterrupt):
        save_file("file")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [previous_content]


def replace_zip_member(zip_content, member_name, member_content):
    output_file = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(zip_content)) as source, zipfile.ZipFile(output_file, "w") as target:
        for name in source.namelist():
            target.writestr(name, member_content if name == member_name else source.read(name))
    return output_file.getvalue()


def serialize_with_numpy(value):
    output_file = io.BytesIO()
    np.save(output_file, value)
    return output_file.getvalue()


def serialize_with_torch(value):
    output_file = io.BytesIO()
    th.save(value, output_file)
    return output_file.getvalue()


class PicklePayload:
    """Creates the directory ``executed`` when it is unpickled."""

    def __reduce__(self):
        return os.mkdir, ("executed",)


def invert_bytes(content):
    inverted_bytes = bytes(byte ^ 255 for byte in content[700:720])
    return content[:700] + inverted_bytes + content[720:]


CORRUPTIONS = {
    "truncated": lambda content: content[: len(content) // 2],
    "inverted_bytes": invert_bytes,
    "empty": lambda content: b"",
    "plain_text": lambda content: b"not a model",
}


@pytest.mark.parametrize("fault", [*CORRUPTIONS, "newer_format", "pickle_payload"])
def test_invalid_file_error_names_the_file_and_preserves_model(fault, tmp_path):
    model = make_small_model(SteinPPO, make_test_vec_env()).learn(64)
    model.save("invalid")
    model.save_replay_buffer("invalid")
    newer_header = json.dumps({"format_version": 99, "algorithm": "SteinPPO"})
    member_replacements = {
        ("newer_format", "invalid.zip"): ("sb3_cv/header.json", newer_header),
        ("newer_format", "invalid.pkl"): ("format_version.npy", serialize_with_numpy(99)),
        ("pickle_payload", "invalid.zip"): ("sb3_cv/state.bin", serialize_with_torch(PicklePayload())),
        ("pickle_payload", "invalid.pkl"): ("reward.npy", serialize_with_numpy(np.array([PicklePayload()]))),
    }
    previous_replay_buffer = model.replay_buffer
    previous_weights = get_weights(model)

    for file_name, load_file in (("invalid.zip", SteinPPO.load), ("invalid.pkl", model.load_replay_buffer)):
        path = tmp_path / file_name
        if fault in CORRUPTIONS:
            invalid_content = CORRUPTIONS[fault](path.read_bytes())
        else:
            invalid_content = replace_zip_member(path.read_bytes(), *member_replacements[fault, file_name])
        path.write_bytes(invalid_content)
        expected_reason = "(has format 99.*upgrade)" if fault == "newer_format" else "is damaged"
        with pytest.raises(ValueError, match=f"{file_name} {expected_reason}"):
            load_file(file_name)

    assert model.replay_buffer is previous_replay_buffer
    assert (get_weights(model) == previous_weights).all()
    assert not (tmp_path / "executed").exists()
    model.learn(32)


@pytest.mark.parametrize("baseline, attribute_name", [("time", "history"), ("horizon", "normal_equations")])
def test_baseline_state_is_saved(baseline, attribute_name):
    model = make_small_model(VanillaPG, make_test_vec_env(), baseline=baseline, n_episodes=2).learn(50)
    model.save("model")
    loaded_model = VanillaPG.load("model")
    saved_state = vars(getattr(model._return_estimator, f"{baseline}_baseline"))
    loaded_state = vars(getattr(loaded_model._return_estimator, f"{baseline}_baseline"))
    assert saved_state[attribute_name].any()
    th.testing.assert_close(loaded_state, saved_state)


def assert_equal_or_zero_padded(saved_tensor, loaded_tensor):
    """Assert that ``loaded_tensor`` is ``saved_tensor``, optionally with one zero appended along the last axis."""
    if not th.equal(saved_tensor, loaded_tensor):
        assert th.equal(saved_tensor, loaded_tensor[..., :-1])
        assert not loaded_tensor[..., -1].any()


@pytest.mark.parametrize("algorithm_name", ["SteinPPO", "SteinTRPO", "QPropPG"])
def test_format_1_migration_preserves_critic_and_optimizer_state(algorithm_name):
    path = FIXTURE_DIRECTORY / f"format_1/{algorithm_name}.zip"
    with zipfile.ZipFile(path) as archive:
        saved_state = th.load(io.BytesIO(archive.read("sb3_cv/state.bin")))["control"]
    critic = getattr(sb3_cv, algorithm_name).load(path).critic
    loaded_tensors = serialize_critic(critic)["critic"]

    for key, saved_tensor in saved_state["critic"].items():
        is_popart_moment = key.startswith("target_")  # stored in float64, and always applied in float32
        assert_equal_or_zero_padded(saved_tensor.float() if is_popart_moment else saved_tensor, loaded_tensors[key])
    for parameter_index, parameter in enumerate(critic.trainer.parameters):
        saved_moments = saved_state["optimizer"]["state"][parameter_index]
        loaded_moments = critic.trainer.optimizer.state[parameter]
        for key in ("exp_avg", "exp_avg_sq"):
            assert loaded_moments[key].shape == parameter.shape
            assert_equal_or_zero_padded(saved_moments[key], loaded_moments[key])


def make_fixture_env(algorithm_name):
    action_type = "multidiscrete" if algorithm_name == "SteinTRPO" else "box"
    return make_test_vec_env(action_space=ACTION_SPACES[action_type])


@pytest.mark.parametrize(
    "path", sorted(FIXTURE_DIRECTORY.glob("format_*/*.zip")), ids=lambda path: f"{path.parent.name}/{path.stem}"
)
def test_every_file_format_loads_and_resumes(path):
    """Never regenerate these fixtures. Add a directory for each new format version."""
    algorithm_name = path.stem
    expected = json.loads(path.with_suffix(".json").read_text())
    model = getattr(sb3_cv, algorithm_name).load(path, make_fixture_env(algorithm_name))
    assert predict_action(model, observation_size=3) == pytest.approx(expected["action"], abs=1e-5)
    assert model.trained_steps == expected["trained_steps"]
    if model.critic is not None:
        network = model.critic.network
        model.load_replay_buffer(path.with_suffix(".pkl"))
        assert model.replay_buffer.copy_transitions().rewards.numpy().sum() == pytest.approx(expected["reward_sum"])
        actions = th.full((1, 1, expected["action_size"]), 0.5)
        features = network.compute_features(PolicyInput(observations=th.ones(1, 3)), policy_features=th.ones(1, 3))
        q_value = network.compute_q_values(features, actions)
        assert q_value.item() == pytest.approx(expected["q"], rel=1e-4)
        assert model.critic.trainer.update_count == expected["n_updates"]
    model.learn(32, reset_num_timesteps=False)


def test_saved_keys_match_the_documented_formats():
    """The reference runs pin the keys of the model's state. These are the attributes and the replay arrays."""
    model = make_small_model(SteinPPO, make_test_vec_env(), trust_region="kl_penalty", target_kl=1e3).learn(32)
    model.save("model")
    with (
        zipfile.ZipFile("model.zip") as archive,
        zipfile.ZipFile(FIXTURE_DIRECTORY / "format_5/SteinPPO.zip") as fixture,
    ):
        assert archive.namelist() == fixture.namelist()
        # The fixture has no KL penalty.
        expected_keys = json.loads(fixture.read("data")).keys() | {"kl_weight"}
        assert json.loads(archive.read("data")).keys() == expected_keys
    model.save_replay_buffer("replay")
    with np.load("replay.pkl") as arrays, np.load(FIXTURE_DIRECTORY / "format_2/SteinPPO.pkl") as fixture_arrays:
        assert {key: arrays[key].dtype for key in arrays} == {key: fixture_arrays[key].dtype for key in fixture_arrays}


@pytest.mark.parametrize(
    "initial_form, name, value",
    [
        ("mlp", "critic_arch", [8]),
        ("mlp", "control_variate", "quadratic"),
        ("mlp", "replay_size", 50),
        ("mlp", "replay_bytes", 10**6),
        (None, "control_variate", "mlp"),
    ],
)
def test_assignment_that_needs_a_new_critic_is_rejected(initial_form, name, value):
    model = make_small_model(SteinPPO, make_test_vec_env(), control_variate=initial_form)
    previous_value = getattr(model, name)
    with pytest.raises(ValueError, match=f"{name}=.* cannot be assigned after construction"):
        setattr(model, name, value)
    model.learn(32).save("model")
    assert getattr(SteinPPO.load("model"), name) == previous_value


def test_compatible_assignments_take_effect_in_the_next_update():
    model = make_small_model(SteinPPO, make_test_vec_env()).learn(32)
    model.critic_arch = (16,)
    model.control_variate = "linear"
    assert model.learn(32).last_correction.gradients.std_gradient is None
    model.control_variate = None
    assert model.learn(32).last_correction is None


@pytest.mark.parametrize("source_type", ["dictionary", "saved dictionary", "file"])
def test_set_parameters_loads_the_critic(source_type):
    source_model = make_small_model(SteinPPO, make_test_vec_env()).learn(96)
    source_model.save("model")
    th.save(source_model.get_parameters(), "parameters")
    sources = {"dictionary": source_model.get_parameters(), "saved dictionary": th.load("parameters"), "file": "model"}
    model = make_small_model(SteinPPO, make_test_vec_env(), seed=1)
    model.set_parameters(sources[source_type])
    loaded_model = SteinPPO.load("model", make_test_vec_env())
    assert_same_critic_state(model, loaded_model)
    assert model.trained_steps == 0  # as in SB3, no counter is loaded
    model.learn(256)
    assert_same_critic_state(source_model, loaded_model)


def test_parameters_load_into_the_parent_and_into_a_model_with_another_critic():
    source_model = make_small_model(SteinPPO, make_test_vec_env(), critic_arch=[4], seed=1)
    parent_model = PPO("MlpPolicy", make_test_vec_env())
    parent_model.set_parameters(source_model.get_parameters())
    np.testing.assert_array_equal(get_weights(parent_model), get_weights(source_model))
    model = make_small_model(SteinPPO, make_test_vec_env())
    with pytest.warns(UserWarning, match="only the policy was loaded"):
        model.set_parameters(source_model.get_parameters())
    np.testing.assert_array_equal(get_weights(model), get_weights(source_model))


def test_set_parameters_loads_the_baseline():
    source_model = make_small_model(VanillaPG, make_test_vec_env(), baseline="time").learn(32)
    source_model.save("model")
    model = make_small_model(VanillaPG, make_test_vec_env(), baseline="time")
    model.set_parameters("model")
    assert model._return_estimator.time_baseline.history.equal(source_model._return_estimator.time_baseline.history)


def test_replay_buffer_methods_only_warn_without_a_critic(tmp_path):
    model = make_small_model(VanillaPG, make_test_vec_env())
    with pytest.warns(UserWarning, match="no replay buffer was saved"):
        model.save_replay_buffer("replay")
    assert not list(tmp_path.iterdir())


def test_file_that_is_no_zip_has_sb3s_message(tmp_path):
    (tmp_path / "text.zip").write_text("text")
    with pytest.raises(ValueError, match="wasn't a zip-file"):
        SteinPPO.load("text")


def test_save_deletes_the_temporary_file_of_a_killed_writer_only(tmp_path):
    script = "import os, pathlib, sb3_cv.files\nwith sb3_cv.files.replace_atomically(pathlib.Path('old')): os._exit(0)"
    subprocess.run([sys.executable, "-c", script], check=True)
    assert len(list(tmp_path.iterdir())) == 1
    with replace_atomically(tmp_path / "concurrent"):
        make_small_model(SteinPPO, make_test_vec_env()).save("model")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["concurrent", "model.zip"]


@pytest.mark.parametrize("version", [1, 2])
def test_format_3_migration_preserves_the_explained_variance(version):
    path = FIXTURE_DIRECTORY / f"format_{version}/SteinPPO.zip"
    with zipfile.ZipFile(path) as archive:
        sums = th.load(io.BytesIO(archive.read("sb3_cv/state.bin")))["control"]["explained"]
    regression = SteinPPO.load(path).critic.monitor.explained_variance
    assert regression.slope == pytest.approx(sums["covariance"] / sums["variance"])
    assert 2 * regression.variance - regression.covariance == pytest.approx(regression.window_size)


def test_format_3_image_model_keeps_its_own_extractor(monkeypatch):
    env = make_test_vec_env(observation_space=OBSERVATION_SPACES["image"])
    model = make_small_model(SteinPPO, env, critic_features="own").learn(32)
    with monkeypatch.context() as patch:
        patch.setattr("sb3_cv.serialization.model_file.FORMAT_VERSION", 3)
        model.save("model", exclude=["critic_features", "log_barrier", "has_default_batch_size"])
    loaded = SteinPPO.load("model", device="cpu")
    assert (loaded.critic_features, loaded.log_barrier) == ("own", 0)
    th.testing.assert_close(loaded.critic.network.state_dict(), model.critic.network.state_dict())
