"""The inverse functions of complex numbers, which our ops lack, by Kahan's formulas.

Each is built from square roots or logarithms that cannot cancel, and a zero's sign picks the side
of a branch cut.
"""

from collections.abc import Callable

from compiler.frontend.tracing import op
from compiler.ir.value import Value


def parts(z: Value) -> tuple[Value, Value]:
    return op("Real", z), op("Imag", z)


def _root(z: Value, shift: int) -> tuple[Value, Value]:
    x, y = parts(z)
    return parts(op("Sqrt", op("Complex", op("AddV2", x, shift), y)))


def _cross(join: str, a: Value, b: Value, c: Value, d: Value) -> Value:
    return op(join, op("Mul", a, b), op("Mul", c, d))


def _asin(z: Value) -> Value:
    (a, b), (c, d) = _root(op("Neg", z), 1), _root(z, 1)
    real = op("Atan2", op("Real", z), _cross("Sub", a, c, b, d))
    return op("Complex", real, op("Asinh", _cross("Sub", a, d, b, c)))


def _acos(z: Value) -> Value:
    (a, b), (c, d) = _root(op("Neg", z), 1), _root(z, 1)
    return op("Complex", op("Mul", op("Atan2", a, c), 2), op("Asinh", _cross("Sub", b, c, a, d)))


def _acosh(z: Value) -> Value:
    (a, b), (c, d) = _root(z, -1), _root(z, 1)
    return op("Complex", op("Asinh", _cross("AddV2", a, c, b, d)), op("Mul", op("Atan2", b, c), 2))


def _atanh(z: Value) -> Value:
    twice = op("Sub", op("Log1p", z), op("Log1p", op("Neg", z)))
    return op("Complex", *(op("Mul", part, 0.5) for part in parts(twice)))


def _mirrored(function: Callable[[Value], Value]) -> Callable[[Value], Value]:
    """Swapping the parts turns an odd circular function into its hyperbolic twin, and back."""
    return lambda z: op("Complex", *parts(function(op("Complex", *parts(z)[::-1])))[::-1])


def _atan2(y: Value, x: Value) -> Value:
    length = op("Sqrt", _cross("AddV2", x, x, y, y))
    return op("Mul", op("Log", op("Div", op("AddV2", x, op("Mul", y, 1j)), length)), -1j)


COMPLEX_FORMS: dict[str, Callable[..., Value]] = {
    "Asin": _asin,
    "Acos": _acos,
    "Atan": _mirrored(_atanh),
    "Asinh": _mirrored(_asin),
    "Acosh": _acosh,
    "Atanh": _atanh,
    "Atan2": _atan2,
    "Cbrt": lambda z: op("Pow", z, 1 / 3),
}
