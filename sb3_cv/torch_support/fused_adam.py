"""Adam as one call of torch's fused kernel. For small networks, ``Optimizer.step`` costs more than the kernel."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch as th
from torch.optim import optimizer as optimizer_module

from sb3_cv.torch_support.inspection import is_unmodified_instance

_MOMENT_NAMES = ("exp_avg", "exp_avg_sq")


def create_optimizer_step(optimizer: th.optim.Optimizer) -> Callable[[], Any]:
    """Return the fastest function that equals ``optimizer.step`` while its hooks and memory layout stay the same.

    :param optimizer: Any optimizer.
    """
    if (fused_step := create_fused_step(optimizer)) is not None:
        return fused_step
    if _is_plain_adam(optimizer):
        for group in optimizer.param_groups:
            if group["fused"] and not _is_contiguous(optimizer, group):
                group["fused"] = False
    return optimizer.step


def create_fused_step(optimizer: th.optim.Optimizer) -> Callable[[], None] | None:
    """Return the direct kernel call, which a CUDA graph can record, or ``None`` if it would differ from ``step``.

    :param optimizer: Any optimizer.
    """
    if not _is_plain_adam(optimizer) or not all(_is_fusable(optimizer, group) for group in optimizer.param_groups):
        return None
    for parameter, state in optimizer.state.items():
        if "step" in state:  # torch's other kernels count on the host
            state["step"] = state["step"].to(parameter.device, th.float32)
    return partial(_step_groups, optimizer)


def _is_plain_adam(optimizer: th.optim.Optimizer) -> bool:
    return is_unmodified_instance(optimizer, th.optim.Adam, th.optim.AdamW) and not _has_step_hooks(optimizer)


def _has_step_hooks(optimizer: th.optim.Optimizer) -> bool:
    return bool(
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or optimizer_module._global_optimizer_pre_hooks
        or optimizer_module._global_optimizer_post_hooks
    )


def _is_fusable(optimizer: th.optim.Optimizer, group: dict[str, Any]) -> bool:
    if group["amsgrad"] or group["differentiable"] or group["foreach"] or group["fused"] is False:
        return False
    devices = {parameter.device for parameter in group["params"]}
    is_float32 = all(parameter.dtype == th.float32 for parameter in group["params"])
    is_on_one_device = len(devices) == 1 and devices.pop().type in ("cpu", "cuda")
    return is_on_one_device and is_float32 and _is_contiguous(optimizer, group)


def _is_contiguous(optimizer: th.optim.Optimizer, group: dict[str, Any]) -> bool:
    """The fused CPU kernel ignores strides, and silently pairs the wrong elements if they differ."""
    moments = [moment for parameter in group["params"] for moment in optimizer.state.get(parameter, {}).values()]
    return all(tensor.is_contiguous() for tensor in (*group["params"], *moments))


def _step_groups(optimizer: th.optim.Optimizer) -> None:
    for group in optimizer.param_groups:
        _step_group(optimizer, group)


def _step_group(optimizer: th.optim.Optimizer, group: dict[str, Any]) -> None:
    parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
    if not parameters:
        return
    states = [optimizer.state[parameter] for parameter in parameters]
    for parameter, state in zip(parameters, states, strict=True):
        if not state:
            state["step"] = parameter.new_zeros(())
            state.update({name: th.zeros_like(parameter) for name in _MOMENT_NAMES})
    steps = [state["step"] for state in states]
    th._foreach_add_(steps, 1)
    apply_kernel = th._fused_adamw_ if group["decoupled_weight_decay"] else th._fused_adam_
    with th.no_grad():
        apply_kernel(
            parameters,
            [parameter.grad.contiguous() for parameter in parameters],
            [state["exp_avg"] for state in states],
            [state["exp_avg_sq"] for state in states],
            [],
            steps,
            lr=group["lr"],
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            amsgrad=False,
            maximize=group["maximize"],
        )
