"""Arithmetic whose result is exact or rounded once."""

from compiler.dtypes import COMPLEX, FLOAT, NUMBER, REAL
from compiler.ir import machine
from compiler.ir.machine import eq, imag, make_complex, ne, real, select
from compiler.ir.value import Value
from compiler.math import exact
from compiler.math.complex.parts import with_sign_of
from compiler.math.floats import has_sign_bit
from compiler.math.remainder import remainder
from compiler.ops.table import op


@op("AddV2", NUMBER, aliases=("Add",))
def add(x: Value, y: Value) -> Value:
    """x + y. Integers wrap."""
    return x + y


@op("Sub", NUMBER, aliases=("subtract",))
def sub(x: Value, y: Value) -> Value:
    """x - y. Integers wrap."""
    return x - y


@op("Mul", NUMBER, aliases=("multiply",))
def mul(x: Value, y: Value) -> Value:
    """x * y. Integers wrap."""
    return x * y


@op("Div", NUMBER, aliases=("divide",))
def div(x: Value, y: Value) -> Value:
    """x / y. Integers truncate, and division by 0 sets every bit."""
    return exact.divide(x, y) if x.dtype.is_integer else x / y


@op("RealDiv", FLOAT | COMPLEX, aliases=("true_divide", "truediv"))
def real_div(x: Value, y: Value) -> Value:
    """x / y."""
    return x / y


@op("DivNoNan", FLOAT | COMPLEX, aliases=("divide_no_nan",))
def div_no_nan(x: Value, y: Value) -> Value:
    """x / y, or 0 where y is 0."""
    return select(eq(y, 0), 0, x / y)


@op("MulNoNan", FLOAT | COMPLEX, aliases=("multiply_no_nan",))
def mul_no_nan(x: Value, y: Value) -> Value:
    """x * y, or 0 where y is 0."""
    return select(eq(y, 0), 0, x * y)


@op("Reciprocal", NUMBER, aliases=("Inv",))
def reciprocal(x: Value) -> Value:
    """1 / x, by the rules of Div."""
    if not x.dtype.is_integer:
        return 1 / x
    is_unit = eq(x, 1) | eq(x, -1) if x.dtype.kind == "signed" else eq(x, 1)
    return select(eq(x, 0), -1, select(is_unit, x, 0))


@op("Neg", NUMBER, aliases=("negative", "negate"))
def neg(x: Value) -> Value:
    """-x. Integers wrap."""
    return -x


@op("Abs", NUMBER, aliases=("absolute", "fabs"))
def absolute(x: Value) -> Value:
    """The magnitude of x, which is real for a complex x. The lowest integer wraps to itself."""
    return x if x.dtype.kind == "unsigned" else abs(x)


@op("Sign", NUMBER)
def sign(x: Value) -> Value:
    """-1, 0 or 1, keeping -0 and NaN; x / |x| for a complex x."""
    return machine.minimum(x, 1) if x.dtype.kind == "unsigned" else exact.sign(x)


@op("SignBit", FLOAT)
def sign_bit(x: Value) -> Value:
    """Whether x is negative or -0. A NaN counts as positive."""
    return has_sign_bit(x) & eq(x, x)


@op("CopySign", FLOAT)
def copy_sign(x: Value, y: Value) -> Value:
    """The magnitude of x with the sign of y. A NaN counts as positive."""
    return with_sign_of(y, x)


@op("Square", NUMBER)
def square(x: Value) -> Value:
    """x * x."""
    return x * x


@op("SquaredDifference", NUMBER, max_ulps=None)
def squared_difference(x: Value, y: Value) -> Value:
    """(x - y) times its conjugate."""
    d = x - y
    if d.dtype in COMPLEX:
        return make_complex(real(d) * real(d) + imag(d) * imag(d), 0)
    return d * d


@op("TruncateDiv", REAL)
def truncate_div(x: Value, y: Value) -> Value:
    """x / y, rounded toward 0."""
    return exact.divide(x, y) if x.dtype.is_integer else machine.trunc(x / y)


@op("FloorDiv", REAL, aliases=("floor_divide",))
def floor_div(x: Value, y: Value) -> Value:
    """x / y, rounded down. For floats it is floor(x / y), so 1.0 // 0.1 is 10."""
    if not x.dtype.is_integer:
        return machine.floor(x / y)
    quotient = exact.divide(x, y)
    if x.dtype.kind == "unsigned":
        return quotient
    return select(_signs_differ(x - quotient * y, y) & ne(y, 0), quotient - 1, quotient)


@op("ExactFloorDiv", FLOAT)
def exact_floor_div(x: Value, y: Value) -> Value:
    """Python's x // y: the quotient that goes with FloorMod, so 1.0 // 0.1 is 9."""
    rest = remainder(x, y)
    near_whole = (x - rest) / y
    near_whole = select(_signs_differ(rest, y), near_whole - 1, near_whole)
    below = machine.floor(near_whole)
    whole = select(near_whole - below > 0.5, below + 1, below)
    return select(eq(y, 0), x / y, select(eq(near_whole, 0), with_sign_of(x / y, 0), whole))


@op("TruncateMod", REAL, aliases=("Mod", "rem", "fmod"))
def truncate_mod(x: Value, y: Value) -> Value:
    """The exact remainder with the sign of x. An integer's remainder by 0 is itself."""
    return remainder(x, y)


@op("FloorMod", REAL)
def floor_mod(x: Value, y: Value) -> Value:
    """The remainder with the sign of y. An integer's remainder by 0 is itself."""
    rest = remainder(x, y)
    if x.dtype.kind == "unsigned":
        return rest
    rest = select(_signs_differ(rest, y), rest + y, rest)
    return rest if x.dtype.is_integer else select(y < 0, -abs(rest), abs(rest))


def _signs_differ(rest: Value, y: Value) -> Value:
    return ne(rest, 0) & ((rest < 0) ^ (y < 0))
