"""Products of vectors, matrices and tensors."""

import math
import string

from compiler.dtypes import BOOLEAN, INT64
from compiler.errors import ProgramError
from compiler.frontend.arrays.arguments import (
    AnyOperand,
    Array,
    Axis,
    FixedInt,
    Flag,
    Word,
    known_int,
    known_ints,
)
from compiler.frontend.arrays.promotion import inexact, promoted
from compiler.frontend.arrays.untyped import typed, widest
from compiler.frontend.builder import implicit_cast
from compiler.frontend.counts import as_count, is_literal
from compiler.frontend.extents import is_bounded
from compiler.frontend.functions import moving
from compiler.frontend.functions.elementwise import clip, real
from compiler.frontend.functions.moving import ravel
from compiler.frontend.functions.reductions import mean, total
from compiler.frontend.functions.table import function
from compiler.frontend.functions.ufuncs import divide, maximum, multiply, sqrt, subtract
from compiler.frontend.tensors import reshaped
from compiler.frontend.tracing import op
from compiler.ir.value import Value, padded
from compiler.ops.attributes import resolve_axis


def _contracted(name: str, *operands: Value, **attrs: object) -> Value:
    """The op on promoted operands. For bools, NumPy gives whether any product is true."""
    same = promoted(*operands)
    if same[0].dtype is not BOOLEAN:
        return op(name, *same, **attrs)
    return op("NotEqual", op(name, *[implicit_cast(x, INT64) for x in same], **attrs), 0)


def conjugated(x: Value) -> Value:
    return op("Conj", x) if x.dtype.kind == "complex" else x


@function("np.matmul np.linalg.matmul")
def matmul(x1: Array, x2: Array, *, transpose_a: Flag = False, transpose_b: Flag = False) -> Value:
    return _contracted("MatMul", x1, x2, transpose_a=transpose_a, transpose_b=transpose_b)


@function("np.dot")
def dot(a: Array, b: Array, *, transpose_a: Flag = False, transpose_b: Flag = False) -> Value:
    if not a.shape or not b.shape:
        return widest(multiply(a, b))
    if len(b.shape) > 2 and not (transpose_a or transpose_b):
        return tensordot(a, b, (-1, -2))
    return matmul(a, b, transpose_a=transpose_a, transpose_b=transpose_b)


@function("np.vdot")
def vdot(a: Array, b: Array) -> Value:
    return matmul(conjugated(ravel(a)), ravel(b))


@function("np.vecdot np.linalg.vecdot")
def vecdot(x1: Array, x2: Array, *, axis: Axis = -1) -> Value:
    a, b = (moving.moveaxis(x, (axis,), (-1,)) for x in (x1, x2))
    _check_lengths([a.shape[-1]], [b.shape[-1]])
    return _contracted("Einsum", conjugated(a), b, equation="...i,...i->...")


@function("np.inner")
def inner(a: Array, b: Array) -> Value:
    if len(a.shape) == len(b.shape) == 1 and (is_bounded(a) or is_bounded(b)):
        return matmul(a, b)
    return tensordot(a, b, (-1, -1)) if a.shape and b.shape else widest(multiply(a, b))


@function("np.outer np.linalg.outer")
def outer(a: Array, b: Array) -> Value:
    return widest(multiply(reshaped(a, (a.size, 1)), ravel(b)))


@function("np.einsum")
def einsum(subscripts: Word, *operands: Array, optimize: object = False) -> Value:
    if not operands:
        raise ProgramError("einsum needs at least one array after its subscripts")
    return _contracted("Einsum", *operands, equation=subscripts)


def _check_lengths(left: list[int], right: list[int]) -> None:
    if left != right:
        raise ProgramError(f"the sizes to sum over must be equal, and are {left} and {right}")


@function("np.tensordot np.linalg.tensordot")
def tensordot(a: Array, b: Array, axes: object = 2) -> Value:
    ranks = len(a.shape), len(b.shape)
    if not isinstance(axes, list | tuple):
        count = int(known_int(axes, "tensordot's axes"))
        if not 0 <= count <= min(ranks):
            raise ProgramError(f"tensordot cannot sum over {count} axes of ranks {ranks}")
        axes = list(range(-count, 0)), list(range(count))
    if len(axes) != 2:
        raise ProgramError("tensordot's axes must be a count, or a pair of lists of axes")
    left, right = (
        [resolve_axis(int(axis), rank) for axis in known_ints(side, "tensordot's axes")]
        for side, rank in zip(axes, ranks, strict=True)
    )
    if len(set(left)) < len(left) or len(set(right)) < len(right):
        raise ProgramError("tensordot's axes name an axis twice")
    _check_lengths([a.shape[axis] for axis in left], [b.shape[axis] for axis in right])
    first = string.ascii_lowercase[: ranks[0]]
    second = "".join(
        first[left[right.index(axis)]] if axis in right else string.ascii_uppercase[axis]
        for axis in range(ranks[1])
    )
    kept = "".join(letter for letter in first + second if (letter in first) != (letter in second))
    return _contracted("Einsum", a, b, equation=f"{first},{second}->{kept}")


@function("np.kron")
def kron(a: Array, b: Array) -> Value:
    rank = max(len(a.shape), len(b.shape))
    pairs = list(zip(padded(a.shape, rank), padded(b.shape, rank), strict=True))
    left = reshaped(a, tuple(size for m, _ in pairs for size in (m, 1)))
    right = reshaped(b, tuple(size for _, n in pairs for size in (1, n)))
    return reshaped(widest(multiply(left, right)), tuple(m * n for m, n in pairs))


@function("np.cross np.linalg.cross")
def cross(a: Array, b: Array) -> Value:
    if any(x.shape[-1:] != (3,) for x in (a, b)):
        raise ProgramError("cross takes vectors of 3 along the last axis")

    def rolled_product(steps: int) -> Value:
        return widest(multiply(moving.roll(a, -steps, (-1,)), moving.roll(b, steps, (-1,))))

    return widest(subtract(rolled_product(1), rolled_product(2)))


@function("np.trace")
def trace(a: Array, offset: FixedInt = 0, axis1: Axis = 0, axis2: Axis = 1) -> Value:
    return total(moving.diagonal(a, offset, axis1, axis2), (-1,))


@function("np.linalg.matrix_power")
def matrix_power(a: Array, n: FixedInt) -> Value:
    if len(a.shape) < 2 or a.shape[-1] != a.shape[-2] or n < 1:
        raise ProgramError("matrix_power takes square matrices and a power from 1 up")
    result = a
    for digit in f"{n:b}"[1:]:
        result = matmul(result, result)
        result = matmul(result, a) if digit == "1" else result
    return result


@function("np.cov")
def cov(
    m: Array,
    y: Array | None = None,
    rowvar: Flag = True,
    bias: Flag = False,
    ddof: AnyOperand | None = None,
) -> Value:
    def variables(x: Value) -> Value:
        if len(x.shape) > 2:
            raise ProgramError(f"cov takes vectors and matrices, not shape {list(x.shape)}")
        return moving.atleast_2d(x if rowvar else moving.transpose(x))

    rows = moving.concatenate([variables(x) for x in (m, y) if x is not None])
    rows = promoted(rows, widest(0.0))[0]
    centred = op("Sub", rows, mean(rows, (1,), keepdims=True))
    freedom = maximum(subtract(as_count(rows.shape[1]), int(not bias) if ddof is None else ddof), 0)
    products = matmul(centred, conjugated(centred), transpose_b=True)
    return moving.squeeze(widest(divide(products, freedom)))


@function("np.corrcoef")
def corrcoef(x: Array, y: Array | None = None, rowvar: Flag = True) -> Value:
    matrix = moving.atleast_2d(cov(x, y, rowvar))
    spread = widest(sqrt(real(moving.diagonal(matrix))))
    scaled = divide(divide(matrix, reshaped(spread, (spread.size, 1))), spread)
    return moving.squeeze(widest(scaled if matrix.dtype.kind == "complex" else clip(scaled, -1, 1)))


@function("attention")
def attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    mask: Array | None = None,
    causal: Flag = False,
    scale: AnyOperand | None = None,
) -> Value:
    """softmax(q @ k.mT * scale + mask) @ v. A mask of bools is true where a key counts."""
    q, k, v = promoted(inexact(q), k, v)
    if scale is not None and not is_literal(scale):
        q, scale = op("Mul", q, typed(scale, q.dtype)), 1.0
    if mask is None:
        return op("Attention", q, k, v, causal=causal, scale=scale)
    if mask.dtype is BOOLEAN:
        mask = op("SelectV2", mask, typed(0, q.dtype), -math.inf)
    return op("MaskedAttention", q, k, v, implicit_cast(mask, q.dtype), causal=causal, scale=scale)
