"""A translated graph's forward and backward passes, as one `autograd.Function`.

Plait's kernels read PyTorch's tensors where they lie, at every run. Nothing is derived from a
weight and kept, since PyTorch does not count a write through `.data`.
"""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from plait import ops
from plait.core.arrays import AnyArray
from plait.core.dtypes import FLOATS, INT64
from plait.core.errors import Unsupported
from plait.core.interrupts import contained
from plait.core.layout import Order, dense_strides, is_dense, normalized, order_of
from plait.core.spec import Spec
from plait.graph.autodiff import backpropagate
from plait.graph.nodes import Type, Value
from plait.graph.state import State
from plait.graph.trace import Trace, record_all, tracing
from plait.graph.views import StopGradient
from plait.pytorch.tensors import check_plain
from plait.pytorch.venues import WHO, Venue
from plait.runtime.paused import Pause, PausedProgram, paused

_TOKEN = Type((), INT64)


class Result(NamedTuple):
    """`order` is the memory order that PyTorch would give it."""

    value: Value
    order: Order
    dtype: Any
    may_have_gradient: bool


class _Differentiated(NamedTuple):
    """A program for gradients that start at some of the results, and reach the inputs `reached`."""

    program: PausedProgram
    reached: Sequence[int]
    strides: Sequence[tuple[int, ...]]
    constants: Sequence[State]


class Passes:
    """The trace's first input is a seed, and the rest have `specs`. `sources` want gradients."""

    def __init__(
        self,
        trace: Trace,
        specs: Sequence[Spec],
        sources: Sequence[int],
        results: Sequence[Result],
        venue: Venue,
        *,
        draws: bool,
    ) -> None:
        self._trace, self._nodes, self._specs = trace, tuple(trace.nodes), specs
        self._sources, self.results, self._draws = sources, results, draws
        self.venue, self._place, self._lock = venue, venue.place, threading.Lock()
        affected = {trace.inputs[1 + n] for n in sources}
        for node in self._nodes:
            if not affected.isdisjoint(node.inputs) and not isinstance(node.op, StopGradient):
                affected.update(y for y in node.outputs if y.dtype in FLOATS)
        self.with_gradient = tuple(
            n for n, y in enumerate(results) if y.may_have_gradient and y.value in affected
        )
        self.differentiates = bool(self.with_gradient)
        self._backwards: dict[tuple[int, ...], _Differentiated] = {}
        # The results whose gradients the next backward pass is expected to get.
        self.expected = self.with_gradient
        if self.differentiates:
            self.backward_from(self.expected)
        else:
            strides = [dense_strides(y.value.shape, y.order) for y in results]
            graph = trace.graph([y.value for y in results])
            self._constants = list(trace.captured)
            self._forward = paused(graph, self._inputs(), strides, self._place)

    def _inputs(self) -> list[Spec]:
        seed = Spec((), self._trace.inputs[0].dtype, ())
        return [seed, *self._specs, *(state.spec for state in self._trace.captured)]

    def backward_from(self, seeded: tuple[int, ...]) -> _Differentiated:
        with self._lock:
            if seeded not in self._backwards:
                self._backwards[seeded] = self._differentiated(seeded)
        return self._backwards[seeded]

    @contained
    def _differentiated(self, seeded: tuple[int, ...]) -> _Differentiated:
        trace, results = self._trace, self.results
        trace.nodes = list(self._nodes)
        with tracing(trace):
            laid = [ops.transpose(y.value, y.order) for y in results]
            *given, token = record_all(Pause((*(laid[n].type for n in seeded), _TOKEN)), *laid)
            seeds = [
                (results[n].value, ops.transpose(grad, _inverse(results[n].order)))
                for n, grad in zip(seeded, given, strict=True)
            ]
            found = backpropagate(self._nodes, seeds, [trace.inputs[1 + n] for n in self._sources])
        pairs = [
            (n, grad) for n, grad in zip(self._sources, found, strict=True) if grad is not None
        ]
        strides = [_gradient_strides(self._specs[n]) for n, _ in pairs]
        graph = trace.graph([*(grad for _, grad in pairs), token])
        program = paused(graph, self._inputs(), [*strides, ()], self._place)
        return _Differentiated(program, [n for n, _ in pairs], strides, list(trace.captured))

    def run(self, tensors: Sequence[Any]) -> Sequence[Any]:
        results: Sequence[Any] = _Function.apply(self, *tensors)
        return results

    def seed(self) -> Any:
        """From PyTorch's generator, so `torch.manual_seed` fixes it."""
        venue = self.venue
        return torch.randint(2**63 - 1, (), device=venue.device) if self._draws else venue.token

    def empty_results(self) -> list[Any]:
        device = self.venue.device
        return [
            torch.empty_permuted(y.value.shape, y.order, dtype=y.dtype, device=device)
            for y in self.results
        ]

    def forward_alone(self, tensors: Sequence[Any]) -> list[Any]:
        venue, seed, results = self.venue, self.seed(), self.empty_results()
        inputs = [*venue.memory([seed, *tensors]), *map(venue.constant, self._constants)]
        room = venue.take(self._forward.workspace_bytes)
        try:
            self._forward.run(room, [*inputs, *venue.memory(results)])
        finally:
            venue.give(room)
        return results


def _inverse(order: Order) -> Order:
    return tuple(map(order.index, range(len(order))))


def _gradient_strides(spec: Spec) -> tuple[int, ...]:
    """Those of the tensor itself, with which autograd keeps a gradient without copying it."""
    is_usual = is_dense(spec.shape, spec.strides)
    return dense_strides(spec.shape, order_of(spec.strides) if is_usual else None)


class _PausedRun:
    """One forward pass, and what its backward pass needs."""

    def __init__(self, passes: Passes, tensors: Sequence[Any]) -> None:
        self._room: AnyArray | None = None
        self._passes, self._seed = passes, passes.seed()
        # An input that later gets a result added in place would hold this run in a cycle.
        self._tensors = [x if isinstance(x, torch.nn.Parameter) else x.detach() for x in tensors]
        self._facts = list(map(_facts, tensors))

    def __del__(self) -> None:
        self._release()

    def _release(self) -> None:
        if self._room is not None:
            self._passes.venue.give(self._room)
        self._room = None

    def forward(self, seeded: tuple[int, ...]) -> list[Any]:
        self._release()
        self._seeded, self._backward = seeded, self._passes.backward_from(seeded)
        program, reached, strides, _ = self._backward
        # Memory that is never touched costs nothing, so the gradients can wait here.
        self._gradients = [
            _empty(self._tensors[n], own) for n, own in zip(reached, strides, strict=True)
        ]
        venue, results = self._passes.venue, self._passes.empty_results()
        self._room = venue.take(program.workspace_bytes)
        program.start(self._room, self._places(), venue.memory(results))
        return results

    def _places(self) -> list[Any]:
        venue = self._passes.venue
        return [
            *venue.memory([self._seed, *self._tensors]),
            *map(venue.constant, self._backward.constants),
            *venue.memory([*self._gradients, venue.token]),
        ]

    def backward(self, grads: Sequence[Any]) -> list[Any]:
        passes = self._passes
        seeded = tuple(n for n in passes.with_gradient if grads[n] is not None)
        found: list[Any] = [None] * len(self._tensors)
        if not seeded:
            return found
        # A second backward pass finds the workspace used up, and runs the forward pass again.
        starts_again = seeded != self._seeded or self._room is None
        self._check_unchanged(starts_again)
        if starts_again:
            passes.expected = seeded
            self.forward(seeded)
        given = [_laid_out(grads[n], passes.results[n]) for n in seeded]
        assert self._room is not None
        try:
            self._backward.program.finish(
                self._room, self._places(), passes.venue.memory([*given, passes.venue.token])
            )
        finally:
            self._release()
        for n, gradient in zip(self._backward.reached, self._gradients, strict=True):
            found[n] = gradient
        self._gradients = []
        return found

    def _check_unchanged(self, is_all_read: bool) -> None:
        read = self._backward.program.read_later
        for n, (tensor, before) in enumerate(zip(self._tensors, self._facts, strict=True)):
            if (is_all_read or 1 + n in read) and _facts(tensor) != before:
                raise RuntimeError(
                    "one of the variables needed for gradient computation has been modified by an "
                    f"inplace operation: a tensor of shape {tuple(before[1])}, in {WHO}"
                )


def _facts(tensor: Any) -> tuple[Any, ...]:
    version = 0 if tensor.is_inference() else tensor._version
    return version, tensor.shape, tensor.stride(), tensor.dtype, tensor.device


def _empty(like: Any, strides: Sequence[int]) -> Any:
    """Plait gives an axis of length 1 the stride 0, and autograd wants the tensor's own."""
    if normalized(like.shape, like.stride()) == strides:
        return like.new_empty_strided(like.shape, like.stride())
    return like.new_empty(like.shape)


def _laid_out(grad: Any, result: Result) -> Any:
    grad = grad.to_dense().resolve_neg()
    check_plain(grad)
    return grad.permute(result.order).contiguous()


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, passes: Passes, *tensors: Any) -> tuple[Any, ...]:
        if passes.differentiates:
            ctx.run = _PausedRun(passes, tensors)
            results = ctx.run.forward(passes.expected)
        else:
            results = passes.forward_alone(tensors)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(
            *(y for n, y in enumerate(results) if n not in passes.with_gradient)
        )
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        if torch.is_grad_enabled():
            raise Unsupported(
                f"{WHO} has no second derivative, so create_graph must be False; call the "
                "uncompiled model for this pass"
            )
        if (run := ctx.run) is None:
            raise RuntimeError(
                "Trying to backward through the graph a second time; pass retain_graph=True to the "
                "first backward pass"
            )
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            ctx.run = None
        return None, *run.backward(grads)
