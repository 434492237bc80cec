"""SciPy's special functions, and its normal distribution."""

import math
from collections.abc import Callable, Sequence

from compiler.dtypes import FLOAT32, FLOAT64, DType
from compiler.frontend.arrays.arguments import AnyOperand
from compiler.frontend.arrays.promotion import is_inexact, promote, result_type
from compiler.frontend.arrays.untyped import Operand, typed
from compiler.frontend.functions.table import FUNCTIONS, function
from compiler.frontend.functions.ufuncs import Compute, Ufunc, inexact_or_float64
from compiler.frontend.tracing import op
from compiler.ir.value import Value


def _in_scipy(operands: Sequence[Operand]) -> DType:
    """The dtype that SciPy computes in: single precision only if it is given that."""
    dtype = result_type(operands)
    return dtype if is_inexact(dtype) and dtype.bits > 16 else FLOAT64


def _from_float32(operands: Sequence[Operand]) -> DType:
    """The dtype for the few SciPy functions that take narrow dtypes as float32."""
    return promote(result_type(operands), FLOAT32)


def _logit(p: Value) -> Value:
    """Uses atanh near 1/2, where the logarithm of the odds would lose its digits."""
    centred = op("Sub", op("Mul", p, 2), 1)
    odds = op("RealDiv", p, op("Sub", 1, p))
    is_central = op("Less", op("Abs", centred), 0.5)
    return op("SelectV2", is_central, op("Mul", op("Atanh", centred), 2), op("Log", odds))


def _keeping_nan(name: str) -> Compute:
    """The op, but NaN wherever y is. TensorFlow's gives 0 where x is 0, even for such a y."""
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
