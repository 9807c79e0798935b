"""Numbers and vectors in LLVM. Floating-point instructions carry no fast-math flags."""

from __future__ import annotations

import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np

from plait.backends.cpu.jit.targets import Machine
from plait.backends.symbols import Symbol
from plait.core.dtypes import BOOL, FLOAT32, FLOAT64, HALVES, INT32, INT64, DType

# A 64-bit integer, known either while generating or only when the kernel runs.
Index: TypeAlias = "int | Val"
Operand: TypeAlias = "float | Val"

# On floats, signed integers and unsigned ones.
_INSTRUCTIONS = {
    "+": ("fadd", "add", "add"),
    "-": ("fsub", "sub", "sub"),
    "*": ("fmul", "mul", "mul"),
    "/": ("fdiv", "", ""),
    "//": ("", "udiv", "udiv"),
    "%": ("", "urem", "urem"),
    "&": ("", "and", "and"),
    "|": ("", "or", "or"),
    "^": ("", "xor", "xor"),
    "<<": ("", "shl", "shl"),
    ">>": ("", "ashr", "lshr"),
    "<": ("fcmp olt", "icmp slt", "icmp ult"),
    "<=": ("fcmp ole", "icmp sle", "icmp ule"),
    ">": ("fcmp ogt", "icmp sgt", "icmp ugt"),
    ">=": ("fcmp oge", "icmp sge", "icmp uge"),
    "==": ("fcmp oeq", "icmp eq", "icmp eq"),
    "!=": ("fcmp une", "icmp ne", "icmp ne"),
}


def type_name(dtype: DType, lanes: int = 0) -> str:
    """The 16-bit floats are only moved and converted, so LLVM sees them as integers."""
    if dtype in (FLOAT32, FLOAT64):
        name = "float" if dtype.itemsize == 4 else "double"
    else:
        name = "i1" if dtype == BOOL else f"i{8 * dtype.itemsize}"
    return f"<{lanes} x {name}>" if lanes else name


def literal(value: float, dtype: DType) -> str:
    if dtype not in (FLOAT32, FLOAT64):
        assert dtype.kind in "iu" or value == 0
        return str(int(np.array(int(value) % 2**64, np.uint64).astype(f"i{dtype.itemsize}")))
    with np.errstate(over="ignore"):
        return "0x" + struct.pack(">d", float(dtype.type(value))).hex()


class Typed(Protocol):
    """A value or a pointer, by its type and its name in LLVM's text."""

    @property
    def type(self) -> str: ...

    @property
    def ref(self) -> str: ...


class Foreign(NamedTuple):
    """A value of a type that only an intrinsic uses, such as LLVM's own bfloat."""

    type: str
    ref: str

    def __str__(self) -> str:
        return f"{self.type} {self.ref}"


class Emitter:
    """Collects one function's instructions. `Builder` adds memory and control flow to it."""

    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self._globals: dict[str, str] = {}
        self._entry: list[str] = []
        self._body: list[str] = []
        self._names = 0
        self.has_uncached = False

    def emit(self, line: str) -> None:
        self._body.append(line)

    def assign(self, instruction: str, *, at_entry: bool = False) -> str:
        name = f"%{self._name()}"
        (self._entry if at_entry else self._body).append(f"{name} = {instruction}")
        return name

    def value(self, dtype: DType, lanes: int, instruction: str) -> Val:
        return Val(self, dtype, lanes, self.assign(instruction))

    def call(self, function: str | Typed, returns: str, *arguments: Typed) -> str:
        """Calls the named intrinsic, or the function at an address."""
        if isinstance(function, str):
            types = ", ".join(argument.type for argument in arguments)
            self._globals[function] = f"declare {returns} @{function}({types})"
        callee = f"@{function}" if isinstance(function, str) else function.ref
        instruction = f"call {returns} {callee}({', '.join(map(str, arguments))})"
        if returns != "void":
            return self.assign(instruction)
        self.emit(instruction)
        return ""

    def _name(self) -> str:
        self._names += 1
        return f"v{self._names}"

    def const(self, value: float, dtype: DType, lanes: int = 0) -> Val:
        text = str(bool(value)).lower() if dtype == BOOL else literal(value, dtype)
        return Val(self, dtype, lanes, f"splat ({type_name(dtype)} {text})" if lanes else text)

    def index(self, index: Index) -> Val:
        return index if isinstance(index, Val) else self.const(index, INT64)

    def vector(self, values: Iterable[int], dtype: DType) -> Val:
        elements = [f"{type_name(dtype)} {value}" for value in values]
        return Val(self, dtype, len(elements), f"<{', '.join(elements)}>")


@dataclass(frozen=True, eq=False)
class Val(Symbol):
    """A number (`lanes` is 0) or a vector. A number that meets a vector is broadcast."""

    k: Emitter
    dtype: DType
    lanes: int
    ref: str

    @property
    def type(self) -> str:
        return type_name(self.dtype, self.lanes)

    @property
    def suffix(self) -> str:
        """This type as the names of intrinsics spell it."""
        name = type_name(self.dtype)
        element = {"float": "f32", "double": "f64"}.get(name, name)
        return f"v{self.lanes}{element}" if self.lanes else element

    def __str__(self) -> str:
        return f"{self.type} {self.ref}"

    def like(self, other: Operand) -> Val:
        """`other` in this value's type and, if it is a number, width."""
        if not isinstance(other, Val):
            return self.k.const(other, self.dtype, self.lanes)
        assert other.dtype == self.dtype, (self, other)
        return other if other.lanes else other.splat(self.lanes)

    def binary(self, sign: str, other: Operand) -> Val:
        a, b = _matched(self, other)
        name = _INSTRUCTIONS[sign][{"f": 0, "i": 1}.get(self.dtype.kind, 2)]
        return self.k.value(BOOL if "cmp" in name else a.dtype, a.lanes, f"{name} {a}, {b.ref}")

    def __neg__(self) -> Val:
        if self.dtype.kind != "f":
            return 0 - self
        return self.k.value(self.dtype, self.lanes, f"fneg {self}")

    def magnitude(self) -> Val:
        return self.intrinsic("fabs")

    def __invert__(self) -> Val:
        return self ^ -1

    def sqrt(self) -> Val:
        return self.intrinsic("sqrt")

    def floor(self) -> Val:
        return self.intrinsic("floor")

    def with_sign_of(self, other: Val) -> Val:
        return self.intrinsic("copysign", other)

    def where(self, yes: Operand, no: Operand) -> Val:
        if isinstance(yes, Val):
            a, b = _matched(yes, no)
        elif isinstance(no, Val):
            b, a = _matched(no, yes)
        else:
            a, b = self.k.const(yes, INT64), self.k.const(no, INT64)
        if not a.lanes:
            a, b = a.splat(self.lanes), b.splat(self.lanes)
        return self.k.value(a.dtype, a.lanes, f"select {self}, {a}, {b}")

    def fma(self, factor: Operand, addend: Operand) -> Val:
        if not self.k.machine.fma:
            return self * factor + addend
        return self.intrinsic("fma", self.like(factor), self.like(addend))

    def intrinsic(self, name: str, *others: Val) -> Val:
        result = self.k.call(f"llvm.{name}.{self.suffix}", self.type, self, *others)
        return Val(self.k, self.dtype, self.lanes, result)

    def cast(self, dtype: DType) -> Val:
        old, grows = self.dtype, dtype.itemsize > self.dtype.itemsize
        if type_name(old) == type_name(dtype):
            return Val(self.k, dtype, self.lanes, self.ref)
        assert old not in HALVES, "LLVM would take its bits for an integer; use `convert`"
        if old.kind == "f" and dtype.kind == "f":
            name = "fpext" if grows else "fptrunc"
        elif old.kind == "f":
            name = "fptosi" if dtype.kind == "i" else "fptoui"
        elif dtype.kind == "f":
            name = "sitofp" if old.kind == "i" else "uitofp"
        elif grows or old == BOOL:
            name = "sext" if old.kind == "i" else "zext"
        else:
            name = "trunc"
        return self.k.value(dtype, self.lanes, f"{name} {self} to {type_name(dtype, self.lanes)}")

    def bits(self, dtype: DType) -> Val:
        """With a type of another size, the vector has more or fewer lanes."""
        lanes = self.lanes * self.dtype.itemsize // dtype.itemsize
        return self.k.value(dtype, lanes, f"bitcast {self} to {type_name(dtype, lanes)}")

    def splat(self, lanes: int) -> Val:
        if not lanes:
            return self
        one = type_name(self.dtype, 1)
        first = self.k.value(self.dtype, 1, f"insertelement {one} poison, {self}, i32 0")
        return first.shuffle([0] * lanes)

    def shuffle(self, picks: Sequence[int], more: Operand = 0) -> Val:
        """The picked lanes. Picks past the last lane go on into `more`, by default zeros."""
        mask, second = self.k.vector(picks, INT32), self.like(more)
        return self.k.value(self.dtype, len(picks), f"shufflevector {self}, {second}, {mask}")

    def lane(self, n: int) -> Val:
        return self.k.value(self.dtype, 0, f"extractelement {self}, i32 {n}")


def _matched(value: Val, other: Operand) -> tuple[Val, Val]:
    """Both in the same type and width."""
    right = value.like(other)
    return right.like(value), right
