"""Python's operators: on arrays and numbers they are NumPy's functions."""

import ast
from collections.abc import Callable
from typing import Any

from compiler.dtypes import DType
from compiler.errors import ProgramError
from compiler.frontend.arrays.arguments import dtype_of, known_int, known_number
from compiler.frontend.arrays.cells import Cell, out_of_cell
from compiler.frontend.arrays.conversion import as_operand, as_tensor, describe, truth
from compiler.frontend.arrays.exact import with_sizes
from compiler.frontend.arrays.integers import compared
from compiler.frontend.arrays.lists import TracedList
from compiler.frontend.arrays.sequences import LazyIterator, PythonList, Range, contents
from compiler.frontend.arrays.untyped import (
    Operand,
    Untyped,
    is_operand,
    kind_of,
    shape_of,
)
from compiler.frontend.functions import ufuncs
from compiler.frontend.functions.products import matmul
from compiler.frontend.known import if_known
from compiler.frontend.tensors import reshaped
from compiler.frontend.tracing import current
from compiler.ir.value import Value

LONGEST_TEXT = 1024


def _matmul(x: Operand, y: Operand) -> Value:
    current().need_shapes("@")
    return matmul(as_tensor(x), as_tensor(y))


_FUNCTIONS: dict[type, Callable[..., Operand]] = {
    ast.Add: ufuncs.add,
    ast.Sub: ufuncs.subtract,
    ast.Mult: ufuncs.multiply,
    ast.Div: ufuncs.divide,
    ast.FloorDiv: ufuncs.floor_divide,
    ast.Mod: ufuncs.remainder,
    ast.Pow: ufuncs.power_operator,
    ast.MatMult: _matmul,
    ast.BitAnd: ufuncs.bitwise_and,
    ast.BitOr: ufuncs.bitwise_or,
    ast.BitXor: ufuncs.bitwise_xor,
    ast.LShift: ufuncs.left_shift,
    ast.RShift: ufuncs.right_shift,
    ast.USub: ufuncs.negative,
    ast.UAdd: ufuncs.positive,
    ast.Invert: ufuncs.invert,
    ast.Not: ufuncs.logical_not,
    ast.And: ufuncs.logical_and,
    ast.Or: ufuncs.logical_or,
    ast.Eq: ufuncs.equal,
    ast.NotEq: ufuncs.not_equal,
    ast.Lt: ufuncs.less,
    ast.LtE: ufuncs.less_equal,
    ast.Gt: ufuncs.greater,
    ast.GtE: ufuncs.greater_equal,
}
_ON_PYTHON_VALUES = (ast.Is, ast.IsNot, ast.In, ast.NotIn)


def apply(symbol: ast.AST, *given: object) -> object:
    operands = [x.get() if type(x) is Cell else x for x in given]
    if isinstance(symbol, _ON_PYTHON_VALUES) or not all(map(is_operand, operands)):
        if len(operands) == 2 and (result := _on_python_values(symbol, *operands)) is not None:
            return result
        operands = [as_operand(contents(x)) for x in operands]
    return with_sizes(_FUNCTIONS[type(symbol)], *operands)


def _on_python_values(symbol: ast.AST, x: Any, y: Any) -> object:
    """The operator on lists, tuples, text and dtypes, or None if NumPy's rules apply."""
    has_array = any(
        isinstance(side, Value) or (isinstance(side, Untyped) and side.shape) for side in (x, y)
    )
    if not isinstance(symbol, _ON_PYTHON_VALUES) and any(isinstance(z, TracedList) for z in (x, y)):
        has_array = any(is_operand(side) and shape_of(side) for side in (x, y))
        if not has_array:
            raise ProgramError("a list that grows has no operators: make it an np.array()")
    match symbol:
        case ast.Is() | ast.IsNot():
            if all(map(_is_python_bool, (x, y))):
                return (ufuncs.equal if isinstance(symbol, ast.Is) else ufuncs.not_equal)(x, y)
            if x is not None and y is not None:
                raise ProgramError("`is` only compares with None, or Python's bools: write ==")
            return (x is y) == isinstance(symbol, ast.Is)
        case ast.In() | ast.NotIn():
            if not isinstance(y, list | tuple | LazyIterator):
                raise ProgramError("`in` needs a list or a tuple: for an array write any(x == y)")
            current().spend(0 if isinstance(y, LazyIterator) else len(y))
            return any(_are_equal(x, item) for item in y) == isinstance(symbol, ast.In)
        case ast.Eq() | ast.NotEq() if not has_array:
            return _are_equal(x, y) == isinstance(symbol, ast.Eq)
        case ast.Add() if any(
            isinstance(x, kind) and isinstance(y, kind) for kind in (list, tuple, str)
        ):
            return _sized(len(x) + len(y), lambda: x + y)
        case ast.Mult() if not has_array:
            items, count = (x, y) if isinstance(x, list | tuple | str) else (y, x)
            if isinstance(items, list | tuple | str):
                times = int(known_int(count, "the number of times that a list is repeated"))
                return _sized(len(items) * max(0, times), lambda: items * times)
    if not has_array:
        raise ProgramError(f"this operator does not take {describe(x)} and {describe(y)}")
    return None


def _is_python_bool(x: object) -> bool:
    return isinstance(x, bool) or (isinstance(x, Value) and x in current().python_bools)


def _sized(length: int, make: Callable[[], Any]) -> object:
    current().spend(length)
    made = make()
    return PythonList(made) if isinstance(made, list) else made


def _are_equal(x: Any, y: Any) -> bool:
    if isinstance(x, TracedList) or isinstance(y, TracedList):
        raise ProgramError("a list that grows cannot be compared: make it an np.array()")
    if isinstance(x, DType) or isinstance(y, DType):
        return dtype_of(x, "what a dtype is compared with") is dtype_of(
            y, "what a dtype is compared with"
        )
    if any(isinstance(x, kind) and isinstance(y, kind) for kind in (list, tuple)):
        current().spend(4 * len(x))
        return len(x) == len(y) and all(map(_are_equal, x, y))
    x, y = out_of_cell(x), out_of_cell(y)
    if is_operand(x) and is_operand(y):
        return known_number(x, "what a list is compared by") == known_number(
            y, "what a list is compared by"
        )
    return x is y or (isinstance(x, str) and x == y)


def truth_of(condition: object) -> bool | Value:
    """The truth of a condition: a Python bool if it is known when planning, or else a scalar."""
    x = out_of_cell(condition)
    if isinstance(x, Range):
        return truth_of(x.count)
    if isinstance(x, TracedList):
        return truth_of(x.size())
    if not isinstance(x, Value | Untyped):
        return bool(x)
    if any(size != 1 for size in x.shape):
        raise ProgramError(
            "an array is neither true nor false: write where(condition, a, b), any() or all()"
        )
    answer = reshaped(truth(x), ())
    if (settled := if_known(answer)) is None:
        settled = compared(answer)
    return answer if settled is None else bool(settled)


def decided(condition: object) -> bool:
    """The truth of a condition that must be known when planning."""
    answer = truth_of(condition)
    return answer if isinstance(answer, bool) else bool(known_number(answer, "this condition"))


def is_elementwise_truth(condition: object, word: str) -> bool:
    """Whether the condition is an array of bools. `word` is the keyword, for an error."""
    x = out_of_cell(condition)
    if not isinstance(x, Value | Untyped) or not x.shape:
        return False
    if kind_of(x) != "bool":
        raise ProgramError(f"`{word}` takes bools, not {describe(x)}: compare it, as in x != 0")
    return True
