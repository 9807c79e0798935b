"""A stored graph, as JSON and a list of arrays. `docs/checkpoints.md` describes the format."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from plait.core import options
from plait.core.arrays import Array
from plait.core.dtypes import as_dtype
from plait.core.errors import DataError
from plait.core.layout import Order
from plait.graph import vocabulary
from plait.graph.nodes import Type
from plait.nn import noise, normalization  # noqa: F401 (they add words)
from plait.ops import interpolation  # noqa: F401
from plait.stored.sizes import ARITHMETIC

MAX_STEPS, MAX_NESTING = 200_000, 12
# The steps that are neither words nor arithmetic.
INPUT, READ, REQUIRE, ASSIGN = "input", "read", "require", "assign"
REHEARSE, REPLACE, END, RETURN = "rehearse", "replace", "end", "return"
_OTHERS = INPUT, READ, REQUIRE, ASSIGN, REHEARSE, REPLACE, END, RETURN
PARAMETER, FROZEN, BUFFER, COUNTER, RANDOM = "parameter", "frozen", "buffer", "counter", "random"


class Step(NamedTuple):
    """One call. Its arguments and options are as JSON holds them."""

    op: str
    arguments: Sequence[Any]
    options: Mapping[str, Any]
    layer: str


Routine = Sequence[Step]


class StoredPart(NamedTuple):
    """An entry of the state dict, or a stream of random numbers. A tied one has several names."""

    kind: str
    names: Sequence[str]
    order: Order | None


@dataclass(frozen=True)
class StoredGraph:
    """Each mode has one or more routines. For any input, the first whose conditions hold is run.

    `inputs` are those that it was recorded with.
    """

    inputs: Sequence[Type]
    parts: Sequence[StoredPart]
    training: Sequence[Routine] = field(repr=False)
    inference: Sequence[Routine] = field(repr=False)
    constants: Sequence[Array] = field(repr=False)

    def as_json(self) -> dict[str, Any]:
        return {
            "vocabulary": vocabulary.VERSION,
            "inputs": [[x.shape, x.dtype.name] for x in self.inputs],
            "parts": self.parts,
            "training": self.training,
            "inference": self.inference,
        }


class NewerVocabularyError(DataError):
    pass


def parsed(about: Mapping[str, Any], constants: Sequence[Array]) -> StoredGraph:
    """Checks the outline. The words check their own arguments when the graph is traced."""
    who = "the graph"
    if options.integer(who, "its vocabulary", about["vocabulary"]) > vocabulary.VERSION:
        raise NewerVocabularyError(
            f"its graph has vocabulary {about['vocabulary']}; this Plait knows up to "
            f"{vocabulary.VERSION}, so upgrade Plait"
        )
    modes = about["training"], about["inference"]
    count = sum(len(routine) for routines in modes for routine in routines)
    options.integer(who, "the number of steps", count, most=MAX_STEPS)
    training, inference = ([list(map(_step, routine)) for routine in mode] for mode in modes)
    if not training or not inference:
        raise ValueError("the graph lacks a mode")
    inputs = [Type(options.shape(who, "an input", s), as_dtype(t, who)) for s, t in about["inputs"]]
    parts = list(map(_part, about["parts"]))
    return StoredGraph(inputs, parts, training, inference, constants)


def _part(entry: Any) -> StoredPart:
    kind, names, order = entry
    options.choice("the graph", "a part", kind, (PARAMETER, FROZEN, BUFFER, COUNTER, RANDOM))
    if not names or not isinstance(names, list) or not all(isinstance(x, str) for x in names):
        raise ValueError("a part of the graph has no names")
    return StoredPart(kind, names, None if order is None else tuple(order))


def _step(entry: Any) -> Step:
    step = Step(*entry)
    if not (step.op in vocabulary.WORDS or step.op in ARITHMETIC or step.op in _OTHERS):
        raise ValueError(f"the graph has the unknown operator {step.op[:40]!r}")
    if tuple(map(type, step)) != (str, list, dict, str):
        raise ValueError(f"a step of {step.op} is malformed")
    for _ in nested([step.arguments, step.options]):
        pass
    return step


def nested(entry: Any, depth: int = 0) -> Iterator[Any]:
    """An entry of JSON, and all that is in it."""
    if depth > MAX_NESTING:
        raise ValueError(f"an argument is nested more than {MAX_NESTING} deep")
    yield entry
    if isinstance(entry, list | dict):
        for inner in entry.values() if isinstance(entry, dict) else entry:
            yield from nested(inner, depth + 1)


def as_literal(number: float) -> Any:
    """JSON has no infinity or NaN."""
    return number if math.isfinite(number) else {"float": repr(number)}


def results_of(returned: Any) -> list[Any]:
    """All that a step gives, in the order that later steps count it."""
    if not isinstance(returned, tuple | list | dict):
        return [returned]
    branches = returned.values() if isinstance(returned, dict) else returned
    return [leaf for branch in branches for leaf in results_of(branch)]
