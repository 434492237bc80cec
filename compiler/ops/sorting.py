"""Sorting, selecting and searching. What is sorted is an unsigned key in the values' order."""

from collections.abc import Callable

from compiler.dtypes import BOOL, FLOAT, INT32, INT64, REAL, UINT8, DType
from compiler.errors import ProgramError
from compiler.ir.hlo import ordering, tensor
from compiler.ir.hlo.movement import (
    Span,
    index_dtype,
    inverse_order,
    iota,
    pad,
    permute,
    stored,
    take_span,
)
from compiler.ir.hlo.ordering import partition_point, sorting_order, take
from compiler.ir.hlo.tensor import count, reshape
from compiler.ir.machine import bitcast, convert, eq, is_nan, ne, select
from compiler.ir.sizes import ceil_div
from compiler.ir.value import Value, const
from compiler.ops.attributes import Axis, Flag, Side, Whole, resolve_axis
from compiler.ops.table import op

# TopKV2 first narrows a row to its best groups. This maps the least ratio of the row's length to k
# to the size of a group.
_GROUP_FOR_RATIO = {1024: 64, 64: 16}


@op("Sort", BOOL | REAL, elementwise=False, widens_halves=False)
def sort(values: Value, *, axis: Axis = -1, descending: Flag = False) -> Value:
    """The values in order along the axis. -0 counts as less than 0, and NaN always comes last."""

    def sort_rows(rows: Value) -> Value:
        return _from_keys(ordering.sort(_keys(rows, descending)), rows.dtype, descending)

    return _along(values, axis, sort_rows)


@op("ArgSort", BOOL | REAL, elementwise=False, widens_halves=False)
def arg_sort(values: Value, *, axis: Axis = -1, descending: Flag = False) -> Value:
    """The int64 positions that sort the axis. Equal values keep their order; NaN comes last."""
    order = _along(values, axis, lambda rows: sorting_order(_tying_keys(rows, descending)))
    return convert(order, INT64)


@op("TopKV2", BOOL | REAL, aliases=("top_k",), elementwise=False, widens_halves=False)
def top_k(input: Value, *, k: Whole = 1) -> tuple[Value, Value]:
    """The k largest values on the last axis, from the largest down, and their int32 positions.

    NaN is the largest, and of equal values the first comes first.
    """
    length = input.shape[resolve_axis(-1, len(input.shape))]
    if not 0 <= k <= length:
        raise ProgramError(f"k must be from 0 to {length}, the size of the last axis, not {k}")
    if length > 2**31:
        raise ProgramError(f"positions on an axis of size {length} do not fit int32")
    if input.size == 0 or k == 0:
        positions = const(0, INT32, (*input.shape[:-1], k))
        return const(0, input.dtype.carrier, positions.shape), positions
    positions = _lowest(~_tying_keys(input, descending=False), k)
    return take(input, positions), convert(positions, INT32)


@op("SearchSorted", BOOL | REAL, elementwise=False, rounds_operands=True)
def search_sorted(sorted_sequence: Value, values: Value, *, side: Side = "left") -> Value:
    """For each value, the first or last int64 place in a sorted vector where it could go."""
    if len(sorted_sequence.shape) != 1:
        raise ProgramError(f"sorted_sequence must be a vector, not {list(sorted_sequence.shape)}")
    if values.dtype in BOOL:
        sorted_sequence, values = convert(sorted_sequence, UINT8), convert(values, UINT8)

    def is_before(x: Value) -> Value:
        if values.dtype not in FLOAT:
            return x < values if side == "left" else x <= values
        return ~(is_nan(x) | (values <= x)) if side == "left" else is_nan(values) | (x <= values)

    return convert(partition_point(sorted_sequence, values.shape, is_before), INT64)


def _along(x: Value, axis: int, on_rows: Callable[[Value], Value]) -> Value:
    """Applies a function of rows along an axis. The axis is first moved last by a tiled copy."""
    rank, at = len(x.shape), resolve_axis(axis, len(x.shape))
    order = [*range(at), *range(at + 1, rank), at]
    if x.size == 0:
        return on_rows(x)
    rows = permute(x, order)
    if rows is not x and rows.op == "view":
        rows = stored(rows)
    return permute(on_rows(rows), inverse_order(order))


def _lowest(keys: Value, k: int) -> Value:
    """The first k of `sorting_order`. They lie in the k groups whose own lowest keys come first."""
    *outer, length = keys.shape
    last = len(outer)
    group = next((size for ratio, size in _GROUP_FOR_RATIO.items() if length >= ratio * k), None)
    if group is None:
        return take_span(sorting_order(keys), last, Span(0, k))
    groups, dtype = ceil_div(length, group), index_dtype(length + group)
    highest = const(keys.dtype.max, keys.dtype)
    whole = pad(keys, [*[(0, 0)] * last, (0, groups * group - length)], highest)
    chosen = _lowest(tensor.reduce(reshape(whole, (*outer, groups, group)), "min", (last + 1,)), k)
    # In the row's own order, so that ties still go to the first.
    chosen = convert(ordering.sort(bitcast(chosen, chosen.dtype.unsigned)), dtype)
    firsts = reshape(chosen * group, (*outer, k, 1))
    places = reshape(firsts + iota((group,), 0, dtype), (*outer, k * group))
    candidates = select(places < count(length, dtype), take(keys, places), highest)
    return take(stored(places), take_span(sorting_order(candidates), last, Span(0, k)))


def _sign_bit(dtype: DType) -> int:
    return 1 << dtype.bits - 1


def _nans_of_a_sign(dtype: DType) -> int:
    return (1 << dtype.fraction_bits) - 1


def _keys(x: Value, descending: bool) -> Value:
    """Unsigned keys that sort as the values do, with a different key for each bit pattern.

    NaNs with a sign would come first, so the keys are offset to wrap those round to the end.
    """
    dtype = x.dtype
    keys = convert(x, UINT8) if dtype in BOOL else bitcast(x, dtype.unsigned)
    if dtype in FLOAT:
        keys ^= bitcast(bitcast(x, dtype.signed) >> dtype.bits - 1, keys.dtype) | _sign_bit(dtype)
    elif dtype.kind == "signed":
        keys ^= _sign_bit(dtype)
    keys = ~keys if descending else keys
    return keys - _nans_of_a_sign(dtype) if dtype in FLOAT else keys


def _from_keys(keys: Value, dtype: DType, descending: bool) -> Value:
    keys = keys + _nans_of_a_sign(dtype) if dtype in FLOAT else keys
    keys = ~keys if descending else keys
    if dtype in FLOAT:
        keys ^= bitcast(bitcast(~keys, dtype.signed) >> dtype.bits - 1, keys.dtype) | _sign_bit(
            dtype
        )
    elif dtype.kind == "signed":
        keys ^= _sign_bit(dtype)
    return ne(keys, 0) if dtype in BOOL else bitcast(keys, dtype)


def _tying_keys(x: Value, descending: bool) -> Value:
    """Keys that are equal for both zeros, and for all NaNs."""
    if x.dtype not in FLOAT:
        return _keys(x, descending)
    bits, sign = bitcast(x, x.dtype.unsigned), _sign_bit(x.dtype)
    keys = _keys(bitcast(select(eq(bits, sign), 0, bits), x.dtype), descending)
    infinity = sign - 1 - _nans_of_a_sign(x.dtype)
    return select(bits & sign - 1 > infinity, keys.dtype.max, keys)
