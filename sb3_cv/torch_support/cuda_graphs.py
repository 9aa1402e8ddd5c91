"""Gradient steps as CUDA graphs. For small networks, launching a step's kernels costs far more than running them.

A graph is recorded anew for each group of steps. Everything but the minibatch's indices is constant within a group, so
no graph outlives a learning rate, a rollout, a loaded model or a callback's edit.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch as th
from torch import nn

type StepResults = dict[str, th.Tensor]  # detached
# From the row indices of a minibatch to its results. It updates the parameters in place.
type GradientStep = Callable[[th.Tensor], StepResults]

MIN_STEP_COUNT = 4  # a recording costs about as much as two steps


class GraphRecorder:
    """Owns the streams and the memory of one optimizer's graphs. A copy or an unpickled instance starts empty."""

    def __init__(self) -> None:
        self._streams: list[th.cuda.Stream] = []
        self._last_graph: th.cuda.CUDAGraph | None = None  # keeps its memory pool allocated for the next graph

    def __reduce__(self) -> tuple[Any, ...]:
        return GraphRecorder, ()

    def accelerate_step(self, step: GradientStep) -> GradientStep:
        """Return a function that equals ``step``, and replays a graph for indices of the same length as the first.

        :param step: A step on a CUDA device that reads nothing from the device and has no effect on the host.
        """
        graph: th.cuda.CUDAGraph | None = None
        static_indices = th.empty(0)
        static_results: StepResults = {}

        def run_step(indices: th.Tensor) -> StepResults:
            nonlocal graph, static_indices, static_results
            if graph is None:
                static_indices = indices.clone()
                results, graph, static_results = self._run_and_record(step, static_indices)
                return results
            if len(indices) != len(static_indices):
                return step(indices)
            static_indices.copy_(indices)
            graph.replay()
            return {name: result.clone() for name, result in static_results.items()}

        return run_step

    def _run_and_record(
        self, step: GradientStep, indices: th.Tensor
    ) -> tuple[StepResults, th.cuda.CUDAGraph, StepResults]:
        """Take one step, which initializes the optimizer and the libraries, and then record one without running it."""
        # Two streams alternate, because destroying the previous graph frees the cuBLAS workspace of its stream.
        self._streams = self._streams[::-1] or [th.cuda.Stream(indices.device) for _ in range(2)]
        stream = self._streams[0]
        current_stream = th.cuda.current_stream(indices.device)
        stream.wait_stream(current_stream)
        graph = th.cuda.CUDAGraph()
        with th.cuda.stream(stream):  # ``th.cuda.graph`` would also synchronize and empty the allocator's cache
            results = step(indices)
            pool = None if self._last_graph is None else self._last_graph.pool()
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                static_results = step(indices)
            finally:
                graph.capture_end()
        current_stream.wait_stream(stream)
        self._last_graph = graph
        return results, graph, static_results


def has_outside_autograd_use(parameters: Iterable[nn.Parameter]) -> bool:
    """Return whether a parameter has a gradient hook, which a replay would skip, or is part of a live autograd graph.

    Such a graph binds the parameter's gradient to the stream on which it was built, which would fail a recording.

    :param parameters: The parameters of a step.
    """
    marker = object()
    for parameter in parameters:
        if not parameter.requires_grad:
            continue
        if parameter._backward_hooks or parameter._post_accumulate_grad_hooks:
            return True
        # The gradient's node is created on demand, so a marker on it persists only while a graph holds it.
        _get_node_metadata(parameter)[marker] = True
        if _get_node_metadata(parameter).pop(marker, False):
            return True
    return False


def _get_node_metadata(parameter: nn.Parameter) -> Any:
    return th.autograd.graph.get_gradient_edge(parameter).node.metadata
