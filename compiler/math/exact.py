"""Exact functions that the machine leaves undefined for some operands, or lacks."""

from compiler.ir.machine import bitcast, convert, copysign, eq, is_nan, maximum, minimum, select
from compiler.ir.primitive import primitive
from compiler.ir.value import Value, const


@primitive("stablehlo.divide")
def divide(x: Value, y: Value) -> Value:
    """Truncating integer division. By 0 it sets every bit, and the lowest value over -1 wraps."""
    undefined = eq(y, 0)
    if x.dtype.kind == "signed":
        undefined |= eq(x, x.dtype.min) & eq(y, -1)
    return select(eq(y, 0), -1, x / select(undefined, 1, y))


def _is_in_width(count: Value) -> Value:
    return bitcast(count, count.dtype.unsigned) < count.dtype.bits


@primitive("stablehlo.shift_left")
def shift_left(x: Value, count: Value) -> Value:
    return select(_is_in_width(count), x << count, 0)


@primitive("stablehlo.shift_right_logical")
def shift_right_logical(x: Value, count: Value) -> Value:
    unsigned = x.dtype.unsigned
    shifted = bitcast(x, unsigned) >> bitcast(count, unsigned)
    return select(_is_in_width(count), bitcast(shifted, x.dtype), 0)


@primitive("stablehlo.shift_right_arithmetic")
def shift_right_arithmetic(x: Value, count: Value) -> Value:
    signed = x.dtype.signed
    bounded = minimum(bitcast(count, x.dtype.unsigned), x.dtype.bits - 1)
    return bitcast(bitcast(x, signed) >> bitcast(bounded, signed), x.dtype)


@primitive("stablehlo.sign")
def sign(x: Value) -> Value:
    if x.dtype.is_integer:
        return maximum(minimum(x, 1), -1)
    return select(abs(x) > 0, copysign(1, x), x)


@primitive("chlo.next_after")
def next_after(x: Value, toward: Value) -> Value:
    """Neighbouring floats of one sign have neighbouring bit patterns. Takes the halves too."""
    unsigned = x.dtype.unsigned
    bits, toward_bits = bitcast(x, unsigned), bitcast(toward, unsigned)
    start, goal = convert(x, x.dtype.carrier), convert(toward, x.dtype.carrier)
    step = select((start < goal) ^ (start < 0), const(1, unsigned), -1)
    smallest = toward_bits & 1 << x.dtype.bits - 1 | 1
    moved = select(eq(start, 0), smallest, bits + step)
    moved = select(eq(start, goal) | is_nan(goal), toward_bits, moved)
    return bitcast(select(is_nan(start), bits, moved), x.dtype)
