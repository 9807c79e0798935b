"""Finding the layers of a routine that can run on integers: products with constant weights."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from plait.stored import format
from plait.stored.editing import Reference, named_arguments, reference_in, tagged
from plait.stored.format import Routine, Step

_PRODUCTS = {"conv": ("x", "w"), "linear": ("x", "w"), "matmul": ("a", "b")}
_TAGS = "step", "part", "constant", "array"


@dataclass(frozen=True, eq=False)
class FoundLayer:
    """A product, with the batch norm after it if that can be folded into its weights."""

    name: str
    sources: frozenset[str]  # The state behind its weights. With `name`, they identify it.
    place: int
    last: int  # The place of the batch norm, or else its own.
    data: Reference
    constants: Mapping[str, Any]  # The entries of its weight, bias and batch norm.
    options: Mapping[str, Any]
    eps: float
    pooled: Reference | None  # The tensor that `data` is the max pooling of, and nothing else.
    is_added: bool  # Whether its result is only added to another activation.

    @property
    def key(self) -> tuple[str, frozenset[str]]:
        return self.name, self.sources


class _LayerSearch:
    def __init__(self, routine: Routine) -> None:
        self.routine, self.names = routine, Counter[str]()
        self.readers: dict[int, list[int]] = defaultdict(list)
        # The state behind each step, or None if it depends on the input.
        self.sources: list[frozenset[str] | None] = []
        writes = (step for step in routine if step.op in (format.ASSIGN, format.REPLACE))
        self.written = {entry["part"] for step in writes for entry in tagged(step, "part")}
        for place, step in enumerate(routine):
            entries = [*tagged(step, *_TAGS, "batch")]
            self.sources.append(None if step.op == format.INPUT else self.behind(entries))
            for entry in tagged(step, "step") if step.op != "size" else ():
                self.readers[entry["step"]].append(place)

    def behind(self, entries: Iterable[Any]) -> frozenset[str] | None:
        found = set[str]()
        for entry in entries:
            own = self.sources[entry["step"]] if "step" in entry else {json.dumps(entry)}
            if own is None or "batch" in entry or entry.get("part") in self.written:
                return None
            found |= own
        return frozenset(found)

    def only_reader(self, place: int, op: str) -> int | None:
        readers = self.readers[place]
        return readers[0] if [self.routine[n].op for n in readers] == [op] else None

    def norm_after(self, place: int) -> tuple[int, dict[str, Any], float] | None:
        """The place, the constants and the eps of a batch norm that only scales and shifts."""
        if (after := self.only_reader(place, "batch_norm")) is None:
            return None
        given = named_arguments(self.routine[after])
        extras = (given[name] for name in ("residual", "activation", "out", "blend"))
        if any(extras) or not isinstance(given["stats"], list) or given["mode"] == "per_activation":
            return None
        constants = dict(zip(("mean", "variance"), given["stats"], strict=True))
        constants |= {"gain": given["scale"], "shift": given["bias"]}
        entries = (x for n in self.readers[after] for x in tagged(self.routine[n], "step"))
        gives_more = any(x["step"] == after and x.get("result") for x in entries)
        if gives_more or self.behind(constants.values()) is None:
            return None
        return after, constants, given["eps"]

    def pooled(self, data: Reference) -> Reference | None:
        step = self.routine[data[0]]
        given = named_arguments(step) if step.op == "max_pool" else {}
        source = reference_in(given.get("x"))
        is_alone = source and self.only_reader(source[0], "max_pool") == data[0]
        return source if is_alone and not (given["out"] or given["blend"]) else None

    def is_added(self, place: int) -> bool:
        if (reader := self.only_reader(place, "add")) is None:
            return False
        terms = [entry["step"] for entry in tagged(self.routine[reader], "step")]
        return any(term != place and self.sources[term] is None for term in terms)

    def layer(self, place: int, step: Step) -> FoundLayer | None:
        given = named_arguments(step)
        data, weight = (given.pop(name) for name in _PRODUCTS[step.op])
        constants = {"weight": weight} | ({"bias": x} if (x := given.pop("bias", None)) else {})
        source = reference_in(data)
        if not source or self.sources[source[0]] is not None or given["out"] or given["blend"]:
            return None
        can_fold = step.op == "conv" and not given["activation"]
        last, norm, eps = (can_fold and self.norm_after(place)) or (place, {}, 0.0)
        if (sources := self.behind([*constants.values(), *norm.values()])) is None:
            return None
        self.names[name := step.layer or step.op] += 1
        name += f"#{self.names[name]}" * (self.names[name] > 1)
        around = self.pooled(source), step.op == "conv" and self.is_added(last)
        return FoundLayer(name, sources, place, last, source, constants | norm, given, eps, *around)


def layers_of(routine: Routine) -> list[FoundLayer]:
    finder = _LayerSearch(routine)
    found = (finder.layer(n, step) for n, step in enumerate(routine) if step.op in _PRODUCTS)
    return list(filter(None, found))
