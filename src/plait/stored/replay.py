"""Tracing a stored routine."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from plait.core.errors import Error, InvalidArgument
from plait.graph import trace
from plait.graph.nodes import Type, Value
from plait.graph.state import State
from plait.graph.vocabulary import WORDS
from plait.stored import format
from plait.stored.format import Routine, Step
from plait.stored.sizes import ARITHMETIC, FreeSize, plain

_LARGEST_NUMBER, _LONGEST_RANGE = 2**128, 2**20


class OtherSizeError(InvalidArgument):
    """A condition of the routine does not hold for these inputs."""


@dataclass(frozen=True)
class Player:
    """`parts` has the model's states and random layers, by name."""

    parts: Mapping[str, Any]
    constants: Sequence[State]

    def first_fit(self, routines: Sequence[Routine], inputs: Sequence[Type]) -> Routine:
        """The last routine is not tried: if it does not fit either, playing it says why."""
        for routine in routines[:-1]:
            if self.accepts(routine, inputs):
                return routine
        return routines[-1]

    def accepts(self, routine: Routine, inputs: Sequence[Type]) -> bool:
        try:
            with trace.tracing() as scratch:
                shapes = (Type(tuple(map(plain, x.shape)), x.dtype) for x in inputs)
                self.play(routine, list(map(scratch.input, shapes)))
        except InvalidArgument:
            return False
        return True

    def play(self, routine: Routine, inputs: Sequence[Value]) -> Any:
        now, prefix = trace.current(), trace.current().layer
        results, blocks = list[list[Any]](), list[ExitStack]()

        def argument(entry: Any) -> Any:
            if isinstance(entry, list):
                return tuple(map(argument, entry))
            if not isinstance(entry, dict):
                return entry
            if "step" in entry:
                return results[entry["step"]][entry.get("result", 0)]
            ((kind, inner),) = entry.items()
            return self._tagged(kind, argument(inner), inputs)

        with ExitStack() as unended:
            for step in routine:
                path = ".".join(filter(None, [prefix, step.layer]))
                with _naming(step, path):
                    given = argument(list(step.arguments))
                    if step.op == format.RETURN:
                        return given[0]
                    if step.op in (format.REHEARSE, format.REPLACE):
                        blocks.append(unended.enter_context(ExitStack()))
                        blocks[-1].enter_context(_block(step.op, given))
                    elif step.op == format.END:
                        blocks.pop().close()
                    with now.in_layer(path):
                        options = {name: argument(x) for name, x in step.options.items()}
                        results.append(format.results_of(_done(step.op, given, options, inputs)))
        raise InvalidArgument("the graph returns nothing")

    def _tagged(self, kind: str, inner: Any, inputs: Sequence[Value]) -> Any:
        match kind:
            case "part":
                return self.parts[inner]
            case "constant":
                return self.constants[inner]
            case "array":
                return self.constants[inner].value
            case "batch":
                return inputs[0].shape[0] * _number(inner[0]) + _number(inner[1])
            case "ellipsis":
                return Ellipsis
            case "slice":
                return slice(*inner)
            case "range":
                if len(range(*inner)) > _LONGEST_RANGE:
                    raise InvalidArgument("a range has over 2**20 numbers")
                return range(*inner)
        return {"list": list, "dict": dict, "float": float}[kind](inner)


def _block(op: str, pairs: Sequence[Any]) -> AbstractContextManager[None]:
    if op == format.REHEARSE:
        return trace.current().rehearsing()
    return trace.current().replacing(dict(_matching(*pair) for pair in pairs))


def _matching(state: Any, value: Any) -> tuple[State, Value]:
    if not isinstance(state, State) or (state.shape, state.dtype) != value.type:
        raise InvalidArgument(f"{value!r} cannot take the place of {state!r}")
    return state, value


def _done(op: str, given: Any, options: Mapping[str, Any], inputs: Sequence[Value]) -> Any:
    if op in WORDS:
        return WORDS[op](*given, **options)
    if op in ARITHMETIC:
        return _number(ARITHMETIC[op](*(given if op == "size" else map(_number, given))))
    match op:
        case format.INPUT:
            return inputs[given[0]]
        case format.READ:
            return trace.current().value_of(given[0], "the graph")
        case format.ASSIGN:
            trace.current().assign(*_matching(*given))
        case format.REQUIRE if _number(given[0]) != _number(given[1]):
            raise OtherSizeError("its code would take another path, or refuse")
    return None


def _number(x: Any) -> Any:
    if not isinstance(x, FreeSize | int | float) or abs(plain(x)) > _LARGEST_NUMBER:
        raise InvalidArgument("a size is no number, or is over 2**128")
    return x


@contextmanager
def _naming(step: Step, path: str) -> Iterator[None]:
    where = f"layer {path}: " if path else ""
    try:
        yield
    except InvalidArgument as error:
        raise type(error)(f"{where}{error}") from error
    except (Error, MemoryError):
        raise
    except Exception as error:  # The arguments come from a file, so they can be anything.
        raise InvalidArgument(f"{where}{step.op}: its arguments do not fit ({error!r})") from error
