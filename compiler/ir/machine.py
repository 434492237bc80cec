"""The operations that both targets have and round alike, beside the operators of `Value`."""

from collections.abc import Callable, Sequence

from compiler.dtypes import BOOLEAN, DType, sized
from compiler.ir.value import Number, Value, ValueLike, combine, elementwise, to_bits, unify


def eq(x: ValueLike, y: ValueLike) -> Value:
    return elementwise("eq", x, y, dtype=BOOLEAN)


def ne(x: ValueLike, y: ValueLike) -> Value:
    """True if either is NaN."""
    return elementwise("ne", x, y, dtype=BOOLEAN)


def is_nan(x: Value) -> Value:
    return ne(x, x)


def is_inf(x: Value) -> Value:
    return eq(abs(x), float("inf"))


def is_finite(x: Value) -> Value:
    return abs(x) < float("inf")


def select(condition: Value, if_true: ValueLike, if_false: ValueLike) -> Value:
    """One of the two choices must be a Value, to give the type."""
    choices = unify(if_true, if_false)
    return combine("select", choices[0].dtype, (condition, *choices))


def fma(x: ValueLike, y: ValueLike, z: ValueLike) -> Value:
    """x * y + z, rounded once. Nothing else is ever contracted."""
    return elementwise("fma", x, y, z)


def sqrt(x: Value) -> Value:
    return elementwise("sqrt", x)


def floor(x: Value) -> Value:
    return elementwise("floor", x)


def ceil(x: Value) -> Value:
    return elementwise("ceil", x)


def trunc(x: Value) -> Value:
    return elementwise("trunc", x)


def rint(x: Value) -> Value:
    """The nearest whole number, ties to even."""
    return elementwise("rint", x)


def copysign(magnitude: ValueLike, sign: ValueLike) -> Value:
    """A NaN's sign differs between devices, so no other result may depend on it."""
    return elementwise("copysign", magnitude, sign)


def maximum(x: ValueLike, y: ValueLike) -> Value:
    """NaN propagates and -0 < +0. On floats, `select(x < y, y, x)` is cheaper where it will do."""
    return elementwise("max", x, y)


def minimum(x: ValueLike, y: ValueLike) -> Value:
    return elementwise("min", x, y)


# By the name of a reduction, how it joins two values.
COMBINE: dict[str, Callable[[Value, Value], Value]] = {
    "add": Value.__add__,
    "mul": Value.__mul__,
    "max": maximum,
    "min": minimum,
}


def popcount(x: Value) -> Value:
    return elementwise("popcount", x)


def mul_high(x: ValueLike, y: ValueLike) -> Value:
    """The upper half of the full product of two unsigned integers."""
    return elementwise("mulhi", x, y)


def convert(x: Value, dtype: DType) -> Value:
    """The machine's conversion between real types; the halves go to and from float32 only.

    Float to integer truncates, and out of range its result differs between devices.
    """
    return x if x.dtype is dtype else combine("convert", dtype, (x,))


def bitcast(x: Value, dtype: DType) -> Value:
    return x if x.dtype is dtype else combine("bitcast", dtype, (x,))


def lookup(table: Sequence[Number], dtype: DType, index: Value) -> Value:
    """table[index mod len(table)], for a length that is a power of two.

    Up to 128 bytes are one permute on AVX-512; a longer table is a gather, which is slow.
    """
    return combine("lookup", dtype, (index,), tuple(to_bits(entry, dtype) for entry in table))


def make_complex(re: ValueLike, im: ValueLike) -> Value:
    parts = unify(re, im)
    return combine("complex", sized("complex", 2 * parts[0].dtype.bits), parts)


def real(z: Value) -> Value:
    return z.args[0] if z.op == "complex" else combine("real", z.dtype.part, (z,))


def imag(z: Value) -> Value:
    return z.args[1] if z.op == "complex" else combine("imag", z.dtype.part, (z,))


def parts_of(x: Value) -> tuple[Value, ...]:
    """A complex value's two parts, or a real one alone."""
    return (real(x), imag(x)) if x.dtype.kind == "complex" else (x,)


def from_parts(parts: Sequence[Value]) -> Value:
    """The value whose `parts_of` these are."""
    return make_complex(*parts) if len(parts) == 2 else parts[0]


def conjugate(x: Value) -> Value:
    """A real value is its own conjugate."""
    return make_complex(real(x), -imag(x)) if x.dtype.kind == "complex" else x
