"""Elementwise operators that ONNX has and `plait.ops` lacks."""

import math
from dataclasses import dataclass

from plait.core.dtypes import FLOAT64, INT64
from plait.graph.formula import Term, where
from plait.graph.nodes import Value
from plait.graph.trace import record
from plait.ops.activation import Unary
from plait.ops.arithmetic import Binary, absolute, log, maximum


@dataclass(frozen=True)
class Erf(Unary):
    def formula(self, x: Term) -> Term:
        # In float64, since the subtraction cancels near 0.
        return (1 - x.cast(FLOAT64).erfc()).cast(x.dtype)

    def backward(self, dy: Term, x: Term) -> Term:
        return dy * (-(x * x)).exp() * (2 / math.sqrt(math.pi))


@dataclass(frozen=True)
class Power(Binary):
    def formula(self, a: Term, b: Term) -> Term:
        base, exponent = a.cast(FLOAT64), b.cast(FLOAT64)
        size = (abs(base).log() * exponent).exp()
        is_huge = abs(exponent) > 2.0**53
        whole = where(is_huge | exponent.ne(exponent), 0, exponent).cast(INT64)
        signed = where((whole & 1).eq(1), -size, size)
        of_negative = where(is_huge | whole.cast(FLOAT64).eq(exponent), signed, math.nan)
        is_one = exponent.eq(0) | base.eq(1)
        return where(is_one, 1, where(base < 0, of_negative, size)).cast(a.dtype)

    def partials(self, dy: Value, a: Value, b: Value, y: Value) -> tuple[Value, Value]:
        return dy * b * record(self, a, b - 1), dy * y * log(maximum(absolute(a), 1e-37))
