"""Choosing every value's strides.

Anchors state the order that their kernels want, elementwise results follow their inputs, and
results lie where the caller wants them. A copy is added wherever two of these disagree.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate

from plait.core.layout import (
    Order,
    Strides,
    channels_last,
    dense_strides,
    moving_axes,
    order_of,
    row_major,
)
from plait.graph.kinds import Anchor, Cast, Elementwise, Host, Reduce
from plait.graph.nodes import Dataflow, Node, Value
from plait.graph.tensors import Storage, Tensor
from plait.graph.views import Assemble, Positions, Reshape, Slice, Transpose, View, other_axes

_MAX_NESTING = 32


@dataclass(frozen=True)
class LaidOut:
    """A graph whose values have strides. View nodes are gone: a view shares its source's storage.

    A storage's `slot` counts the graph's inputs first, and then its outputs.
    """

    nodes: tuple[Node, ...]
    tensors: dict[Value, Tensor]
    outputs: tuple[Value, ...]
    updates: tuple[tuple[Value, Value], ...]


def choose_layouts(
    graph: Dataflow, inputs: Sequence[Strides], outputs: Sequence[Strides | None]
) -> LaidOut:
    """An output whose strides are None is dense in whichever order suits its kernel."""
    chooser = _Chooser()
    for slot, (value, strides) in enumerate(zip(graph.inputs, inputs, strict=True)):
        chooser.tensors[value] = Tensor(Storage(slot=slot), value.shape, value.dtype, strides)
    goals = [
        _Goal(value, strides, len(inputs) + n)
        for n, (value, strides) in enumerate(zip(graph.outputs, outputs, strict=True))
    ]
    # An update gets its own storage for now. It moves into the state's if that proves safe.
    goals += [_Goal(new, chooser.tensors[old].strides, None) for old, new in graph.updates]
    for goal in goals:
        chooser.goals.setdefault(goal.value, goal)
    depths: dict[Value, int] = {}
    for node in graph.nodes:
        for piece in chooser.pieces(node):
            # Placing a piece recurses through every Assemble around it, so the depth is limited.
            if (depth := depths.get(piece.value, 0)) < _MAX_NESTING:
                chooser.goals.setdefault(piece.value, piece)
                depths[node.outputs[0]] = max(depths.get(node.outputs[0], 0), depth + 1)
    for node in reversed(graph.nodes):
        if isinstance(node.op, Reshape | Transpose):
            chooser.look_back(node.op, node.inputs[0], node.outputs[0])
        elif isinstance(node.op, Host) and node.op.passes_inputs:
            for source, result in zip(node.inputs, node.outputs, strict=False):
                # A whole result keeps its copy, which lets it be written over an input.
                if isinstance(wanted := chooser.goals.get(result), _Piece):
                    chooser.passed_pieces.setdefault(source, wanted)
    for node in graph.nodes:
        chooser.add(node)
    met = [chooser.meet(goal) for goal in goals]
    results = tuple(met[: len(outputs)])
    updates = zip((old for old, _ in graph.updates), met[len(outputs) :], strict=True)
    return LaidOut(tuple(chooser.nodes), chooser.tensors, results, tuple(updates))


def is_ordered(tensor: Tensor, order: Order) -> bool:
    """Whether `tensor` is walked in memory order by loops nested as `order` says."""
    moving = moving_axes(tensor.strides)
    return moving == tuple(axis for axis in order if axis in moving)


@dataclass(eq=False)
class _Goal:
    """An output or an update, which must end up in a storage of its own."""

    value: Value
    strides: Strides | None
    slot: int | None
    is_met: bool = False

    def tensor(self, order: Order) -> Tensor:
        shape, dtype = self.value.type
        storage = Storage(self.value.size * dtype.itemsize, self.slot)
        strides = dense_strides(shape, order) if self.strides is None else self.strides
        return Tensor(storage, shape, dtype, strides)


@dataclass(eq=False)
class _Piece:
    """An input of an `Assemble` node, which must end up in its box of that node's result."""

    value: Value
    box: Slice
    whole: Callable[[Order], Tensor]
    strides = None
    is_met: bool = False

    def tensor(self, order: Order) -> Tensor:
        whole = self.whole(order)
        return whole.window(self.value.shape, *self.box.window(whole.shape, whole.strides))


@dataclass(eq=False)
class _Behind:
    """A value that meets `goal` through reshapes and transposes. `ops` lead there."""

    value: Value
    ops: tuple[Reshape | Transpose, ...]
    goal: _Goal | _Piece
    strides = None

    def tensor(self, order: Order) -> Tensor | None:
        shapes = list(
            accumulate(self.ops, lambda shape, op: op.shape_of(shape), initial=self.value.shape)
        )
        strides = dense_strides(self.value.shape, order)
        for op, shape in zip(self.ops, shapes, strict=False):
            if (window := op.window(shape, strides)) is None:
                return None
            strides = window[0]
        tensor = self.goal.tensor(order_of(strides))
        for op, shape in zip(reversed(self.ops), reversed(shapes[:-1]), strict=True):
            if (window := op.inverse(shape).window(tensor.shape, tensor.strides)) is None:
                return None
            tensor = tensor.window(shape, *window)
        return tensor if is_ordered(tensor, order) else None


class _Chooser:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.tensors: dict[Value, Tensor] = {}
        self.goals: dict[Value, _Goal | _Piece | _Behind] = {}
        # For what a host operator passes on, so that a transfer arrives where it is wanted.
        self.passed_pieces: dict[Value, _Piece] = {}
        # Strides with which a later reshape of the value needs no copy.
        self._wishes: dict[Value, Strides] = {}
        self._pieces: dict[Node, list[_Piece]] = {}
        self._wholes: set[Value] = set()
        self._copies: dict[tuple[Value, Order], Value] = {}

    def add(self, node: Node) -> None:
        op, result = node.op, node.outputs[0]
        if isinstance(op, Positions):
            self.tensors[result] = replace(Tensor.dense(*result.type), storage=None)
        elif isinstance(op, Assemble):
            for piece in self._pieces[node]:
                self.meet(piece)
        elif isinstance(op, View):
            self._add_view(op, node.inputs[0], result)
        elif isinstance(op, Host) and op.is_dense:
            node = replace(node, inputs=tuple(map(self._contiguous, node.inputs)))
            for n, value in enumerate(node.outputs):
                is_passed = op.passes_inputs
                self.tensors[value] = (
                    self.tensors[node.inputs[n]] if is_passed else self._room(value)
                )
            self.nodes.append(node)
        else:
            if isinstance(op, Anchor):
                orders = [op.input_order(node.inputs, n) for n in range(len(node.inputs))]
                node = replace(node, inputs=tuple(map(self._in_order, node.inputs, orders)))
            elif isinstance(op, Host):
                node = replace(node, inputs=tuple(map(self._stored, node.inputs)))
            for value in node.outputs:
                order = self._natural_order(node, value)
                self._place(value, order, any_order=isinstance(op, Elementwise))
            self.nodes.append(node)

    def look_back(self, op: Reshape | Transpose, source: Value, result: Value) -> None:
        """Hands what is asked of a view on to its source."""
        if goal := self.goals.get(result):
            ops, end = ((op, *goal.ops), goal.goal) if isinstance(goal, _Behind) else ((op,), goal)
            if len(ops) < _MAX_NESTING and not (isinstance(end, _Piece) and source in self._wholes):
                self.goals.setdefault(source, _Behind(source, ops, end))
        joins_axes = source.ndim - source.shape.count(1) > result.ndim - result.shape.count(1)
        wish = self._wishes.get(result, dense_strides(result.shape) if joins_axes else None)
        if wish is not None and (window := op.inverse(source.shape).window(result.shape, wish)):
            self._wishes.setdefault(source, window[0])

    def pieces(self, node: Node) -> list[_Piece]:
        """The pieces that a node assembles. The first one to be placed sets the whole's order."""
        if not isinstance(node.op, Assemble):
            return []
        (result,) = node.outputs

        self._wholes.add(result)

        def whole(piece: Value, order: Order) -> Tensor:
            if result not in self.tensors:
                # A piece says nothing about the axes along which it has length 1.
                wished = order_of(self._wishes[result]) if result in self._wishes else order
                suits = is_ordered(Tensor.dense(*piece.type, order), wished)
                self._place(result, wished if suits else order, any_order=True)
            return self.tensors[result]

        boxes = zip(node.inputs, node.op.boxes, strict=True)
        self._pieces[node] = [_Piece(x, Slice(box), partial(whole, x)) for x, box in boxes]
        return self._pieces[node]

    def meet(self, goal: _Goal | _Piece) -> Value:
        if goal.is_met:
            return goal.value
        return self._copy(goal.value, goal.tensor(order_of(self.tensors[goal.value].strides)))

    def _add_view(self, op: View, source: Value, result: Value) -> None:
        window = op.window(source.shape, self.tensors[source].strides)
        if window is None:
            source = self._dense_copy(source, row_major(source.ndim))
            window = op.window(source.shape, self.tensors[source].strides)
            assert window is not None
        self.tensors[result] = self.tensors[source].window(result.shape, *window)

    def _natural_order(self, node: Node, result: Value) -> Order:
        op = node.op
        if isinstance(op, Anchor):
            if not op.takes_an_epilogue:
                like = self.tensors[node.inputs[op.model_of(node.place_of(result))]].strides
                return op.output_order(order_of(like[: result.ndim]), None)
            goal = self.goals.get(node.outputs[0])
            wanted = None if goal is None or goal.strides is None else order_of(goal.strides)
            return op.output_order(order_of(self.tensors[node.inputs[0]].strides), wanted)
        streamed = [self.tensors[v] for v in node.inputs if self.tensors[v].is_streamed]
        if isinstance(op, Elementwise):
            wishes = (self._wishes[value] for value in node.outputs if value in self._wishes)
            strides = streamed[0].strides if streamed else next(wishes, None)
            return channels_last(result.ndim) if strides is None else order_of(strides)
        if isinstance(op, Reduce) and streamed:
            kept = other_axes(node.inputs[0].ndim, op.axes)
            return order_of(tuple(streamed[0].strides[axis] for axis in kept))
        # NumPy mostly gives a result the order of its input.
        alike = (order_of(tensor.strides) for tensor in streamed if tensor.shape == result.shape)
        return next(alike, row_major(result.ndim))

    def _place(self, value: Value, order: Order, *, any_order: bool) -> None:
        goal = self.goals.get(value)
        tensor = goal and goal.tensor(order)
        if goal and tensor and (any_order or is_ordered(tensor, order)):
            self.tensors[value] = tensor
            (goal.goal if isinstance(goal, _Behind) else goal).is_met = True
        else:
            self.tensors[value] = Tensor.dense(*value.type, order)

    def _room(self, value: Value) -> Tensor:
        """A dense, row-major place for the value."""
        own, piece = Tensor.dense(*value.type), self.passed_pieces.get(value)
        if piece and (wanted := piece.tensor(row_major(value.ndim))).strides == own.strides:
            piece.is_met = True
            return wanted
        return own

    def _in_order(self, value: Value, order: Order | None) -> Value:
        if order is None or is_ordered(self.tensors[value], order):
            return value
        return self._dense_copy(value, order)

    def _stored(self, value: Value) -> Value:
        """`Positions` take no memory, and only kernels can compute them."""
        is_stored = self.tensors[value].storage is not None
        return value if is_stored else self._dense_copy(value, row_major(value.ndim))

    def _contiguous(self, value: Value) -> Value:
        is_dense = self.tensors[value].strides == dense_strides(value.shape)
        return self._stored(value) if is_dense else self._dense_copy(value, row_major(value.ndim))

    def _dense_copy(self, value: Value, order: Order) -> Value:
        if (value, order) not in self._copies:
            self._copies[value, order] = self._copy(value, Tensor.dense(*value.type, order))
        return self._copies[value, order]

    def _copy(self, value: Value, tensor: Tensor) -> Value:
        copy = Value(*value.type, value.trace)
        self.tensors[copy] = tensor
        self.nodes.append(Node(Cast(value.dtype), (value,), (copy,), "copy"))
        return copy
