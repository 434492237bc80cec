"""What tracing has recorded of a node's value: dtypes, sizes and layouts, in our terms."""

from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._sympy.printers import PythonPrinter

from compiler.dtypes import DTYPES

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_DTYPE_NAMES = {getattr(torch, x.name): x.name for x in DTYPES}
# It stands for a size that data decides. A size of 0 or 1 would take another path.
_TYPICAL_SIZE = 3


class Unsupported(ValueError):
    """We lack an op, or lack it for these arguments."""


def value_of(node: Node) -> Any:
    """A fake tensor, a number that may be symbolic, a sequence of those, or None."""
    if node.op == "get_attr" and "val" not in node.meta:
        return getattr(node.graph.owning_module, node.target)
    return node.meta.get("val")


def results_of(node: Node) -> Sequence[Any]:
    value = value_of(node)
    return value if isinstance(value, list | tuple) else [value]


def dtype_name(dtype: torch.dtype) -> str:
    if dtype not in _DTYPE_NAMES:
        raise Unsupported(f"no kernel takes {dtype}")
    return _DTYPE_NAMES[dtype]


def formula_of(number: Any) -> Any:
    """A number as it is, or a symbolic one as SymPy's expression."""
    if not isinstance(number, SYMBOLIC):
        return number
    formula = number.node.expr
    return formula if formula.free_symbols else example_of(number)


def symbol_of(number: Any) -> sympy.Symbol | None:
    """The symbol that a number is, if it is no more than that."""
    if isinstance(number, torch.SymBool):  # One that data decides is an integer's equality to 1.
        formula = number.node.expr
        return formula.lhs if isinstance(formula, sympy.Eq) and formula.lhs.is_Symbol else None
    return formula if isinstance(formula := formula_of(number), sympy.Symbol) else None


def symbols_of(value: Any) -> list[sympy.Symbol]:
    """The symbols whose values can be read from a tensor's shape, or from a number."""
    numbers = value.shape if isinstance(value, torch.Tensor) else [value]
    return [symbol for symbol in map(symbol_of, numbers) if symbol is not None]


def example_of(number: Any) -> Any:
    """Its value in the call that was traced. Reading that adds no guard."""
    if not isinstance(number, SYMBOLIC):
        return number
    if number.node.hint is not None:
        return number.node.hint
    return number.node.pytype(number.node.expr.xreplace(symbols_in(number)))


def symbols_in(number: Any) -> dict[sympy.Symbol, sympy.Number]:
    """The symbols in a number's formula, with their values in the call that was traced."""
    if not isinstance(number, SYMBOLIC):
        return {}
    environment = number.node.shape_env

    def example(symbol: sympy.Symbol) -> sympy.Number:
        if symbol in environment.backed_var_to_val:
            return environment.backed_var_to_val[symbol]
        bounds = environment.var_to_range[symbol]
        return sympy.Min(sympy.Max(_TYPICAL_SIZE, bounds.lower), bounds.upper)

    return {symbol: example(symbol) for symbol in number.node.expr.free_symbols}


def is_from_data(number: Any) -> bool:
    return isinstance(number, SYMBOLIC) and number.node.hint is None


def is_never_negative(number: Any) -> bool:
    return isinstance(number, torch.SymInt) and statically_known_true(number >= 0)


def number_text(number: Any) -> str:
    """A number as the language writes it."""
    if isinstance(formula := formula_of(number), sympy.Basic):
        return in_language(PythonPrinter().doprint(formula))
    if isinstance(formula, complex):
        return f"complex({number_text(formula.real)}, {number_text(formula.imag)})"
    return repr(formula).replace("inf", "np.inf").replace("nan", "np.nan")


def in_language(formula: str) -> str:
    """From Python as PyTorch prints a formula of sizes."""
    return formula.replace("torch._sym_", "math.").replace("torch.sym_", "")


def memory_order(tensor: torch.Tensor) -> tuple[int, ...]:
    """Its axes from the outermost in memory. Those with one element keep their places."""
    sizes, strides = ([*map(example_of, x)] for x in (tensor.shape, tensor.stride()))
    long = [axis for axis, size in enumerate(sizes) if size > 1 and strides[axis]]
    by_stride = iter(sorted(long, key=lambda axis: -strides[axis]))
    return tuple(next(by_stride) if axis in long else axis for axis in range(len(sizes)))


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether its elements fill a range of memory, in some order of its axes."""
    expected = 1
    for axis in reversed(memory_order(tensor)):
        size = example_of(tensor.shape[axis])
        if size > 1 and example_of(tensor.stride()[axis]) != expected:
            return False
        expected *= size
    return True
