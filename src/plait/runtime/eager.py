"""Eager calls. Each is a cached plan of one operator."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from plait.backends.cpu import settings
from plait.backends.gpu.device import Gpu
from plait.core.arrays import AnyArray, as_any_array
from plait.core.interrupts import contained
from plait.core.lru import Lru
from plait.core.spec import Spec, spec_of
from plait.graph.blend import Into, blend_factors
from plait.graph.call import record_call
from plait.graph.nodes import Op, Recipe, Type, Value
from plait.graph.state import State
from plait.graph.trace import tracing
from plait.runtime import devices
from plait.runtime.compiling import compiled
from plait.runtime.executable import Executable, strides_like
from plait.runtime.inputs import signature, to_any_array, writable_spec
from plait.runtime.workspace import Workspace

# Eager calls share one workspace, and keep it between calls unless it is large.
SHARED_WORKSPACE = Workspace(keep_bytes=256 << 20)


class _Eager(NamedTuple):
    executable: Executable
    constants: tuple[State, ...]
    replaceable: range


_plans: Lru[_Eager] = Lru(256)


def run(op: Op | Recipe, sources: Sequence[Any], into: Sequence[Into]) -> Sequence[AnyArray]:
    who = op.name
    # Plain arrays skip the checks here. Their dtype is checked when the plan is made.
    inputs = [
        x if type(x) is np.ndarray and x.flags.aligned else to_any_array(x, who) for x in sources
    ]
    outs: list[AnyArray | None] = []
    factors: list[list[AnyArray]] = []
    key: tuple[Any, ...] = op, signature(inputs), settings.current()
    for place in into:
        out = None if place.out is None else as_any_array(place.out, who, writable=True)
        outs.append(out)
        factors.append([to_any_array(factor, who) for factor in blend_factors(who, place)])
        key += (None if out is None else signature([out]), len(factors[-1]))
    key += (gpu := devices.chosen(who, None, inputs + outs),)
    plan = _plans.get(key) or _plans.put(key, _plan(op, inputs, outs, factors, gpu))
    executable = plan.executable
    if gpu:
        executable.check_places(who, inputs + outs)
    if into:
        for out, own in zip(outs, factors, strict=True):
            inputs += [*own, out] if out is not None and len(own) == 2 else own
        executable.check_overlap(who, inputs, outs, plan.replaceable)
    results = executable.results(who, inputs, outs)
    SHARED_WORKSPACE.run(who, executable, inputs, executable.located(plan.constants), results)
    return results


@contained
def _plan(
    op: Op | Recipe,
    inputs: Sequence[AnyArray],
    outs: Sequence[AnyArray | None],
    factors: Sequence[Sequence[AnyArray]],
    gpu: Gpu | None,
) -> _Eager:
    specs: list[Spec] = []
    with tracing() as trace:

        def declare(array: AnyArray) -> Value:
            specs.append(spec_of(as_any_array(array, op.name)))
            return trace.input(Type(array.shape, array.dtype))

        values, earlier, scalars = list(map(declare, inputs)), [], []
        for out, own in zip(outs, factors, strict=True):
            scalars.append(list(map(declare, own)))
            if out is None or len(own) == 2:
                earlier.append(None if out is None else declare(out))
            else:
                # Unless it is blended in, `out` only gives the result its shape and type.
                earlier.append(Value(out.shape, out.dtype, trace))
        results = record_call(op, values, earlier, scalars)
    strides = [strides_like(y, specs[op.leading_input] if inputs else None) for y in results]
    for n, out in enumerate(outs):
        if out is not None:
            strides[n] = writable_spec(op.name, out).strides
    constants = tuple(trace.captured)
    every = [*specs, *(constant.spec for constant in constants)]
    executable = compiled(trace.graph(results), every, strides, gpu, len(constants))
    return _Eager(executable, constants, range(0 if op.in_place else len(inputs), len(specs)))
