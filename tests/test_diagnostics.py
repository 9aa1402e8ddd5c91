"""The variance study and the noise callback."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from matplotlib.colors import to_rgb
from sb3_contrib import TRPO, MaskablePPO, RecurrentPPO
from stable_baselines3 import A2C, DQN, PPO
from stable_baselines3.common.vec_env import VecNormalize

from sb3_cv import SteinPPO
from sb3_cv.diagnostics import GradientNoiseCallback, VarianceReport, measure_variance

from envs import (
    ACTION_SPACES,
    CLASSES,
    OBSERVATION_SPACES,
    RandomObservationEnv,
    TargetActionEnv,
    get_weights,
    make_small_model,
    make_test_vec_env,
)
from hidden_state import RandomMaskEnv, make_model

SMALL_SIZES = {"n_rollouts": 4, "rollout_steps": 32, "fit_steps": 200, "fit_updates": 25, "reference_rollouts": 4}
pytestmark = pytest.mark.filterwarnings("ignore:You have specified a mini-batch size")


def test_jackknife_intervals_cover_the_true_values():
    rng = np.random.default_rng(0)
    true_gradient = np.full(100, 0.1)
    biased_gradient = 0.5 * true_gradient + np.tile([0.05, -0.05], 50)  # equal parallel and orthogonal components
    expected = {"variance": 4.0, "reduction": 4.0, "snr": 0.125, "cosine": 0.5**0.5, "length": 0.5, "squared_bias": 0.5}
    covered = []
    for _ in range(60):
        gradients = {
            "first": rng.normal(true_gradient, 0.4, (60, 100)),
            "second": rng.normal(biased_gradient, 0.2, (60, 100)),
        }
        row = (
            VarianceReport(gradients, rng.normal(true_gradient, 0.5, (200, 100)), {}, 1).statistics["second"]._asdict()
        )
        covered.append([row[name].low < value < row[name].high < 1.7 * value for name, value in expected.items()])
    assert np.mean(covered, 0).min() > 0.85


@pytest.mark.parametrize("cls", [*CLASSES, PPO, A2C, TRPO])
def test_measurement_leaves_model_state_unchanged(cls):
    model = make_small_model(cls, VecNormalize(make_test_vec_env(n_envs=2))).learn(64)

    def get_state():
        env = model.get_vec_normalize_env()
        return get_weights(model), env.obs_rms.mean, env.training, th.get_rng_state().numpy(), np.random.get_state()[1]

    before = get_state()
    report = measure_variance(model, **SMALL_SIZES)
    np.testing.assert_equal(get_state(), before)
    assert len(report.statistics) == 5 and all(row.variance.value > 0 for row in report.statistics.values())
    assert not any("value" in name for name in report.shapes)
    model.learn(64, reset_num_timesteps=False)


def test_measurement_is_deterministic_on_a_separate_env():
    kwargs = {"observation_space": OBSERVATION_SPACES["multidiscrete"], "action_space": ACTION_SPACES["discrete"]}
    model = make_small_model(SteinPPO, VecNormalize(make_test_vec_env(**kwargs), norm_obs=False)).learn(64)
    first, second = (measure_variance(model, env=make_test_vec_env(n_envs=4, **kwargs), **SMALL_SIZES) for _ in "ab")
    np.testing.assert_equal(first.gradients, second.gradients)


def test_estimators_match_the_monte_carlo_reference():
    model = make_small_model(SteinPPO, make_test_vec_env(TargetActionEnv, 8), policy_kwargs={"net_arch": []}, gamma=0.0)
    estimators = {"$plain$ | _one": {"baseline": "none"}, "stein": {"critic_arch": [32], "critic_batch_size": 64}}
    report = measure_variance(model, estimators, n_rollouts=40, rollout_steps=128, fit_steps=2000, fit_updates=300)
    for row in report.statistics.values():
        assert row.cosine.value > 0.98 and row.length.value == pytest.approx(1, abs=0.15)
    assert report.statistics["stein"].reduction.low > 3
    axes = report.plot()
    axes.figure.savefig("plot.png")
    assert axes.lines[0].get_ydata()[0] > axes.lines[1].get_ydata()[0]
    assert r"\$plain\$ \| \_one" in str(report)


def test_invalid_arguments_raise_value_error():
    model = make_small_model(SteinPPO, VecNormalize(make_test_vec_env())).learn(32)
    with pytest.raises(ValueError, match="n_rollouts=1 "):
        measure_variance(model, n_rollouts=1)
    with pytest.raises(ValueError, match="without a critic, and exclude"):
        measure_variance(model, {"mixed": {"returns": "gae", "eta": "fixed"}})
    with pytest.raises(ValueError, match="DQN is not an on-policy"):
        measure_variance(DQN("MlpPolicy", "CartPole-v1", buffer_size=10))
    model.save("model")
    with pytest.raises(ValueError, match="no environment"):
        measure_variance(SteinPPO.load("model"))
    with pytest.raises(ValueError, match="trained under VecNormalize"):
        measure_variance(SteinPPO.load("model"), env=make_test_vec_env())


@pytest.mark.parametrize("cls", [*CLASSES, PPO])
def test_noise_callback_does_not_change_the_weights(cls):
    monitored, unmonitored = (
        make_small_model(cls, make_test_vec_env(n_envs=2)).learn(192, callback)
        for callback in (GradientNoiseCallback(4), None)
    )
    assert (get_weights(monitored) == get_weights(unmonitored)).all()
    assert monitored.logger.name_to_value["cv/gae_variance"] > 0


def test_noise_callback_logs_the_variance_reduction():
    model = make_small_model(
        SteinPPO, make_test_vec_env(TargetActionEnv, 8), gamma=0.0, learning_rate=1e-9, critic_updates_per_step=0.5
    )
    assert model.learn(1536, GradientNoiseCallback()).logger.name_to_value["cv/variance_reduction"] > 2


def test_report_explains_dashes_and_plots_without_a_significant_reference():
    samples = np.tile([[1.0], [-1.0]], (2, 1))
    report = VarianceReport({"first": samples, "second": 2 * samples}, samples, {}, 10)
    assert "–" in str(report) and "Increase reference_rollouts" in str(report)
    axes = report.plot()
    assert axes.get_ylabel() == "Standard error"
    assert [line.get_ydata()[0] for line in axes.lines] == pytest.approx(np.sqrt([4 / 3, 16 / 3]))


def test_report_explains_a_dash_for_an_estimator_with_zero_mean():
    samples = np.tile([[1.0], [-1.0]], (2, 1))
    assert "Increase n_rollouts" in str(VarianceReport({"noise": samples}, np.ones((1, 1)), {}, 10))
    assert "Increase" not in str(VarianceReport({"signal": samples + 10}, np.ones((1, 1)), {}, 10))


def test_coinciding_lines_all_stay_visible():
    samples = np.random.default_rng(0).normal(1, 1, (40, 5))
    axes = VarianceReport(dict.fromkeys("abcde", samples), np.ones((1, 5)), {}, 10).plot()
    axes.get_legend().remove()
    axes.figure.canvas.draw()
    pixels = np.asarray(axes.figure.canvas.buffer_rgba())[..., :3]
    for line in axes.lines:
        distances = np.abs(pixels - 255 * np.array(to_rgb(line.get_color()))).max(-1)
        assert np.count_nonzero(distances < 3) > 40


@pytest.mark.parametrize("progress", [True, False])
def test_each_phase_reports_its_progress(progress, capsys):
    measure_variance(
        A2C("MlpPolicy", make_test_vec_env()), {"GAE": {"returns": "gae"}}, progress=progress, **SMALL_SIZES
    )
    output = capsys.readouterr().err
    phases = (
        "Fitting the value function",
        "Fitting the critics",
        "Measuring the estimators",
        "Measuring the reference",
    )
    assert [f"{phase}: 100%" in output for phase in phases] == [progress] * 4


def test_noise_is_not_reported_as_a_reference_gradient():
    generator = np.random.default_rng(0)
    rows = []
    for _ in range(100):
        gradients, reference = generator.normal(size=(2, 8, 30)) * generator.lognormal(size=(2, 8, 1))
        rows.append(VarianceReport({"noise": gradients}, reference, {"weight": (30,)}, 1).statistics["noise"])
    assert sum(np.isfinite(row.length.value) for row in rows) <= 5
    assert min(row.variance.low for row in rows) == 0


@pytest.mark.parametrize("model_class", [MaskablePPO, RecurrentPPO])
def test_masked_and_recurrent_parents_are_measured(model_class):
    env_class = RandomMaskEnv if model_class is MaskablePPO else RandomObservationEnv  # it asserts the masks
    model = make_model(model_class, make_test_vec_env(env_class, action_space=ACTION_SPACES["discrete"]))
    sizes = {"n_rollouts": 4, "rollout_steps": 16, "fit_steps": 64, "fit_updates": 4, "reference_rollouts": 4}
    report = measure_variance(model, progress=False, **sizes)
    assert all(gradients.std() > 0 for gradients in report.gradients.values())


def test_noise_callback_skips_the_reset_steps_of_a_vector_env():
    callback = GradientNoiseCallback(2)
    model = make_small_model(SteinPPO, gym.make_vec("CartPole-v1", 4), "MlpPolicy").learn(256, callback)
    assert len(model.last_correction.phi) == 128 - np.sum(callback.reset_masks) < 128
    assert model.logger.name_to_value["cv/gradient_variance"] > 0
