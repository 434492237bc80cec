"""Making complex numbers and taking them apart."""

from compiler.dtypes import COMPLEX, FLOAT, HALF
from compiler.ir import machine
from compiler.ir.value import Value
from compiler.math.inverse_trig import atan2
from compiler.ops.table import op


@op("Complex", FLOAT - HALF)
def from_parts(real: Value, imag: Value) -> Value:
    """The complex number real + imag * i."""
    return machine.make_complex(real, imag)


@op("Real", COMPLEX)
def real_part(input: Value) -> Value:
    """The real part."""
    return machine.real(input)


@op("Imag", COMPLEX)
def imaginary_part(input: Value) -> Value:
    """The imaginary part."""
    return machine.imag(input)


@op("Conj", COMPLEX, aliases=("conjugate",))
def conj(input: Value) -> Value:
    """The complex conjugate."""
    return machine.conjugate(input)


@op("Angle", COMPLEX, max_ulps=2)
def angle(input: Value) -> Value:
    """The argument, from -pi to pi."""
    return atan2(machine.imag(input), machine.real(input))


@op("ComplexAbs", COMPLEX, max_ulps=2)
def complex_abs(x: Value) -> Value:
    """The magnitude, as a real number, without overflow or underflow on the way."""
    return abs(x)
