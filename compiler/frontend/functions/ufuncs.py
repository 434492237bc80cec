"""NumPy's universal functions, which Python's operators call too: each is an op and a type rule."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from compiler.dtypes import (
    BOOLEAN,
    FLOAT32,
    FLOAT64,
    HALF,
    INT8,
    INT64,
    UINT8,
    UINT64,
    DType,
    names,
)
from compiler.errors import ProgramError
from compiler.frontend.arrays.arguments import AnyOperand, Type
from compiler.frontend.arrays.conversion import astype, truth
from compiler.frontend.arrays.promotion import (
    is_inexact,
    is_same_kind,
    promote,
    result_type,
    smallest_float,
)
from compiler.frontend.arrays.untyped import (
    Operand,
    Untyped,
    dtype_alone,
    is_number,
    kind_of,
    on_numbers,
    typed,
    widest,
)
from compiler.frontend.builder import implicit_cast
from compiler.frontend.counts import is_count, is_literal
from compiler.frontend.functions.table import FUNCTIONS, Function
from compiler.frontend.tracing import current, op
from compiler.ir.value import Value
from compiler.ops.table import OPS

Compute = Callable[..., Value]
# The dtype that a function computes its operands in.
DTypeRule = Callable[[Sequence[Operand]], DType]


def at_least_int8(operands: Sequence[Operand]) -> DType:
    dtype = result_type(operands)
    return INT8 if dtype is BOOLEAN else dtype


def inexact_or_float64(operands: Sequence[Operand]) -> DType:
    dtype = result_type(operands)
    return dtype if is_inexact(dtype) else FLOAT64


def smallest_inexact(operands: Sequence[Operand]) -> DType:
    dtype = result_type(operands)
    dtypes = [smallest_float(x.dtype) for x in operands if isinstance(x, Value)]
    if any(isinstance(x, Value) and is_inexact(x.dtype) for x in operands):
        return dtype
    if len(dtypes) < len(operands):
        return smallest_float(dtype) if dtypes else inexact_or_float64(operands)
    return functools.reduce(promote, dtypes)


@dataclass(frozen=True, eq=False)
class Ufunc:
    """`compute` is an op's name or a function. An `on_` field replaces it for one kind of dtype."""

    name: str
    compute: str | Compute
    rule: DTypeRule = result_type
    arity: int = 0
    on_bool: str | Compute | None = None
    on_int: str | Compute | None = None
    on_complex: str | Compute | None = None
    # A discontinuous result can change much with a small change in an operand, so a number must
    # first be rounded to the half that it meets.
    is_discontinuous: bool = False

    def __call__(self, *operands: Operand) -> Operand:
        are_python = all(not isinstance(x, Value) or x in current().python_bools for x in operands)
        if are_python and not (self.name in _KEEP_BOOLS and result_type(operands) is BOOLEAN):
            operands = tuple(
                Untyped.whole(implicit_cast(x, INT64)) if isinstance(x, Value) else x
                for x in operands
            )
        numbers = [x for x in operands if not isinstance(x, Value)]
        if len(numbers) == len(operands):
            # As in Python, True counts as 1.
            dtype = self.rule([*numbers, 0])
            name, compute = self._for(dtype)
            return on_numbers(name, compute, dtype, numbers)
        dtype = self.rule(operands)
        if self.is_discontinuous and numbers and dtype in HALF:
            return self._for(dtype)[1](*[_beside_half(x, dtype) for x in operands])
        return self._for(dtype)[1](*[typed(x, dtype) for x in operands])

    def _for(self, dtype: DType) -> tuple[str, Compute]:
        special = {"bool": self.on_bool, "int": self.on_int, "complex": self.on_complex}
        compute = special.get(kind_of(dtype)) or self.compute
        if not isinstance(compute, str):
            return self.name, compute
        if dtype not in OPS[compute].dtypes:
            advice = _ADVICE.get((self.name, dtype.kind), f"it takes {names(OPS[compute].dtypes)}")
            raise ProgramError(f"{self.name} does not take {dtype}; {advice}")
        return compute, functools.partial(op, compute)

    def function(self) -> Function:
        def finished(dtype: DType | None, *operands: Operand) -> Operand:
            if dtype is None:
                return self(*operands)
            for x in operands:
                if isinstance(x, Value) and not is_same_kind(x.dtype, dtype):
                    raise ProgramError(f"{self.name} cannot compute {x.dtype} as {dtype}")
            return self(
                *[astype(x, dtype) if isinstance(x, Value) else typed(x, dtype) for x in operands]
            )

        def unary(x: AnyOperand, *, dtype: Type | None = None) -> Operand:
            return finished(dtype, x)

        def binary(x1: AnyOperand, x2: AnyOperand, *, dtype: Type | None = None) -> Operand:
            return finished(dtype, x1, x2)

        return Function(self.name, unary if self.operand_count == 1 else binary, elementwise=True)

    @property
    def operand_count(self) -> int:
        return self.arity or len(OPS[str(self.compute)].inputs)


_KEEP_BOOLS = ("bitwise_and", "bitwise_or", "bitwise_xor", "invert")
_ADVICE = {
    ("bitwise_xor", "float"): "for a power write **",
    ("subtract", "bool"): "write x ^ y for where they differ, or convert them with .astype(int)",
    ("negative", "bool"): "write ~x for the opposite, or convert it with .astype(int)",
    ("bitwise_and", "float"): "put each comparison in brackets, as in (a < x) & (x < b)",
    ("bitwise_or", "float"): "put each comparison in brackets, as in (x < a) | (b < x)",
}


def _rounded_to_half(number: float, dtype: DType) -> float:
    """The nearest half, or the number itself if that would be 0 or infinite."""
    if not 0 < abs(number) < (2 - dtype.epsilon / 2) * 2.0**dtype.exponent_bias:
        return number
    exponent = max(math.frexp(number)[1] - 1, 1 - dtype.exponent_bias) - dtype.fraction_bits
    return math.ldexp(round(math.ldexp(number, -exponent)), exponent) or number


def _beside_half(x: Operand, dtype: DType) -> Value:
    """An operand that meets a half: a number is rounded to it, unless that gives 0 or infinity."""
    if isinstance(x, Value):
        return implicit_cast(x, dtype)
    if is_literal(x) and isinstance(x, int | float):
        return typed(_rounded_to_half(x, dtype), dtype)
    rounded = op("Cast", typed(x, FLOAT64), to=dtype)
    is_lost = op("LogicalOr", op("Equal", rounded, 0), op("IsInf", rounded))
    return op("SelectV2", is_lost, typed(x, dtype), rounded)


@dataclass(frozen=True, eq=False)
class Comparison(Ufunc):
    """NumPy compares integers exactly, whatever their dtypes."""

    def __call__(self, *operands: Operand) -> Operand:
        x, y = operands
        if not (isinstance(x, Value) or isinstance(y, Value)):
            return super().__call__(x, y)
        dtype = result_type(operands)
        if dtype in HALF and not (isinstance(x, Value) and isinstance(y, Value)):
            return self._with_half(x, y, dtype)
        if dtype is BOOLEAN:
            return op(str(self.compute), typed(x, UINT8), typed(y, UINT8))
        if kind_of(x) != "int" or kind_of(y) != "int":
            return super().__call__(x, y)
        if isinstance(x, Value) and isinstance(y, Value) and not dtype.is_integer:
            # One operand is uint64 and the other signed. If that is negative, comparing them as
            # floats is right. Otherwise both fit uint64.
            signed = x if x.dtype.kind == "signed" else y
            by_sign = super().__call__(x, y)
            exact = super().__call__(implicit_cast(x, UINT64), implicit_cast(y, UINT64))
            return op("SelectV2", op("Less", signed, 0), widest(by_sign), widest(exact))
        for number, tensor in ((x, y), (y, x)):
            if type(number) is int and not dtype.min <= number <= dtype.max:
                assert isinstance(tensor, Value)
                beyond = math.copysign(math.inf, number)
                sides = [
                    beyond if side is number else implicit_cast(tensor, FLOAT32)
                    for side in operands
                ]
                return super().__call__(*sides)
            if (isinstance(number, Untyped) or is_count(number)) and dtype.bits < 32:
                return super().__call__(typed(x, INT64), typed(y, INT64))
        return super().__call__(x, y)

    def _with_half(self, x: Operand, y: Operand, dtype: DType) -> Value:
        """Compares a half with a number that is rounded to it.

        The half is rounded too, as it is computed in float32 and may hold that very number.
        """
        half, number = (x, y) if isinstance(x, Value) else (y, x)
        assert isinstance(half, Value)
        limit, exact = _beside_half(number, dtype), typed(number, dtype)
        if half.op != "input" and limit is not exact:
            rounded = op("Cast", half, to=dtype)
            half = (
                rounded
                if is_literal(number)
                else op("SelectV2", op("Equal", limit, exact), half, rounded)
            )
        return op(str(self.compute), *((half, limit) if number is y else (limit, half)))


@dataclass(frozen=True, eq=False)
class Logical(Ufunc):
    def __call__(self, *operands: Operand) -> Operand:
        if all(map(is_number, operands)):
            return self._of_literals(*map(bool, operands))
        result = op(str(self.compute), *map(truth, operands))
        if all(is_number(x) or x in current().python_bools for x in operands):
            current().python_bools.add(result)
        return result

    def _of_literals(self, *truths: bool) -> Operand:
        return on_numbers(
            str(self.compute), functools.partial(op, str(self.compute)), BOOLEAN, truths
        )


@dataclass(frozen=True, eq=False)
class DTypeDependent(Ufunc):
    """A function such as `nextafter`, whose result depends on the dtype that it is computed in."""

    def __call__(self, *operands: Operand) -> Operand:
        first, *others = operands
        if not any(isinstance(x, Value) for x in operands):
            first = typed(first, dtype_alone(0.0))
        return super().__call__(first, *others)


UFUNCS: dict[str, Ufunc] = {}


def ufunc(
    spellings: str,
    compute: str | Compute,
    rule: DTypeRule = result_type,
    kind: type[Ufunc] = Ufunc,
    **options: object,
) -> Ufunc:
    first, *_ = all_names = spellings.split()
    made = kind(first, compute, rule, **options)  # type: ignore[arg-type]
    function = made.function()
    for name in all_names:
        UFUNCS[name], FUNCTIONS[f"np.{name}"] = made, function
    return made


def _same(x: Value) -> Value:
    return x


def _by_parts(name: str, join: str) -> Compute:
    return lambda z: op(join, op(name, op("Real", z)), op(name, op("Imag", z)))


def _ignoring_nan(name: str) -> Compute:
    def compute(x: Value, y: Value) -> Value:
        either = op("SelectV2", op("IsNan", y), x, op(name, x, y))
        return op("SelectV2", op("IsNan", x), y, either)

    return compute


def _scaled(factor: float) -> Compute:
    return lambda x: op("Mul", x, factor)


def _log_in(base: float) -> Compute:
    return lambda z: op("Mul", op("Log", z), 1 / math.log(base))


def _log_add_exp2(x: Value, y: Value) -> Value:
    gap = op("SelectV2", op("Equal", x, y), 0, op("Abs", op("Sub", x, y)))
    excess = op("Mul", op("Log1p", op("Exp2", op("Neg", gap))), 1 / math.log(2))
    return op("AddV2", op("Maximum", x, y), excess)


def _heaviside(x: Value, at_zero: Value) -> Value:
    step = op("Maximum", op("Sign", x), 0)
    return op("SelectV2", op("Equal", x, 0), at_zero, step)


def _bit_count(x: Value) -> Value:
    return op("PopulationCount", op("Abs", x))


def _in_float64(operands: Sequence[Operand]) -> DType:
    return promote(result_type(operands), FLOAT64)


add = ufunc("add", "AddV2", on_bool="LogicalOr")
subtract = ufunc("subtract", "Sub")
multiply = ufunc("multiply", "Mul", on_bool="LogicalAnd")
divide = ufunc("divide true_divide", "RealDiv", inexact_or_float64)
floor_divide = ufunc(
    "floor_divide", "ExactFloorDiv", at_least_int8, on_int="FloorDiv", is_discontinuous=True
)
remainder = ufunc("remainder mod", "FloorMod", at_least_int8, is_discontinuous=True)
power = ufunc("power pow", "Pow", at_least_int8)
negative = ufunc("negative", "Neg")
positive = ufunc("positive", "Identity")
absolute = ufunc("absolute abs", "Abs", on_bool=_same)
square = ufunc("square", "Square", at_least_int8)
maximum = ufunc("maximum", "Maximum", on_bool="LogicalOr")
minimum = ufunc("minimum", "Minimum", on_bool="LogicalAnd")
ufunc("conjugate conj", "Identity", at_least_int8, on_complex="Conj")
ufunc("fmod", "TruncateMod", at_least_int8, is_discontinuous=True)
ufunc("float_power", "Pow", _in_float64)
ufunc("reciprocal", "Reciprocal", at_least_int8)
ufunc("sign", "Sign")
ufunc("fmax", _ignoring_nan("Maximum"), arity=2, on_bool="LogicalOr", on_int="Maximum")
ufunc("fmin", _ignoring_nan("Minimum"), arity=2, on_bool="LogicalAnd", on_int="Minimum")
ufunc("heaviside", _heaviside, smallest_inexact, arity=2)
ufunc("logaddexp2", _log_add_exp2, smallest_inexact, arity=2)
ufunc("nextafter", "NextAfter", smallest_inexact, DTypeDependent)
ufunc("radians deg2rad", _scaled(math.pi / 180), smallest_inexact, arity=1)
ufunc("degrees rad2deg", _scaled(180 / math.pi), smallest_inexact, arity=1)
ufunc("log2", "Log2", smallest_inexact, on_complex=_log_in(2))
ufunc("log10", "Log10", smallest_inexact, on_complex=_log_in(10))
ufunc("exp2", "Exp2", smallest_inexact, on_complex=lambda z: op("Pow", 2, z))
rint = ufunc("rint", "Rint", smallest_inexact, on_complex=_by_parts("Rint", "Complex"))
floor = ufunc("floor", "Floor", on_bool=_same, on_int=_same)
ufunc("ceil", "Ceil", on_bool=_same, on_int=_same)
ufunc("trunc fix", "Trunc", on_bool=_same, on_int=_same)
isnan = ufunc("isnan", "IsNan", smallest_inexact, on_complex=_by_parts("IsNan", "LogicalOr"))
ufunc("isinf", "IsInf", smallest_inexact, on_complex=_by_parts("IsInf", "LogicalOr"))
isfinite = ufunc(
    "isfinite", "IsFinite", smallest_inexact, on_complex=_by_parts("IsFinite", "LogicalAnd")
)
sqrt = ufunc("sqrt", "Sqrt", smallest_inexact)
ufunc("exp", "Exp", smallest_inexact)
log = ufunc("log", "Log", smallest_inexact)
for _name in "Expm1 Log1p Sin Cos Tan Sinh Cosh Tanh Cbrt Hypot CopySign SignBit LogAddExp".split():
    ufunc(_name.lower(), _name, smallest_inexact)
for _name in "sin cos tan tan2 sinh cosh tanh".split():
    ufunc(f"arc{_name} a{_name}", f"A{_name}", smallest_inexact)
ufunc("fabs", "Abs", smallest_inexact)

bitwise_and = ufunc("bitwise_and", "BitwiseAnd")
bitwise_or = ufunc("bitwise_or", "BitwiseOr")
bitwise_xor = ufunc("bitwise_xor", "BitwiseXor")
invert = ufunc("invert bitwise_not bitwise_invert", "Invert")
left_shift = ufunc("left_shift bitwise_left_shift", "LeftShift", at_least_int8)
right_shift = ufunc("right_shift bitwise_right_shift", "RightShift", at_least_int8)
ufunc("bitwise_count", _bit_count, at_least_int8, arity=1)
logical_and = ufunc("logical_and", "LogicalAnd", kind=Logical)
logical_or = ufunc("logical_or", "LogicalOr", kind=Logical)
logical_not = ufunc("logical_not", "LogicalNot", kind=Logical)
ufunc("logical_xor", "BitwiseXor", kind=Logical)

equal = ufunc("equal", "Equal", kind=Comparison)
not_equal = ufunc("not_equal", "NotEqual", kind=Comparison)
less = ufunc("less", "Less", kind=Comparison)
less_equal = ufunc("less_equal", "LessEqual", kind=Comparison)
greater = ufunc("greater", "Greater", kind=Comparison)
greater_equal = ufunc("greater_equal", "GreaterEqual", kind=Comparison)


def power_operator(x: Operand, exponent: Operand) -> Operand:
    """`x ** 2`, `x ** 3` and `x ** 4` are products."""
    if not (isinstance(x, Value) and type(exponent) in (int, float) and exponent in (2, 3, 4)):
        return power(x, exponent)
    if x.dtype is BOOLEAN and type(exponent) is int and exponent == 2:
        return square(x)
    x = implicit_cast(x, result_type([x, exponent]))
    squared = op("Mul", x, x)
    return squared if exponent == 2 else op("Mul", squared, x if exponent == 3 else squared)
