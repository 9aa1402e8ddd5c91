"""The textbook factors of the score function: returns, from an episode's total to GAE, minus a baseline."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, get_args

import torch as th
from torch.nn import functional as F

from sb3_cv.batches import Trajectories
from sb3_cv.estimators.returns import compute_discounted_sum
from sb3_cv.validation import BOOLEAN, make_choice_constraint

Returns = Literal["total", "reward_to_go", "gae"]
Baseline = Literal["none", "time", "value", "horizon"]

RETURN_CONSTRAINTS = {
    "returns": make_choice_constraint(*get_args(Returns)),
    "baseline": make_choice_constraint(*get_args(Baseline)),
    "discount_weighting": BOOLEAN,
}


@dataclass(frozen=True)
class ReturnSettings:
    """The choice of a ``ReturnEstimator``'s signal. ``VanillaPG`` documents the fields."""

    returns: Returns
    baseline: Baseline
    discount_weighting: bool

    def __post_init__(self) -> None:
        if self.returns == "gae" and self.baseline != "value":
            raise ValueError(f"returns='gae' needs baseline='value', not {self.baseline!r}")
        if self.returns == "total" and self.discount_weighting:
            raise ValueError("returns='total' already includes γ^t: remove discount_weighting")


def get_default_returns(baseline: str) -> Returns:
    """Return the ``returns`` setting for a user who gives none.

    :param baseline: The ``baseline`` setting.
    """
    return "gae" if baseline == "value" else "reward_to_go"


@dataclass
class TimeBaseline:
    """The mean return at each step index, over episodes other than the one that it corrects.

    :param history: [2, horizon], the decayed sum and count of the returns of earlier batches, on the CPU.
    """

    DECAY = 0.5

    history: th.Tensor = field(default_factory=lambda: th.zeros(2, 0, dtype=th.float64))

    def __call__(
        self, returns: th.Tensor, episode_steps: th.Tensor, loss_mask: th.Tensor, is_independent: bool
    ) -> th.Tensor:
        """Return the baseline, [N], and add the batch to the history.

        :param returns: [N].
        :param episode_steps: [N], the index of each step within its episode.
        :param loss_mask: [N], the rows that belong to the batch.
        :param is_independent: Whether the batch's episodes are independent, so that each can use the others. In a
            rollout of fixed length, one episode's length determines how much of the next is observed.
        """
        episode_steps = episode_steps.cpu()
        sample_sums = th.stack([returns * loss_mask, loss_mask]).cpu().double()  # [2, N]
        missing_steps = max(int(episode_steps.max()) + 1 - self.history.shape[1], 0)
        earlier_sums = F.pad(self.history, (0, missing_steps))
        all_sums = earlier_sums.index_add(1, episode_steps, sample_sums)
        self.history = self.DECAY * all_sums
        if is_independent:
            total, count = all_sums[:, episode_steps] - sample_sums
        else:
            total, count = earlier_sums[:, episode_steps]
        return th.where(count > 1e-9, total / count, 0.0).to(returns)


@dataclass
class HorizonBaseline:
    """v(s) + r̄(s) (1 − γ^(T−t)) / (1 − γ): two linear heads on a network's features, fitted to earlier batches.

    :param horizon: T, the length of the longest episode so far.
    :param normal_equations: [D, D + 1], the decayed least-squares sums with the returns as the last column.
    """

    DECAY = 0.9
    RIDGE_COEFFICIENT = 1e-3

    horizon: int = 0
    normal_equations: th.Tensor = field(default_factory=lambda: th.zeros(()))

    def __call__(
        self, returns: th.Tensor, episode_steps: th.Tensor, loss_mask: th.Tensor, features: th.Tensor, gamma: float
    ) -> th.Tensor:
        """Return the baseline, [N], and then fit the heads to the batch.

        :param returns: [N].
        :param episode_steps: [N], the index of each step within its episode.
        :param loss_mask: [N], the rows that belong to the batch.
        :param features: [N, F].
        :param gamma: The discount factor.
        """
        episode_steps = episode_steps.cpu()
        features = F.pad(features.cpu().double(), (0, 1), value=1.0)
        baseline = th.zeros_like(returns)
        if self.horizon:
            gram_matrix = self.normal_equations[:, :-1]
            ridge = th.diag(self.RIDGE_COEFFICIENT * gram_matrix.diag() + 1e-9)
            weights = th.linalg.solve(gram_matrix + ridge, self.normal_equations[:, -1])
            baseline = (self._build_design_matrix(features, episode_steps, gamma) @ weights).to(returns)

        longest_episode = int(episode_steps.max()) + 1
        if longest_episode > self.horizon:
            self.horizon = longest_episode
            self.normal_equations = th.zeros(())  # the earlier sums hold for another T
        design_matrix = self._build_design_matrix(features, episode_steps, gamma)
        rows = th.cat([design_matrix, returns.cpu().double()[:, None]], 1)[loss_mask.cpu()]
        self.normal_equations = self.DECAY * self.normal_equations + rows[:, :-1].T @ rows
        return baseline

    def _build_design_matrix(self, features: th.Tensor, episode_steps: th.Tensor, gamma: float) -> th.Tensor:
        remaining_steps = (gamma ** th.arange(self.horizon, dtype=th.float64)).cumsum(0).flip(0)
        remaining_fraction = remaining_steps[episode_steps.clamp(max=self.horizon - 1), None] / remaining_steps[0]
        return th.cat([features, features * remaining_fraction], 1)


@dataclass
class ReturnEstimator:
    """Computes the factor of the score ψ at each step, and holds the state of the baselines that have one."""

    time_baseline: TimeBaseline = field(default_factory=TimeBaseline)
    horizon_baseline: HorizonBaseline = field(default_factory=HorizonBaseline)

    def compute_advantages(
        self,
        trajectories: Trajectories,
        settings: ReturnSettings,
        extract_features: Callable[[], th.Tensor],
        is_independent: bool,
    ) -> th.Tensor:
        """Return the return minus the baseline, [N], and update the baseline.

        :param trajectories: The rollout.
        :param settings: The kind of return and baseline.
        :param extract_features: Returns the value network's last hidden layer, [N, F], for the horizon baseline.
        :param is_independent: Whether the rollout consists of complete, independent episodes.
        """
        gamma = trajectories.gamma
        steps = trajectories.episode_steps
        weights = gamma**steps if settings.discount_weighting else 1.0
        if settings.returns == "gae":
            return weights * trajectories.advantages
        returns = compute_discounted_sum(trajectories.rewards, gamma * trajectories.continues)
        baseline = trajectories.values
        if settings.baseline == "horizon":
            baseline = self.horizon_baseline(returns, steps, trajectories.loss_mask, extract_features(), gamma)
        if settings.returns == "total":
            is_first = ~trajectories.continues.roll(1)
            first_indices = is_first.nonzero()[:, 0][is_first.cumsum(0) - 1]
            returns = returns[first_indices]
            baseline = baseline[first_indices]
        if settings.baseline == "time":
            baseline = self.time_baseline(returns, steps, trajectories.loss_mask, is_independent)
        if settings.baseline == "none":
            return weights * returns
        return weights * (returns - baseline)
