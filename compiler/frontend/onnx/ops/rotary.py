"""Rotary position embedding: each pair of a head's elements is rotated by its position's angle."""

from compiler.errors import ProgramError
from compiler.frontend.builder import implicit_cast
from compiler.frontend.onnx.ops.common import add, mul
from compiler.frontend.onnx.ops.moving import onnx_slice
from compiler.frontend.onnx.ops.table import extension_op, onnx_op, supports_only
from compiler.frontend.onnx.shapes import constant
from compiler.frontend.tensors import iota, reshaped
from compiler.frontend.tracing import op
from compiler.ir.value import Value


def rotated(x: Value, cos: Value, sin: Value, interleaved: int, heads_axis: int) -> Value:
    """`x` has four axes. The angles are [batch, tokens, pairs], and the same for every head."""
    pairs, size = cos.shape[-1], x.shape[-1]
    if 2 * pairs > size or len(cos.shape) != 3:
        raise ProgramError(f"cosines of shape {list(cos.shape)} do not fit heads of {size}")
    shape = [*cos.shape[:2], *((pairs, 1) if interleaved else (1, pairs))]
    shape.insert(heads_axis, 1)
    cos, sin = (implicit_cast(reshaped(table, shape), x.dtype) for table in (cos, sin))
    paired = onnx_slice(x, [0], [2 * pairs], [3])
    paired = reshaped(paired, (*x.shape[:3], *((pairs, 2) if interleaved else (2, pairs))))
    partners = op("ReverseV2", paired, axis=[4 if interleaved else 3])
    signs = constant([-1, 1], x.dtype, (2,) if interleaved else (2, 1))
    y = reshaped(add(mul(paired, cos), mul(partners, mul(sin, signs))), (*x.shape[:3], 2 * pairs))
    rest = onnx_slice(x, [2 * pairs], [size], [3])
    return y if 2 * pairs == size else op("ConcatV2", y, rest, axis=3)


def at_positions(positions: Value, *tables: Value) -> list[Value]:
    return [op("GatherV2", table, positions, axis=0) for table in tables]


@onnx_op("RotaryEmbedding")
def rotary_embedding(
    x: Value,
    cos: Value,
    sin: Value,
    positions: Value | None = None,
    *,
    interleaved: int,
    rotary_embedding_dim: int,
    num_heads: int = 0,
) -> Value:
    if positions is not None:
        cos, sin = at_positions(positions, cos, sin)
    is_split = len(x.shape) == 4
    heads = x if is_split else reshaped(x, (*x.shape[:2], num_heads, x.shape[2] // num_heads))
    if 2 * cos.shape[-1] != (wanted := rotary_embedding_dim or heads.shape[3]):
        raise ProgramError(f"{cos.shape[-1]} cosines cannot rotate {wanted} elements")
    return reshaped(rotated(heads, cos, sin, interleaved, 1 if is_split else 2), x.shape)


@extension_op("RotaryEmbedding")
@supports_only(scale=1, is_packed_batching=0)
def rotary_embedding_extension(
    x: Value,
    positions: Value,
    cos: Value,
    sin: Value,
    *,
    interleaved: int = 0,
    rotary_embedding_dim: int = 0,
    num_heads: int = 0,
    scale: float = 1.0,
    is_packed_batching: int = 0,
) -> Value:
    """If there is just one position, it is the first token's, and the others count on from it."""
    if len(positions.shape) < 2:
        positions = add(reshaped(positions, (1, 1)), iota(x.shape[-2], dtype=positions.dtype))
    if rotary_embedding_dim:
        cos, sin = (onnx_slice(y, [0], [rotary_embedding_dim // 2], [1]) for y in (cos, sin))
    return rotary_embedding(
        x,
        cos,
        sin,
        positions,
        interleaved=interleaved,
        rotary_embedding_dim=rotary_embedding_dim,
        num_heads=num_heads or x.shape[-1] // (2 * cos.shape[-1]),
    )
