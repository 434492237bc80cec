"""The inverse circular functions: each is a multiple of pi/2 plus an odd minimax polynomial."""

from collections.abc import Sequence

from compiler.ir.machine import copysign, eq, fma, select, sqrt
from compiler.ir.primitive import primitive
from compiler.ir.value import Value, const
from compiler.math.coefficients.trig import ASIN, ATAN, HALF_PI
from compiler.math.floats import has_sign_bit
from compiler.math.polynomial import polynomial
from compiler.math.wide import Wide


def _angle(right_angles: Value, w: Value, z: Value, series: Sequence[float]) -> Wide:
    """right_angles * pi/2 + w + w z P(z)."""
    head, tail, _ = HALF_PI[w.dtype]
    rest = fma(w * z, polynomial(z, series), right_angles * tail)
    return Wide(fma(right_angles, head, w), rest)


def _one_where(condition: Value, like: Value) -> Value:
    return select(condition, const(1, like.dtype), 0)


def _chord(size: Value) -> tuple[Value, Value]:
    """2 sin(t / 2) and sin(t / 2)^2, for cos t = size. Above 1/2, only the root rounds."""
    return sqrt(fma(size, -2, 2)), fma(size, -0.5, 0.5)


@primitive("chlo.asin")
def asin(x: Value) -> Value:
    """The series up to 1/2, and pi/2 - 2 asin(sqrt((1 - x) / 2)) above. Within 2.3 ulps."""
    size = abs(x)
    steep = size > 0.5
    chord, square = _chord(size)
    w, z = select(steep, -chord, size), select(steep, square, x * x)
    return copysign(_angle(_one_where(steep, x), w, z, ASIN[x.dtype]).rounded(), x)


@primitive("chlo.acos")
def acos(x: Value) -> Value:
    """pi/2 - asin x up to 1/2, else 2 asin(sqrt((1 - |x|) / 2)) from an end. Within 1.5 ulp."""
    steep = abs(x) > 0.5
    chord, square = _chord(abs(x))
    w, z = select(steep, copysign(chord, x), -x), select(steep, square, x * x)
    return _angle(select(steep, 1 - copysign(1, x), 1), w, z, ASIN[x.dtype]).rounded()


@primitive("chlo.atan")
def atan(x: Value) -> Value:
    """The series up to 1, and pi/2 - atan(1 / x) above. Within 2 ulp."""
    steep = abs(x) > 1
    w = select(steep, -1 / abs(x), abs(x))
    return copysign(_angle(_one_where(steep, x), w, w * w, ATAN[x.dtype]).rounded(), x)


@primitive("stablehlo.atan2")
def atan2(y: Value, x: Value) -> Value:
    """As `atan`, on the smaller of |x| and |y| over the larger. Within 2.2 ulp."""
    across, up = abs(x), abs(y)
    steep = up > across
    slope = select(steep, across, up) / select(steep, up, across)
    # Two zeros or two infinities have no quotient.
    slope = select(eq(across, up), _one_where(up > 0, x), slope)
    w = select(steep ^ has_sign_bit(x), -slope, slope)
    right_angles = select(steep, 1, 1 - copysign(1, x))
    return copysign(_angle(right_angles, w, w * w, ATAN[x.dtype]).rounded(), y)
