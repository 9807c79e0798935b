"""The names that a function's code loads, and what it does with each.

Instructions differ between versions of Python, so this goes by their places in the source: the
expression around another is the next instruction whose span contains that one's.
"""

from __future__ import annotations

import dis
import functools
from collections.abc import Iterator, Sequence
from types import CodeType
from typing import Any, NamedTuple

# The line and the column where an expression starts, and where it ends.
Span = tuple[tuple[int, int], tuple[int, int]]

GLOBAL, CELL, ATTRIBUTE, TEXT, IMPORT = "global", "cell", "attribute", "text", "import"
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
    """One load of a name. A text counts too, since `getattr` may be given it.

    `attribute`, `key` and `arguments` tell what follows it, as in `a.b`, `a["b"]` and `a(b)`.
    The key of `getattr` is the name that it is given.
    `taker` is the operation that gets it, once all that follows has been applied.
    """

    name: str
    kind: str
    code: CodeType
    attribute: str | None = None
    key: str | None = None
    arguments: int | None = None
    around: Span | None = None
    taker: Span | None = None
    only_writes: bool = False
    only_measures: bool = False


def _span(positions: Any) -> Span | None:
    line, end_line, column, end_column = positions
    return None if None in positions else ((line, column), (end_line, end_column))


def span_at(code: CodeType, offset: int) -> Span | None:
    """For a frame's `f_lasti`."""
    return _span(list(code.co_positions())[offset // 2])


@functools.lru_cache(maxsize=4096)
def uses_in(code: CodeType) -> tuple[Use, ...]:
    """With those of the lambdas, comprehensions and functions inside it."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    spans = [_span(step.positions) for step in steps]
    targets = {
        span[0]
        for step, span in zip(steps, spans, strict=True)
        if span and step.opname.startswith("STORE_") and "FAST" not in step.opname
    }
    found = [
        _use(code, steps, spans, n, targets) for n, x in enumerate(steps) if x.opname in _KINDS
    ]
    for constant in code.co_consts:
        found += uses_in(constant) if isinstance(constant, CodeType) else _texts(code, constant)
    return tuple(found)


def _texts(code: CodeType, constant: object) -> Iterator[Use]:
    for text in constant if isinstance(constant, tuple | frozenset) else [constant]:
        if isinstance(text, str) and text.isidentifier():
            yield Use(text, TEXT, code)


def _use(
    code: CodeType,
    steps: Sequence[dis.Instruction],
    spans: Sequence[Span | None],
    n: int,
    targets: set[tuple[int, int]],
) -> Use:
    use, span = Use(steps[n].argval, _KINDS[steps[n].opname], code), spans[n]
    if span is None or not (outer := list(_around(spans, n, span))):
        return use._replace(only_writes=span is not None and span[0] in targets)
    after = [m for m in outer if _continues(steps[m], spans[m], span)]
    first, takers = (
        outer[0],
        [m for m in outer if m not in after and "BUILD_" not in steps[m].opname],
    )
    use = use._replace(around=spans[first], taker=spans[takers[0]] if takers else None)
    if first in after and _KINDS.get(steps[first].opname) == ATTRIBUTE:
        use = use._replace(attribute=steps[first].argval)
    if first in after and steps[first].opname in _CALLS:
        use = use._replace(arguments=steps[first].arg if steps[first].opname != "KW_NAMES" else 1)
    if first in after and _is_subscript(steps[first]):
        use = use._replace(key=_text_operand(steps, spans, n, first, 1))
    elif use.attribute == "get" and len(after) > 1:
        use = use._replace(key=_text_operand(steps, spans, first, after[1], 1))
    elif use.name in ("getattr", "hasattr"):
        use = use._replace(key=_text_operand(steps, spans, n, first, 2))
    is_added_to = use.attribute in _ADDING and len(after) > 1 and _is_dropped(steps, after[1])
    is_counted = (
        not after and steps[first].opname in _CALLS and _callee(steps, spans, first) == "len"
    )
    return use._replace(
        only_writes=span[0] in targets or is_added_to,
        only_measures=use.attribute in _ABOUT_THE_TYPE or is_counted,
    )


def _around(spans: Sequence[Span | None], n: int, inner: Span | None) -> Iterator[int]:
    """The expressions that contain the n-th, innermost first."""
    for m in range(n + 1, len(spans)):
        if (
            inner
            and (own := spans[m])
            and own != inner
            and own[0] <= inner[0] <= inner[1] <= own[1]
        ):
            inner = own
            yield m


def _text_operand(
    steps: Sequence[dis.Instruction],
    spans: Sequence[Span | None],
    first: int,
    whole: int,
    place: int,
) -> str | None:
    """The operand in this place of an expression, if it is a literal text."""
    own = [m for m in range(first, whole) if next(_around(spans, m, spans[m]), None) == whole]
    operands = list({spans[m]: steps[m] for m in own}.values())
    step = operands[place] if place < len(operands) else None
    is_text = step and step.opname == "LOAD_CONST" and isinstance(step.argval, str)
    return str(step.argval) if step and is_text else None


def _is_subscript(step: dis.Instruction) -> bool:
    return step.opname in ("BINARY_SUBSCR", "BINARY_SLICE") or step.argrepr == "[]"


def _continues(step: dis.Instruction, span: Span | None, start: Span) -> bool:
    """Whether it is an attribute, an item or a call of what begins at `start`."""
    is_suffix = _KINDS.get(step.opname) == ATTRIBUTE or _is_subscript(step) or step.opname in _CALLS
    return is_suffix and span is not None and span[0] == start[0]


def _is_dropped(steps: Sequence[dis.Instruction], call: int) -> bool:
    rest = (step for step in steps[call:] if step.opname not in _CALLS)
    return next(rest).opname == "POP_TOP"


def _callee(steps: Sequence[dis.Instruction], spans: Sequence[Span | None], call: int) -> object:
    start = spans[call]
    loads = zip(steps[:call], spans, strict=False)
    named = (
        x.argval
        for x, own in loads
        if x.opname == "LOAD_GLOBAL" and own and start and own[0] == start[0]
    )
    return next(named, None)
