"""Taking arrays from a caller. Generated code trusts its pointers, so all is checked here."""

from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np

from plait.core.arrays import AnyArray, Array, as_any_array, as_array, strides_of
from plait.core.errors import InvalidArgument
from plait.core.layout import overlaps_itself
from plait.core.spec import Spec, spec_of
from plait.graph.nodes import Value
from plait.graph.state import State
from plait.graph.trace import escaped


def to_array(source: Any, who: str) -> Array:
    """`source` as a NumPy array on the host."""
    return as_array(to_any_array(source, who), who)


def to_any_array(source: Any, who: str) -> AnyArray:
    if type(source) is not np.ndarray:
        if isinstance(source, Value):
            raise escaped(source, who)
        if isinstance(source, State):
            return source.value
    return as_any_array(source, who)


def signature(arrays: Iterable[AnyArray]) -> Hashable:
    """Equal for arrays that one plan fits. It is quicker to make than their specs."""
    return tuple([(array.shape, array.strides, array.dtype) for array in arrays])


def check_match(who: str, name: str, array: AnyArray, spec: Spec) -> None:
    if array.shape != spec.shape or array.dtype != spec.dtype or strides_of(array) != spec.strides:
        raise InvalidArgument(f"{who}: {name} is {spec_of(array)}; the plan is for {spec}")


def writable_spec(who: str, out: AnyArray) -> Spec:
    spec = spec_of(out)
    if overlaps_itself(spec.shape, spec.strides):
        raise InvalidArgument(f"{who}: out is {spec}, so some of its elements may share memory")
    return spec
