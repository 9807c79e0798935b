"""The run-time values of a kernel under construction: numbers, vectors and pointers.

Python's operators on them append LLVM instructions. Floating-point ones carry no fast-math
flags, so LLVM may neither reorder nor contract them, and a kernel's bits follow from its source.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from plait.core.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64, DType

if TYPE_CHECKING:
    from plait.backends.cpu.jit.builder import Builder

# A 64-bit integer, known either while generating or only when the kernel runs.
Index: TypeAlias = "int | Val"
Operand: TypeAlias = "float | Val"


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


@dataclass(frozen=True, eq=False)
class Val:
    """A number (`lanes` is 0) or a vector. A number that meets a vector is broadcast."""

    k: Builder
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

    def __bool__(self) -> bool:
        raise TypeError("a run-time value has no truth while generating; use Builder.when")

    def like(self, other: Operand) -> Val:
        """`other` in this value's type and, if it is a number, width."""
        if not isinstance(other, Val):
            return self.k.const(other, self.dtype, self.lanes)
        assert other.dtype == self.dtype, (self, other)
        return other if other.lanes else other.splat(self.lanes)

    def _pair(self, other: Operand) -> tuple[Val, Val]:
        right = self.like(other)
        return right.like(self), right

    def _binary(self, real: str, whole: str, other: Operand) -> Val:
        a, b = self._pair(other)
        name = real if self.dtype.kind == "f" else whole
        return self.k.value(a.dtype, a.lanes, f"{name} {a}, {b.ref}")

    def _is(self, other: Operand, constant: int) -> bool:
        """Whether integer arithmetic with `other` folds away."""
        return self.dtype.kind != "f" and isinstance(other, int) and other == constant

    def __add__(self, other: Operand) -> Val:
        return self if self._is(other, 0) else self._binary("fadd", "add", other)

    def __sub__(self, other: Operand) -> Val:
        return self if self._is(other, 0) else self._binary("fsub", "sub", other)

    def __mul__(self, other: Operand) -> Val:
        return self if self._is(other, 1) else self._binary("fmul", "mul", other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __rsub__(self, other: Operand) -> Val:
        return self.like(other) - self

    def __truediv__(self, other: Operand) -> Val:
        return self._binary("fdiv", "", other)

    def __floordiv__(self, other: Operand) -> Val:
        """Division of integers that are not negative."""
        return self if self._is(other, 1) else self._binary("", "udiv", other)

    def __rfloordiv__(self, other: Operand) -> Val:
        return self.like(other) // self

    def __mod__(self, other: Operand) -> Val:
        return self._binary("", "urem", other)

    def __rmod__(self, other: Operand) -> Val:
        return self.like(other) % self

    def __neg__(self) -> Val:
        if self.dtype.kind != "f":
            return 0 - self
        return self.k.value(self.dtype, self.lanes, f"fneg {self}")

    def __abs__(self) -> Val:
        return self.intrinsic("fabs")

    def __and__(self, other: Operand) -> Val:
        return self._binary("", "and", other)

    def __or__(self, other: Operand) -> Val:
        return self._binary("", "or", other)

    def __xor__(self, other: Operand) -> Val:
        return self._binary("", "xor", other)

    __rand__ = __and__
    __ror__ = __or__

    def __invert__(self) -> Val:
        return self ^ -1

    def __lshift__(self, other: Operand) -> Val:
        return self._binary("", "shl", other)

    def __rshift__(self, other: Operand) -> Val:
        return self._binary("", "ashr" if self.dtype.kind == "i" else "lshr", other)

    def _compare(self, relation: str, other: Operand) -> Val:
        a, b = self._pair(other)
        if self.dtype.kind == "f":
            name = "fcmp une" if relation == "ne" else f"fcmp o{relation}"
        elif relation in ("eq", "ne"):
            name = f"icmp {relation}"
        else:
            name = f"icmp {'s' if self.dtype.kind == 'i' else 'u'}{relation}"
        return self.k.value(BOOL, a.lanes, f"{name} {a}, {b.ref}")

    def __lt__(self, other: Operand) -> Val:
        return self._compare("lt", other)

    def __le__(self, other: Operand) -> Val:
        return self._compare("le", other)

    def __gt__(self, other: Operand) -> Val:
        return self._compare("gt", other)

    def __ge__(self, other: Operand) -> Val:
        return self._compare("ge", other)

    def eq(self, other: Operand) -> Val:
        return self._compare("eq", other)

    def ne(self, other: Operand) -> Val:
        """True also where either side is NaN."""
        return self._compare("ne", other)

    def where(self, yes: Operand, no: Operand) -> Val:
        """`yes` where this condition holds, else `no`. Two Python integers give an index."""
        if isinstance(yes, Val):
            a, b = yes._pair(no)
        elif isinstance(no, Val):
            b, a = no._pair(yes)
        else:
            a, b = self.k.const(yes, INT64), self.k.const(no, INT64)
        if not a.lanes:
            a, b = a.splat(self.lanes), b.splat(self.lanes)
        return self.k.value(a.dtype, a.lanes, f"select {self}, {a}, {b}")

    def fma(self, factor: Operand, addend: Operand) -> Val:
        """self * factor + addend, rounded once on targets that can."""
        if not self.k.machine.fma:
            return self * factor + addend
        return self.intrinsic("fma", self.like(factor), self.like(addend))

    def intrinsic(self, name: str, *others: Val) -> Val:
        result = self.k.call(f"llvm.{name}.{self.suffix}", self.type, self, *others)
        return Val(self.k, self.dtype, self.lanes, result)

    def cast(self, dtype: DType) -> Val:
        """Converts, except to or from 16-bit floats. A float must fit the integer type."""
        old, grows = self.dtype, dtype.itemsize > self.dtype.itemsize
        if type_name(old) == type_name(dtype):
            return Val(self.k, dtype, self.lanes, self.ref)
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
        """The same bits as another type of the same size."""
        return self.k.value(dtype, self.lanes, f"bitcast {self} to {type_name(dtype, self.lanes)}")

    def splat(self, lanes: int) -> Val:
        if not lanes:
            return self
        one = type_name(self.dtype, 1)
        first = self.k.value(self.dtype, 1, f"insertelement {one} poison, {self}, i32 0")
        return first.shuffle([0] * lanes)

    def shuffle(self, picks: Sequence[int], other: Val | None = None) -> Val:
        """The picked lanes. Those past the last count on into `other`, or are zero."""
        mask = self.k.vector(picks, INT32)
        second = self.like(0) if other is None else other
        return self.k.value(self.dtype, len(picks), f"shufflevector {self}, {second}, {mask}")

    def lane(self, n: int) -> Val:
        return self.k.value(self.dtype, 0, f"extractelement {self}, i32 {n}")


def minimum(a: Index, b: Index) -> Index:
    if isinstance(a, int):
        return min(a, b) if isinstance(b, int) else minimum(b, a)
    return (a < b).where(a, b)


def maximum(a: Index, b: Index) -> Index:
    if isinstance(a, int):
        return max(a, b) if isinstance(b, int) else maximum(b, a)
    return (a > b).where(a, b)


def is_constant(index: Index, value: int) -> bool:
    return isinstance(index, int) and index == value


def dot(indices: Sequence[Index], strides: Sequence[Index]) -> Index:
    """The offset of `indices`, with no instruction for a term that is known to be 0."""
    total: Index = 0
    for index, stride in zip(indices, strides, strict=True):
        if not is_constant(index, 0) and not is_constant(stride, 0):
            total = total + index * stride
    return total


def unflatten(flat: Index, sizes: Sequence[Index]) -> list[Index]:
    """The row-major coordinates of `flat`."""
    coordinates: list[Index] = []
    for axis in reversed(range(len(sizes))):
        if is_constant(sizes[axis], 1):
            coordinates.append(0)
        elif all(is_constant(size, 1) for size in sizes[:axis]):
            coordinates.append(flat)
        else:
            coordinates.append(flat % sizes[axis])
            flat = flat // sizes[axis]
    return coordinates[::-1]
