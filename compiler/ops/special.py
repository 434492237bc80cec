"""The error, gamma, zeta and Bessel functions."""

from compiler.dtypes import FLOAT
from compiler.ir.value import Value
from compiler.math.activations import ndtr
from compiler.math.bessel import bessel_i0e, bessel_i1e
from compiler.math.erf import erf, erfc, erfinv, ndtri
from compiler.math.gamma import digamma, lgamma
from compiler.math.zeta import polygamma, zeta
from compiler.ops.table import op


@op("Erf", FLOAT, max_ulps=1)
def _erf(x: Value) -> Value:
    """The error function."""
    return erf(x)


@op("Erfc", FLOAT, max_ulps=4)
def _erfc(x: Value) -> Value:
    """1 - erf(x), accurate for large x."""
    return erfc(x)


@op("Erfinv", FLOAT, max_ulps=4)
def _erfinv(x: Value) -> Value:
    """The inverse of the error function; NaN outside [-1, 1]."""
    return erfinv(x)


@op("Ndtr", FLOAT, max_ulps=4)
def _ndtr(x: Value) -> Value:
    """The standard normal distribution function, accurate far into its lower tail."""
    return ndtr(x)


@op("Ndtri", FLOAT, aliases=("probit",), max_ulps=4)
def _ndtri(x: Value) -> Value:
    """The quantile of the standard normal distribution; NaN outside [0, 1]."""
    return ndtri(x)


@op("Lgamma", FLOAT, aliases=("gammaln",), max_ulps=4)
def _lgamma(x: Value) -> Value:
    """The logarithm of the gamma function's absolute value."""
    return lgamma(x)


@op("Digamma", FLOAT, aliases=("psi",), max_ulps=4)
def _digamma(x: Value) -> Value:
    """The derivative of Lgamma; -inf at +0, +inf at -0, and NaN at negative whole numbers."""
    return digamma(x)


@op("Polygamma", FLOAT, max_ulps=16)
def _polygamma(n: Value, x: Value) -> Value:
    """The n-th derivative of Digamma at x; NaN unless n is whole and not negative. The error bound
    is for x > 0 and n <= 15.
    """
    return polygamma(n, x)


@op("Zeta", FLOAT, aliases=("hurwitz_zeta",), max_ulps=16)
def _zeta(x: Value, q: Value) -> Value:
    """The Hurwitz zeta function: the sum of (q + k)^-x over k = 0, 1, 2 ... The error bound is for
    q > 0 and x <= 16.
    """
    return zeta(x, q)


@op("BesselI0e", FLOAT, aliases=("i0e",), max_ulps=4)
def _bessel_i0e(x: Value) -> Value:
    """exp(-|x|) times the modified Bessel function of the first kind and order 0."""
    return bessel_i0e(x)


@op("BesselI1e", FLOAT, aliases=("i1e",), max_ulps=4)
def _bessel_i1e(x: Value) -> Value:
    """exp(-|x|) times the modified Bessel function of the first kind and order 1."""
    return bessel_i1e(x)
