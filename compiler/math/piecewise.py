"""Piecewise polynomials over four binades, chosen by the leading bits of a float."""

from collections.abc import Sequence

from compiler.dtypes import FLOAT32, DType
from compiler.ir.machine import lookup
from compiler.ir.value import Value
from compiler.math.floats import bits_of
from compiler.math.polynomial import polynomial

BINADES = 4


def piece_bits(dtype: DType) -> int:
    """The fraction bits that choose a piece: as many as keep each lookup within 128 bytes."""
    return 3 if dtype is FLOAT32 else 2


def piecewise(x: Value, pieces: Sequence[Sequence[float]], offset: float = 0) -> Value:
    """The polynomial of the piece that holds x + offset, within 0.8 ulp of what it was fitted to.

    A piece is its centre, then its coefficients. Outside the four binades the result is useless.
    """
    dtype = x.dtype
    index = bits_of(x + offset if offset else x) >> dtype.fraction_bits - piece_bits(dtype)
    centre, *coefficients = (lookup(column, dtype, index) for column in zip(*pieces, strict=True))
    return polynomial(x - centre, coefficients)
