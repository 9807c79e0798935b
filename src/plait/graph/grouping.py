"""The first half of fusion: nodes that can share a loop form a *group*.

Each node in turn joins the last group that makes one of its inputs, if both visit the same
positions in the same order. The node's other inputs are ready by then. If the input is a reshaped
or transposed view, the node is first rewritten in the group's shape.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from plait.core.layout import Order, Shape, order_of
from plait.graph.kinds import Anchor, Elementwise, Host, Reduce
from plait.graph.layouts import LaidOut, is_ordered
from plait.graph.lenses import Lens
from plait.graph.nodes import Node, Value
from plait.graph.tensors import Storage, Tensor

# Bounds compile time, and the number of streams that one loop walks.
MAX_NODES = 24


@dataclass(eq=False)
class Cluster:
    """A group: nodes that share one loop, behind the anchor or host node `head` if there is one."""

    position: tuple[int, int]  # Its place in running order, then 1 for a finish and else 0.
    shape: Shape
    order: Order
    head: Node | None = None
    given: list[Value] = field(default_factory=list)  # The results of `head`, or of reductions.
    nodes: list[Node] = field(default_factory=list)
    reductions: list[tuple[Reduce, Node]] = field(default_factory=list)
    finish: Cluster | None = None  # The group that takes the results of `reductions`.

    @property
    def values(self) -> list[Value]:
        return [*self.given, *(value for node in self.nodes for value in node.outputs)]

    @property
    def is_plain(self) -> bool:
        return not self.given and not self.reductions

    def can_reduce(self, axes: tuple[int, ...]) -> bool:
        anchor, is_finish = self.head and self.head.op, self.position[1] == 1
        if is_finish or any(other.axes != axes for other, _ in self.reductions):
            return False
        return not isinstance(anchor, Anchor) or anchor.fuses_reduction(axes, self.shape)

    @property
    def is_closed(self) -> bool:
        """Whether its head takes no epilogue."""
        op = self.head and self.head.op
        return isinstance(op, Host) or (isinstance(op, Anchor) and not op.takes_an_epilogue)


class Grouping:
    def __init__(self, graph: LaidOut) -> None:
        self.tensors = dict(graph.tensors)
        self.groups: list[Cluster] = []
        self.maker: dict[Value, Node] = {}
        # The groups that read each value, with its position among the head's inputs, or None.
        self.readers: dict[Value, set[tuple[Cluster, int | None]]] = defaultdict(set)
        # Each view that shows all of a value, with that value and the lens from it to the view.
        self.bases: dict[Value, tuple[Value, Lens]] = {}
        self.partly_viewed: set[Value] = set()
        self._owner: dict[Value, Cluster] = {}
        self._contents: dict[Storage | None, list[Value]] = defaultdict(list)
        self._users: dict[Storage | None, set[Node]] = defaultdict(set)
        for node in graph.nodes:
            for value in node.inputs:
                self._users[self.tensors[value].storage].add(node)
        for node in _coefficients_first(graph):
            self._join(node)

    def _join(self, node: Node) -> None:
        node, group = self._settled(node)
        op = node.op
        for position, value in enumerate(node.inputs):
            if seen := self._base(value):
                self.bases[value] = seen
            else:
                self.partly_viewed.update(self._behind(value))
            reader = group, position if group.head is node else None
            self.readers[seen[0] if seen else value].add(reader)
        if isinstance(op, Reduce):
            group.reductions.append((op, node))
            group.finish = group.finish or self._group((group.position[0], 1), node.outputs[0])
            group = group.finish
        if isinstance(op, Elementwise):
            group.nodes.append(node)
        else:
            group.given += node.outputs
        for value in node.outputs:
            self.maker[value], self._owner[value] = node, group
            self._contents[self.tensors[value].storage].append(value)

    def _settled(self, given: Node) -> tuple[Node, Cluster]:
        """The node, perhaps in another shape, and its group."""
        node = replace(given, inputs=tuple(map(self._itself, given.inputs)))
        if not isinstance(node.op, Elementwise | Reduce):
            return node, self._open(node.outputs[0], node)
        sources = [base for value in node.inputs for base in self._behind(value) or [value]]
        makers = (self._owner[value] for value in sources if value in self._owner)
        if last := max(makers, key=lambda maker: maker.position, default=None):
            seen = filter(None, map(self._base, node.inputs))
            lens = next((Lens(*own[::-1]) for base, own in seen if self._owner[base] is last), None)
            moved = self._moved(node, lens)
            if moved and self._fits(moved, last) and not self._is_stranded(node, lens, last):
                return moved, last
        if isinstance(node.op, Elementwise):
            return node, self._open(node.outputs[0])
        return node, self._open(max(node.inputs, key=lambda v: self.tensors[v].is_streamed))

    def _group(self, position: tuple[int, int], like: Value, head: Node | None = None) -> Cluster:
        return Cluster(position, like.shape, order_of(self.tensors[like].strides), head)

    def _open(self, like: Value, head: Node | None = None) -> Cluster:
        self.groups.append(self._group((len(self.groups), 0), like, head))
        return self.groups[-1]

    # Views.

    def _behind(self, value: Value) -> Sequence[Value]:
        """The values behind a view, or behind a value that is assembled from pieces."""
        return () if value in self._owner else self._contents[self.tensors[value].storage]

    def _base(self, value: Value) -> tuple[Value, Lens] | None:
        if len(behind := self._behind(value)) != 1:
            return None
        lens = Lens.between(self.tensors[behind[0]], self.tensors[value])
        return lens and (behind[0], lens)

    def _itself(self, value: Value) -> Value:
        """The value, or else the one that it is a view of, if it shows that just as it is."""
        seen = self._base(value)
        return seen[0] if seen and seen[1].old == seen[1].new else value

    def _value(self, tensor: Tensor) -> Value:
        self.tensors[value := Value(tensor.shape, tensor.dtype, None)] = tensor
        return value

    def _moved(self, node: Node, lens: Lens | None) -> Node | None:
        """The same work in the lens's new shape, if all its tensors can be seen in that."""
        if lens is None:
            return node
        op, results = node.op, [self.tensors[value] for value in node.outputs]
        shown = [lens.show(self.tensors[value]) for value in node.inputs]
        if isinstance(op, Reduce):
            found = [lens.show_reduced(result, op.axes) for result in results]
            shown += [one and one[0] for one in found]
            op = replace(op, axes=found[0][1]) if found[0] else op
        else:
            shown += map(lens.show, results)
        if not all(shown):
            return None
        values, count = [self._value(tensor) for tensor in shown if tensor], len(node.inputs)
        inputs = tuple(map(self._itself, values[:count]))
        return replace(node, op=op, inputs=inputs, outputs=tuple(values[count:]))

    # What a group can take.

    def _fits(self, node: Node, group: Cluster) -> bool:
        if group.is_closed or len(group.nodes) + len(group.reductions) >= MAX_NODES:
            return False
        # Through a view, a node would read positions that the loop has not reached.
        if any(self._owner[base] is group for value in node.inputs for base in self._behind(value)):
            return False
        if isinstance(node.op, Reduce):
            return group.can_reduce(node.op.axes)
        return all(is_ordered(self.tensors[value], group.order) for value in node.outputs)

    def _is_stranded(self, node: Node, lens: Lens | None, group: Cluster) -> bool:
        """Whether the node only makes the terms of a reduction that `group` cannot take.

        In that group it would have to store them.
        """
        users = {user for y in node.outputs for user in self._users[self.tensors[y].storage]}
        if len(users) != 1 or not isinstance(node.op, Elementwise):
            return False
        (user,) = users
        if not isinstance(user.op, Reduce) or user.inputs[0].shape != node.outputs[0].shape:
            return False
        if lens is None:
            return not group.can_reduce(user.op.axes)
        shown = lens.show_reduced(self.tensors[user.outputs[0]], user.op.axes)
        return not (shown and group.can_reduce(shown[1]))


def _coefficients_first(graph: LaidOut) -> list[Node]:
    """Moves elementwise work on scalars and vectors to the front, if it needs only the inputs.

    For example, a bias that is cast after its convolution would keep the addition from fusing.
    """
    early, late = [], []
    late_storages: set[Storage | None] = set()
    for node in graph.nodes:
        waits = any(graph.tensors[value].storage in late_storages for value in node.inputs)
        if isinstance(node.op, Elementwise) and node.outputs[0].ndim <= 1 and not waits:
            early.append(node)
        else:
            late.append(node)
            late_storages.update(graph.tensors[value].storage for value in node.outputs)
    return early + late
