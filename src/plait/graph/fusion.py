"""Fusing elementwise work and reductions into their neighbours.

1. Join. Nodes that share a loop form a *group*. Each node in turn joins the last group that makes
   one of its inputs, if both visit the same positions in the same order. The node's other inputs
   are ready by then.
2. Recompute. A value in a group without an anchor is never stored, if its readers can compute it
   themselves without moving more memory.
3. Each group becomes a task that stores only what later tasks read.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from plait.core.dtypes import widened
from plait.core.layout import Order, Shape, order_of
from plait.graph.formula import Formula, FormulaRecorder, identity
from plait.graph.kinds import Anchor, Elementwise, Host, Reduce
from plait.graph.layouts import LaidOut, is_ordered
from plait.graph.nodes import Node, Value
from plait.graph.tasks import Fragment, FusedTask, Reduction
from plait.graph.tensors import Storage, Tensor

# Bounds compile time, and the number of streams that one loop walks.
_MAX_NODES = 24
# The most instructions per element that are worth executing more than once.
_CHEAP = 10


def fuse(graph: LaidOut, on_a_gpu: bool) -> list[FusedTask]:
    return _Fuser(graph, on_a_gpu).tasks()


@dataclass(eq=False)
class _Cluster:
    """A group: nodes that share one loop, behind the anchor or host node `head` if there is one."""

    position: tuple[int, int]  # Its place in running order, then 1 for a finish and else 0.
    shape: Shape
    order: Order
    head: Node | None = None
    given: list[Value] = field(default_factory=list)  # The results of `head`, or of reductions.
    nodes: list[Node] = field(default_factory=list)
    reductions: list[tuple[Reduce, Node]] = field(default_factory=list)
    finish: _Cluster | None = None  # The group that takes the results of `reductions`.

    @property
    def values(self) -> list[Value]:
        return [*self.given, *(value for node in self.nodes for value in node.outputs)]

    @property
    def is_plain(self) -> bool:
        return not self.given and not self.reductions

    @property
    def is_closed(self) -> bool:
        """Whether its head takes no epilogue."""
        op = self.head and self.head.op
        return isinstance(op, Host) or (isinstance(op, Anchor) and not op.takes_an_epilogue)


class _Fuser:
    def __init__(self, graph: LaidOut, on_a_gpu: bool) -> None:
        self._tensors, self._on_a_gpu = graph.tensors, on_a_gpu
        self._groups: list[_Cluster] = []
        self._maker: dict[Value, Node] = {}
        self._owner: dict[Value, _Cluster] = {}
        self._contents: dict[Storage | None, list[Value]] = defaultdict(list)
        # The groups that read each value, with its position among the head's inputs, or None.
        self._readers: dict[Value, set[tuple[_Cluster, int | None]]] = defaultdict(set)
        results = (*graph.outputs, *(new for _, new in graph.updates))
        self._results = {graph.tensors[value].storage for value in results}
        self._needed = set(self._results)  # Gains each storage that a task reads.
        self._viewed: set[Value] = set()
        self._recomputed: set[Value] = set()
        for node in _coefficients_first(graph):
            self._join(node)
        for group in self._groups:
            if group.is_plain:
                for value in group.values:
                    if self._is_worth_recomputing(value, group):
                        self._recomputed.add(value)

    # Joining.

    def _join(self, node: Node) -> None:
        op, result = node.op, node.outputs[0]
        # The values behind the inputs that are views, or are assembled from pieces.
        viewed = [
            base
            for value in node.inputs
            if value not in self._owner
            for base in self._contents[self._tensors[value].storage]
        ]
        direct = [value for value in node.inputs if value in self._owner]
        if isinstance(op, Elementwise | Reduce):
            makers = (self._owner[value] for value in direct + viewed)
            last = max(makers, key=lambda maker: maker.position, default=None)
            if last and self._fits(node, viewed, last):
                group = last
            elif isinstance(op, Reduce):
                group = self._open(max(node.inputs, key=lambda v: self._tensors[v].is_streamed))
            else:
                group = self._open(result)
        else:
            group = self._open(result, node)
        self._viewed.update(viewed)
        for position, value in enumerate(node.inputs):
            self._readers[value].add((group, position if group.head is node else None))
        if isinstance(op, Reduce):
            group.reductions.append((op, node))
            group.finish = group.finish or self._group((group.position[0], 1), result)
            group = group.finish
        if isinstance(op, Elementwise):
            group.nodes.append(node)
        else:
            group.given += node.outputs
        for value in node.outputs:
            self._maker[value], self._owner[value] = node, group
            self._contents[self._tensors[value].storage].append(value)

    def _group(self, position: tuple[int, int], like: Value, head: Node | None = None) -> _Cluster:
        return _Cluster(position, like.shape, order_of(self._tensors[like].strides), head)

    def _open(self, like: Value, head: Node | None = None) -> _Cluster:
        self._groups.append(self._group((len(self._groups), 0), like, head))
        return self._groups[-1]

    def _fits(self, node: Node, viewed: Sequence[Value], group: _Cluster) -> bool:
        anchor = group.head and group.head.op
        if group.is_closed or len(group.nodes) + len(group.reductions) >= _MAX_NODES:
            return False
        # Through a view, a node would read positions that the loop has not reached.
        if any(self._owner[base] is group for base in viewed):
            return False
        if not isinstance(node.op, Reduce):
            return all(is_ordered(self._tensors[value], group.order) for value in node.outputs)
        axes, is_finish = node.op.axes, group.position[1] == 1
        if is_finish or any(other.axes != axes for other, _ in group.reductions):
            return False
        return not isinstance(anchor, Anchor) or anchor.fuses_reduction(axes, group.shape)

    # Recomputing.

    def _is_worth_recomputing(self, value: Value, group: _Cluster) -> bool:
        if self._tensors[value].storage in self._results or value in self._viewed:
            return False
        readers = [reader for reader in self._readers[value] if reader[0] is not group]
        if not readers:
            return True
        formula, reads = self._record([value], [], [], group.nodes, [])
        streams = [tensor for tensor in reads if tensor.is_streamed]
        heads = [r.head.op for r, position in readers if r.head and position is not None]
        if any(isinstance(op, Host) for op in heads) or len(reads) > _MAX_NODES:
            return False
        # Matrix units are fed straight from memory.
        if self._on_a_gpu and any(isinstance(op, Anchor) and op.is_product for op in heads):
            return False
        # An anchor, or a loop that follows one, wants its tensors in the order that was chosen.
        is_mixed = not all(is_ordered(tensor, group.order) for tensor in streams)
        if is_mixed and not all(reader.is_plain for reader, _ in readers):
            return False
        # An anchor may read an element several times.
        if formula.cost > (_CHEAP if heads or len(readers) > 1 else 50 * _CHEAP):
            return False
        return len(streams) * len(readers) <= len(streams) + 1 + len(readers)

    # Building tasks.

    def tasks(self) -> list[FusedTask]:
        tasks = []
        for group in reversed(self._groups):
            if task := self._task(group):
                tasks.append(task)
                self._needed.update(t.storage for part in task.fragments() for t in part.reads)
        return tasks[::-1]

    def _task(self, group: _Cluster) -> FusedTask | None:
        head, reduction = group.head, None
        visited: list[Node] = []
        if head and group.is_closed:
            return self._closed_task(head)
        operands = tuple(self._prologues(head, visited)) if head else ()
        visited += [head] if head else []
        finish_nodes = [node for _, node in group.reductions]
        if group.finish:
            finish = self._epilogue(group.finish, [], finish_nodes)
            self._needed.update(tensor.storage for tensor in finish.reads)
            reducers = tuple(name for op, _ in group.reductions for name in op.reducers)
            reduction = Reduction(reducers, group.reductions[0][0].axes, finish)
        reduced = [value for _, node in group.reductions for value in node.inputs]
        epilogue = self._epilogue(group, reduced, visited)
        if not epilogue.formula.results:
            return None
        labels = tuple(dict.fromkeys(node.label for node in visited + finish_nodes))
        anchor = head.op if head and isinstance(head.op, Anchor) else None
        layers = (n.layer for n in ([head] if head else visited[::-1]) if n.layer is not None)
        types, layer = tuple(value.dtype for value in group.given), next(layers, None)
        return FusedTask(anchor, operands, epilogue, reduction, labels, types=types, layer=layer)

    def _epilogue(self, group: _Cluster, reduced: list[Value], visited: list[Node]) -> Fragment:
        stored = [value for value in group.values if self._tensors[value].storage in self._needed]
        formula, reads = self._record(stored, reduced, group.given, group.nodes, visited)
        return Fragment(group.shape, formula, reads, tuple(self._tensors[v] for v in stored))

    def _closed_task(self, node: Node) -> FusedTask:
        op, visited = node.op, list[Node]()
        assert isinstance(op, Anchor | Host)
        if isinstance(op, Host):
            operands = [
                Fragment(v.shape, identity(v.dtype), (self._tensors[v],)) for v in node.inputs
            ]
        else:
            operands = self._prologues(node, visited)
        epilogue = Fragment((), Formula((), ()), (), tuple(self._tensors[v] for v in node.outputs))
        labels = tuple(dict.fromkeys(one.label for one in (*visited, node)))
        return FusedTask(op, tuple(operands), epilogue, None, labels, layer=node.layer)

    def _prologues(self, head: Node, visited: list[Node]) -> list[Fragment]:
        return [Fragment(v.shape, *self._record([], [v], [], [], visited)) for v in head.inputs]

    def _record(
        self,
        stored: Sequence[Value],
        passed: Sequence[Value],
        given: Sequence[Value],
        own: Iterable[Node],
        visited: list[Node],
    ) -> tuple[Formula, tuple[Tensor, ...]]:
        """The formula that gives the `stored` and then the `passed` values, and what it reads.

        `passed` values go on to an anchor or a reducer. The formula computes the `own` nodes and
        the recomputed values, and those nodes are appended to `visited`.
        """
        recorder, own, values = FormulaRecorder(), set(own), [*stored, *passed]
        terms = {v: recorder.input(n, widened(v.dtype)).cast(v.dtype) for n, v in enumerate(given)}
        reads: dict[Tensor, int] = {}
        # Without recursion: a chain of recomputed values may be long.
        pending = list(reversed(values))
        while pending:
            value = pending[-1]
            node = self._maker.get(value)
            if value in terms:
                pending.pop()
            elif node is None or not (node in own or value in self._recomputed):
                position = reads.setdefault(self._tensors[value], len(given) + len(reads))
                terms[value] = recorder.input(position, value.dtype)
            elif missing := [source for source in node.inputs if source not in terms]:
                pending += reversed(missing)
            else:
                assert isinstance(node.op, Elementwise)
                made = node.op.terms([terms[source] for source in node.inputs])
                terms[value] = made[node.place_of(value)]
                visited.append(node)
        results = [*(terms[v] for v in stored), *(terms[v].widen() for v in passed)]
        return recorder.formula(results), tuple(reads)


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
