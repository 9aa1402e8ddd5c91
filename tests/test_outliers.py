"""Rewards that are orders of magnitude larger than the others."""

import itertools

import numpy as np
import pytest
import torch as th

from sb3_cv import SteinPPO
from sb3_cv.estimators.outliers import compute_outlier_weights

from envs import RandomObservationEnv, make_box, make_small_model, make_test_vec_env


class TrackingEnv(RandomObservationEnv):
    """The optimal action equals the observation. ``get_outlier`` maps the step index to an addition to the reward."""

    def __init__(self, get_outlier):
        super().__init__(make_box(-0.8, 0.8, (1,)), make_box(-1, 1, (1,)), length=20)
        self.outliers = map(get_outlier, itertools.count())

    def observe(self):
        self.target = self.np_random.uniform(-0.8, 0.8, 1).astype(np.float32)
        return self.target

    def step(self, action):
        reward = next(self.outliers) - float(action[0] - self.target[0]) ** 2
        observation, _, *rest = super().step(action)
        return observation, reward, *rest


OUTLIERS = {
    "single": lambda step: -1e7 * (step == 1500),
    "overflowing": lambda step: -1e20 * (step == 1500),
    "burst": lambda step: -1e6 * (1500 <= step < 1508),
    "periodic": lambda step: 1000.0 * (-1) ** (step // 900) * (step % 900 == 450),
}


@pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore:.*the critic diverged")
@pytest.mark.parametrize("name", OUTLIERS)
def test_default_model_learns_despite_outliers(name):
    """An untrained policy has an error of 0.21."""
    model = SteinPPO("MlpPolicy", make_test_vec_env(TrackingEnv, get_outlier=OUTLIERS[name]), seed=0).learn(8192)
    targets = np.linspace(-0.8, 0.8, 50, dtype=np.float32)[:, None]
    assert np.square(model.predict(targets, deterministic=True)[0] - targets).mean() < (
        0.1 if name == "periodic" else 0.04
    )
    if name in ("single", "burst"):
        assert model.critic.network.popart.variance < 100


@pytest.mark.parametrize(
    "typical_reward, largest_reward, has_outlier", [(1, 100, True), (1, 20, False), (0, 100, False)]
)
def test_only_an_outlier_reward_downweights_its_group(typical_reward, largest_reward, has_outlier):
    """There are two groups, the even and the odd samples. Their norms are 8 and about 1,000."""
    residuals = th.zeros(128)
    residuals[127] = 1000.0
    phi = th.ones(128)
    rewards = th.tensor([typical_reward] * 127 + [largest_reward]).float()
    weights = compute_outlier_weights(residuals, phi, rewards)
    assert weights.tolist() == pytest.approx([1.0, 0.008 if has_outlier else 1.0] * 64, rel=1e-3)


class GoalRewardEnv(RandomObservationEnv):
    step_total = 0

    def reward(self, action):
        self.step_total += 1
        return -0.01 if self.step_total % 50 else 100.0


def test_loading_a_replay_buffer_restores_the_recurring_reward_magnitude():
    model = make_small_model(SteinPPO, make_test_vec_env(GoalRewardEnv)).learn(320)
    model.save_replay_buffer("replay")
    loaded = make_small_model(SteinPPO, make_test_vec_env(GoalRewardEnv))
    loaded.load_replay_buffer("replay")
    assert loaded.replay_buffer.recurring_reward_magnitude == model.replay_buffer.recurring_reward_magnitude == 100
