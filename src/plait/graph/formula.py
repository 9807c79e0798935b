"""Elementwise arithmetic, written once for every back end.

A formula is recorded by running a Python function on `Term`s, and a back end replays it on its
own values. It is flat and hashable, so it can be part of a kernel's key.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias, TypeVar

from plait.core.dtypes import BOOL, FLOAT32, HALVES, DType, widened

T = TypeVar("T")
TermLike: TypeAlias = "Term | float"


class Instruction(NamedTuple):
    """A step of a formula. `operands` number earlier steps.

    `detail` is the position of an "input", or the value of a "constant".
    Float constants are hexadecimal text, so that NaN equals NaN and -0.0 differs from 0.0.
    """

    op: str
    dtype: DType
    operands: tuple[int, ...] = ()
    detail: int | str = 0

    @property
    def constant(self) -> float:
        return float.fromhex(self.detail) if isinstance(self.detail, str) else self.detail


@dataclass(frozen=True)
class Formula:
    steps: tuple[Instruction, ...]
    results: tuple[int, ...]

    @property
    def dtype(self) -> DType:
        """The type of the first result."""
        return self.steps[self.results[0]].dtype

    @property
    def cost(self) -> int:
        """Roughly, vector instructions per element."""
        return sum(_COSTS.get(step.op, 1) for step in self.steps)

    def narrowed(self) -> Formula:
        """Without its last step, if that widens its one result from 16 bits."""
        last = self.steps[self.results[0]]
        is_widened = last.op == "cast" and self.steps[last.operands[0]].dtype in HALVES
        return Formula(self.steps, last.operands) if is_widened else self

    def replay(self, perform: Callable[[Instruction, list[T]], T]) -> list[T]:
        values: list[T] = []
        for step in self.steps:
            values.append(perform(step, [values[n] for n in step.operands]))
        return [values[n] for n in self.results]


_COSTS = {
    "input": 0,
    "constant": 0,
    "argument": 0,  # A constant that a back end passes to its kernel.
    "div": 8,
    "sqrt": 8,
    "exp": 20,
    "expm1": 20,
    "log": 30,
    "tanh": 30,
    "decay": 14,
    "erfcx": 18,
    "quotient": 100,
    "sin": 150,
    "cos": 150,
}


class FormulaRecorder:
    """Collects the steps of a formula. Equal steps are recorded only once."""

    def __init__(self) -> None:
        self._steps: dict[Instruction, int] = {}

    def record(self, step: Instruction) -> Term:
        return Term(self, self._steps.setdefault(step, len(self._steps)), step.dtype)

    def input(self, position: int, dtype: DType) -> Term:
        return self.record(Instruction("input", dtype, detail=position))

    def formula(self, results: Sequence[Term]) -> Formula:
        """The steps that `results` need."""
        steps = list(self._steps)
        needed = {term.number for term in results}
        for number in reversed(range(len(steps))):
            if number in needed:
                needed.update(steps[number].operands)
        new = {old: n for n, old in enumerate(sorted(needed))}
        kept = (steps[n]._replace(operands=tuple(new[o] for o in steps[n].operands)) for n in new)
        return Formula(tuple(kept), tuple(new[term.number] for term in results))


def _apply(op: str, x: Term, *others: TermLike, dtype: DType | None = None) -> Term:
    operands = (x.number, *(x.like(other).number for other in others))
    return x.recorder.record(Instruction(op, x.dtype if dtype is None else dtype, operands))


def _unary(op: str) -> Callable[[Term], Term]:
    return lambda x: _apply(op, x)


def _binary(op: str, dtype: DType | None = None) -> Callable[[Term, TermLike], Term]:
    return lambda x, y: _apply(op, x, y, dtype=dtype)


@dataclass(frozen=True, eq=False)
class Term:
    """Stands for one element while a formula is recorded. In `term + 1`, 1 gets the term's type."""

    recorder: FormulaRecorder
    number: int
    dtype: DType
    unrounded: Term | None = None  # For a 16-bit float, the float32 that it was rounded from.
    is_loose: bool = False  # Whether arithmetic may use that float32 in its place.

    def like(self, other: TermLike) -> Term:
        if isinstance(other, Term):
            assert other.dtype == self.dtype, f"{other.dtype} meets {self.dtype}"
            return other
        detail = float(other).hex() if self.dtype.kind == "f" else int(other)
        return self.recorder.record(Instruction("constant", self.dtype, detail=detail))

    def __bool__(self) -> bool:
        raise TypeError("a term has no truth while a formula is recorded; use where()")

    __add__ = __radd__ = _binary("add")
    __sub__ = _binary("sub")
    __mul__ = __rmul__ = _binary("mul")
    __truediv__ = _binary("div")
    __floordiv__ = _binary("quotient")  # Of unsigned integers. The divisor must not be 0.
    __and__ = _binary("and")
    __or__ = _binary("or")
    __xor__ = _binary("xor")
    __lshift__ = _binary("shl")
    __rshift__ = _binary("shr")
    __lt__ = _binary("lt", BOOL)
    __le__ = _binary("le", BOOL)
    eq = _binary("eq", BOOL)
    ne = _binary("ne", BOOL)  # True also where either side is NaN.

    __neg__ = _unary("neg")
    __abs__ = _unary("abs")
    sqrt = _unary("sqrt")
    exp = _unary("exp")
    expm1 = _unary("expm1")
    tanh = _unary("tanh")
    decay = _unary("decay")  # e**x for x up to 0. Denormal results become 0.
    erfcx = _unary("erfcx")  # e**(x**2) (1 - erf(x)) for x from 0 on, to be used with `decay`.
    log = _unary("log")
    sin = _unary("sin")
    cos = _unary("cos")
    floor = _unary("floor")

    def __invert__(self) -> Term:
        return self ^ (1 if self.dtype == BOOL else -1)

    def __rsub__(self, other: float) -> Term:
        return self.like(other) - self

    def __rtruediv__(self, other: float) -> Term:
        return self.like(other) / self

    def __gt__(self, other: TermLike) -> Term:
        return self.like(other) < self

    def __ge__(self, other: TermLike) -> Term:
        return self.like(other) <= self

    def fma(self, factor: TermLike, addend: TermLike) -> Term:
        """self * factor + addend, rounded once where the hardware can."""
        return _apply("fma", self, factor, addend)

    def log1p(self) -> Term:
        """log(1 + self), corrected for what the addition rounds away."""
        rounded = self + 1
        return where(rounded.eq(1), self, rounded.log() * (self / (rounded - 1)))

    def cast(self, dtype: DType) -> Term:
        """Converts. A float must fit the integer type that it becomes."""
        if dtype == self.dtype:
            return self
        if dtype == BOOL:
            return self.widen().ne(0)
        made = _apply("cast", self, dtype=dtype)
        return replace(made, unrounded=self) if self.dtype == FLOAT32 and dtype in HALVES else made

    def bits(self, dtype: DType) -> Term:
        """The same bits as another type of the same size."""
        return _apply("bits", self, dtype=dtype)

    def widen(self) -> Term:
        """A 16-bit float can only be cast; arithmetic on it starts with this."""
        if self.is_loose and self.unrounded is not None:
            return self.unrounded
        return self.cast(widened(self.dtype))


def where(condition: Term, yes: TermLike, no: TermLike) -> Term:
    """`yes` where `condition` holds, else `no`. At least one of the two must be a term."""
    typed = yes if isinstance(yes, Term) else no
    assert isinstance(typed, Term)
    assert condition.dtype == BOOL
    operands = condition.number, typed.like(yes).number, typed.like(no).number
    return typed.recorder.record(Instruction("where", typed.dtype, operands))


def identity(dtype: DType) -> Formula:
    """The formula whose result is its first input."""
    return Formula((Instruction("input", dtype),), (0,))


def converting(old: DType, new: DType) -> Formula:
    recorder = FormulaRecorder()
    return recorder.formula([recorder.input(0, old).cast(new)])
