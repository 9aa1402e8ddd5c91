"""``add_logged_data``, and the trial that decides whether the critic keeps the data."""

import warnings

from sb3_cv.algorithms.persistence import PersistentAlgorithm
from sb3_cv.batches import Metrics
from sb3_cv.config import Config
from sb3_cv.critic.reward_check import RewardCheck
from sb3_cv.critic.trial import CriticTrial
from sb3_cv.estimators.surrogate import Correction
from sb3_cv.policies.adapters import PolicyAdapter
from sb3_cv.policies.factory import create_policy_adapter
from sb3_cv.rollout.builder import Rollout
from sb3_cv.rollout.extra_inputs import has_action_masks
from sb3_cv.rollout.logged_data import LoggedData, convert_logged_data
from sb3_cv.torch_support.copying import copy_module
from sb3_cv.validation import NONE, make_integer_constraint, validate_arguments

TRANSITIONS_PER_PRETRAINING_STEP = 16
WRONG_REWARDS_REASON = (
    "its rewards differ from those of training, including any edits by callbacks, at similar observations and actions"
)


class PretrainedAlgorithm(PersistentAlgorithm):
    """While a trial lasts, ``critic`` is the better of its two critics."""

    def add_logged_data(self, data: LoggedData, pretraining_steps: int | None = None) -> None:
        """Add transitions to the critic's replay buffer, and pretrain the critic on them in the next update.

        Only the critic sees them. For the next rollouts a copy of it trains without them, and the better one is kept.
        If the data has a fault, ``ValueError`` names it and nothing changes.

        :param data: The transitions. If they exceed the replay buffer's capacity, the last ones are kept.
        :param pretraining_steps: The critic's further gradient steps. The default is one for every 16 transitions.
        """
        critic = self.critic
        if critic is None or self._get_options()["critic_objective"] != "td":
            raise ValueError("Logged data needs a critic with critic_objective='td'")
        if not isinstance(data, LoggedData):
            raise TypeError(f"data is a {type(data).__name__}: convert it with LoggedData or one of its from_ methods")
        constraints = {"pretraining_steps": make_integer_constraint(0) | NONE}
        (pretraining_steps,) = validate_arguments({"pretraining_steps": pretraining_steps}, constraints).values()
        columns = critic.replay_buffer.storage.inputs
        if columns.memory is not None or columns.privileged_state is not None:
            raise ValueError("Logged data has no recurrent or privileged state, which this model's critic needs")
        requires_masks = self.env is None or has_action_masks(self.env)
        transitions = convert_logged_data(data, create_policy_adapter(self.policy), requires_masks)
        if pretraining_steps is None:
            pretraining_steps = min(len(transitions), critic.replay_buffer.capacity) // TRANSITIONS_PER_PRETRAINING_STEP

        reward_checks = [RewardCheck(transitions)]
        if (previous_trial := self._critic_trial) is None:
            control = copy_module(critic)
        else:  # the earlier data is still untested
            critic = previous_trial.candidate
            control = previous_trial.control
            pretraining_steps += previous_trial.pretraining_steps
            reward_checks += previous_trial.reward_checks
        self.critic = critic
        self._critic_trial = CriticTrial(critic, control, pretraining_steps, reward_checks)
        critic.replay_buffer.add_recorded_transitions(transitions)
        critic.replay_buffer.accept_repeated_rewards(transitions.rewards)

    def _fit_and_correct(
        self, rollout: Rollout, adapter: PolicyAdapter, config: Config
    ) -> tuple[Correction | None, Metrics]:
        assert self.critic is not None
        if (trial := self._critic_trial) is None:
            return self.critic.fit_and_correct(rollout, adapter, config)
        result = trial.fit_and_correct(rollout, adapter, config)
        self.critic = trial.best_critic
        if trial.is_complete:
            self._critic_trial = None
            if trial.best_critic is trial.control:
                reason = WRONG_REWARDS_REASON if trial.has_wrong_rewards else "it made the critic's predictions worse"
                warnings.warn(
                    f"All logged data that was being tested was discarded at step {self.num_timesteps:,}: {reason}",
                    stacklevel=2,
                )
        return result
