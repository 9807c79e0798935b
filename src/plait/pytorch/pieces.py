"""Running a graph that `torch.compile` has captured.

The graph is cut into *pieces*: the longest stretches that Plait can translate, and the single nodes
between them, which PyTorch runs. A piece is made when it first meets real tensors, for their
shapes, and so needs no symbolic ones.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node, map_arg
from torch.utils import _pytree as pytree

from plait.core import options as checks
from plait.core.errors import InvalidArgument, Unsupported
from plait.core.interrupts import contained
from plait.core.lru import Lru
from plait.core.notices import notify
from plait.pytorch.stretch import StretchBuilder, TranslatedStretch, describe
from plait.pytorch.tracer import DEVICES, MissingOperatorError

_WHO = "torch.compile"
_SHAPES_KEPT = 32
# A piece holds Python's floats as constants. One with more values than this is on a schedule.
_VALUES_OF_A_FLOAT = 3
_NUMBERS = torch.SymInt, torch.SymFloat, torch.SymBool
_HIGHER = {"autograd_function_apply": "an autograd.Function"}
_told = set[str]()

Values = dict[Node, Any]
# Runs some nodes, puts their results among the values, and gives the place of the next node.
Piece = Callable[[Values], int]


class CompiledGraph:
    def __init__(self, graph: Any, options: Mapping[str, Any] | None = None, **others: Any) -> None:
        if unknown := [*others, *(name for name in options or () if name != "fallback")]:
            raise InvalidArgument(f"{_WHO}: Plait has no setting {unknown[0]!r}, only 'fallback'")
        self._falls_back = checks.flag(_WHO, "fallback", (options or {}).get("fallback", True))
        self._module, every = graph, list(graph.graph.nodes)
        self._inputs = [node for node in every if node.op == "placeholder"]
        self._attributes = [node for node in every if node.op == "get_attr"]
        self._nodes = [node for node in every if node.op.startswith("call")]
        self._output = every[-1]
        self._last_use = {
            source: place
            for place, node in enumerate([*self._nodes, self._output])
            for source in node.all_input_nodes
        }
        self._ends = _ends(self._nodes, self._output)
        # The values for which pieces were made of each float, and those that had too many.
        self._floats: dict[Node, set[str]] = {}
        self._changing = set[Node]()
        # For each place where a piece starts: its pieces, by the nodes read and their description.
        self._pieces: dict[int, dict[tuple[Node, ...], Lru[Piece]]] = {}

    def run(self, *inputs: Any) -> Any:
        values: Values = dict(zip(self._inputs, inputs, strict=True))
        fetch = torch.fx.graph_module._get_attr
        values |= {node: fetch(self._module, node.target) for node in self._attributes}
        place = 0
        while place < len(self._nodes):
            start, place = place, self._piece_at(place, values)(values)
            if place < len(self._nodes):
                read = (x for node in self._nodes[start:place] for x in node.all_input_nodes)
                for dead in {x for x in read if self._last_use[x] < place}:
                    values.pop(dead, None)
        return map_arg(self._output.args[0], values.__getitem__)

    def _piece_at(self, start: int, values: Values) -> Piece:
        known = self._pieces.setdefault(start, {})
        for reads, pieces in list(known.items()):
            if piece := pieces.get(_key(reads, values)):
                return piece
        reads, piece = self._made(start, values)
        return known.setdefault(reads, Lru(_SHAPES_KEPT)).put(_key(reads, values), piece)

    @contained
    def _made(self, start: int, values: Values) -> tuple[tuple[Node, ...], Piece]:
        first = self._nodes[start]
        self._note_floats(values)
        if not self._changing.isdisjoint(first.all_input_nodes):
            if isinstance(first.meta.get("example_value"), _NUMBERS):
                self._changing.add(first)
            else:
                self._tell(first, Unsupported("it takes a Python float that keeps changing"))
            return (), lambda own: self._in_pytorch(start, own)
        nodes = list(itertools.takewhile(self._may_be_translated, self._nodes[start:]))
        nodes = nodes[: next((n for n, node in enumerate(nodes, 1) if node in self._ends), None)]
        # Some of PyTorch's own passes run a compiled graph on fake tensors.
        if torch._guards.detect_fake_mode([values[x] for x in first.all_input_nodes]):
            nodes = []
        problem = None
        while nodes:
            done: list[Node] = []
            try:
                return self._translated(start, nodes, values, done)
            except Exception as error:  # PyTorch and the model's code may raise anything.
                # If every node was translated, there is no telling which one is at fault.
                is_whole = len(done) == len(nodes)
                nodes, problem = nodes[: len(nodes) // 2] if is_whole else done, error
        if problem:
            self._tell(first, problem)
        return tuple(first.all_input_nodes), lambda own: self._in_pytorch(start, own)

    def _note_floats(self, values: Values) -> None:
        for node, value in values.items():
            if isinstance(value, float) and _name(node) == "item" and self._falls_back:
                self._floats.setdefault(node, set()).add(repr(value))
                if len(self._floats[node]) > _VALUES_OF_A_FLOAT:
                    self._changing.add(node)

    def _may_be_translated(self, node: Node) -> bool:
        return _is_tensor_work(node) and self._changing.isdisjoint(node.all_input_nodes)

    def _translated(
        self, start: int, nodes: Sequence[Node], values: Values, done: list[Node]
    ) -> tuple[tuple[Node, ...], Piece]:
        stop, own = start + len(nodes), Values()
        with StretchBuilder() as builder:
            for node in nodes:
                own |= {x: builder.input(values[x]) for x in node.all_input_nodes if x not in own}
                with builder.tracer.translating():
                    own[node] = _called(self._module, node, own, is_translated=True)
                builder.check(own[node])
                done.append(node)
            gives = [node for node in nodes if self._last_use.get(node, 0) >= stop]
            stretch: TranslatedStretch = builder.finished([own[node] for node in gives])
        reads = tuple(node for node in own if node in values)

        def piece(values: Values) -> int:
            tensors = _tensors([values[node] for node in reads])
            if stretch.would_miss_a_write(tensors):
                self._tell(nodes[0], Unsupported("it writes to inputs that share memory"))
                return [self._in_pytorch(place, values) for place in range(start, stop)][-1]
            values.update(zip(gives, stretch.run(tensors), strict=True))
            return stop

        return reads, piece

    def _in_pytorch(self, place: int, values: Values) -> int:
        node = self._nodes[place]
        values[node] = _called(self._module, node, values, is_translated=False)
        return place + 1

    def _tell(self, node: Node, problem: Exception) -> None:
        what = str(problem) if isinstance(problem, Unsupported) else repr(problem)[:200]
        if not isinstance(problem, MissingOperatorError):
            what = f"{_name(node)} ({what})"
        if not self._falls_back:
            raise Unsupported(f"{_WHO}: Plait cannot run {what}, and fallback is off") from problem
        if (name := what.partition(" (")[0]) not in _told:
            _told.add(name)
            notify(f"{_WHO}: Plait cannot run {what}, so PyTorch runs that")


def _ends(nodes: Sequence[Node], output: Node) -> set[Node]:
    """The nodes after which a piece must end, since autograd has to see their results' uses.

    Those are tensors with a hook, and outputs that the graph goes on to use: the caller may ask for
    such an output's gradient.
    """
    hooked = (node.args[0] for node in nodes if _name(node) == "register_hook")
    found = {end for node in hooked for end in (node, *node.users)}
    for node in output.all_input_nodes:
        if len(node.users) > 1 and getattr(node.meta.get("example_value"), "requires_grad", False):
            found.add(node)
    return found


def _name(node: Node) -> str:
    return str(getattr(node.target, "__name__", node.target))


def _is_tensor_work(node: Node) -> bool:
    """Not so for a node that sets PyTorch's modes, or that reads a number out of a tensor."""
    if node.op == "call_method" and node.target == "item":
        return False
    examples = [x.meta.get("example_value") for x in (node, *node.all_input_nodes)]
    return any(isinstance(x, (torch.Tensor, *_NUMBERS)) for x in pytree.tree_leaves(examples))


def _called(module: Any, node: Node, values: Values, *, is_translated: bool) -> Any:
    args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
    if node.op == "call_method":
        return getattr(args[0], node.target)(*args[1:], **kwargs)
    if is_translated and isinstance(node.target, torch._ops.HigherOrderOperator):
        if node.target.name() != "tag_activation_checkpoint":
            raise MissingOperatorError(_HIGHER.get(node.target.name(), node.target.name()))
        return args[0](*args[1:])  # Plait plans what it keeps by itself.
    function = module.get_submodule(node.target) if node.op == "call_module" else node.target
    return function(*args, **kwargs)


def _tensors(values: Sequence[Any]) -> list[Any]:
    if all(isinstance(x, torch.Tensor) for x in values):
        return list(values)
    return [x for x in pytree.tree_leaves(values) if isinstance(x, torch.Tensor)]


def _key(reads: Sequence[Node], values: Values) -> Hashable:
    return (
        torch.is_grad_enabled(),
        *(torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in DEVICES),
        torch.get_default_dtype(),
        torch.get_num_threads(),
        *(describe(values[x]) for x in reads),
    )
