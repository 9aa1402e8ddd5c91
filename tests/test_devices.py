"""Host synchronizations, which are counted on the CPU, and training on CUDA, which is skipped without a device."""

import warnings
from unittest import mock

import numpy as np
import pytest
import torch as th
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from sb3_cv import MaskableSteinPPO, QPropPG, RecurrentSteinPPO, SteinPPO, SteinTRPO, VanillaPG
from sb3_cv.diagnostics import GradientNoiseCallback, measure_variance
from sb3_cv.policies.stock import is_recordable_policy
from sb3_cv.torch_support.cuda_graphs import GraphRecorder

from custom_components import LinearExtractor
from envs import (
    ACTION_SPACES,
    CLASSES,
    CRITIC_CLASSES,
    OBSERVATION_SPACES,
    TargetActionEnv,
    get_weights,
    make_box,
    make_small_model,
    make_test_vec_env,
    predict_action,
)
from hidden_state import CueEnv, make_model

requires_cuda = pytest.mark.skipif(not th.cuda.is_available(), reason="needs a CUDA device")


class HostReadCounter(TorchFunctionMode):
    """Counts the calls that would wait for a device."""

    NAMES = frozenset(["item", "tolist", "numpy", "nonzero", "__bool__", "__float__", "__int__", "__array__"])

    def __init__(self):
        super().__init__()
        self.count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += function.__name__ in self.NAMES
        return function(*args, **(kwargs or {}))


def count_host_reads(model):
    _, callback = model._setup_learn(1, reset_num_timesteps=False)
    model.collect_rollouts(model.env, callback, model.rollout_buffer, model.n_steps)
    with HostReadCounter() as counter:
        model.train()
    return counter.count


@pytest.mark.parametrize("action_type", ["box", "discrete"])
@pytest.mark.parametrize("cls, kwargs", [(SteinPPO, {"n_epochs": 10, "batch_size": 8}), (QPropPG, {})])
def test_host_reads_do_not_depend_on_the_number_of_gradient_steps(cls, kwargs, action_type):
    """They are three validity checks, the monitor's sums, the replay flags, the advantage variance and the log."""
    env = VecNormalize(make_test_vec_env(n_envs=2, action_space=ACTION_SPACES[action_type]))
    model = make_small_model(cls, env, critic_updates_per_step=2, **kwargs).learn(64)
    assert count_host_reads(model) == 7


def test_host_read_counter_detects_a_read_in_each_minibatch():
    model = make_small_model(SteinPPO, make_test_vec_env(), n_epochs=3, batch_size=8, target_kl=1e3).learn(64)
    assert count_host_reads(model) == 7 + 3 * 4


@requires_cuda
@pytest.mark.parametrize("cls", CLASSES)
def test_learns_on_cuda(cls):
    env = make_test_vec_env(TargetActionEnv, 8, action_space=make_box(-4, 4, (1,)))
    model = make_small_model(cls, env, n_steps=16, gamma=0.0, learning_rate=3e-3, device="cuda").learn(4000)
    assert predict_action(model).item() == pytest.approx(0.5, abs=0.25)
    if cls in CRITIC_CLASSES:
        assert model.replay_buffer.storage.rewards.is_cuda


@requires_cuda
@pytest.mark.parametrize("cls", CLASSES)
@pytest.mark.parametrize("first_device, second_device", [("cuda", "cpu"), ("cpu", "cuda")])
@pytest.mark.parametrize("action_type, observation_type", [("box", "box"), ("multidiscrete", "dict")])
def test_resumes_on_another_device(cls, first_device, second_device, action_type, observation_type):
    env = make_test_vec_env(
        n_envs=2, action_space=ACTION_SPACES[action_type], observation_space=OBSERVATION_SPACES[observation_type]
    )
    if observation_type == "box":
        env = VecFrameStack(VecNormalize(env), 2)
    model = make_small_model(cls, env, device=first_device).learn(320)
    model.save("model")
    resumed = cls.load("model", env, device=second_device)
    np.testing.assert_array_equal(get_weights(resumed), get_weights(model))
    if cls in CRITIC_CLASSES:
        model.save_replay_buffer("replay")
        resumed.load_replay_buffer("replay")
        assert len(resumed.replay_buffer) == len(model.replay_buffer)
    resumed.learn(320, reset_num_timesteps=False)
    assert np.isfinite(get_weights(resumed)).all()
    assert (get_weights(resumed) != get_weights(model)).any()


@requires_cuda
@pytest.mark.parametrize(
    "cls, kwargs",
    [
        (SteinPPO, {"critic_objective": "minvar", "trust_region": "kl_penalty"}),
        (SteinPPO, {"control_variate": "quadratic", "critic_objective": "fitq"}),
        (SteinPPO, {"use_sde": True, "policy_kwargs": {"squash_output": True}}),
        (SteinTRPO, {"control_variate": "linear", "eta": "optimal", "sub_sampling_factor": 2}),
        (QPropPG, {"eta": "adaptive"}),
        (VanillaPG, {"baseline": "time", "n_episodes": 3}),
        (VanillaPG, {"baseline": "horizon", "returns": "total"}),
    ],
)
def test_other_estimators_and_diagnostics_run_on_cuda(cls, kwargs):
    model = make_small_model(cls, make_test_vec_env(), device="cuda", **kwargs).learn(96, GradientNoiseCallback(2))
    assert model.logger.name_to_value["cv/gae_variance"] > 0
    report = measure_variance(model, n_rollouts=4, rollout_steps=16, fit_steps=64, fit_updates=25, reference_rollouts=4)
    assert all(np.isfinite(gradients).all() for gradients in report.gradients.values())


@requires_cuda
def test_cuda_synchronizations_do_not_depend_on_the_number_of_minibatches():
    def count_synchronizations(batch_size):
        model = make_small_model(SteinPPO, make_test_vec_env(), device="cuda", batch_size=batch_size).learn(256)
        _, callback = model._setup_learn(1, reset_num_timesteps=False)
        model.collect_rollouts(model.env, callback, model.rollout_buffer, model.n_steps)
        with warnings.catch_warnings(record=True, action="always") as records:
            th.cuda.set_sync_debug_mode("warn")
            try:
                model.train()
            finally:
                th.cuda.set_sync_debug_mode("default")
        return sum("synchronizing CUDA operation" in str(record.message) for record in records)

    assert 0 < count_synchronizations(4) == count_synchronizations(32)


def train_on_cuda(cls=SteinPPO, action_type="box", observation_type="box", callback=None, **kwargs):
    """Return the weights of the policy and the critic, and the number of graph replays."""
    env = make_test_vec_env(
        n_envs=2, action_space=ACTION_SPACES[action_type], observation_space=OBSERVATION_SPACES[observation_type]
    )
    with mock.patch.object(th.cuda.CUDAGraph, "replay", autospec=True, side_effect=th.cuda.CUDAGraph.replay) as replay:
        model = make_small_model(cls, env, device="cuda", batch_size=12, use_cuda_graphs=True, **kwargs).learn(
            256, callback
        )
    critic_weights = [] if model.critic is None else model.critic.network.parameters()
    weights = th.cat([weight.detach().flatten() for weight in (*model.policy.parameters(), *critic_weights)])
    return weights, replay.call_count


@requires_cuda
@pytest.mark.parametrize(
    "kwargs",
    [
        {"learning_rate": lambda progress: 1e-3 * progress, "clip_range": lambda progress: 0.01 + 0.1 * progress},
        {"action_type": "multidiscrete", "observation_type": "dict", "ent_coef": 0.01},
        {"action_type": "discrete", "scale_steps": None, "clip_range_vf": 0.1},
        {"use_sde": True, "policy_kwargs": {"squash_output": True}},
        {"trust_region": "kl_penalty"},
        {"control_variate": None},
        {"cls": SteinTRPO, "cg_max_steps": 2},
    ],
)
def test_cuda_graphs_equal_eager_steps(kwargs):
    weights, replay_count = train_on_cuda(**kwargs)
    with mock.patch.object(GraphRecorder, "accelerate_step", lambda _, step: step):
        expected_weights, eager_replay_count = train_on_cuda(**kwargs)
    assert replay_count > eager_replay_count == 0
    th.testing.assert_close(weights, expected_weights, rtol=0, atol=1e-4)


class GraphHoldingCallback(BaseCallback):
    def _on_step(self):
        self.loss = sum(parameter.square().sum() for parameter in self.model.policy.parameters())
        return True


@requires_cuda
def test_user_code_runs_eagerly_on_cuda():
    assert train_on_cuda(control_variate=None, callback=GraphHoldingCallback())[1] == 0
    assert train_on_cuda(policy_kwargs={"features_extractor_class": LinearExtractor}, control_variate=None)[1] == 0


@requires_cuda
def test_cuda_graphs_reuse_their_memory():
    model = make_small_model(SteinPPO, make_test_vec_env(), device="cuda", batch_size=8, use_cuda_graphs=True).learn(
        512
    )
    reserved_bytes = th.cuda.memory_reserved()
    model.learn(2048, reset_num_timesteps=False)
    assert th.cuda.memory_reserved() <= reserved_bytes + 2**22


@pytest.mark.parametrize(
    "modify_policy, is_recordable",
    [
        (lambda policy: None, True),
        (lambda policy: policy.value_net.weight.square(), False),
        (lambda policy: policy.value_net.weight.register_hook(print), False),
        (lambda policy: policy.value_net.register_forward_hook(print), False),
        (lambda policy: policy.mlp_extractor.policy_net.append(th.nn.Dropout()), False),
        (lambda policy: policy.optimizer.register_step_post_hook(print), False),
    ],
)
def test_only_a_policy_without_user_code_is_recordable(modify_policy, is_recordable):
    policy = make_small_model(SteinPPO, make_test_vec_env()).learn(32).policy
    _live_result = modify_policy(policy)
    assert is_recordable_policy(policy) == is_recordable


class DtypeRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.dtypes = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.dtypes.add(getattr(result, "dtype", None))
        return result


@pytest.mark.parametrize("cls", CRITIC_CLASSES)
@pytest.mark.parametrize("action_type", ["box", "discrete"])
def test_training_creates_no_float64_tensor(cls, action_type):
    """MPS devices have no float64."""
    env = VecNormalize(make_test_vec_env(n_envs=2, action_space=ACTION_SPACES[action_type]))
    model = make_small_model(cls, env)
    with DtypeRecorder() as recorder:
        model.learn(128)
    assert th.float32 in recorder.dtypes
    assert th.float64 not in recorder.dtypes


@requires_cuda
@pytest.mark.parametrize("cls", [MaskableSteinPPO, RecurrentSteinPPO])
def test_masks_memory_and_privileged_state_resume_on_the_cpu(cls):
    model = make_model(
        cls, make_test_vec_env(CueEnv, 2), device="cuda", use_cuda_graphs=True, privileged_info={"cue": 1}
    ).learn(480)
    assert model.last_correction.phi.is_cuda
    model.save("model")
    model.save_replay_buffer("replay")
    resumed = cls.load("model", make_test_vec_env(CueEnv), device="cpu")
    resumed.load_replay_buffer("replay")
    assert resumed.learn(48).last_correction.phi.any()
