"""Fusing elementwise work and reductions into their neighbours.

1. Nodes that share a loop form a group, as `grouping` describes.
2. A value in a group without an anchor is never stored, if its readers can compute it themselves
   without moving more memory. Nor is a float32 that is only a widened 8 or 16-bit value.
3. Each group becomes a task that stores only what later tasks read.
4. A `loose` value that is never stored is not rounded either.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence, Set
from dataclasses import replace
from typing import TypeAlias

from plait.core.dtypes import FLOAT32, widened
from plait.graph.formula import Formula, FormulaRecorder, Term, identity
from plait.graph.grouping import MAX_NODES, Cluster, Grouping
from plait.graph.kinds import Anchor, Elementwise, Host
from plait.graph.layouts import LaidOut, is_ordered
from plait.graph.lenses import Lens
from plait.graph.nodes import Node, Value
from plait.graph.tasks import Fragment, FusedTask, Reduction
from plait.graph.tensors import Storage, Tensor

# The most instructions per element that are worth executing more than once.
_CHEAP = 10
_WIDENING = 2  # A cast, and a scale.

# A value, and the lenses that lead from its shape to that of the formula which needs it.
_Seen: TypeAlias = tuple[Value, tuple[Lens, ...]]


def fuse(graph: LaidOut, on_a_gpu: bool, loose: Set[Storage | None]) -> list[FusedTask]:
    return _Fuser(graph, on_a_gpu, loose).tasks()


class _Fuser:
    def __init__(self, graph: LaidOut, on_a_gpu: bool, loose: Set[Storage | None]) -> None:
        self._loose = loose
        self._grouping = grouping = Grouping(graph)
        self._tensors, self._on_a_gpu = grouping.tensors, on_a_gpu
        results = (*graph.outputs, *(new for _, new in graph.updates))
        self._results = {graph.tensors[value].storage for value in results}
        self._needed = set(self._results)  # Gains each storage that a task reads.
        self._recomputed: set[Value] = set()
        self._lenses: dict[Value, set[Lens]] = defaultdict(set)
        for base, lens in grouping.bases.values():
            self._lenses[base].add(lens)
        for group in grouping.groups:
            for value in group.values:
                if self._is_widened(value) or (
                    group.is_plain and self._is_worth_recomputing(value, group)
                ):
                    self._recomputed.add(value)

    # Recomputing.

    def _is_widened(self, value: Value) -> bool:
        """Whether it is hardly more than one narrower value, which is then stored instead."""
        grouping, node = self._grouping, self._grouping.maker[value]
        if (
            not isinstance(node.op, Elementwise)
            or value.dtype != FLOAT32
            or self._must_be_stored(value)
        ):
            return False
        sources = [x for x in node.inputs if self._tensors[x].is_streamed]
        if len(sources) != 1 or sources[0].dtype.itemsize >= 4 or sources[0] in self._recomputed:
            return False
        recorder = FormulaRecorder()
        terms = node.op.terms([recorder.input(n, x.dtype) for n, x in enumerate(node.inputs)])
        heads = (
            r.head.op for r, position in grouping.readers[value] if r.head and position is not None
        )
        return (
            recorder.formula(terms).cost <= _WIDENING
            and not any(isinstance(op, Host) or self._on_a_gpu for op in heads)
            and self._tensors[sources[0]].strides == self._tensors[value].strides
            and all(
                lens.show(self._tensors[x]) for lens in self._lenses[value] for x in node.inputs
            )
        )

    def _must_be_stored(self, value: Value) -> bool:
        return (
            self._tensors[value].storage in self._results or value in self._grouping.partly_viewed
        )

    def _is_worth_recomputing(self, value: Value, group: Cluster) -> bool:
        grouping = self._grouping
        if self._must_be_stored(value):
            return False
        readers = [reader for reader in grouping.readers[value] if reader[0] is not group]
        if not readers:
            return True
        if lenses := self._lenses[value]:
            _, own = self._record([value], [], [], [grouping.maker[value]], [])
            if not all(lens.show(tensor) for lens in lenses for tensor in own):
                return False
        formula, reads = self._record([value], [], [], group.nodes, [])
        streams = [tensor for tensor in reads if tensor.is_streamed]
        heads = [r.head.op for r, position in readers if r.head and position is not None]
        if any(isinstance(op, Host) for op in heads) or len(reads) > MAX_NODES:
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
        for group in reversed(self._grouping.groups):
            if task := self._task(group):
                tasks.append(task)
                self._needed.update(t.storage for t in task.reads)
        return tasks[::-1]

    def _task(self, group: Cluster) -> FusedTask | None:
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
        task = FusedTask(anchor, operands, epilogue, reduction, labels, types=types, layer=layer)
        return replace(task, flops=head.op.flops(head)) if head else task

    def _epilogue(self, group: Cluster, reduced: list[Value], visited: list[Node]) -> Fragment:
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
        flops = op.flops(node)
        return FusedTask(op, tuple(operands), epilogue, None, labels, layer=node.layer, flops=flops)

    def _prologues(self, head: Node, visited: list[Node]) -> list[Fragment]:
        assert isinstance(head.op, Anchor)
        # On every processor, so that results do not depend on what else reads the value.
        rounds = head.op.suits_matrix_units(head)
        return [
            Fragment(v.shape, *self._record([], [v], [], [], visited, rounds=rounds))
            for v in head.inputs
        ]

    def _term_for(self, value: Value, term: Term) -> Term:
        storage = self._tensors[value].storage
        return replace(term, is_loose=storage in self._loose and storage not in self._needed)

    def _record(
        self,
        stored: Sequence[Value],
        passed: Sequence[Value],
        given: Sequence[Value],
        own: Iterable[Node],
        visited: list[Node],
        *,
        rounds: bool = False,
    ) -> tuple[Formula, tuple[Tensor, ...]]:
        """The formula that gives the `stored` and then the `passed` values, and what it reads.

        `passed` values go on to an anchor or a reducer. The formula computes the `own` nodes and
        the recomputed values, and those nodes are appended to `visited`. With `rounds`, passed
        values are rounded even if they are loose.
        """
        recorder, own = FormulaRecorder(), set(own)
        terms: dict[_Seen, Term] = {
            (v, ()): self._term_for(v, recorder.input(n, widened(v.dtype)).cast(v.dtype))
            for n, v in enumerate(given)
        }
        reads: dict[Tensor, int] = {}
        # Without recursion: a chain of recomputed values may be long.
        pending: list[_Seen] = [(value, ()) for value in reversed([*stored, *passed])]
        while pending:
            value, lenses = seen = pending[-1]
            node, base = self._grouping.maker.get(value), self._grouping.bases.get(value)
            if seen in terms:
                pending.pop()
            elif base and base[0] in self._recomputed:
                if (behind := (base[0], (base[1], *lenses))) in terms:
                    terms[seen] = terms[behind]
                else:
                    pending.append(behind)
            elif node is None or not (node in own or value in self._recomputed):
                position = reads.setdefault(self._shown(*seen), len(given) + len(reads))
                terms[seen] = recorder.input(position, value.dtype)
            elif missing := [(x, lenses) for x in node.inputs if (x, lenses) not in terms]:
                pending += reversed(missing)
            else:
                assert isinstance(node.op, Elementwise)
                made = node.op.terms([terms[source, lenses] for source in node.inputs])
                terms[seen] = self._term_for(value, made[node.place_of(value)])
                visited.append(node)
        results = [terms[v, ()] for v in stored]
        results += [
            terms[v, ()].cast(widened(v.dtype)) if rounds else terms[v, ()].widen() for v in passed
        ]
        return recorder.formula(results), tuple(reads)

    def _shown(self, value: Value, lenses: Sequence[Lens]) -> Tensor:
        tensor = self._tensors[value]
        for lens in lenses:
            shown = lens.show(tensor)
            assert shown is not None
            tensor = shown
        return tensor
