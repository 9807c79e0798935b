"""Layers that compare, or work on bools. Several inputs come as an earlier layer's tuple."""

from plait import ops
from plait.nn.plain import Plain


class Equal(Plain):
    """a == b."""

    operator = ops.equal


class NotEqual(Plain):
    """a != b."""

    operator = ops.not_equal


class Less(Plain):
    """a < b."""

    operator = ops.less


class LessEqual(Plain):
    """a <= b."""

    operator = ops.less_equal


class Greater(Plain):
    """a > b."""

    operator = ops.greater


class GreaterEqual(Plain):
    """a >= b."""

    operator = ops.greater_equal


class LogicalAnd(Plain):
    """Whether both are true."""

    operator = ops.logical_and


class LogicalOr(Plain):
    """Whether either is true."""

    operator = ops.logical_or


class LogicalXor(Plain):
    """Whether exactly one is true."""

    operator = ops.logical_xor


class LogicalNot(Plain):
    """Whether x is false."""

    operator = ops.logical_not


class BitwiseAnd(Plain):
    """a & b."""

    operator = ops.bitwise_and


class BitwiseOr(Plain):
    """a | b."""

    operator = ops.bitwise_or


class BitwiseXor(Plain):
    """a ^ b."""

    operator = ops.bitwise_xor


class BitwiseNot(Plain):
    """~x."""

    operator = ops.bitwise_not


class Where(Plain):
    """Takes a condition, a and b. Gives a where the condition is true, and b elsewhere."""

    operator = ops.where
