"""Dividing many numbers by one, with one reciprocal and the same bits as each division.

With r the rounded reciprocal of y, and q the rounded x r, the fused q + (x - q y) r is x / y
correctly rounded (Markstein's theorem, as extended by Brisebarre, Muller and Raina). That holds
while no step leaves the normal range.
"""

from compiler.ir.machine import fma, maximum
from compiler.ir.value import Value
from compiler.math.floats import bits_of

# The remainder's last bit is 47 below the dividend's first.
_LEAST_DIVIDEND = 2.0**-100
_SPAN = 2.0**124


def quotient(x: Value, y: Value) -> tuple[Value, Value]:
    """x / y in float32, and whether it may be wrong, so that a real division is needed."""
    reciprocal = 1 / y
    estimate = x * reciprocal
    # With these signs, a zero keeps its own when y is positive.
    corrected = fma(-fma(estimate, y, -x), reciprocal, estimate)
    least = maximum(y * (1 / _SPAN), _LEAST_DIVIDEND)
    # Doubling the bits drops the sign, and taking 1 off makes a zero the largest.
    is_tiny = bits_of(x) * 2 - 1 < bits_of(least) * 2
    return corrected, is_tiny | (abs(x) >= y * _SPAN) | ~((y > 1 / _SPAN) & (y < _SPAN))
