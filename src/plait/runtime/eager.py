"""Eager calls. Each is a cached plan of one operator."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from plait.backends.cpu import settings
from plait.core.arrays import Array, address, as_array
from plait.core.lru import Lru
from plait.core.spec import spec_of
from plait.graph.call import Into, Recipe, blend_factors, blended, call_all
from plait.graph.nodes import Op, Type
from plait.graph.trace import tracing
from plait.runtime.executable import Executable, compiled, strides_like
from plait.runtime.inputs import signature, to_array, writable_spec
from plait.runtime.workspace import Workspace

# Eager calls share one workspace, and keep it between calls unless it is large.
SHARED_WORKSPACE = Workspace(keep_bytes=256 << 20)


class _Eager(NamedTuple):
    executable: Executable
    constants: tuple[Any, ...]
    replaceable: range


_plans: Lru[_Eager] = Lru(256)


def run(op: Op | Recipe, sources: Sequence[Any], into: Sequence[Into]) -> Sequence[Array]:
    who = op.name
    inputs = [to_array(source, who) for source in sources]
    outs = [
        None if place.out is None else as_array(place.out, who, writable=True) for place in into
    ]
    factors = [[to_array(f, who) for f in blend_factors(who, place)] for place in into]
    layouts = [None if out is None else signature([out]) for out in outs]
    key = op, signature(inputs), *layouts, *map(signature, factors), settings.current()
    plan = _plans.get(key) or _plans.put(key, _plan(op, inputs, outs, factors))
    for out, own in zip(outs, factors, strict=True):
        inputs += [*own, out] if out is not None and len(own) == 2 else own
    executable = plan.executable
    executable.check_overlap(who, inputs, outs, plan.replaceable)
    results = [
        executable.new_output(who, n) if n >= len(outs) or (out := outs[n]) is None else out
        for n in range(len(executable.outputs))
    ]
    tensors = [*map(address, inputs), *(c.address for c in plan.constants), *map(address, results)]
    SHARED_WORKSPACE.run(who, executable, tensors)
    return results


def _plan(
    op: Op | Recipe,
    inputs: Sequence[Array],
    outs: Sequence[Array | None],
    factors: Sequence[Sequence[Array]],
) -> _Eager:
    specs = [spec_of(array) for array in inputs]
    like = specs[op.leading_input] if specs else None
    with tracing() as trace:

        def declare(array: Array) -> Any:
            return trace.input(Type(array.shape, array.dtype))

        results = list(call_all(op, [declare(array) for array in inputs]))
        strides = [strides_like(result, like) for result in results]
        for n, (out, own) in enumerate(zip(outs, factors, strict=True)):
            values, earlier = [declare(factor) for factor in own], None
            specs += map(spec_of, own)
            if out is not None:
                spec = writable_spec(op.name, out)
                strides[n], earlier = spec.strides, declare(out)
                # Unless it is blended in, `out` only gives the result its type.
                if len(own) == 2:
                    specs.append(spec)
                else:
                    trace.inputs.pop()
            results[n] = blended(op.name, results[n], earlier, values)
    constants = tuple(trace.captured)
    executable = compiled(trace.graph(results), [*specs, *(c.spec for c in constants)], strides)
    return _Eager(executable, constants, range(0 if op.in_place else len(inputs), len(specs)))
