"""Ops with one right answer for every input."""

import operator

import numpy as np

from tests.reference.formats import (
    ALL,
    group_of,
    join,
    numpy_dtype,
    part_of,
    round_to,
    stepped,
    widened,
)
from tests.reference.inputs import near_midpoints, near_multiples, shift_counts, small_exponents
from tests.reference.registry import exact, on_floats, on_integers, wrapped


def cast(x, to):
    to = numpy_dtype(to)
    if to.kind == "b":
        return x != 0
    if to.kind == "c":
        imag = x.imag if x.dtype.kind == "c" else np.zeros(x.shape)
        return join(cast(x, part_of(to)), cast(imag, part_of(to)))
    x = x.real if x.dtype.kind == "c" else x
    if group_of(x.dtype) != "F":
        if group_of(to) == "I":
            return wrapped(x.astype(object), to)
        return round_to(x.astype(np.longdouble), to)
    if group_of(to) == "F":
        return round_to(widened(x), to)
    low, high = np.iinfo(to).min, np.iinfo(to).max
    saturate = np.frompyfunc(lambda v: 0 if v != v else int(min(max(v, low), high)), 1, 1)
    return wrapped(saturate(x.astype(np.float64).astype(object)), to)


def maximum(x, y):
    return np.where((x != x) | (x > y) | ((x == y) & np.signbit(y)), x, y)


def minimum(x, y):
    return np.where((x != x) | (x < y) | ((x == y) & np.signbit(x)), x, y)


def truncated_quotient(x, y):
    if y == 0:
        return -1
    return abs(x) // abs(y) * (1 if (x < 0) == (y < 0) else -1)


def integer_power(x, y):
    if y >= 0:
        return pow(x, y, 1 << 64)
    return x ** (y % 2) if abs(x) == 1 else 0


def floored_remainder(x, y):
    remainder = np.fmod(x, y)
    opposed = (remainder != 0) & ((remainder < 0) != (y < 0))
    return np.copysign(np.where(opposed, remainder + y, remainder), y)


def next_after(x, y):
    wide_x, wide_y = widened(x), widened(y)
    moved = stepped(x, np.where(wide_y > wide_x, 1, -1))
    moved = np.where(widened(moved) == 0, np.copysign(moved, x), moved)
    return np.where(np.isnan(wide_x), x, np.where(np.isnan(wide_y) | (wide_x == wide_y), y, moved))


def shift(function, reading=None):
    """A shift whose count is unsigned, and whose operand is read as signed, unsigned or itself."""

    def compute(x, count):
        operand = x.view(f"{reading or x.dtype.kind}{x.itemsize}")
        shifted = on_integers(lambda value, by: function(value, min(by, 64)))
        return shifted(operand, count.view(f"u{x.itemsize}")).astype(x.dtype)

    return compute


def population_count(x):
    return on_integers(int.bit_count)(x.view(f"u{x.itemsize}")).astype(np.uint8)


def leaky_relu(x, alpha=0.2):
    return on_floats(lambda x: np.where(x > 0, x, x * alpha))(x)


def on_both(name, on_integer, on_float=None, arity=1, **options):
    exact(name, "I", on_integers(on_integer), arity, **options)
    exact(name, "F", on_floats(on_float or on_integer), arity, **options)


exact("Identity", "B I F C", np.copy)
exact("Cast", "B I F C", cast, variants=tuple({"to": to} for to in ALL), draw=near_midpoints)
exact("SelectV2", "B I F C", np.where, 3)
exact("ZerosLike", "B I F C", np.zeros_like)
exact("OnesLike", "B I F C", np.ones_like)

exact("Equal", "B I F C", operator.eq, 2)
exact("NotEqual", "B I F C", operator.ne, 2)
exact("Less", "I F", operator.lt, 2)
exact("LessEqual", "I F", operator.le, 2)
exact("Greater", "I F", operator.gt, 2)
exact("GreaterEqual", "I F", operator.ge, 2)

on_both("AddV2", operator.add, arity=2)
on_both("Sub", operator.sub, arity=2)
on_both("Mul", operator.mul, arity=2)
on_both("Div", truncated_quotient, np.divide, 2, draw=near_multiples)
on_both("Neg", operator.neg)
on_both("Abs", abs)
on_both("Sign", lambda x: (x > 0) - (x < 0), lambda x: np.where(abs(x) > 0, np.sign(x), x))
on_both("Square", lambda x: x * x)
on_both("SquaredDifference", lambda x, y: (x - y) * (x - y), arity=2)
on_both("Reciprocal", lambda x: truncated_quotient(1, x), lambda x: 1 / x)
exact("Pow", "I", on_integers(integer_power), 2, draw=small_exponents)

on_both("Maximum", max, maximum, 2)
on_both("Minimum", min, minimum, 2)
on_both(
    "ClipByValue",
    lambda x, low, high: max(min(x, high), low),
    lambda x, low, high: maximum(minimum(x, high), low),
    3,
)
on_both("Relu", lambda x: max(x, 0), lambda x: maximum(x, 0.0))
on_both("Relu6", lambda x: min(max(x, 0), 6), lambda x: minimum(maximum(x, 0.0), 6.0))
exact("ReluGrad", "I F", lambda dy, x: np.where(x > 0, dy, np.zeros_like(dy)), 2)

for name, on_integer, on_float in [
    ("FloorDiv", lambda x, y: x // y if y else -1, lambda x, y: np.floor(x / y)),
    ("FloorMod", lambda x, y: x % y if y else x, floored_remainder),
    ("TruncateDiv", truncated_quotient, lambda x, y: np.trunc(x / y)),
    ("TruncateMod", lambda x, y: x - y * truncated_quotient(x, y), np.fmod),
]:
    on_both(name, on_integer, on_float, 2, draw=near_multiples)

on_both("Round", lambda x: x, np.rint)
exact("Rint", "F", on_floats(np.rint))
exact("Ceil", "F", on_floats(np.ceil))
exact("Floor", "F", on_floats(np.floor))
exact("Trunc", "F", on_floats(np.trunc))
exact("SignBit", "F", on_floats(lambda x: np.signbit(x) & ~np.isnan(x)))
exact("CopySign", "F", on_floats(lambda x, y: np.copysign(x, np.where(np.isnan(y), 1, y))), 2)
exact("ExactFloorDiv", "F", on_floats(np.floor_divide), 2, draw=near_multiples)
exact("LeakyRelu", "F", leaky_relu, variants=({}, {"alpha": -3}))
exact("IsFinite", "F", on_floats(np.isfinite))
exact("IsInf", "F", on_floats(np.isinf))
exact("IsNan", "F", on_floats(np.isnan))
exact("NextAfter", "F", next_after, 2)
exact("Sqrt", "F", on_floats(np.sqrt))
exact("RealDiv", "F", on_floats(np.divide), 2)
exact("DivNoNan", "F", on_floats(lambda x, y: np.where(y == 0, 0, x / y)), 2)
exact("MulNoNan", "F", on_floats(lambda x, y: np.where(y == 0, 0, x * y)), 2)
exact("Xdivy", "F", on_floats(lambda x, y: np.where(x == 0, 0, x / y)), 2)

exact("LogicalAnd", "B", np.logical_and, 2)
exact("LogicalOr", "B", np.logical_or, 2)
exact("LogicalNot", "B", np.logical_not)
exact("BitwiseAnd", "B I", operator.and_, 2)
exact("BitwiseOr", "B I", operator.or_, 2)
exact("BitwiseXor", "B I", operator.xor, 2)
exact("Invert", "B I", operator.invert)
exact("LeftShift", "I", shift(operator.lshift), 2, draw=shift_counts)
exact("RightShift", "I", shift(operator.rshift), 2, draw=shift_counts)
exact("ShiftRightArithmetic", "I", shift(operator.rshift, "i"), 2, draw=shift_counts)
exact("ShiftRightLogical", "I", shift(operator.rshift, "u"), 2, draw=shift_counts)
exact("PopulationCount", "I", population_count)

exact("AddV2", "C", operator.add, 2)
exact("Sub", "C", operator.sub, 2)
exact("Neg", "C", operator.neg)
exact("Complex", "float32 float64", join, 2)
exact("Real", "C", np.real)
exact("Imag", "C", np.imag)
exact("Conj", "C", np.conj)
