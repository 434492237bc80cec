"""SciPy's special functions and Python's `math`."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from compiler.dtypes import BOOLEAN, FLOAT32, FLOAT64, INT64, DType
from compiler.frontend.arrays.arguments import AnyOperand
from compiler.frontend.arrays.promotion import is_inexact, promote, result_type
from compiler.frontend.arrays.untyped import Operand, Untyped, kind_of, typed
from compiler.frontend.functions import ufuncs
from compiler.frontend.functions.table import FUNCTIONS, Function, function
from compiler.frontend.functions.ufuncs import UFUNCS, Compute, Ufunc, inexact_or_float64
from compiler.frontend.known import is_within_reach, scalars
from compiler.frontend.tracing import current, op
from compiler.ir.value import Value


def _in_scipy(operands: Sequence[Operand]) -> DType:
    """SciPy computes in float32 or complex64 only if it is given those."""
    dtype = result_type(operands)
    return dtype if is_inexact(dtype) and dtype.bits > 16 else FLOAT64


def _from_float32(operands: Sequence[Operand]) -> DType:
    """A few of its functions take narrow dtypes as float32 instead."""
    return promote(result_type(operands), FLOAT32)


def _logit(p: Value) -> Value:
    """Near 1/2 the logarithm of the odds would cancel."""
    centred = op("Sub", op("Mul", p, 2), 1)
    odds = op("RealDiv", p, op("Sub", 1, p))
    is_central = op("Less", op("Abs", centred), 0.5)
    return op("SelectV2", is_central, op("Mul", op("Atanh", centred), 2), op("Log", odds))


def _keeping_nan(name: str) -> Compute:
    """TensorFlow gives 0 where x is 0, even if y is NaN."""
    return lambda x, y: op("SelectV2", op("NotEqual", y, y), y, op(name, x, y))


_SPECIAL: dict[str, tuple[str | Compute, int]] = {
    "erf": ("Erf", 1),
    "erfc": ("Erfc", 1),
    "erfinv": ("Erfinv", 1),
    "ndtr": ("Ndtr", 1),
    "ndtri": ("Ndtri", 1),
    "expit": ("Sigmoid", 1),
    "log_expit": (lambda x: op("Neg", op("Softplus", op("Neg", x))), 1),
    "logit": (_logit, 1),
    "gammaln": ("Lgamma", 1),
    "digamma": ("Digamma", 1),
    "psi": ("Digamma", 1),
    "i0e": ("BesselI0e", 1),
    "i1e": ("BesselI1e", 1),
    "cbrt": ("Cbrt", 1),
    "exp2": ("Exp2", 1),
    "expm1": ("Expm1", 1),
    "log1p": ("Log1p", 1),
    "zeta": ("Zeta", 2),
    "xlogy": (_keeping_nan("Xlogy"), 2),
    "xlog1py": (_keeping_nan("Xlog1py"), 2),
}
for _name, (_compute, _arity) in _SPECIAL.items():
    _rule = _from_float32 if _name in ("erfinv", "ndtri", "zeta") else _in_scipy
    FUNCTIONS[f"scipy.special.{_name}"] = Ufunc(_name, _compute, _rule, _arity).function()
    # With no prefix, a half stays a half, and a name that TensorFlow has too keeps its rules.
    if f"np.{_name}" not in FUNCTIONS and not _name.startswith("xlog"):
        FUNCTIONS[_name] = Ufunc(_name, _compute, inexact_or_float64, _arity).function()


def as_python(x: Operand) -> Operand:
    """A scalar as the Python number that it equals, which has no dtype."""
    if not isinstance(x, Value) or x.shape or x in current().python_bools:
        return x
    if x.dtype is BOOLEAN:
        # It is a value of its own, so that NumPy's bool stays what it is.
        current().python_bools.add(plain := op("Identity", x))
        return plain
    if x.dtype.is_integer:
        return Untyped.whole(typed(x, INT64)) if x.dtype.max <= INT64.max else x
    return Untyped(kind_of(x), typed(x, promote(x.dtype, FLOAT64)))


def _in_math(name: str, inner: Function) -> None:
    """`math` makes a Python number of a scalar first. Unlike Python's, it also takes arrays."""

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


def _normal(name: str, formula: Callable[[Value, Value, Value], Value]) -> None:
    """A method of SciPy's normal distribution."""

    @function(f"scipy.stats.norm.{name}", elementwise=True)
    def method(x: AnyOperand, loc: AnyOperand = 0, scale: AnyOperand = 1) -> Value:
        point, centre, spread = (typed(y, FLOAT64) for y in (x, loc, scale))
        return op("SelectV2", op("Greater", spread, 0), formula(point, centre, spread), math.nan)


def _score(x: Value, loc: Value, scale: Value) -> Value:
    return op("RealDiv", op("Sub", x, loc), scale)


def _log_density(x: Value, loc: Value, scale: Value) -> Value:
    exponent = op("Mul", op("Square", _score(x, loc, scale)), -0.5)
    return op("Sub", exponent, op("Log", op("Mul", scale, math.sqrt(2 * math.pi))))


_normal("cdf", lambda x, loc, scale: op("Ndtr", _score(x, loc, scale)))
_normal("sf", lambda x, loc, scale: op("Ndtr", _score(loc, x, scale)))
_normal("pdf", lambda x, loc, scale: op("Exp", _log_density(x, loc, scale)))
_normal("logpdf", _log_density)
_normal("ppf", lambda q, loc, scale: op("AddV2", op("Mul", op("Ndtri", q), scale), loc))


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
