"""Copies of modules: deep copies of used ones, and snapshots that undo an update."""

import copy
from typing import Any

import torch as th
from torch import nn
from torch.overrides import TorchFunctionMode


class _DetachingCopyMode(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is th.Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return function(*args, **(kwargs or {}))


def copy_module[Module](module: Module) -> Module:
    """Return a copy that shares no tensor with the original, without running a constructor.

    A constructor might reinitialize or reuse a module that was passed to it. A plain ``deepcopy`` fails on the results
    of a forward pass that a module has stored, as an SB3 policy does.

    :param module: A module, or an object that holds modules.
    """
    with _DetachingCopyMode():
        return copy.deepcopy(module)


class ModuleSnapshot:
    """The parameters and buffers of a module before an update.

    :param module: The module.
    :param optimizer: Its optimizer, whose state a restoration clears.
    """

    def __init__(self, module: nn.Module, optimizer: th.optim.Optimizer) -> None:
        self.optimizer = optimizer
        # A frozen parameter cannot diverge, and may be an integer or an infinite mask.
        self.weights = [parameter.detach() for parameter in module.parameters() if parameter.requires_grad]
        self.tensors = [*self.weights, *module.buffers()]
        self.saved_tensors = [tensor.clone() for tensor in self.tensors]

    def has_finite_weights(self, *other_tensors: th.Tensor) -> bool:
        """Return whether the norm of the current weights is finite, which also excludes weights too large to use.

        :param other_tensors: Further tensors to include in the norm.
        """
        return bool(th.stack(th._foreach_norm([*self.weights, *other_tensors])).norm().isfinite())

    def restore_module(self) -> None:
        """Undo the update."""
        for tensor, saved_tensor in zip(self.tensors, self.saved_tensors, strict=True):
            tensor.copy_(saved_tensor)
        self.optimizer.state.clear()
