"""SciPy's special functions and Python's `math`."""

import math
from collections.abc import Sequence

from compiler.dtypes import FLOAT64, INT64, DType
from compiler.frontend.arrays.arguments import Loose
from compiler.frontend.arrays.promotion import is_inexact, result_type
from compiler.frontend.arrays.tracing import op
from compiler.frontend.arrays.untyped import Operand, Untyped, kind_of, typed
from compiler.frontend.functions import ufuncs
from compiler.frontend.functions.table import FUNCTIONS, function
from compiler.frontend.functions.ufuncs import UFUNCS, Compute, Ufunc, dividing
from compiler.ir.value import Value


def _in_scipy(operands: Sequence[Operand]) -> DType:
    """SciPy computes in float32 or complex64 only if it is given those."""
    dtype = result_type(operands)
    return dtype if is_inexact(dtype) and dtype.bits > 16 else FLOAT64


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
    FUNCTIONS[f"scipy.special.{_name}"] = Ufunc(_name, _compute, _in_scipy, _arity).function()
    # With no prefix, a half stays a half, and a name that TensorFlow has too keeps its rules.
    if f"np.{_name}" not in FUNCTIONS and not _name.startswith("xlog"):
        FUNCTIONS[_name] = Ufunc(_name, _compute, dividing, _arity).function()

for _name in (
    "sqrt cbrt exp exp2 expm1 log2 log10 log1p sin cos tan asin acos atan atan2 sinh cosh tanh "
    "asinh acosh atanh hypot fabs copysign radians degrees isnan isinf isfinite"
).split():
    FUNCTIONS[f"math.{_name}"] = FUNCTIONS[f"np.{_name}"]
FUNCTIONS["math.erf"], FUNCTIONS["math.erfc"] = FUNCTIONS["erf"], FUNCTIONS["erfc"]
FUNCTIONS["math.lgamma"] = FUNCTIONS["gammaln"]
FUNCTIONS["math.pow"] = Ufunc("pow", "Pow", dividing).function()
FUNCTIONS["math.fmod"] = Ufunc("fmod", "TruncateMod", dividing).function()


@function("math.log", elementwise=True)
def log(x: Loose, base: Loose | None = None) -> Operand:
    return ufuncs.log(x) if base is None else ufuncs.divide(ufuncs.log(x), ufuncs.log(base))


def to_integer(x: Operand, rounding: str) -> Operand:
    """Python's `int`, `floor`, `ceil` or `trunc`, whose results are whole numbers."""
    if kind_of(x) == "int":
        return x
    if isinstance(x, bool | float) and math.isfinite(x):
        return int(getattr(math, rounding)(x))
    whole = op("Cast", typed(UFUNCS[rounding](x), FLOAT64), to=INT64)
    return whole if isinstance(x, Value) else Untyped.whole(whole)


def _rounding(name: str) -> None:
    @function(f"math.{name}", elementwise=True)
    def rounded(x: Loose) -> Operand:
        return to_integer(x, name)


for _name in ("floor", "ceil", "trunc"):
    _rounding(_name)
