"""Our configs and search spaces, and the Zoo's own configs on our algorithms."""

import json
import pickle
import zipfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import optuna
import pytest
import rl_zoo3
from rl_zoo3.hyperparams_opt import HYPERPARAMS_CONVERTER, HYPERPARAMS_SAMPLER

from sb3_cv import SteinPPO
from sb3_cv.cli import main
from sb3_cv.experiments import Variant
from sb3_cv.yaml_loader import read_yaml
from sb3_cv.zoo import register
from sb3_cv.zoo.manager import ALGORITHM_CLASSES, SHARED_CONFIG_PATH, build_zoo_model, read_entry
from sb3_cv.zoo.samplers import PARENT_SAMPLERS

from envs import make_test_vec_env
from hidden_state import CueEnv

pytestmark = pytest.mark.filterwarnings("ignore:You have specified a mini-batch size")
ZOO_CONFIGS = Path(rl_zoo3.__file__).parent / "hyperparams"
CRITIC_SEARCH_SPACE = {"trace_lambda", "critic_lambda", "critic_learning_rate", "critic_updates_per_step", "std_floor"}


def test_shared_config_covers_the_task_families():
    families = ("classic_control", "box2d", "mujoco")
    latest = {
        spec.name: spec
        for spec in gym.registry.values()
        if any(f"gymnasium.envs.{f}" in str(spec.entry_point) for f in families)
    }
    expected = {spec.id for spec in latest.values()} | {
        f"{name}-v4" for name, spec in latest.items() if spec.version == 5
    }
    assert expected | {"default", "atari"} == read_yaml(SHARED_CONFIG_PATH).keys()


@pytest.mark.parametrize("algorithm", sorted(ALGORITHM_CLASSES.keys() - {"maskable_stein_ppo"}))
@pytest.mark.parametrize("task", ["MountainCarContinuous-v0", "Swimmer-v5", "FrozenLake-v1"])
def test_bundled_entries_train(algorithm, task):
    model, _ = build_zoo_model(
        ALGORITHM_CLASSES[algorithm], task, read_entry(algorithm, task, None), {"n_steps": 32}, 0
    )
    assert model.learn(32).get_vec_normalize_env().norm_obs == (task != "FrozenLake-v1")


@pytest.mark.parametrize(
    "algorithm, parent", [("stein_ppo", "ppo"), ("stein_trpo", "trpo"), ("qprop", "a2c"), ("vanilla_pg", "a2c")]
)
@pytest.mark.parametrize("task", ["CartPole-v1", "MountainCarContinuous-v0", "Hopper-v4"])
def test_the_parents_configs_work_unchanged(algorithm, parent, task):
    entry = read_entry(algorithm, task, str(ZOO_CONFIGS / f"{parent}.yml"))
    model, _ = build_zoo_model(ALGORITHM_CLASSES[algorithm], task, entry, {"n_steps": 16}, 0)
    assert model.learn(16).n_envs == entry.get("n_envs", 1)
    assert all(getattr(model, key) == entry[key] for key in ("gamma", "gae_lambda", "use_sde") if key in entry)


@pytest.mark.parametrize("algorithm", ALGORITHM_CLASSES)
def test_a_stored_trial_gives_the_sampled_settings(algorithm):
    register()
    trial = optuna.create_study(sampler=optuna.samplers.RandomSampler(0)).ask()
    sampled = HYPERPARAMS_SAMPLER[algorithm](trial, 2, 1, {})
    assert HYPERPARAMS_CONVERTER[algorithm](trial.params) == sampled
    assert ("trace_lambda" in sampled) == (algorithm != "vanilla_pg")
    policy = "MlpLstmPolicy" if algorithm == "recurrent_stein_ppo" else "MlpPolicy"
    env = make_test_vec_env(CueEnv) if algorithm == "maskable_stein_ppo" else make_test_vec_env()
    ALGORITHM_CLASSES[algorithm](policy, env, **sampled | {"n_steps": 32}).learn(32)


@pytest.mark.parametrize("algorithm", ["maskable_stein_ppo", "recurrent_stein_ppo"])
def test_commands_pass_the_action_masks(algorithm, capsys):
    """The environment asserts that no masked action is taken."""
    run = f"--algo {algorithm} --env hidden_state:DiscreteMaskEnv"
    main(f"train {run} -n 64 --eval-freq 32 --eval-episodes 1 -params n_steps:32".split())
    assert "Eval num_timesteps" in capsys.readouterr().out
    main(f"enjoy {run} -n 30".split())
    assert "Mean reward" in capsys.readouterr().out


def test_config_with_bom_crlf_and_exponents_is_parsed():
    lines = [
        "default:",
        "  policy: MlpPolicy",
        "  n_timesteps: 1e2",
        "  n_steps: 64",
        "  gamma: 9e-1",
        "  learning_rate: 3e-4",
        "  critic_learning_rate: lin_1e-3",
        "  replay_size: 1e4",
    ]
    Path("mine.yml").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    assert main(["train", "--algo", "stein_ppo", "--env", "CartPole-v1", "-conf", "mine.yml", "--eval-freq", "-1"]) == 0
    path = "logs/stein_ppo/CartPole-v1_1/CartPole-v1.zip"
    model = ALGORITHM_CLASSES["stein_ppo"].load(path)
    assert (model.gamma, model.lr_schedule(1), model.critic_learning_rate(0.5)) == (0.9, 3e-4, 5e-4)
    with zipfile.ZipFile(path) as archive:
        assert json.loads(archive.read("data"))["replay_size"] == 10_000


@pytest.mark.parametrize(
    "options, unused_options",
    [
        ("control_variate:'linear' eta:'conservative'", {"trace_lambda"}),
        ("critic_objective:'fitq'", {"trace_lambda", "critic_lambda"}),
        ("critic_objective:'minvar'", {"trace_lambda", "critic_lambda"}),
        ("trace_lambda:None", {"trace_lambda"}),
        ("control_variate:None", CRITIC_SEARCH_SPACE),
    ],
)
def test_optimize_searches_the_options_of_the_configured_estimator(options, unused_options, monkeypatch):
    normalizer_gammas = []
    learn = SteinPPO.learn

    def record_gamma(model, *args, **kwargs):
        learn(model, *args, **kwargs)
        normalizer_gammas.append(model.get_vec_normalize_env().gamma)

    monkeypatch.setattr(SteinPPO, "learn", record_gamma)
    monkeypatch.setitem(PARENT_SAMPLERS, "stein_ppo", lambda *_: {"n_steps": 32, "gamma": 0.9})
    command = (
        "train --algo stein_ppo --env Pendulum-v1 --env-kwargs max_episode_steps:8 -n 32 --eval-episodes 1 -optimize"
    )
    command += f" --n-trials 1 --no-optim-plots --storage study.log --study-name test -params {options}"
    assert main(command.split()) == 0
    storage = optuna.storages.JournalStorage(optuna.storages.journal.JournalFileBackend("study.log"))
    (trial,) = optuna.load_study(study_name="test", storage=storage).trials
    assert trial.state.name == "COMPLETE"
    assert trial.params.keys() == CRITIC_SEARCH_SPACE - unused_options
    assert normalizer_gammas == [0.9]


def test_train_normalizes_rewards_with_the_models_gamma():
    assert main("train --algo qprop --env CartPole-v1 -n 32 --eval-freq -1".split()) == 0
    normalizer = pickle.loads(Path("logs/qprop/CartPole-v1_1/CartPole-v1/vecnormalize.pkl").read_bytes())
    assert normalizer.gamma == 0.995


@pytest.mark.parametrize("setting, expected", [({}, True), ({"stabilize": False}, False)])
def test_control_keeps_the_stabilizer_setting_of_its_config(setting, expected):
    variant = Variant("stein_ppo_no_critic", zoo={"policy": "MlpPolicy"} | setting).resolve_for_task("Pendulum-v1")
    assert (variant.algorithm, variant.kwargs) == ("stein_ppo", {"control_variate": None, "stabilize": expected})


@pytest.mark.parametrize("env_kwargs, expected_length", [("{}", 20), ("{max_episode_steps: 30}", 30)])
def test_evaluation_has_a_step_limit_and_the_configs_env_kwargs(env_kwargs, expected_length, monkeypatch):
    monkeypatch.setattr("sb3_cv.zoo.evaluation.EVALUATION_STEP_LIMIT", 20)
    Path("config.yml").write_text(f"default: {{n_timesteps: 10, env_kwargs: {env_kwargs}}}")
    command = "train --algo a2c --env CliffWalking-v1 -conf config.yml --eval-freq 10 --eval-episodes 2 --seed 0"
    assert main(command.split()) == 0
    with np.load("logs/a2c/CliffWalking-v1_1/evaluations.npz") as evaluations:
        assert evaluations["ep_lengths"].tolist() == [[expected_length] * 2]
        assert evaluations["results"].max() <= -expected_length
