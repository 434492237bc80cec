"""One ATen node as a call in the language.

The front end types each distinct call before it is used. So an op that we lack for some dtype or
argument is known at once, and every result has the dtype and the shape that PyTorch expects.
"""

import functools
import operator
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch.fx import Node

import kernelmill.pytorch.library  # noqa: F401 (it fills the table)
from compiler.dtypes import DType, parse_dtype
from compiler.errors import ProgramError, ValuesNeeded
from compiler.frontend.graph import build_graph
from compiler.request import Limits, Operand, Program, Request
from kernelmill.pytorch.rules import REQUIRED, RULES, Rule, definitions
from kernelmill.pytorch.values import (
    SYMBOLIC,
    Unsupported,
    dtype_name,
    example_of,
    formula_of,
    is_dense,
    is_from_data,
    memory_order,
    number_text,
    results_of,
    symbols_in,
    value_of,
)

# These say nothing that the result's own type does not.
_IMPLIED = frozenset(
    """device dtype layout memory_format non_blocking out_dtype output_dtype pin_memory
    requires_grad""".split()
)
_OPERANDS = ("x", "self", "other")
_NOT_PROMOTED = ("condition", "mask", "sorter")
_HALVES = (torch.float16, torch.bfloat16)
_LIMITS = Limits().for_models()


class Call(NamedTuple):
    """In `text`, `{0}` and so on stand for the tensors that it reads."""

    text: str
    reads: tuple[Node, ...]
    symbols: frozenset[sympy.Symbol]
    function: str | None
    # For each result that is used, by its position: a text in which `{}` is the function's own.
    results: dict[int, str]


def rule_for(op: object) -> Rule | None:
    if not isinstance(op, torch._ops.OpOverload) or op._schema.is_mutable:
        return None
    return RULES.get(str(op)) or RULES.get(str(op.overloadpacket))


def arguments_of(node: Node) -> dict[str, Any]:
    """By their names in the op's schema, with its defaults."""
    schema = node.target._schema.arguments
    given = {x.name: x.default_value for x in schema if x.has_default_value()}
    given |= dict(zip([x.name for x in schema], node.args, strict=False)) | node.kwargs
    return {x.name: given.get(x.name) for x in schema}


def call_of(node: Node) -> Call:
    """Raises Unsupported."""
    if (rule := rule_for(node.target)) is None:
        raise Unsupported("we have no such op")
    values = results_of(node)
    is_several = isinstance(value_of(node), list | tuple)
    used = _used_results(node) if is_several else [0] * (values[0] is not None)
    if any(x.layout != torch.strided for x in values if isinstance(x, torch.Tensor)):
        raise Unsupported("a sparse tensor")
    writer = _Writer()
    if used and all(_is_empty(values[at]) for at in used):
        results = {at: writer.zeros(values[at]) for at in used}
        return Call("None", (), frozenset(writer.symbols), None, results)
    text, picks = writer.call(node, rule, values[0]), [f"[{at}]" * is_several for at in used]
    found = _typed(*_trial(rule.function, writer, text, picks), len(picks))
    if isinstance(found, str):
        raise Unsupported(found)
    results = {
        at: writer.fitted(f"{{}}{pick}", values[at], own)
        for at, pick, own in zip(used, picks, found, strict=True)
    }
    return Call(text, tuple(writer.reads), frozenset(writer.symbols), rule.function, results)


def _used_results(node: Node) -> list[int]:
    picks = [x for x in node.users if x.target is operator.getitem]
    return sorted({x.args[1] for x in picks if value_of(x) is not None})


def _is_empty(value: object) -> bool:
    return isinstance(value, torch.Tensor) and any(formula_of(x) == 0 for x in value.shape)


class _Found(NamedTuple):
    dtype: DType
    # A size that data decides is None.
    shape: tuple[int | None, ...]


def _trial(
    function: str, writer: "_Writer", call: str, picks: list[str]
) -> tuple[str, str, tuple[Operand, ...]]:
    """The call alone, at the sizes that were traced. Equal layers give equal trials."""
    operands = tuple(
        Operand(f"x{at}", dtype_name(x.dtype), tuple(map(example_of, x.shape)))
        for at, x in enumerate(map(value_of, writer.reads))
    )
    lines = [f"{symbol} = {example}" for symbol, example in writer.symbols.items()]
    lines.append(f"y = {call.format(*(x.name for x in operands))}")
    lines.append("".join(f"y{pick}, " for pick in picks) or "0")
    return function, "\n".join(lines), operands


@functools.lru_cache(maxsize=4096)
def _typed(
    function: str, lines: str, operands: tuple[Operand, ...], count: int
) -> Sequence[_Found | None] | str:
    """The types of a trial's results, or why it is refused."""
    text = "\n".join([*definitions([function]), lines])
    try:
        graph = build_graph(Request(Program(expr=text, is_model=True), operands), _LIMITS)
    except ValuesNeeded:
        return [None] * count
    except ProgramError as error:
        return error.cause
    if graph.refusal:  # Its data decides a size, and the rest is planned once that is known.
        return [None] * count
    return [_Found(x.dtype, x.known_shape or ()) for x in graph.results[:count]]


class _Writer:
    """Writes a call, and notes the tensors and the symbols that this reads."""

    def __init__(self) -> None:
        self.reads: dict[Node, int] = {}
        self.symbols: dict[sympy.Symbol, sympy.Number] = {}
        self._scalars_are_vectors = False

    def call(self, node: Node, rule: Rule, result: Any) -> str:
        given = arguments_of(node)
        first = next(iter(given), None)
        if "x" in rule.parameters:
            given = {"x" if name == first else name: x for name, x in given.items()}
        _check_rest(node, rule, given)
        dtype = _compute_dtype(rule, given, result)
        # PyTorch lets an op name axis 0 of a scalar, as if that were a vector of one element.
        if "dim" in rule.parameters and given.get("dim") is not None and "x" in given:
            self._scalars_are_vectors = value_of(given["x"]).ndim == 0
        texts = []
        for name, default in rule.parameters.items():
            if name in _DERIVED:
                texts.append(self._argument(_DERIVED[name](node, result)))
            elif (argument := given.get(name, default)) is REQUIRED:
                raise Unsupported(f"this form has no {name}")
            else:
                text = self._argument(argument, None if name in _NOT_PROMOTED else dtype)
                wraps = name in _OPERANDS and _wraps(argument, dtype)
                texts.append(f"tf.Cast({text}, {self._argument(dtype)})" if wraps else text)
        return f"{rule.function}({', '.join(texts)})"

    def zeros(self, like: torch.Tensor) -> str:
        return f"np.zeros({self._argument(list(like.shape))}, {self._argument(like.dtype)})"

    def fitted(self, text: str, expected: Any, found: _Found | None) -> str:
        """A result in the very dtype that PyTorch gives, which may be narrower or wider."""
        if not isinstance(expected, torch.Tensor):
            return text
        dtype = parse_dtype(dtype_name(expected.dtype))
        if self._scalars_are_vectors and not any(map(is_from_data, expected.shape)):
            text = f"tf.Reshape({text}, {self._argument(list(expected.shape))})"
        elif found and not _is_alike(found.shape, expected.shape):
            raise Unsupported(f"we would give the shape {list(found.shape)}")
        if found and found.dtype is dtype:
            return text
        if found and len({x.is_integer or x.kind for x in (found.dtype, dtype)}) > 1:
            raise Unsupported(f"we would give {found.dtype}")
        return f"tf.Cast({text}, {self._argument(expected.dtype)})"

    def _argument(self, x: Any, dtype: torch.dtype | None = None) -> str:
        if isinstance(x, list | tuple):
            return f"[{', '.join(self._argument(item, dtype) for item in x)}]"
        if isinstance(x, torch.dtype):
            return f"np.{dtype_name(x)}"
        if x is None or (isinstance(x, str) and x.isidentifier()):
            return repr(x)
        value = value_of(x) if isinstance(x, Node) else x
        if isinstance(value, (bool, int, float, complex, *SYMBOLIC)):
            self.symbols |= symbols_in(value)
            return number_text(value)
        if not isinstance(x, Node) or not isinstance(value, torch.Tensor):
            raise Unsupported(f"an argument of type {type(value).__name__}")
        if value.layout != torch.strided or value.is_nested:
            raise Unsupported("a sparse or nested tensor")
        text = f"{{{self.reads.setdefault(x, len(self.reads))}}}"
        if dtype not in (None, value.dtype):
            text = f"tf.Cast({text}, {self._argument(dtype)})"
        return f"{text}[None]" if self._scalars_are_vectors and value.ndim == 0 else text


def _check_rest(node: Node, rule: Rule, given: dict[str, Any]) -> None:
    """An argument that the function does not take must not change the result."""
    if "*" in rule.ignores:
        return
    for argument, (name, value) in zip(node.target._schema.arguments, given.items(), strict=True):
        is_usual = value == argument.default_value if argument.has_default_value() else not value
        if not (is_usual or name in rule.parameters or name in _IMPLIED or name in rule.ignores):
            raise Unsupported(f"{name}={value}")


def _compute_dtype(rule: Rule, given: dict[str, Any], result: Any) -> torch.dtype | None:
    if rule.promotion == "none":
        return None
    operands = [value_of(x) if isinstance(x, Node) else x for x in given.values()]
    if rule.promotion == "common":
        pair = [x if isinstance(x, torch.Tensor) else example_of(x) for x in operands[:2]]
        return torch.result_type(*pair)
    # A scalar that scales a half, as a loss scale does, may be too large for one.
    scalars = [x for x in operands if isinstance(x, torch.Tensor) and x.ndim == 0]
    if result.dtype in _HALVES and any(x.dtype.itemsize > 2 for x in scalars):
        return torch.float32
    return result.dtype


def _wraps(x: object, dtype: torch.dtype | None) -> bool:
    """PyTorch wraps an integer to the dtype of the tensor beside it, where NumPy would refuse."""
    if dtype is None or not (own := parse_dtype(dtype_name(dtype))).is_integer:
        return False
    number = value_of(x) if isinstance(x, Node) else x
    return isinstance(number, torch.SymInt) or (
        type(number) is int and not own.min <= number <= own.max
    )


def _is_alike(found: Sequence[int | None], expected: Sequence[Any]) -> bool:
    return len(found) == len(expected) and all(
        size is None or is_from_data(other) or size == example_of(other)
        for size, other in zip(found, expected, strict=True)
    )


def _order_in_storage(node: Node, _: object) -> tuple[int, ...]:
    """`as_strided` counts in a tensor's storage, so that must hold just the tensor's elements."""
    x = value_of(node.args[0])
    stored = example_of(x.untyped_storage().nbytes())
    if not is_dense(x) or stored != example_of(x.numel()) * x.element_size():
        raise Unsupported("strides into a tensor that is part of another")
    return memory_order(x)


# The parameters that are no argument of the op. Each is made from the node and its first result.
_DERIVED: dict[str, Callable[[Node, Any], object]] = {
    "shape": lambda _, result: list(result.shape),
    "dtype": lambda _, result: result.dtype,
    "op": lambda node, _: node.target.overloadpacket.__name__,
    "rank": lambda node, _: int(re.findall(r"(\d)d", str(node.target))[0]),
    "order": _order_in_storage,
}
