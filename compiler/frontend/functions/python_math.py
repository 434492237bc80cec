"""Python's `math` module, and the conversions of scalars to Python's numbers."""

import math
from typing import Any

import compiler.frontend.functions.special  # noqa: F401  (`math.erf` and its kin are defined there)
from compiler.dtypes import BOOLEAN, FLOAT64, INT64
from compiler.frontend.arrays.arguments import AnyOperand
from compiler.frontend.arrays.promotion import promote
from compiler.frontend.arrays.untyped import Operand, Untyped, kind_of, typed
from compiler.frontend.functions import ufuncs
from compiler.frontend.functions.table import FUNCTIONS, Function, function
from compiler.frontend.functions.ufuncs import UFUNCS, Ufunc, inexact_or_float64
from compiler.frontend.known import is_within_reach, scalars
from compiler.frontend.tracing import current, op
from compiler.ir.value import Value


def as_python(x: Operand) -> Operand:
    """A scalar as the Python number that it equals, which has no dtype."""
    if not isinstance(x, Value) or x.shape or x in current().python_bools:
        return x
    if x.dtype is BOOLEAN:
        # The Identity is a new value, so the same bool stays NumPy's wherever else it is used.
        current().python_bools.add(plain := op("Identity", x))
        return plain
    if x.dtype.is_integer:
        return Untyped.whole(typed(x, INT64)) if x.dtype.max <= INT64.max else x
    return Untyped(kind_of(x), typed(x, promote(x.dtype, FLOAT64)))


def _in_math(name: str, inner: Function) -> None:
    """Adds a function of `math`, which first makes a Python number of each scalar.

    Unlike Python's, it also takes arrays.
    """

    @function(f"math.{name}", elementwise=True)
    def call(*x: AnyOperand) -> Any:
        return inner([*map(as_python, x)], {})


for _name in (
    "sqrt cbrt exp exp2 expm1 log2 log10 log1p sin cos tan asin acos atan atan2 sinh cosh tanh "
    "asinh acosh atanh hypot fabs copysign radians degrees isnan isinf isfinite"
).split():
    _in_math(_name, FUNCTIONS[f"np.{_name}"])
for _name, _twin in {"erf": "erf", "erfc": "erfc", "lgamma": "gammaln"}.items():
    _in_math(_name, FUNCTIONS[_twin])
_in_math("pow", Ufunc("pow", "Pow", inexact_or_float64).function())
_in_math("fmod", Ufunc("fmod", "TruncateMod", inexact_or_float64).function())


@function("math.log", elementwise=True)
def log(x: AnyOperand, base: AnyOperand | None = None) -> Operand:
    natural = ufuncs.log(as_python(x))
    return natural if base is None else ufuncs.divide(natural, ufuncs.log(as_python(base)))


_NO_INTEGER = "this raises ValueError: a NaN or an infinity is no whole number"
_NO_INT64 = "this raises ValueError: the number is not finite, or does not fit int64"


def to_integer(x: Operand, rounding: str) -> Operand:
    """Python's `int`, `round`, `floor` and their kin, whose results are whole numbers."""
    if kind_of(x) == "int":
        return x
    if isinstance(x, bool | float) and math.isfinite(x):
        return int(getattr(math, rounding, round)(x))
    rounded = typed(UFUNCS[rounding](x), FLOAT64)
    whole = op("Cast", rounded, to=INT64)
    if isinstance(x, Value) and x.shape:
        return whole
    if not (rounded.shape or is_within_reach(rounded, scalars)):
        check, size = current().builder.check, op("Abs", rounded)
        whole = check(whole, op("LogicalNot", op("Less", size, 2.0**63)), _NO_INT64)
        rounded = check(rounded, op("LogicalNot", op("IsFinite", rounded)), _NO_INTEGER)
    return Untyped("int", rounded, whole)


def _rounding(name: str) -> None:
    @function(f"math.{name}", elementwise=True)
    def rounded(x: AnyOperand) -> Operand:
        return as_python(to_integer(x, name))


for _name in ("floor", "ceil", "trunc"):
    _rounding(_name)
