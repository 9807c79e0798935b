"""Making a new routine from an old one, step by step."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from plait.graph.vocabulary import WORDS
from plait.stored import format
from plait.stored.format import Routine, Step

# A step's place in its routine, and the number of one of its results.
Reference: TypeAlias = tuple[int, int]
_EFFECTS = format.REQUIRE, format.ASSIGN, format.REHEARSE, format.REPLACE, format.END, format.RETURN


def reference_in(entry: Any) -> Reference | None:
    is_one = isinstance(entry, dict) and "step" in entry
    return (entry["step"], entry.get("result", 0)) if is_one else None


def tagged(step: Step, *tags: str) -> Iterator[dict[str, Any]]:
    """The entries among a step's arguments that have one of the tags, such as "part"."""
    entries = format.nested([*step.arguments, *step.options.values()])
    return (x for x in entries if isinstance(x, dict) and not x.keys().isdisjoint(tags))


def named_arguments(step: Step) -> dict[str, Any]:
    """A word's arguments by their names, with the defaults."""
    bound = inspect.signature(WORDS[step.op]).bind(*step.arguments, **step.options)
    bound.apply_defaults()
    return dict(bound.arguments)


def _with_references(entry: Any, change: Callable[[Reference], Any]) -> Any:
    if reference := reference_in(entry):
        return change(reference)
    if isinstance(entry, dict):
        return {key: _with_references(inner, change) for key, inner in entry.items()}
    return [_with_references(x, change) for x in entry] if isinstance(entry, list) else entry


class Editor:
    """`places` says which new step stands for each old one."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.places: dict[int, int] = {}

    def moved(self, entry: Any, others: Mapping[Reference, Any] | None = None) -> Any:
        """An argument of an old step, for a new one. `others` replace some results."""

        def change(old: Reference) -> Any:
            return (others or {}).get(old) or {"step": self.places[old[0]], "result": old[1]}

        return _with_references(entry, change)

    def write(self, op: str, arguments: Sequence[Any], layer: str, **options: Any) -> Any:
        """Adds a step, and gives the entry for its first result."""
        self.steps.append(Step(op, list(arguments), options, layer))
        return {"step": len(self.steps) - 1}

    def copy(self, place: int, step: Step, others: Mapping[Reference, Any] | None = None) -> None:
        self.places[place] = len(self.steps)
        options = {name: self.moved(entry, others) for name, entry in step.options.items()}
        self.steps.append(
            Step(step.op, self.moved(list(step.arguments), others), options, step.layer)
        )


def pruned(routine: Routine) -> Routine:
    """Without the steps that nothing needs."""
    needed, editor = set[int](), Editor()
    for place, step in reversed(list(enumerate(routine))):
        if place in needed or step.op in _EFFECTS:
            needed.update([place], (entry["step"] for entry in tagged(step, "step")))
    for place in sorted(needed):
        editor.copy(place, routine[place])
    return editor.steps
