"""The test of logged data: a critic with the data against a copy without, on rollouts that neither has seen."""

import math

from sb3_cv.batches import Metrics
from sb3_cv.config import Config
from sb3_cv.critic.control_variate import ControlVariate
from sb3_cv.critic.monitor import ChangeDetector
from sb3_cv.critic.reward_check import RewardCheck
from sb3_cv.estimators.surrogate import Correction
from sb3_cv.policies.adapters import PolicyAdapter
from sb3_cv.rollout.builder import Rollout

MIN_SAMPLE_COUNT = 12_000
MIN_ROLLOUT_COUNT = 6
WINDOW_SIZE = 4000  # samples. The later ones count more, because any pretraining is better on the first.


class CriticTrial:
    """Trains both critics, and corrects each rollout with the one whose residuals have had less variance.

    :param candidate: The critic with the logged data.
    :param control: The critic without.
    :param pretraining_steps: The candidate's further gradient steps on the next rollout.
    :param reward_checks: One for each logged dataset. If any fails, the trial ends in favor of ``control``.
    :ivar mean_log_ratio: The running mean of log(the candidate's variance / the control's).
    """

    def __init__(
        self,
        candidate: ControlVariate,
        control: ControlVariate,
        pretraining_steps: int,
        reward_checks: list[RewardCheck],
    ) -> None:
        self.candidate = candidate
        self.control = control
        self.pretraining_steps = pretraining_steps
        self.reward_checks = reward_checks
        self.mean_log_ratio = 0.0
        self.sample_count = 0
        self.rollout_count = 0

    @property
    def has_wrong_rewards(self) -> bool:
        """Whether logged rewards contradict the environment's."""
        return any(check.has_failed for check in self.reward_checks)

    @property
    def best_critic(self) -> ControlVariate:
        """The better critic so far, or ``control`` before they have been compared."""
        return self.candidate if self.mean_log_ratio < 0 and not self.has_wrong_rewards else self.control

    @property
    def is_complete(self) -> bool:
        """Whether the other critic can be discarded."""
        has_enough_data = self.sample_count >= MIN_SAMPLE_COUNT and self.rollout_count >= MIN_ROLLOUT_COUNT
        return has_enough_data or self.has_wrong_rewards

    def fit_and_correct(
        self, rollout: Rollout, adapter: PolicyAdapter, config: Config
    ) -> tuple[Correction | None, Metrics]:
        """Do what ``ControlVariate.fit_and_correct`` does.

        :param rollout: The new rollout.
        :param adapter: The policy that collected it.
        :param config: The iteration's options.
        """
        self.candidate.trainer.pending_update_count += self.pretraining_steps
        self.pretraining_steps = 0
        # Its errors jump when the policy reaches the logged states, and a detected change would delete the data.
        self.candidate.monitor.change_detector = ChangeDetector()
        best_critic = self.best_critic  # before this rollout, so that the choice does not depend on its actions
        results = {
            critic: critic.fit_and_correct(rollout, adapter, config) for critic in (self.candidate, self.control)
        }
        for check in self.reward_checks:
            check.add_rollout(rollout, adapter, self.control)
        variances = [critic.monitor.last_residual_variance for critic in results]
        self.sample_count += len(rollout.sample_indices)
        self.rollout_count += 1
        if all(0 < variance < math.inf for variance in variances):
            weight = min(len(rollout.sample_indices) / WINDOW_SIZE, 0.5)
            self.mean_log_ratio += weight * (math.log(variances[0] / variances[1]) - self.mean_log_ratio)
        correction, metrics = results[best_critic]
        return correction, metrics | {"cv/logged_variance_ratio": math.exp(self.mean_log_ratio)}
