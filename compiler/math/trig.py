"""Sine, cosine and tangent: minimax polynomials in what is left of the angle in its quadrant."""

from compiler.ir.machine import fma, ne, select
from compiler.ir.primitive import primitive
from compiler.ir.value import Value
from compiler.math.coefficients.trig import COS, SIN, TAN
from compiler.math.floats import bits_of, flip_sign
from compiler.math.polynomial import polynomial
from compiler.math.quadrant import reduce_angle
from compiler.math.wide import Wide


def sin_near_zero(r: Wide) -> Wide:
    """For |r| <= pi/4, as r and the rest."""
    square = r.hi * r.hi
    return Wide(r.hi, fma(r.hi * square, polynomial(square, SIN[square.dtype]), r.lo))


def cos_near_zero(r: Wide) -> Value:
    square = r.hi * r.hi
    return fma(square, polynomial(square, COS[square.dtype]), -r.hi * r.lo) + 1


def _is_odd(quadrant: Value) -> Value:
    return ne(quadrant & 1, 0)


def _second_bit_on_top(quadrant: Value) -> Value:
    return quadrant << quadrant.dtype.bits - 2


@primitive("stablehlo.sine")
def sin(x: Value) -> Value:
    """Within 1.3 ulp for every x."""
    quadrant, r = reduce_angle(abs(x))
    value = select(_is_odd(quadrant), cos_near_zero(r), sin_near_zero(r).rounded())
    return flip_sign(value, _second_bit_on_top(quadrant) ^ bits_of(x))


@primitive("stablehlo.cosine")
def cos(x: Value) -> Value:
    """Within 1.3 ulp for every x. With `sin` of the same x, it shares all but the last steps."""
    quadrant, r = reduce_angle(abs(x))
    value = select(_is_odd(quadrant), sin_near_zero(r).rounded(), cos_near_zero(r))
    return flip_sign(value, _second_bit_on_top(quadrant + 1))


@primitive("stablehlo.tan")
def tan(x: Value) -> Value:
    """tan r, or -1 / tan r in an odd quadrant. Within 2.4 ulp for every x."""
    quadrant, r = reduce_angle(abs(x))
    square = r.hi * r.hi
    rest = fma(r.hi * square, polynomial(square, TAN[x.dtype]), fma(square, r.lo, r.lo))
    tangent = r.hi + rest
    return flip_sign(select(_is_odd(quadrant), -1 / tangent, tangent), bits_of(x))
