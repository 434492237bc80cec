"""Sequences of tensors. Their lengths are known when planning, so each is a tuple."""

from compiler.dtypes import INT64
from compiler.errors import ProgramError
from compiler.frontend.arrays.indexing import get_item
from compiler.frontend.arrays.keys import WHOLE
from compiler.frontend.extents import with_size
from compiler.frontend.functions.moving import moveaxis
from compiler.frontend.functions.selecting import repeat
from compiler.frontend.known import is_within_reach
from compiler.frontend.onnx.ops.common import known_number
from compiler.frontend.onnx.ops.moving import onnx_split
from compiler.frontend.onnx.ops.table import TensorSequence, extension_op, onnx_op
from compiler.frontend.onnx.planning import given_tensors
from compiler.frontend.tensors import reshaped, scalar
from compiler.frontend.tracing import current, op
from compiler.ir.sizes import surely_same
from compiler.ir.value import Value
from compiler.ops.attributes import resolve_axis


def _position(position: Value, length: int, places: int) -> int:
    at = int(known_number(position, "the position"))
    if not -length <= at < places:
        raise ProgramError(f"position {at} is out of range for a sequence of {length} tensors")
    return at + length if at < 0 else at


@onnx_op("SequenceEmpty")
def empty(*, dtype: int = 0) -> TensorSequence:
    return TensorSequence()


@onnx_op("SequenceConstruct")
def construct(*xs: Value) -> TensorSequence:
    return TensorSequence(xs)


@onnx_op("SequenceLength")
def length_of(xs: TensorSequence) -> Value:
    return scalar(len(xs), INT64)


@onnx_op("SequenceInsert")
def insert(xs: TensorSequence, x: Value, position: Value | None = None) -> TensorSequence:
    at = len(xs) if position is None else _position(position, len(xs), len(xs) + 1)
    return TensorSequence((*xs[:at], x, *xs[at:]))


@onnx_op("SequenceErase")
def erase(xs: TensorSequence, position: Value | None = None) -> TensorSequence:
    at = _position(scalar(-1, INT64) if position is None else position, len(xs), len(xs))
    return TensorSequence((*xs[:at], *xs[at + 1 :]))


@onnx_op("SequenceAt")
def item(xs: TensorSequence, position: Value) -> Value:
    """If the tensors have one shape, the position need not be known when planning."""
    are_alike = xs and all(x.op != "bounded" and surely_same(x.shape, xs[0].shape) for x in xs)
    if are_alike and not is_within_reach(position, given_tensors):
        return op("GatherV2", op("Pack", *xs), reshaped(position, ()), axis=0)
    return xs[_position(position, len(xs), len(xs))]


@onnx_op("SplitToSequence")
def split(x: Value, sizes: Value | None = None, *, axis: int, keepdims: int) -> TensorSequence:
    at = resolve_axis(axis, len(x.shape))
    if sizes is not None and sizes.shape:
        return TensorSequence(onnx_split(x, sizes, axis=at, outputs=int(sizes.size)))
    each = 1 if sizes is None else int(known_number(sizes, "the split"))
    if each < 1:
        raise ProgramError(f"the split must be positive, not {each}")
    starts = range(0, x.shape[at], each)
    current().spend(100 * len(starts))
    keys = starts if sizes is None and not keepdims else [slice(n, n + each) for n in starts]
    return TensorSequence(get_item(x, (*[WHOLE] * at, key)) for key in keys)


@onnx_op("ConcatFromSequence")
def join(xs: TensorSequence, *, axis: int, new_axis: int) -> Value:
    if not xs:
        raise ProgramError("its sequence is empty")
    return op("Pack" if new_axis else "ConcatV2", *xs, axis=axis)


@extension_op("Stack", domain="kernelmill")
def stack(rows: Value, *, axis: int) -> Value:
    """Stacks a loop's results, once `reading/list_loops.py` has made them a scan output."""
    return moveaxis(rows, (0,), (axis,))


@extension_op("Repeat", domain="kernelmill")
def repeat_each(x: Value, counts: Value, trips: Value, *, axis: int, sizes: list[int]) -> Value:
    """`repeat_interleave`, which `reading/list_loops.py` puts in place of a loop.

    The loop ran `trips` times, and expanded each slice to `sizes`.
    """
    pairs = zip(sizes, with_size(x.shape, axis, 1), strict=True)
    if known_number(trips, "the count") != x.shape[axis] or any(a not in (-1, b) for a, b in pairs):
        raise ProgramError(f"its loop does not fit a tensor of shape {list(x.shape)}")
    return repeat(x, counts, axis)
