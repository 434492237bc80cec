"""Weights of 2, 4 or 8 bits with float activations. They stay packed, and kernels unpack them.

Their integers are called codes. ONNX's tensors of under 8 bits reach a program as their bytes,
behind the op `Unpack`.
"""

import math

from compiler.dtypes import FLOAT32, INT8, INT32, UINT8
from compiler.errors import ProgramError
from compiler.frontend.builder import implicit_cast
from compiler.frontend.onnx.ops.common import add, div, mul, sub, within
from compiler.frontend.onnx.ops.moving import onnx_slice
from compiler.frontend.onnx.ops.qdq.weight_products import times_codes
from compiler.frontend.onnx.ops.table import extension_op, supports_only
from compiler.frontend.tensors import full, iota, reshaped, select
from compiler.frontend.tracing import op
from compiler.ir.hlo.codes import LEAST_BLOCK
from compiler.ir.sizes import ceil_div, round_up
from compiler.ir.value import Value, node
from compiler.ops.attributes import resolve_axis
from compiler.request import Shape

_BITS = (2, 4, 8)


@extension_op("Unpack", domain="kernelmill")
def unpacked(packed: Value, *, bits: int, shape: list[int], signed: int = 0) -> Value:
    """A byte for each of the codes that lie one after another in `packed`."""
    if bits not in _BITS or packed.dtype is not UINT8:
        raise ProgramError(f"codes of {bits} bits in {packed.dtype} are not supported")
    if min(shape, default=0) < 0 or packed.size != ceil_div(math.prod(shape) * bits, 8):
        raise ProgramError(f"{packed.size:,} bytes are not {list(shape)} codes of {bits} bits")
    attrs = ("bits", bits), ("signed", bool(signed)), ("shape", tuple(shape))
    return node("Unpack", INT8 if signed else UINT8, (packed,), attrs, tuple(shape))


def _unpacked_rows(packed: Value, bits: int, shape: Shape) -> Value:
    """As `unpacked`, where each row along the last axis starts at a whole byte."""
    whole = [*shape[:-1], round_up(shape[-1], 8 // bits)]
    codes = unpacked(packed, bits=bits, shape=whole)
    return onnx_slice(codes, [0], shape[-1:], [-1])


def _with_shape(x: Value, shape: Shape, name: str) -> Value:
    if x.size != math.prod(shape):
        raise ProgramError(f"its {name} must have the shape {list(shape)}, not {list(x.shape)}")
    return reshaped(x, shape)


@extension_op("MatMulNBits")
@supports_only(weight_prepacked=0)
def matmul_n_bits(
    a: Value,
    b: Value,
    scales: Value,
    zeros: Value | None = None,
    g_idx: Value | None = None,
    bias: Value | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Value:
    """`accuracy_level` only permits a lower precision, so `a` always keeps its own."""
    if bits not in _BITS or block_size <= 0 or block_size % LEAST_BLOCK:
        raise ProgramError(
            f"it needs 2, 4 or 8 bits, in blocks of a multiple of {LEAST_BLOCK}, and has {bits} "
            f"bits in blocks of {block_size}"
        )
    if a.dtype.carrier is not FLOAT32 or scales.dtype is not a.dtype or b.dtype is not UINT8:
        raise ProgramError(f"it cannot take {a.dtype} A, {b.dtype} B and {scales.dtype} scales")
    if a.shape[-1:] != (K,):
        raise ProgramError(f"the last size of A must be K, which is {K}, and A is {list(a.shape)}")
    if b.size == 0:  # ONNX Runtime takes this for a layer that is left out.
        y = full(0, a.dtype, (*a.shape[:-1], N))
        return y if bias is None else add(y, bias)
    blocks = ceil_div(K, block_size)
    codes = _with_shape(b, (N, blocks, block_size * bits // 8), "B")
    scales = _with_shape(scales, (N, blocks), "scales")
    if zeros is not None and zeros.dtype.is_integer:
        zeros = _unpacked_rows(zeros, bits, (N, blocks))
    zero = 1 << bits - 1 if zeros is None else _with_shape(zeros, (N, blocks), "zero points")
    if g_idx is None:
        y = times_codes(a, codes, scales, zero, bits, block_size)
    else:
        whole = unpacked(codes, bits=bits, shape=[N, blocks * block_size])
        groups = onnx_slice(g_idx, [0], [K])
        weights = _dequantised(onnx_slice(whole, [0], [K], [1]), scales, zero, groups, 1)
        y = op("MatMul", a, weights, transpose_b=True)
    return y if bias is None else add(y, _with_shape(bias, (N,), "bias"))


def _dequantised(codes: Value, scales: Value, zero: Value | int, groups: Value, axis: int) -> Value:
    """The float weights. `groups` has the block of each position along the axis."""

    def spread(parameter: Value) -> Value:
        return op("GatherV2", implicit_cast(parameter, scales.dtype), groups, axis=axis)

    steps = sub(
        implicit_cast(codes, scales.dtype), spread(zero) if isinstance(zero, Value) else zero
    )
    return mul(steps, spread(scales))


@extension_op("GatherBlockQuantized")
def gather_block_quantised(
    data: Value,
    indices: Value,
    scales: Value,
    zeros: Value | None = None,
    *,
    gather_axis: int = 0,
    quantize_axis: int = 1,
    block_size: int = 128,
    bits: int = 4,
) -> Value:
    """Only the rows that are wanted are unpacked. An index that is out of range gives zeros."""
    rank = len(data.shape)
    at, axis = resolve_axis(gather_axis, rank), resolve_axis(quantize_axis, rank)
    zero: Value | int = 0 if zeros is None else zeros
    if data.op != "Unpack":
        shape = [*data.shape[:-1], data.shape[-1] * 8 // bits]
        data = unpacked(data, bits=bits, shape=shape)
        zero = 1 << bits - 1 if zeros is None else _unpacked_rows(zeros, bits, scales.shape)
    wanted = [ceil_div(n, block_size) if i == axis else n for i, n in enumerate(data.shape)]
    if block_size <= 0 or any(
        isinstance(x, Value) and [*x.shape] != wanted for x in (scales, zero)
    ):
        raise ProgramError(f"its scales and zero points must be for {wanted} blocks")
    table = _dequantised(
        data, scales, zero, div(iota(data.shape[axis], dtype=INT32), block_size), axis
    )
    size, after = data.shape[at], [1] * (rank - at - 1)
    positions = select(op("Less", indices, 0), add(indices, size), indices)
    rows = op("GatherV2", table, positions, axis=at, mode="clip")
    return select(reshaped(within(positions, 0, size - 1), (*indices.shape, *after)), rows, 0)
