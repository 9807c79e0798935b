"""Figures of a model's weights, outputs and gradients."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from plait import ops
from plait.core.dtypes import FLOATS
from plait.core.errors import InvalidArgument
from plait.core.tables import table
from plait.graph import trace, tree, views
from plait.graph.autodiff import differentiable
from plait.graph.formula import Term, where
from plait.graph.kinds import Map, Reduce
from plait.graph.nodes import Value
from plait.graph.trace import record_all
from plait.nn.parts import matching
from plait.runtime.plan_cache import Bound, PlanCache
from plait.train.step.batch import Batch, planned
from plait.train.step.objective import Objective


@dataclass(frozen=True)
class TensorStatistics:
    """`std` has the divisor n. `zeros` is the share of elements that are 0."""

    mean: float
    std: float
    min: float
    max: float
    zeros: float


@dataclass(frozen=True, repr=False)
class Inspection:
    """Weights and gradients by parameter name, and the others by layer name. `print` gives a table.

    A layer with several outputs, or that is called again, has "name", "name:1" and so on.
    """

    weights: Mapping[str, TensorStatistics]
    gradients: Mapping[str, TensorStatistics]
    outputs: Mapping[str, TensorStatistics]
    output_gradients: Mapping[str, TensorStatistics]

    def __repr__(self) -> str:
        rows = [("", "", *(field.name for field in dataclasses.fields(TensorStatistics)))]
        for kind, found in vars(self).items():
            for name, figures in found.items():
                numbers = (f"{figure:.3g}" for figure in dataclasses.astuple(figures))
                rows.append((kind.replace("_", " ").removesuffix("s"), name, *numbers))
        return table(rows, left=2)


def _terms(x: Term) -> Sequence[Term]:
    return x, -x, x, where(x.eq(0), x.like(1), 0)


def _record_figures(x: Value) -> Any:
    reduce = Reduce(("moments", "max", "max", "sum"), tuple(range(x.ndim)))
    *figures, zeros = record_all(reduce, *record_all(Map(_terms), x))
    return *figures, ops.divide(zeros, x.size)


def inspect(
    objective: Objective, plans: PlanCache, x: Any, target: Any, layers: Sequence[str]
) -> Inspection:
    if not isinstance(layers, tuple | list) or not all(isinstance(name, str) for name in layers):
        raise InvalidArgument(f"inspect: layers is {layers!r}; it must be a list of names")

    def record(x: Any, target: Any) -> Any:
        now, outputs = trace.current(), dict[str, Value]()

        def watch(path: str, layer: object, inputs: Any, call: Callable[..., Any]) -> Any:
            results = call(*inputs)
            for y in tree.leaves(results):
                if path and isinstance(y, Value) and y.dtype in FLOATS:
                    names = (f"{path}:{n}" if n else path for n in range(len(outputs) + 1))
                    outputs[next(name for name in names if name not in outputs)] = y
            return results

        named = objective.state.parameters()
        weights = {name: now.value_of(p, "inspect") for name, p in named.items()}
        with now.rehearsing():
            with_loss = target is not None
            traced = objective.record(x, target, training=True, with_loss=with_loss, watcher=watch)
        paths = [name.split(":")[0] for name in (*weights, *outputs)]
        wanted = matching("inspect", "layer", paths, layers) if layers else set(paths)
        weights, outputs = (
            {name: y for name, y in group.items() if name.split(":")[0] in wanted and y.size}
            for group in (weights, outputs)
        )
        grads: dict[tuple[int, str], Value] = {}
        if (loss := traced.loss) is not None:
            sources = {(0, name): w for name, w in weights.items() if not named[name].frozen}
            sources |= {(1, name): y for name, y in outputs.items()}
            seeds, nodes = [(loss, views.full((), 1, loss.dtype))], tuple(now.nodes)
            reached = differentiable(nodes, [loss], list(sources.values()))[1]
            sources = {key: value for key, value in sources.items() if value in reached}
            grads = objective.record_gradients("inspect", nodes, seeds, sources, checked=False)[0]
        ours, theirs = ({name: g for (k, name), g in grads.items() if k == n} for n in (0, 1))
        return tree.mapped(_record_figures, [weights, ours, outputs, theirs]), None

    def described(figures: Sequence[Any]) -> TensorStatistics:
        mean, variance, negated_least, most, zeros = map(float, figures)
        return TensorStatistics(mean, math.sqrt(variance), 0 - negated_least, most, zeros)

    def overflows(groups: Any) -> bool:
        return not all(map(math.isfinite, tree.leaves([groups[1], groups[3]])))

    def bind(batch: Batch) -> Bound[Any]:
        return batch.bind(plans, "inspect", record, (objective.state.version(), *layers))

    run = planned(objective, "inspect", x, target, bind, is_alone=True)[1].run
    scale = objective.state.loss_scale
    groups = scale.tried(run, overflows) if scale else run()
    return Inspection(*({name: described(f) for name, f in group.items()} for group in groups))
