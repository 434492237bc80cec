"""Arithmetic, comparisons, logic and conversions."""

import functools
import math

from compiler.dtypes import BOOLEAN, FLOAT64, UINT8
from compiler.errors import ProgramError
from compiler.frontend.arrays.arguments import choice
from compiler.frontend.builder import implicit_cast
from compiler.frontend.known import if_known
from compiler.frontend.onnx.graph import dtype_of
from compiler.frontend.onnx.ops.common import add, as_float, div, equal, known_number, mul
from compiler.frontend.onnx.ops.table import onnx_op
from compiler.frontend.tensors import cast, full, reshaped, scalar
from compiler.frontend.tracing import op
from compiler.ir.value import Value

_SAME_NAMES = (
    "Abs Acos Acosh Asin Asinh Atan Atanh BitwiseAnd BitwiseOr BitwiseXor Ceil Cos Cosh Div Equal "
    "Exp Expm1 Floor Greater Less Log1p Mul Neg Reciprocal Relu Sigmoid Sign Sin Sinh "
    "Softplus Softsign Sqrt Sub Tan Tanh"
).split()
_OUR_NAMES = {
    **{name: name for name in _SAME_NAMES},
    "Add": "AddV2",
    "And": "LogicalAnd",
    "BitwiseNot": "Invert",
    "GreaterOrEqual": "GreaterEqual",
    "IsNaN": "IsNan",
    "LessOrEqual": "LessEqual",
    "Not": "LogicalNot",
    "Or": "LogicalOr",
    "Round": "Rint",
    "Where": "SelectV2",
    "Xor": "BitwiseXor",
}
for theirs, ours in _OUR_NAMES.items():
    onnx_op(theirs)(functools.partial(op, ours))


@onnx_op("Identity", "OptionalGetElement")
def identity(x: Value, *, is_usual_scale: bool = False) -> Value:
    """The importer sets the attribute on a scale, and `qdq` looks for the op that it leaves."""
    return op("Identity", x) if is_usual_scale else x


@onnx_op("OptionalHasElement")
def has_element(x: Value | None = None) -> Value:
    return scalar(x is not None, BOOLEAN)


@onnx_op("Sum")
def total(*xs: Value) -> Value:
    return functools.reduce(add, xs)


@onnx_op("Mean")
def mean(*xs: Value) -> Value:
    return div(total(*xs), len(xs))


@onnx_op("Max")
def maximum(*xs: Value) -> Value:
    return functools.reduce(functools.partial(op, "Maximum"), xs)


@onnx_op("Min")
def minimum(*xs: Value) -> Value:
    return functools.reduce(functools.partial(op, "Minimum"), xs)


@onnx_op("Clip")
def clip(x: Value, min: Value | float | None = None, max: Value | float | None = None) -> Value:
    for name, bound in (("Maximum", min), ("Minimum", max)):
        if bound is not None:
            x = op(name, x, reshaped(bound, ()) if isinstance(bound, Value) else bound)
    return x


@onnx_op("Erf")
def erf(x: Value) -> Value:
    return implicit_cast(op("Erf", as_float(x)), x.dtype)


@onnx_op("Pow")
def power(x: Value, y: Value) -> Value:
    """The result has the type of x, whatever that of y."""
    if y.size == 1 and len(y.shape) <= len(x.shape) and if_known(y) is not None:
        exponent = known_number(y, "")
        if isinstance(exponent, int | float) and exponent in (2, 3):
            return mul(x, x) if exponent == 2 else mul(mul(x, x), x)
    is_alike = x.dtype.carrier is y.dtype.carrier or (x.dtype.is_integer and y.dtype.is_integer)
    dtype = x.dtype if is_alike else FLOAT64
    return implicit_cast(op("Pow", implicit_cast(x, dtype), implicit_cast(y, dtype)), x.dtype)


@onnx_op("Mod")
def mod(x: Value, y: Value, *, fmod: int) -> Value:
    return op("TruncateMod" if fmod else "FloorMod", x, y)


@onnx_op("BitShift")
def bit_shift(x: Value, y: Value, *, direction: str) -> Value:
    return op(f"{choice(direction, 'its direction', 'LEFT', 'RIGHT').title()}Shift", x, y)


@onnx_op("IsInf")
def is_inf(x: Value, *, detect_negative: int, detect_positive: int) -> Value:
    if detect_negative and detect_positive:
        return op("IsInf", x)
    if detect_negative or detect_positive:
        return equal(x, math.inf if detect_positive else -math.inf)
    return full(False, BOOLEAN, x.shape)


@onnx_op("Cast")
def convert(x: Value, *, to: int, **_unused: object) -> Value:
    """The unused attributes apply only to 8-bit floats."""
    return cast(x, dtype_of(to))


@onnx_op("CastLike")
def convert_like(x: Value, like: Value, **_unused: object) -> Value:
    return cast(x, like.dtype)


@onnx_op("BitCast")
def reinterpret(x: Value, *, to: int) -> Value:
    dtype = dtype_of(to)
    if dtype.bits != x.dtype.bits:
        raise ProgramError(f"{x.dtype} and {dtype} differ in width")
    x = cast(x, UINT8) if x.dtype is BOOLEAN else x
    return cast(x, BOOLEAN) if dtype is BOOLEAN else op("Bitcast", x, to=dtype)
