"""The names that a function's code loads, and what it does with each.

Instructions differ between versions of Python, so this goes by each one's *span*, its place in the
source. The expression around an instruction is the next instruction whose span contains its span.
"""

import dis
import functools
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

# The line and the column where an expression starts, and where it ends.
Span = tuple[tuple[int, int], tuple[int, int]]

GLOBAL, CELL, ATTRIBUTE, IMPORT, SELF = "global", "cell", "attribute", "import", "self"
_KINDS = {
    "LOAD_GLOBAL": GLOBAL,
    "LOAD_NAME": GLOBAL,
    "LOAD_DEREF": CELL,
    "LOAD_ATTR": ATTRIBUTE,
    "LOAD_METHOD": ATTRIBUTE,
    "LOAD_SUPER_ATTR": ATTRIBUTE,
    "IMPORT_FROM": ATTRIBUTE,
    "IMPORT_NAME": IMPORT,
}
_ADDING = "append", "extend", "add", "insert", "clear"
_ABOUT_THE_TYPE = "shape", "dtype", "ndim", "size"
_CALLS = "PRECALL", "CALL", "CALL_KW", "KW_NAMES"


class Use(NamedTuple):
    """One load of a name, or of `self`.

    The name may be followed by an `attribute` as in a.b, a `key` as in a["b"], or `arguments` as in
    a(b). An argument is given as its last name ("c" for b.c), as a text in quotes, or as None.
    `takers` are the spans of the operations that get the value, directly or by a local variable: in
    f(a.b[0]), the call of f. `only_measures` means that just a shape, type or length is taken.
    """

    name: str
    kind: str
    code: CodeType
    attribute: str | None = None
    key: str | None = None
    arguments: tuple[str | None, ...] | None = None
    takers: tuple[Span | None, ...] = (None,)
    only_writes: bool = False
    only_measures: bool = False


def _span(positions: Any) -> Span | None:
    line, end_line, column, end_column = positions
    return None if None in positions else ((line, column), (end_line, end_column))


def span_at(code: CodeType, offset: int) -> Span | None:
    """The span of the instruction at `offset`, which is a frame's `f_lasti`."""
    return _span(list(code.co_positions())[offset // 2])


@functools.lru_cache(maxsize=4096)
def uses_in(code: CodeType) -> tuple[Use, ...]:
    """The uses in `code`, and in the lambdas, comprehensions and functions inside it."""
    inner = (uses_in(own) for own in code.co_consts if isinstance(own, CodeType))
    return sum(inner, tuple(_Bytecode(code).uses()))


def _locals_loaded(step: dis.Instruction) -> tuple[str, ...]:
    names = step.argval if isinstance(step.argval, tuple) else (step.argval,)
    return names if "LOAD_FAST" in step.opname else ()


class _Bytecode:
    """One function's instructions, or *steps*. The methods name a step by its position, n."""

    def __init__(self, code: CodeType) -> None:
        self._code = code
        self._steps = [x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG"]
        self._spans = [_span(step.positions) for step in self._steps]
        self._targets = {
            span[0]
            for step, span in zip(self._steps, self._spans, strict=True)
            if span and step.opname.startswith("STORE_") and "FAST" not in step.opname
        }

    def uses(self) -> Iterator[Use]:
        for n, step in enumerate(self._steps):
            if step.opname == "IMPORT_NAME":  # The number of leading dots is two steps before.
                yield Use("." * self._steps[n - 2].argval + step.argval, IMPORT, self._code)
            elif step.opname in _KINDS:
                yield self._use(n, step.argval, _KINDS[step.opname])
            elif SELF in _locals_loaded(step):
                is_last = _locals_loaded(step)[-1] == SELF
                following = self._steps[n + 1]
                has_attribute = is_last and _KINDS.get(following.opname) == ATTRIBUTE
                yield Use(SELF, SELF, self._code, following.argval if has_attribute else None)

    def _use(self, n: int, name: str, kind: str) -> Use:
        after, span = self._suffixes(n), self._spans[n]
        chain = [self._steps[m] for m in after]
        use = Use(name, kind, self._code, takers=self._takers(n))
        if chain and _KINDS.get(chain[0].opname) == ATTRIBUTE:
            use = use._replace(attribute=chain[0].argval)
        if chain and chain[0].opname in _CALLS:
            use = use._replace(arguments=self._operands(n, after[0]))
        elif chain and (use.attribute is None or (use.attribute == "get" and len(after) > 1)):
            first, whole = (after[0], after[1]) if use.attribute else (n, after[0])
            key = (*self._operands(first, whole), None)[0] or ""
            use = use._replace(key=key[1:-1] if key.startswith("'") and key.endswith("'") else None)
        is_call = len(chain) > 1 and chain[-1].opname in _CALLS
        is_added_to = (
            is_call and chain[-2].argval in _ADDING and self._next(after[-1]).opname == "POP_TOP"
        )
        return use._replace(
            only_writes=is_added_to or (span is not None and span[0] in self._targets),
            only_measures=self._is_measured(n),
        )

    def _around(self, n: int) -> Iterator[int]:
        """The expressions that contain step n, innermost first."""
        inner = self._spans[n]
        for m in range(n + 1, len(self._spans)):
            own = self._spans[m]
            if inner and own and own != inner and own[0] <= inner[0] <= inner[1] <= own[1]:
                inner = own
                yield m

    def _suffixes(self, n: int) -> list[int]:
        """The attributes, items and calls that are applied in turn to the value of step n."""
        found = []
        for m in self._around(n):
            step, own, first = self._steps[m], self._spans[m], self._spans[n]
            is_item = step.opname in ("BINARY_SUBSCR", "BINARY_SLICE") or step.argrepr == "[]"
            is_suffix = is_item or _KINDS.get(step.opname) == ATTRIBUTE or step.opname in _CALLS
            if not (is_suffix and own and first and own[0] == first[0]):
                break
            found.append(m)
        return found

    def _next(self, n: int) -> dis.Instruction:
        """The step after step n. A call takes several steps with one span, and counts as one."""
        own = self._spans[n]
        later = zip(self._steps[n + 1 :], self._spans[n + 1 :], strict=True)
        return next(
            (x for x, span in later if span != own or x.opname not in _CALLS), self._steps[n]
        )

    def _takers(self, n: int) -> tuple[Span | None, ...]:
        last = [n, *self._suffixes(n)][-1]
        if (store := self._next(last)).opname == "STORE_FAST":
            loads = [m for m, x in enumerate(self._steps) if store.argval in _locals_loaded(x)]
            return tuple(self._taker_of_a_local(m) for m in loads if not self._is_measured(m))
        return (self._taker(last),)

    def _taker_of_a_local(self, n: int) -> Span | None:
        if isinstance(self._steps[n].argval, str):
            return self._taker([n, *self._suffixes(n)][-1])
        # A step that loads two variables has the span of only one.
        following = self._steps[n + 1]
        is_arithmetic = following.opname == "BINARY_OP" and following.argrepr != "[]"
        return self._spans[n + 1] if is_arithmetic else None

    def _taker(self, last: int) -> Span | None:
        outer = (m for m in self._around(last) if "BUILD_" not in self._steps[m].opname)
        return next((self._spans[m] for m in outer), None)

    def _is_measured(self, n: int) -> bool:
        """Whether the code takes only the shape, type or length of step n's value, or an item's."""
        if isinstance(self._steps[n].argval, tuple):
            return False
        for step in (self._steps[m] for m in self._suffixes(n)):
            if _KINDS.get(step.opname) == ATTRIBUTE or step.opname in _CALLS:
                return step.argval in _ABOUT_THE_TYPE
        call = next(self._around(n), None)
        span = None if call is None or self._steps[call].opname not in _CALLS else self._spans[call]
        if span is None:
            return False
        earlier = zip(self._steps[:n], self._spans, strict=False)
        return any(x.argval == "len" and own and own[0] == span[0] for x, own in earlier)

    def _operands(self, first: int, whole: int) -> tuple[str | None, ...]:
        """The arguments of the call, or the key of the item, at step `whole`. They follow `first`.

        A text of which only the start is known, such as f"conv{n}", has no closing quote.
        """
        parts = [m for m in range(first, whole) if next(self._around(m), None) == whole]
        ends = [m for m in {self._spans[m]: m for m in parts}.values() if m > first]
        found: list[str | None] = []
        for before, end in zip([first, *ends], ends, strict=False):
            step = self._steps[end]
            start = next(x for x in self._steps[before + 1 :] if x.opname != "PUSH_NULL")
            text = start.argval if start.opname == "LOAD_CONST" else None
            if isinstance(text, str) and (
                start is step or step.opname == "BUILD_STRING" or step.argrepr == "+"
            ):
                found.append(f"'{text}" + "'" * (start is step))
            else:
                is_named = step.opname in _KINDS or step.argval == SELF
                found.append(step.argval if is_named else None)
        return tuple(found)
