"""Functions whose results have a size that the values decide: selections, sets and repeats."""

from compiler.dtypes import BOOLEAN, INT64
from compiler.errors import ProgramError
from compiler.frontend.arrays import arguments, masks
from compiler.frontend.arrays.arguments import (
    AnyOperand,
    Array,
    Axes,
    Axis,
    Flag,
    Word,
    choice,
    known_int,
    known_ints,
)
from compiler.frontend.arrays.conversion import as_operand, as_tensor, astype, truth
from compiler.frontend.arrays.distinct import Distinct
from compiler.frontend.arrays.indexing import get_item, set_item, slice_axis
from compiler.frontend.arrays.integers import as_int64, at_run_time
from compiler.frontend.arrays.keys import WHOLE
from compiler.frontend.arrays.promotion import promoted
from compiler.frontend.arrays.untyped import is_operand, kind_of, shape_of, widest
from compiler.frontend.extents import Extent, bound_of, with_size
from compiler.frontend.functions.moving import (
    atleast_1d,
    concatenate,
    flat_or_along,
    moveaxis,
    ravel,
    stack,
)
from compiler.frontend.functions.ordering import searchsorted
from compiler.frontend.functions.reductions import largest_or
from compiler.frontend.functions.table import function
from compiler.frontend.functions.ufuncs import equal
from compiler.frontend.tensors import broadcast_to, full, iota, reshaped
from compiler.frontend.tracing import current, op
from compiler.ir.sizes import surely_at_most
from compiler.ir.value import Value, padded
from compiler.ops.attributes import resolve_axes, resolve_axis

# Up to this many values are each compared with every element. More are sorted and searched.
_FEW = 32


@function("np.nonzero")
def positions(a: Array) -> tuple[Value, ...]:
    return masks.nonzero(a)


@function("np.flatnonzero")
def flat_positions(a: Array) -> Value:
    return masks.flat_nonzero(a)


@function("np.argwhere")
def argwhere(a: Array) -> Value:
    found = stack(list(masks.nonzero(atleast_1d(a))), 1)
    return found if a.shape else slice_axis(found, 1, None, 0)


@function("np.compress")
def compress(condition: Array, a: Array, axis: Axis | None = None) -> Value:
    """The condition may be shorter than the axis."""
    a, axis = flat_or_along(a, axis)
    if len(condition.shape) != 1:
        raise ProgramError("compress's condition must be a vector")
    return masks.compressed(a, axis, truth(condition))


@function(".compress")
def compress_method(a: Array, condition: Array, axis: Axis | None = None) -> Value:
    return compress(condition, a, axis)


@function("np.extract")
def extract(condition: Array, arr: Array) -> Value:
    return compress(ravel(condition), arr)


@function("np.trim_zeros")
def trim_zeros(filt: Array, trim: Word = "fb", axis: Axes | None = None) -> Value:
    ends, rank = choice(trim.lower(), "trim_zeros's trim", "fb", "bf", "f", "b"), len(filt.shape)
    key = [WHOLE] * rank
    for at in resolve_axes(axis, rank):
        used = op("Any", truth(filt), axis=[other for other in range(rank) if other != at])
        length, places = current().builder.length_of(filt.shape[at]), iota(filt.shape[at])
        stop = largest_or(op("SelectV2", used, op("AddV2", places, 1), 0), 0)
        rest = largest_or(op("SelectV2", used, op("Sub", length, places), 0), 0)
        start = op("Sub", length, rest)
        key[at] = slice(start if "f" in ends else None, stop if "b" in ends else None)
    return get_item(filt, tuple(key))


@function("np.unique")
def unique(
    ar: Array,
    return_index: Flag = False,
    return_inverse: Flag = False,
    return_counts: Flag = False,
    axis: Axis | None = None,
    *,
    equal_nan: Flag = True,
    sorted: Flag = True,
) -> Value | tuple[Value, ...]:
    if axis is None:
        distinct = Distinct(ravel(ar), equal_nan)
        results = [distinct.values]
    else:
        distinct = Distinct(moveaxis(ar, (resolve_axis(axis, len(ar.shape)),), (0,)), equal_nan)
        results = [moveaxis(distinct.values, (0,), (axis,))]
    if return_index:
        results.append(distinct.first_positions)
    if return_inverse:
        results.append(reshaped(distinct.inverse, ar.shape) if axis is None else distinct.inverse)
    if return_counts:
        results.append(distinct.counts)
    return results[0] if len(results) == 1 else tuple(results)


def _set_of(x: Value) -> Value:
    return Distinct(ravel(x)).values


@function("np.isin")
def isin(
    element: Array, test_elements: Array, assume_unique: Flag = False, invert: Flag = False
) -> Value:
    wanted = ravel(test_elements)
    is_few = not isinstance(wanted.size, Extent) and surely_at_most(wanted.size, _FEW)
    # Integers of these two kinds compare exactly, but have no dtype in common to be sorted in.
    kinds = {element.dtype.kind, wanted.dtype.kind}
    if is_few or "complex" in kinds or kinds == {"signed", "unsigned"}:
        found = op("Any", widest(equal(reshaped(element, (*element.shape, 1)), wanted)), axis=-1)
    else:
        element, wanted = promoted(element, wanted)
        table = op("Sort", wanted, axis=0)
        places = searchsorted(table, element)
        is_inside = op("Less", places, current().builder.length_of(table.size))
        nearest = op("GatherV2", table, places, axis=0, mode="clip")
        found = op("LogicalAnd", is_inside, op("Equal", nearest, element))
    return op("LogicalNot", found) if invert else found


@function("np.union1d")
def union1d(ar1: Array, ar2: Array) -> Value:
    return _set_of(concatenate([ar1, ar2], None))


@function("np.intersect1d")
def intersect1d(
    ar1: Array, ar2: Array, assume_unique: Flag = False, return_indices: Flag = False
) -> Value | tuple[Value, ...]:
    first, second = (Distinct(ravel(x)) for x in promoted(ar1, ar2))
    is_shared = isin(first.values, ar2)
    shared = masks.masked(first.values, 0, is_shared)
    if not return_indices:
        return shared
    others = masks.masked(second.first_positions, 0, isin(second.values, ar1))
    return shared, masks.masked(first.first_positions, 0, is_shared), others


@function("np.setdiff1d")
def setdiff1d(ar1: Array, ar2: Array, assume_unique: Flag = False) -> Value:
    own = ravel(ar1) if assume_unique else _set_of(ar1)
    return masks.masked(own, 0, isin(own, ar2, invert=True))


@function("np.setxor1d")
def setxor1d(ar1: Array, ar2: Array, assume_unique: Flag = False) -> Value:
    return op("Sort", concatenate([setdiff1d(ar1, ar2), setdiff1d(ar2, ar1)]), axis=0)


def _place(index: int, size: int, most: int, name: str) -> int:
    if not -size <= index <= most:
        raise ProgramError(f"{name}'s index {index} is out of range for an axis of size {size}")
    return index + size if index < 0 else index


def _are_known(x: object) -> bool:
    """Whether `x` is a whole number, or a list of them, that is known when planning."""
    items = x if isinstance(x, list | tuple) else [x]
    return all(
        is_operand(y) and kind_of(y) == "int" and not shape_of(y) and at_run_time(y) is None
        for y in items
    )


@function("np.delete")
def delete(arr: Array, obj: object, axis: Axis | None = None) -> Value:
    arr, axis = flat_or_along(arr, axis)
    size = arr.shape[axis]
    if isinstance(size, Extent) or not _are_known(obj):
        is_kept = set_item(full(True, BOOLEAN, (size,)), _as_key(obj), False)
        return masks.masked(arr, axis, is_kept)
    places = sorted(_place(x, size, size - 1, "delete") for x in known_ints(obj, "delete's obj"))
    kept = zip([0, *(x + 1 for x in places)], [*places, None], strict=True)
    return concatenate([slice_axis(arr, axis, start, stop) for start, stop in kept], axis)


def _as_key(obj: object) -> object:
    return list(obj) if isinstance(obj, tuple) else obj


@function("np.insert")
def insert(arr: Array, obj: object, values: AnyOperand, axis: Axis | None = None) -> Value:
    arr, axis = flat_or_along(arr, axis)
    size, new = arr.shape[axis], astype(values, arr.dtype)
    new = reshaped(new, padded(new.shape, len(arr.shape)))
    if isinstance(obj, slice):
        obj = get_item(iota(size), obj)
    elif isinstance(obj, list | tuple) and not obj:
        return arr
    index = as_operand(obj)
    if kind_of(index) == "bool" and shape_of(index):
        index = masks.flat_nonzero(as_tensor(index))
    if kind_of(index) != "int" or len(shape_of(index)) > 1:
        raise ProgramError("insert takes an index, a vector of indices, a mask or a slice")
    if shape_of(index) and shape_of(index)[0] > 1:
        return _insert_each(arr, as_int64(as_tensor(index)), new, axis)
    if not shape_of(index):
        # As in NumPy, the first axis of the values then counts what is inserted.
        new = moveaxis(new, (0,), (axis,))
    elif shape_of(index)[0] == 0:
        return arr
    number = reshaped(as_tensor(index), ()) if shape_of(index) else index
    at = _place(known_int(number, "insert's obj"), size, size, "insert")
    new = broadcast_to(new, with_size(arr.shape, axis, new.shape[axis]))
    return concatenate(
        [slice_axis(arr, axis, None, at), new, slice_axis(arr, axis, at, None)], axis
    )


def _insert_each(arr: Value, indices: Value, new: Value, axis: int) -> Value:
    """Each new element moves up by one for every new one that comes before it."""
    builder, size, count = current().builder, arr.shape[axis], indices.size
    length = builder.length_of(size)
    indices = op("SelectV2", op("Less", indices, 0), op("AddV2", indices, length), indices)
    indices = builder.positions(indices, size + 1, may_be_negative=False)
    order = op("ArgSort", indices, axis=0)
    places = op("AddV2", indices, set_item(order, order, iota(count)))
    is_old = set_item(full(True, BOOLEAN, (size + count,)), places, False)
    result, before = full(0, arr.dtype, with_size(arr.shape, axis, size + count)), [WHOLE] * axis
    return set_item(set_item(result, (*before, is_old), arr), (*before, places), new)


@function("np.repeat")
def repeat(a: Array, repeats: object, axis: Axis | None = None) -> Value:
    a, axis = flat_or_along(a, axis)
    before, length, after = a.shape[:axis], a.shape[axis], a.shape[axis + 1 :]
    if isinstance(repeats, list | tuple) and len(repeats) == 1:
        repeats = repeats[0]
    if shape_of(as_operand(repeats)):
        return _repeat_each(a, repeats, axis)
    if (count := known_int(repeats, "repeat's repeats")) < 0:
        raise ProgramError("repeat's counts cannot be negative")
    copies = reshaped(a, (*before, length, 1, *after))
    copies = broadcast_to(copies, (*before, length, count, *after))
    return reshaped(copies, (*before, length * count, *after))


def _repeat_each(a: Value, repeats: object, axis: int) -> Value:
    counts, length = as_tensor(repeats), a.shape[axis]
    if len(counts.shape) > 1 or (counts.size != 0 and kind_of(counts) not in ("int", "bool")):
        raise ProgramError("repeat's counts must be a whole number, or a vector of them")
    if not isinstance(length, Extent) and counts.size not in (1, length):
        raise ProgramError(f"repeat needs one count or {length}, not {counts.size}")
    counts, total = broadcast_to(as_int64(counts), (length,)), None
    if isinstance(repeats, list | tuple) and _are_known(repeats):
        numbers = [known_int(x, "repeat's repeats") for x in repeats]
        if any(x < 0 for x in numbers):
            raise ProgramError("repeat's counts cannot be negative")
        total = sum(numbers)
    if total is None:
        # With this cap no sum can wrap, and one that reaches it is refused as too large.
        counts = op("Minimum", counts, INT64.max // (1 + bound_of(length)))
        is_negative, cause = op("Less", counts, 0), "repeat's counts cannot be negative"
        counts = current().builder.check(counts, is_negative, cause)
        total = arguments.size_or_extent(op("Sum", counts), "the length of repeat's result")
    if total == 0:
        return slice_axis(a, axis, None, 0)
    sources = searchsorted(op("Cumsum", counts, axis=0), iota(total), "right")
    return op("GatherV2", a, sources, axis=axis, mode="clip")
