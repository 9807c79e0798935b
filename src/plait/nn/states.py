"""Parameters and state dicts, from a list of named parts."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np

from plait.core.arrays import Array
from plait.core.errors import InvalidArgument
from plait.graph.state import State
from plait.nn.parts import Counter, Parameter
from plait.runtime.inputs import to_array

Parts: TypeAlias = Iterable[tuple[str, Any]]


def names(parts: Parts) -> dict[Parameter, list[str]]:
    """Each parameter's names. One that layers share has several."""
    found: dict[Parameter, list[str]] = {}
    for name, part in parts:
        if isinstance(part, Parameter):
            found.setdefault(part, []).append(name)
    return found


def parameters(parts: Parts) -> dict[str, Parameter]:
    return {own[0]: parameter for parameter, own in names(parts).items()}


def _stored(parts: Parts) -> dict[str, State]:
    return {
        name: part
        for name, part in parts
        if isinstance(part, State) and (not isinstance(part, Counter) or part.in_state_dict)
    }


def state_dict(parts: Parts) -> dict[str, Array]:
    return {name: np.array(state.value, order="C") for name, state in _stored(parts).items()}


def _inherited(states: Mapping[str, State], given: Mapping[str, Array]) -> dict[str, Array]:
    """Entries for states that were split off a `former` one, which older state dicts hold whole.

    Nothing is inherited if any state with the same `former` has an entry of its own.
    """
    entries = {states[name]: array for name, array in given.items()}
    split = {id(state.former) for state in entries}
    found = {}
    for name, state in states.items():
        source: State | Array | None = state
        while isinstance(source, State) and source not in entries:
            source = None if id(source.former) in split else source.former
        if source is not None and source is not state:
            found[name] = entries[source] if isinstance(source, State) else source
    return found


def load_state_dict(parts: Parts, arrays: Mapping[str, Any]) -> None:
    who, states = "load_state_dict", _stored(parts)
    if not isinstance(arrays, Mapping):
        raise InvalidArgument(f"{who}: got {type(arrays).__name__}; expected a mapping")
    given = {name: to_array(arrays[name], f"{who}: {name}") for name in states if name in arrays}
    given |= _inherited(states, given)
    problems = [f"{name!r} is not in the model" for name in arrays if name not in states]
    firsts: dict[State, str] = {}
    for name, state in states.items():
        array = given.get(name)
        if array is None:
            if not isinstance(state, Counter):
                problems.append(f"{name!r} is missing")
        elif not state.accepts(array):
            problems.append(
                f"{name!r} is {array.dtype} {array.shape}, not {state.dtype} {state.shape}"
            )
        elif firsts.setdefault(state, name) != name and not np.array_equal(
            given[firsts[state]], array, equal_nan=True
        ):
            problems.append(f"{firsts[state]!r} and {name!r} differ, and the model has them tied")
    if problems:
        more = f"; and {len(problems) - 8} more" if len(problems) > 8 else ""
        raise InvalidArgument(f"{who}: {'; '.join(problems[:8])}{more}")
    for name, array in given.items():
        states[name].load(array)
        states[name].loads += 1
