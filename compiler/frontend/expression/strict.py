"""What `import strict` changes in a text: it then means what it would mean to Python and NumPy.

Without it the language is looser. NumPy's functions leave numbers untyped, `sum` and `max` are
NumPy's, and arithmetic on Python's numbers gives an infinity or a NaN where Python would raise.
"""

import ast
import functools
from collections.abc import Sequence
from typing import Any

from compiler.dtypes import BOOLEAN, INT64
from compiler.errors import Failure, ProgramError
from compiler.frontend.arrays import integers
from compiler.frontend.arrays.cells import Cell, in_cell, out_of_cell
from compiler.frontend.arrays.conversion import as_operand, as_tensor
from compiler.frontend.arrays.promotion import result_type
from compiler.frontend.arrays.sequences import contents, indexed, items_of
from compiler.frontend.arrays.untyped import (
    Operand,
    Untyped,
    Weak,
    is_number,
    is_operand,
    kind_of,
    shape_of,
    widest,
)
from compiler.frontend.expression import operators
from compiler.frontend.functions import ufuncs
from compiler.frontend.functions.elementwise import where
from compiler.frontend.functions.python_math import as_python
from compiler.frontend.functions.table import FUNCTIONS, Function
from compiler.frontend.tracing import current, op
from compiler.ir.value import Value

_GIVE_PYTHON_VALUES = [f"np.{x}" for x in "shape ndim size iscomplexobj isscalar".split()]
GIVE_PYTHON_BOOLS = ("np.allclose", "np.array_equal")
_NEVER_RAISE = "atan atan2 asinh cbrt copysign degrees erf erfc fabs hypot radians tanh sin cos tan"
_BY_ZERO = "this raises ZeroDivisionError: a Python number is divided by zero"
_FRACTION = "a whole number's power is a fraction here: write the base as a float"
_COMPLEX = "a negative number's power is complex here: write the base as a complex number"
_DOMAIN = "this raises ValueError: a function of math has no finite result here"


def _is_python_number(x: object) -> bool:
    return is_number(x) or (isinstance(x, Untyped) and not x.shape)


def _checked(x: Weak, is_wrong: Operand, cause: str) -> Weak:
    """The number, but the run fails if it is used while the condition holds."""
    answer = operators.truth_of(is_wrong)
    if answer is True:
        raise Failure(cause)
    if answer is False:
        return x
    builder = current().builder
    if not isinstance(x, Untyped):
        current().fail_if(answer, cause)
        return x
    if x.as_integer is not None and x.is_exact:
        return Untyped.whole(builder.check(x.as_integer, answer, cause))
    whole = None if x.as_integer is None else builder.check(x.as_integer, answer, cause)
    return Untyped(x.kind, builder.check(x.as_float, answer, cause), whole, x.default)


def _extremes(x: Weak) -> tuple[Any, Any]:
    if not isinstance(x, Untyped):
        return x, x
    return integers.extremes(x.as_integer) if x.as_integer is not None else (INT64.min, INT64.max)


def apply(symbol: ast.AST, *operands: Any) -> object:
    """An operator, which on Python's numbers raises where Python does."""
    if len(operands) == 2 and all(map(_is_python_number, operands)):
        x, y = operands
        if isinstance(symbol, ast.Pow) and "complex" not in map(kind_of, operands):
            return _power(x, y)
        divides = isinstance(symbol, ast.Div | ast.FloorDiv | ast.Mod)
        if divides and (kind_of(y) != "int" or _extremes(y)[0] <= 0 <= _extremes(y)[1]):
            operands = x, _checked(y, ufuncs.equal(y, 0), _BY_ZERO)
    return operators.apply(symbol, *operands)


def _power(x: Any, y: Weak) -> Operand:
    if kind_of(y) == "float":
        if not (isinstance(y, float) and y.is_integer()) and _extremes(x)[0] < 0:
            has_fraction = ufuncs.not_equal(ufuncs.floor(y), y)
            if is_number(x) and is_number(y):
                return x**y
            x = _checked(x, ufuncs.logical_and(ufuncs.less(x, 0), has_fraction), _COMPLEX)
    elif kind_of(x) != "float" and isinstance(y, Untyped) and _extremes(y)[0] < 0:
        if _extremes(y)[1] <= 0:
            x = ufuncs.multiply(x, 1.0)
        else:
            y = _checked(y, ufuncs.less(y, 0), _FRACTION)
    if _extremes(y)[0] < 0 and _extremes(x)[0] <= 0 <= _extremes(x)[1]:
        x = _checked(x, ufuncs.logical_and(ufuncs.equal(x, 0), ufuncs.less(y, 0)), _BY_ZERO)
    return ufuncs.power_operator(x, y)


@functools.cache
def _numpy_functions() -> frozenset[Function]:
    names = [
        x for x in FUNCTIONS if x.startswith(("np.", "scipy.")) and x not in _GIVE_PYTHON_VALUES
    ]
    return frozenset(FUNCTIONS[x] for x in names if x not in GIVE_PYTHON_BOOLS)


def result_of(function: object, args: Sequence[object], result: object) -> object:
    """A call's result as Python would have it: NumPy's has a dtype, and `math` may raise."""
    if not isinstance(function, Function):
        return result
    if function in _numpy_functions():
        if type(result) is tuple:
            return tuple(in_cell(result_of(function, args, x)) for x in result)
        if isinstance(result, Cell) and isinstance(result.content, Untyped):
            return widest(result.content)
        return widest(result) if is_operand(result) else result
    may_raise = function.name.startswith("math.") and function.name[5:] not in _NEVER_RAISE.split()
    if may_raise and isinstance(result, Untyped) and result.kind == "float" and not result.shape:
        is_wrong = op("LogicalNot", op("IsFinite", result.as_float))
        given = [x for x in map(contents, args) if is_operand(x)]
        for x in given:
            is_wrong = op("LogicalAnd", is_wrong, widest(ufuncs.isfinite(x)))
        return _checked(result, is_wrong, _DOMAIN) if given else result
    return result


def _is_array(x: object) -> bool:
    return is_operand(content := out_of_cell(x)) and bool(shape_of(content))


def _sum(iterable: object, start: object = 0) -> object:
    first = as_operand(contents(start))
    if not _is_array(iterable):
        items = [as_operand(contents(x)) for x in items_of(iterable)]
        current().spend(8 * len(items))
        return functools.reduce(ufuncs.add, items, first)
    array = as_tensor(contents(iterable))
    dtype = result_type([first, array])
    total = FUNCTIONS["np.any" if dtype is BOOLEAN else "np.sum"]([array], {"axis": 0})
    return ufuncs.add(first, FUNCTIONS["np.astype"]([total, dtype], {}))


def _extreme(name: str) -> Function:
    def extreme(*args: object) -> object:
        if len(args) != 1 or not _is_array(args[0]):
            return FUNCTIONS[name]([contents(x) for x in args], {})
        # A NaN is never chosen over another item, nor another over it.
        first = as_operand(contents(indexed(args[0], 0)))
        if any(size != 1 for size in shape_of(first)):
            raise ProgramError(f"Python's {name} cannot compare an array's rows: write np.{name}")
        best = FUNCTIONS[f"np.nan{name}"]([contents(args[0])], {})
        return where(ufuncs.not_equal(first, first), first, best)

    return Function(name, extreme, keeps_cells=True)


def _round(x: object, ndigits: object = None) -> object:
    is_scalar = ndigits is None and isinstance(x, Value)
    return FUNCTIONS["round"]([as_python(x) if is_scalar else x, ndigits], {})  # type: ignore[arg-type]


def _divmod(x: object, y: object) -> tuple[object, object]:
    return in_cell(apply(ast.FloorDiv(), x, y)), in_cell(apply(ast.Mod(), x, y))


BUILTINS = {
    "sum": Function("sum", _sum, keeps_cells=True),
    "max": _extreme("max"),
    "min": _extreme("min"),
    "round": Function("round", _round, elementwise=True),
    "divmod": Function("divmod", _divmod, elementwise=True),
    "pow": Function("pow", lambda x, y: apply(ast.Pow(), x, y), elementwise=True),
    "abs": Function("abs", lambda x: ufuncs.absolute(as_operand(x)), elementwise=True),
}
