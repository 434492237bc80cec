"""A part of a graph as an expression, with the types of its inputs and layouts of its outputs."""

from collections.abc import Container
from typing import Any, Literal, NamedTuple

import torch
from torch.fx import Node

from compiler.ir.hlo.movement import inverse_order
from kernelmill.pytorch.expression import Text
from kernelmill.pytorch.values import (
    dtype_name,
    example_of,
    formula_of,
    is_never_negative,
    memory_order,
    symbol_of,
    value_of,
)
from service.pytorch.partition import Part


class Input(NamedTuple):
    """A tensor goes as it lies in memory. A size goes as the length of an empty array."""

    name: str
    kind: Literal["tensor", "size", "number"]
    dtype: str
    # A size that varies is its formula's text.
    shape: tuple[int | str, ...]
    example: tuple[int, ...]
    # The tensor's axes from the outermost in memory, if that is not their own order.
    order: tuple[int, ...] | None = None


class Output(NamedTuple):
    """The program gives its axes in the order in which they lie in memory."""

    axes: tuple[int, ...] | None
    # Its shape and strides, if they are fixed and are not those of such an array.
    restride: tuple[tuple[int, ...], tuple[int, ...]] | None


class PartProgram(NamedTuple):
    text: str
    device: torch.device
    inputs: tuple[Input, ...]
    # From the first of these positions the inputs are a module's own, which seldom change. From
    # the second they are constants.
    first_static: int
    first_frozen: int
    outputs: tuple[Output, ...]


def program_of(
    part: Part, static: Container[Node], frozen: Container[Node]
) -> tuple[PartProgram, list[Node]]:
    """With the nodes that are its arguments, in order."""
    ranks = {x: (x in static) + (x in frozen) if _is_fixed(value_of(x)) else 0 for x in part.inputs}
    arguments = sorted(part.inputs, key=ranks.__getitem__)
    firsts = [sum(rank < least for rank in ranks.values()) for least in (1, 2)]
    text = Text()
    inputs = tuple(_input(text, node, f"x{at}") for at, node in enumerate(arguments))
    for node in part.nodes:
        text.add(node)
    names, outputs = [], []
    for node in part.outputs:
        value, name = value_of(node), text.names[node]
        order = _unusual(memory_order(value))
        names.append(f"tf.Transpose({name}, {list(order)})" if order else name)
        outputs.append(Output(order and inverse_order(order), _restride(value)))
    # A part that only checks its inputs still needs an output.
    text.line(f"{', '.join(names)}," if names else "0")
    return PartProgram(
        str(text), part.device, inputs, firsts[0], firsts[1], tuple(outputs)
    ), arguments


def _input(text: Text, node: Node, name: str) -> Input:
    value = value_of(node)
    if is_never_negative(value):
        text.define(symbol_of(value), f"{name}.shape[0]")
        return Input(name, "size", "bool", (_size(value), 0), (example_of(value), 0))
    if not isinstance(value, torch.Tensor):
        text.give(node, name)
        return Input(
            name, "number", "float64" if type(value) is torch.SymFloat else "int64", (), ()
        )
    order = _unusual(memory_order(value))
    restored = text.let(f"tf.Transpose({name}, {list(inverse_order(order))})") if order else name
    text.give(node, restored)
    sizes = [value.shape[axis] for axis in order or range(value.ndim)]
    shapes = tuple(map(_size, sizes)), tuple(map(example_of, sizes))
    return Input(name, "tensor", dtype_name(value.dtype), *shapes, order)


def _size(size: Any) -> int | str:
    return formula if isinstance(formula := formula_of(size), int) else str(formula)[:256]


def _unusual(order: tuple[int, ...]) -> tuple[int, ...] | None:
    return None if order == tuple(sorted(order)) else order


def _is_fixed(value: Any) -> bool:
    is_tensor = isinstance(value, torch.Tensor)
    return is_tensor and all(type(formula_of(x)) is int for x in (*value.shape, *value.stride()))


def _restride(value: torch.Tensor) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
    if not _is_fixed(value):
        return None
    shape, strides = (tuple(map(example_of, x)) for x in (value.shape, value.stride()))
    dense = torch.empty_permuted(shape, memory_order(value), device="meta")
    return None if dense.stride() == strides else (shape, strides)
