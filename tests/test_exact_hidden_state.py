"""Compare the masked, the recurrent, the privileged and a user's estimator with an exact gradient."""

from dataclasses import replace

import pytest
import torch as th

from sb3_cv import MaskableSteinPPO, RecurrentSteinPPO
from sb3_cv.diagnostics import measure_variance
from sb3_cv.policies import recurrent
from sb3_cv.policies.adapters import PolicyAdapter

from custom_components import CategoryValues
from envs import make_test_vec_env
from exact import TRAJECTORY_ESTIMATOR, compute_total_variance, is_unbiased
from hidden_state import CueEnv, compute_exact_gradient, make_model


def measure_gradients(cls, estimators, use_masking=True):
    policy_kwargs = {"net_arch": {"pi": [], "vf": [16]}, "ortho_init": False}
    if cls is RecurrentSteinPPO:
        policy_kwargs["lstm_hidden_size"] = 3
    model = make_model(cls, make_test_vec_env(CueEnv, 2), gamma=1, gae_lambda=1, policy_kwargs=policy_kwargs)
    model._use_masking = use_masking
    with th.no_grad():
        for parameter in model.policy.parameters():
            parameter *= 2  # so that the recurrent state matters
    exact_gradient = compute_exact_gradient(model.policy, use_masking)
    # A rollout cuts one of its hundred episodes per environment, whose bias is far below a standard error.
    sizes = {"n_rollouts": 40, "rollout_steps": 500, "fit_steps": 2000, "fit_updates": 200}
    estimators = {"gae": {"returns": "gae"}} | {name: TRAJECTORY_ESTIMATOR | each for name, each in estimators.items()}
    return measure_variance(model, estimators, exact_gradient=exact_gradient, progress=False, **sizes)


def test_masked_estimators_are_unbiased_and_privileged_state_reduces_variance():
    estimators = {"masked": {}, "privileged": {"privileged_info": {"cue": 1}}, "user": {"critic_class": CategoryValues}}
    report = measure_gradients(MaskableSteinPPO, estimators)
    assert [is_unbiased(report, name) for name in report.gradients] == [True] * 4
    variances = {name: compute_total_variance(report, name) for name in report.gradients}
    assert max(variances["masked"], variances["user"]) < variances["gae"]
    assert variances["privileged"] < 0.9 * variances["masked"]


@pytest.mark.parametrize("use_masking", [True, False])
def test_recurrent_estimators_are_unbiased(use_masking):
    estimators = {"own": {"critic_features": "own"}, "policy": {"critic_features": "policy"}}
    report = measure_gradients(RecurrentSteinPPO, estimators, use_masking)
    assert [is_unbiased(report, name) for name in report.gradients] == [True] * 3
    assert compute_total_variance(report, "own") < 0.5 * compute_total_variance(report, "gae")


def test_expectation_without_the_masks_is_detected(monkeypatch):
    compute_outputs = PolicyAdapter.compute_detached_outputs
    monkeypatch.setattr(
        PolicyAdapter,
        "compute_detached_outputs",
        lambda self, inputs, *args: compute_outputs(self, replace(inputs, action_masks=None), *args),
    )
    monkeypatch.setattr("sb3_cv.diagnostics.frozen_policy.matches_collection", lambda *_: True)
    assert not is_unbiased(measure_gradients(MaskableSteinPPO, {"masked": {}}), "masked")


def test_padding_before_the_sequence_is_detected(monkeypatch):
    build_sequences = recurrent.build_sequences

    def build_right_aligned_sequences(memory, resets_states):
        sequences = build_sequences(memory, resets_states)
        length = len(sequences.episode_starts) // sequences.lstm_states.pi[0].shape[1]
        sequence_indices = sequences.positions // length
        padding = length - sequence_indices.bincount()[sequence_indices]
        return sequences._replace(positions=sequences.positions + padding)

    monkeypatch.setattr(recurrent, "build_sequences", build_right_aligned_sequences)
    assert not is_unbiased(measure_gradients(RecurrentSteinPPO, {"own": {}}), "own")
