"""A function's results together with the function that gives its gradients."""

from collections.abc import Callable, Sequence
from typing import Any

from plait.core.arrays import AnyArray
from plait.core.dtypes import FLOATS
from plait.core.errors import InvalidArgument
from plait.core.interrupts import contained
from plait.core.layout import Strides
from plait.core.spec import spec_of
from plait.graph import tree
from plait.graph.autodiff import backpropagate, saved_values
from plait.graph.nodes import Dataflow, Node, Type, Value
from plait.graph.state import State
from plait.graph.trace import Trace, active, tracing
from plait.graph.views import Alias, full
from plait.runtime import devices
from plait.runtime.compiling import compiled
from plait.runtime.eager import SHARED_WORKSPACE
from plait.runtime.executable import strides_like
from plait.runtime.inputs import to_any_array

Pullback = Callable[[Any], tuple[Any, ...]]


def vjp(function: Callable[..., Any], *inputs: Any) -> tuple[Any, Pullback]:
    """Returns `function(*inputs)` and its pullback, at once or inside a traced function.

    The pullback takes the gradient of the result, or a tuple if there are several, and returns a
    tuple with the gradient of each input. An integer input's is None.
    """
    if not callable(function):
        raise InvalidArgument(f"vjp: got {type(function).__name__}; expected a function")
    if trace := active():
        return _traced(trace, function, [trace.value_of(source, "vjp") for source in inputs])
    return _eager(function, [to_any_array(source, "vjp") for source in inputs])


def _traced(
    trace: Trace, function: Callable[..., Any], inputs: Sequence[Value]
) -> tuple[Any, Pullback]:
    sources = [trace.add(Alias(), [value])[0] for value in inputs]
    start = len(trace.nodes)
    returned = tree.mapped(lambda x: trace.value_of(x, "vjp: a result"), function(*sources))
    nodes = trace.nodes[start:]

    def pullback(grads: Any) -> tuple[Any, ...]:
        if active() is not trace:
            raise InvalidArgument("vjp: this pullback belongs to the traced function that made it")
        given = [trace.value_of(grad, "vjp") for grad in tree.leaves(grads)]
        return tuple(pulled_back("vjp", nodes, sources, tree.leaves(returned), given))

    return returned, pullback


def pulled_back(
    who: str, nodes: Sequence[Node], sources: Any, results: Sequence[Value], grads: Sequence[Value]
) -> Any:
    """Records the gradients of a tree of sources: zeros for an unused one, None for integers."""
    seeds = paired(who, results, grads)
    floats = [x for x in tree.leaves(sources) if x.dtype in FLOATS]
    found = dict(zip(floats, backpropagate(nodes, seeds, floats), strict=True))
    found |= {x: full(x.shape, 0, x.dtype) for x, grad in found.items() if grad is None}
    return tree.mapped(found.get, sources)


def paired(who: str, results: Sequence[Any], grads: Sequence[Any]) -> list[tuple[Any, Any]]:
    """Each result with its gradient, which must have the same shape and type."""
    if len(grads) != len(results):
        raise InvalidArgument(f"{who}: got {len(grads)} gradients for {len(results)} results")
    for n, (result, grad) in enumerate(zip(results, grads, strict=True)):
        if (grad.shape, grad.dtype) != (result.shape, result.dtype):
            raise InvalidArgument(
                f"{who}: gradient {n} is {grad.dtype} {grad.shape}; it must be like its result, "
                f"{result.dtype} {result.shape}"
            )
    return list(zip(results, grads, strict=True))


@contained
def _eager(function: Callable[..., Any], arrays: Sequence[AnyArray]) -> tuple[Any, Pullback]:
    """Traces once for two plans. The forward one also returns what the backward one needs."""
    with tracing() as trace:
        values = [trace.input(Type(array.shape, array.dtype)) for array in arrays]
        returned, pullback = _traced(trace, function, values)
        results, split = tree.leaves(returned), len(trace.nodes)
        seeds = [Value(result.shape, result.dtype, trace) for result in results]
        gradients = pullback(seeds)
    wanted, later = tree.leaves(gradients), trace.nodes[split:]
    saved = [value for value in saved_values(later, wanted) if value not in set(seeds)]
    specs = [spec_of(array) for array in arrays]
    strides: list[Strides | None] = [strides_like(y, specs[0] if specs else None) for y in results]
    forward = trace.graph([*results, *saved])
    made = _run(forward, [*arrays, *trace.captured], strides + [None] * len(saved))
    backward = Dataflow((*saved, *seeds), tuple(later), tuple(wanted)).pruned()
    likes = [spec for spec, grad in zip(specs, gradients, strict=True) if grad is not None]
    kept = made[len(results) :]

    def eager_pullback(grads: Any) -> tuple[Any, ...]:
        given = [to_any_array(grad, "vjp") for grad in tree.leaves(grads)]
        paired("vjp", results, given)
        found = _run(backward, [*kept, *given], list(map(strides_like, wanted, likes)))
        return tuple(tree.rebuilt(gradients, found))

    return tree.rebuilt(returned, made), eager_pullback


def _run(
    graph: Dataflow, inputs: Sequence[AnyArray | State], strides: Sequence[Strides | None]
) -> list[AnyArray]:
    arrays = [to_any_array(source, "vjp") for source in inputs]
    gpu = devices.chosen("vjp", None, arrays)
    executable = compiled(graph, [spec_of(array) for array in arrays], strides, gpu)
    executable.check_places("vjp", arrays)
    results = executable.results("vjp", arrays)
    SHARED_WORKSPACE.run("vjp", executable, arrays, (), results)
    return results
