"""Products of float activations with quantised weights, whose integers are called codes.

Such a product takes the packed codes themselves, so the float matrix is never stored. That needs a
scale for each column, for each block of a column's depth, or for the whole matrix.
"""

import math
from typing import NamedTuple

from compiler.dtypes import FLOAT32, INT8, INT32, UINT8
from compiler.frontend.builder import implicit_cast
from compiler.frontend.known import if_known
from compiler.frontend.onnx.ops.common import add
from compiler.frontend.onnx.ops.moving import onnx_slice
from compiler.frontend.tensors import broadcast_to, cast, full, iota, reshaped, swapped
from compiler.frontend.tracing import current, op
from compiler.ir.hlo.codes import LEAST_BLOCK
from compiler.ir.rewrite import chain_end, walk
from compiler.ir.sizes import ceil_div, round_up
from compiler.ir.value import Value, node, padded
from compiler.request import Shape


class _Parameter(NamedTuple):
    """A scale or a zero point, as a matrix by column and block. Either size may be 1."""

    matrix: Value
    block: int


def product_with_codes(a: Value, b: Value) -> Value | None:
    """`a @ b`, if `b` is what DequantizeLinear makes of weights with suitable scales."""
    if len(b.shape) != 2 or a.shape[-1:] != b.shape[:1] or 1 in b.shape or not b.size:
        return None
    (depth, columns), axis = b.shape, 0
    while b.op == "Transpose" and dict(b.attr)["perm"] in (None, (1, 0)):
        b, axis = b.args[0], 1 - axis
    if a.dtype is not b.dtype or a.dtype.carrier is not FLOAT32 or not (operands := _operands(b)):
        return None
    data, *given = operands
    found = [x for parameter in given if (x := _by_block(parameter, b.shape, axis))]
    block = min([depth, *(x.block for x in found)])
    if len(found) < len(given) or any(x.block not in (block, depth) for x in found):
        return None
    bits = dict(data.attr)["bits"] if data.op == "Unpack" else 8
    blocks, shift = ceil_div(depth, block), (1 << bits - 1) * (data.dtype is INT8)
    scales, *zeros = (broadcast_to(x.matrix, (columns, blocks)) for x in found)
    number = 0 if not zeros else None if given[1].shape else if_known(given[1])
    zero = _unsigned(zeros[0], shift) if number is None else shift + number
    codes = _in_blocks(_unsigned(data if axis else swapped(data), shift), blocks, block)
    return times_codes(a, _packed(codes, bits), scales, zero, bits, block)


def _operands(x: Value) -> list[Value] | None:
    """The codes, the scales and any zero points that x is made of, if they are all weights."""
    match x:
        case Value("Mul", (Value("implicit_cast", (steps,)), scales)) if steps.dtype is INT32:
            parts = steps.args if steps.op == "Sub" else (steps,)
        case _:
            return None
    if any(part.op != "Cast" or part.args[0].dtype not in (INT8, UINT8) for part in parts):
        return None
    data, *zeros = (part.args[0] for part in parts)
    if data.shape != x.shape or any(zero.dtype is not data.dtype for zero in zeros):
        return None
    inputs = current().inputs
    is_fixed = all(
        y.op != "state" and (y.op != "input" or inputs[y.attr].is_constant) for y in walk([x])
    )
    return [data, scales, *zeros] if is_fixed else None


def _by_block(parameter: Value, shape: Shape, axis: int) -> _Parameter | None:
    """A scale or zero point by block, or None if it varies along the depth in any other way."""
    block = shape[axis]
    match chain_end(parameter, lambda x: x.op in ("implicit_cast", "located")):
        case Value("GatherV2", (source, Value("Div", (steps, Value("literal") as by)))) as spread:
            is_along = dict(spread.attr)["axis"] % 2 == axis and steps is iota(shape[axis])
            if is_along and len(source.shape) == 2 and by.attr.number > 1:
                parameter, block = (
                    implicit_cast(source, parameter.dtype),
                    min(by.attr.number, block),
                )
    parameter = reshaped(parameter, padded(parameter.shape, 2))
    if parameter.shape[axis] != ceil_div(shape[axis], block):
        return None
    return _Parameter(parameter if axis else swapped(parameter), block)


def _unsigned(codes: Value, shift: int) -> Value:
    return cast(add(cast(codes, INT32), shift), UINT8) if shift else codes


def _packed(codes: Value, bits: int) -> Value:
    """Packs the codes along the last of three axes into bytes, lowest bits first."""
    per_byte = 8 // bits
    shape = (*codes.shape[:2], codes.shape[2] // per_byte)
    groups = reshaped(codes, (*shape, per_byte))
    packed, *others = (onnx_slice(groups, [at], [at + 1], [3]) for at in range(per_byte))
    for at, other in enumerate(others, 1):
        packed = op("BitwiseOr", packed, op("LeftShift", other, at * bits))
    return reshaped(packed, shape)


def times_codes(
    a: Value, codes: Value, scales: Value, zero: Value | int, bits: int, block: int
) -> Value:
    """`a` times codes of shape [columns, blocks, bytes]. A block covers `block` rows of depth."""
    columns, blocks = scales.shape
    shape, rows = (*a.shape[:-1], columns), math.prod(a.shape[:-1])
    if not (a.size and columns):
        return full(0, a.dtype, shape)
    a = reshaped(a, (rows, a.shape[-1]))
    if block % LEAST_BLOCK:
        a = reshaped(_in_blocks(a, blocks, block), (rows, blocks * round_up(block, LEAST_BLOCK)))
    else:
        a = _padded_to(a, blocks * block)
    zeros, common = ([zero], 0) if isinstance(zero, Value) else ([], zero)
    attrs = ("bits", bits), ("zero", common)
    operands = a, codes, scales, *zeros
    return reshaped(node("QuantisedMatMul", a.dtype, operands, attrs, (rows, columns)), shape)


def _in_blocks(x: Value, blocks: int, block: int) -> Value:
    """Splits a matrix's rows into blocks, each padded to a length that kernels take."""
    pieces = reshaped(_padded_to(x, blocks * block), (x.shape[0], blocks, block))
    return _padded_to(pieces, round_up(block, LEAST_BLOCK))


def _padded_to(x: Value, size: int) -> Value:
    """Pads the last axis with zeros at its end."""
    paddings = [*[(0, 0)] * (len(x.shape) - 1), (0, size - x.shape[-1])]
    return x if x.shape[-1] == size else op("Pad", x, paddings=paddings)
