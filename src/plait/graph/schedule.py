"""The passes in order: from a traced graph to the tasks that a back end compiles."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice

from plait.core.collector import without_collections
from plait.core.layout import Strides
from plait.graph.chains import chained, linked
from plait.graph.expand import expand
from plait.graph.fusion import fuse
from plait.graph.kinds import Guard, Hold, Host
from plait.graph.layouts import choose_layouts
from plait.graph.memory import Uses, share_storage
from plait.graph.nodes import Dataflow, Value
from plait.graph.recomputing import Bundle, Lifetimes
from plait.graph.repeating import with_repeats
from plait.graph.tasks import FusedTask
from plait.graph.tensors import Tensor
from plait.graph.views import Alias, Slice, View


@dataclass(frozen=True)
class RangeCheck:
    """Each index in `tensor`, a view of a plan's input, must be in `range(count)` or `ignored`."""

    who: str
    tensor: Tensor
    count: int
    ignored: int | None


@dataclass(frozen=True)
class Schedule:
    """`in_place` holds each (output, input) pair of positions that may be one array."""

    tasks: tuple[FusedTask, ...]
    outputs: tuple[Tensor, ...]
    in_place: frozenset[tuple[int, int]]
    checks: tuple[RangeCheck, ...]
    keeps_denormals: bool
    tensors: int  # The number of inputs and outputs.

    def holds(self, device: str) -> list[Hold]:
        """Makers of the context managers that each run on "cpu" or "cuda" must enter."""
        guarded: dict[Guard, list[Host]] = {}
        for op in (task.op for task in self.tasks):
            if isinstance(op, Host) and op.guard:
                guarded.setdefault(op.guard, []).append(op)
        return [guard(ops, device) for guard, ops in guarded.items()]


@dataclass(frozen=True)
class Draft:
    """The fused tasks, while each value still has a storage of its own."""

    tasks: Sequence[FusedTask]
    inputs: Sequence[Tensor]
    outputs: tuple[Tensor, ...]
    updates: Sequence[tuple[Tensor, Tensor]]
    checks: tuple[RangeCheck, ...]
    keeps_denormals: bool
    on_a_gpu: bool

    @without_collections()
    def schedule(self) -> Schedule:
        shared = share_storage(self.tasks, self.updates)
        return self._finished(self.tasks, chained(shared, self.on_a_gpu))

    def lifetimes(self, usual: Sequence[FusedTask], own_bytes: Sequence[int]) -> Lifetimes:
        """`usual` are the tasks of `schedule`. Their chains stay, since those order some sums."""
        tasks, bundles = iter(self.tasks), []
        for task, nbytes in zip(usual, own_bytes, strict=True):
            if own := tuple(islice(tasks, 1 + len(task.chain.before) if task.chain else 1)):
                bundles.append(Bundle(own, task.chain, nbytes))
        return Lifetimes(bundles, {new.storage for _, new in self.updates})

    @without_collections()
    def with_bundles(self, bundles: Sequence[Bundle]) -> Schedule:
        tasks = [task for bundle in bundles for task in bundle.tasks]
        # Overwriting an input could tie one slab of a chain to another.
        chains = (bundle.chain for bundle in bundles for _ in bundle.tasks)
        apart = {n for n, chain in enumerate(chains) if chain}
        shared, joined = iter(share_storage(tasks, self.updates, apart)), []
        for bundle in bundles:
            own, chain = list(islice(shared, len(bundle.tasks))), bundle.chain
            joined.append(linked(own, chain.outer, chain.inner) if chain else own[0])
        return self._finished(tasks, [*joined, *shared])

    def _finished(self, unshared: Sequence[FusedTask], tasks: Sequence[FusedTask]) -> Schedule:
        uses, count = Uses(unshared), len(self.inputs) + len(self.outputs)
        in_place = frozenset(
            (m, n)
            for m, new in enumerate(self.outputs)
            for n, old in enumerate(self.inputs)
            if new.shape == old.shape and uses.may_overwrite(new, old)
        )
        rest = self.checks, self.keeps_denormals, count
        return Schedule(tuple(tasks), self.outputs, in_place, *rest)


@without_collections()  # A collection would walk the whole graph, and free next to nothing.
def draft(
    graph: Dataflow,
    inputs: Sequence[Strides],
    outputs: Sequence[Strides | None],
    states: int = 0,
    *,
    on_a_gpu: bool = False,
    has_bfloat16: bool = False,
) -> Draft:
    """The last `states` inputs are state, whose changes the caller keeps track of.

    On a GPU, a product reads its inputs from memory rather than computing them. They are 16-bit
    where the product's math mode allows. On a CPU that `has_bfloat16` instructions, a product with
    one such input rounds the other one too.
    """
    expanded = expand(graph, inputs, on_a_gpu, has_bfloat16)
    laid_out = with_repeats(choose_layouts(expanded, inputs, outputs))
    tensors = laid_out.tensors
    # Views and equal nodes share a storage, which may so have readers of both kinds.
    loose, exact = (
        {tensors[x].storage for x in own if x in tensors}
        for own in (expanded.loose, expanded.exact)
    )
    tasks = fuse(laid_out, on_a_gpu, set() if on_a_gpu else loose - exact)
    given = [tensors[value] for value in expanded.inputs]
    results = [tensors[value] for value in laid_out.outputs]
    if states and not graph.updates:
        tasks = _with_fixed_work(tasks, given[-states:])
    updates = [(tensors[old], tensors[new]) for old, new in laid_out.updates]
    checks = _range_checks(graph, dict(zip(graph.inputs, given, strict=True)))
    strict = any(node.op.keeps_denormals for node in graph.nodes)
    return Draft(tasks, given, tuple(results), updates, checks, strict, on_a_gpu)


def _with_fixed_work(tasks: Sequence[FusedTask], states: Sequence[Tensor]) -> list[FusedTask]:
    """Marks the elementwise tasks that depend on state alone, and the storages that they fill."""
    uses, marked = Uses(tasks), []

    def fix(tensors: Sequence[Tensor]) -> None:
        for tensor in tensors:
            assert tensor.storage is not None
            tensor.storage.is_fixed = True

    fix(states)
    for task in tasks:
        stores = task.epilogue.stores
        is_own = all(
            t.storage and t.storage.slot is None and uses.stored[t.storage] == {t} for t in stores
        )
        is_fixed = is_own and not task.op and not task.reduction and task.epilogue.is_fixed
        fix(stores if is_fixed else ())
        marked.append(replace(task, is_fixed=is_fixed))
    return marked


def _range_checks(graph: Dataflow, known: dict[Value, Tensor]) -> tuple[RangeCheck, ...]:
    """Indices that are inputs, or views of inputs, are checked. No kernel trusts an index."""
    checks, copied = [], set[Value]()
    for node in graph.nodes:
        if isinstance(node.op, View | Alias) and (source := known.get(node.inputs[0])):
            result, window = node.outputs[0], None
            if isinstance(node.op, View) and node.inputs[0] not in copied:
                window = node.op.window(source.shape, source.strides)
            if window:
                known[result] = source.window(result.shape, *window)
            elif not isinstance(node.op, Slice):
                # The view has all the source's elements, so checking the source is enough.
                known[result] = source
                if isinstance(node.op, View) or node.inputs[0] in copied:
                    copied.add(result)
        for who, value, count, ignored in node.op.index_limits(node):
            if value in known:
                checks.append(RangeCheck(who, known[value], count, ignored))
    return tuple(dict.fromkeys(checks))
