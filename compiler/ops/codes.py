"""Ops on codes of a few bits, which only importers use. `ir/hlo/codes.py` has their layout."""

import math

from compiler.dtypes import FLOAT, HALF, INT8, UINT8
from compiler.ir.hlo.movement import gather, iota, narrowed, swapped
from compiler.ir.hlo.tensor import cast, dot, reshape
from compiler.ir.machine import bitcast, convert
from compiler.ir.value import Value
from compiler.ops.attributes import Flag, Numbers, Whole
from compiler.ops.table import op


@op("Unpack", frozenset({UINT8}), elementwise=False, is_internal=True)
def unpack(packed: Value, *, bits: Whole, signed: Flag, shape: Numbers) -> Value:
    """A byte for each code. A gather finds its packed byte, so a reader may use any index."""
    size, per_byte = math.prod(shape), 8 // bits
    at = iota((size,), 0)
    byte = gather(reshape(packed, (packed.size,)), [at >> per_byte.bit_length() - 1], (size,))
    topmost = byte << convert((~at & per_byte - 1) * bits, UINT8)
    return reshape(bitcast(topmost, INT8 if signed else UINT8) >> 8 - bits, shape)


@op("QuantisedMatMul", FLOAT, elementwise=False, rounds_operands=True, is_internal=True)
def quantised_matmul(a: Value, codes: Value, *parameters: Value, bits: Whole, zero: Whole) -> Value:
    """A matrix times codes of shape [columns, blocks, bytes], with scales and any zero points.

    Each backend has a definition that keeps them packed.
    """
    scales, *zeros = (reshape(cast(x, a.dtype), (*x.shape, 1)) for x in parameters)
    columns, blocks, _ = codes.shape
    shape = (columns, blocks, a.shape[1] // blocks)
    steps = cast(unpack(codes, bits=bits, signed=False, shape=shape), a.dtype)
    weights = (steps - (zeros[0] if zeros else zero)) * scales
    if (half := narrowed(a, HALF)) is not None:
        weights = cast(cast(weights, half.dtype), a.dtype)
    return dot(a, swapped(reshape(weights, (columns, a.shape[1]))))
