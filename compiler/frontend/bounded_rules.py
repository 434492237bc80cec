"""How each op that is not elementwise works on the storage of bounded tensors."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from compiler.dtypes import BOOLEAN, INT64, UINT8, UINT64
from compiler.errors import ProgramError
from compiler.frontend.builder import implicit_cast
from compiler.frontend.extents import (
    Extent,
    ExtentBuilder,
    SizeNeeded,
    bound_of,
    bounds_of,
    extents_in,
    storage,
    with_size,
)
from compiler.ir.hlo.slices import take_slice, update_slice
from compiler.ir.value import Value, padded
from compiler.ops.attributes import resolve_axes, resolve_axis
from compiler.request import Shape

# A rule takes the builder, the op's name, and its operands and attributes. It returns the result,
# or None if this case needs the exact sizes.
Rule = Callable[..., Value | None]

RULES: dict[str, Rule] = {}
# Each part that is copied into a concatenation costs a pass over the whole result.
_MOST_COPIED = 3


def rule(names: str) -> Callable[[Rule], Rule]:
    def declare(define: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), define))
        return define

    return declare


def _reshaped(builder: ExtentBuilder, x: Value, shape: Shape) -> Value:
    return builder.shaped(builder.call("Reshape", storage(x), shape=bounds_of(shape)), shape)


@rule("BroadcastTo")
def _broadcast(builder: ExtentBuilder, name: str, x: Value, *, shape: Shape) -> Value | None:
    pairs = list(zip(padded(x.shape, len(shape)), shape, strict=False))
    if any(isinstance(own, Extent) and size == 1 for own, size in pairs):
        return None
    if len(x.shape) > len(shape) or any(size == 1 != own for own, size in pairs):
        raise ProgramError(f"shape {list(x.shape)} does not broadcast to {list(shape)}")
    common = tuple(builder.checked_target(*pair) for pair in pairs)
    stored = storage(builder.stretched(x, common))
    return builder.shaped(builder.call(name, stored, shape=bounds_of(common)), common)


@rule("Reshape")
def _reshape(builder: ExtentBuilder, name: str, x: Value, *, shape: Shape) -> Value | None:
    """Adds or drops axes of size 1, or regroups the axes beside a single extent."""
    own = [size for size in x.shape if size != 1]
    places = [at for at, size in enumerate(shape) if type(size) is not int or size != 1]
    new = [shape[at] for at in places]
    is_open = [type(size) is int and size == -1 for size in new]
    if len(own) == len(new) and all(
        is_any or (isinstance(a, Extent) == isinstance(b, Extent) and a == b)
        for a, b, is_any in zip(own, new, is_open, strict=True)
    ):
        result, pairs = list(shape), zip(own, new, is_open, strict=True)
        unsure = [is_any for a, b, is_any in pairs if is_any or not _is_same(builder, a, b)]
        # If only one size is -1 or another extent, it must equal the old size, as the element count
        # is fixed. With two such sizes the elements could be regrouped.
        if len(unsure) > 1:
            return None
        for at, a, b, is_any in zip(places, own, new, is_open, strict=True):
            is_same = is_any or _is_same(builder, a, b)
            result[at] = a if is_same else builder.agreed(builder.dense(a), b)
        fitting = iter(result[at] for at in places)
        x = builder.fitted(x, [1 if size == 1 else next(fitting) for size in x.shape])
        return _reshaped(builder, x, tuple(result))
    return _regrouped(builder, x, shape)


def _is_same(builder: ExtentBuilder, size: Any, other: Any) -> bool:
    """Whether two sizes that compare equal are the same, as any two extents compare equal."""
    return not isinstance(size, Extent) or size.length is builder.length_of(other)


def _regrouped(builder: ExtentBuilder, x: Value, shape: Shape) -> Value | None:
    """Reshapes the axes on each side of the one extent, which may absorb some that follow it."""
    own, given = extents_in(x.shape), extents_in(shape)
    opens = [at for at, size in enumerate(shape) if at not in given and size == -1]
    if len(own) != 1 or len(given) > 1 or len(opens) > 1 or not (given or opens):
        return None
    ((axis, extent),), at, sizes = own.items(), next(iter(given or opens)), list[Any](shape)
    before, after = math.prod(x.shape[:axis]), math.prod(x.shape[axis + 1 :])
    if given and opens:
        # The size that is given as -1 can be found only if the extent stays as it is.
        side = sizes[:at] if opens[0] < at else sizes[at + 1 :]
        if given[at].length is not extent.length or 0 in side:
            return None
        sizes[opens[0]] = (before if opens[0] < at else after) // -math.prod(side)
    row = math.prod(sizes[at + 1 :])
    if 0 in (before, after, row) or math.prod(sizes[:at]) != before or after % row != 0:
        return None
    if after != row:
        x, extent = builder.packed(x), builder.dense(extent) * (after // row)
    sizes[at] = extent
    moved = _reshaped(builder, x, tuple(sizes))
    if not given or given[at].length is extent.length:
        return moved
    return builder.fitted(moved, with_size(moved.shape, at, builder.agreed(extent, given[at])))


@rule("ExpandDims")
def _expand(builder: ExtentBuilder, name: str, x: Value, *, axis: int) -> Value:
    at = resolve_axis(axis, len(x.shape) + 1)
    return _reshaped(builder, x, (*x.shape[:at], 1, *x.shape[at:]))


@rule("Squeeze")
def _squeeze(builder: ExtentBuilder, name: str, x: Value, *, axis: Shape | None) -> Value | None:
    axes = resolve_axes(axis, len(x.shape))
    if not axis or any(x.shape[at] != 1 for at in axes):
        return None
    return _reshaped(builder, x, tuple(size for at, size in enumerate(x.shape) if at not in axes))


@rule("Transpose")
def _transpose(builder: ExtentBuilder, name: str, x: Value, *, perm: Shape | None) -> Value:
    order = perm or range(len(x.shape))[::-1]
    moved = builder.call(name, storage(x), perm=perm)
    return builder.shaped(moved, tuple(x.shape[axis] for axis in order))


@rule("ReverseV2")
def _reverse(builder: ExtentBuilder, name: str, x: Value, *, axis: Shape) -> Value:
    axes = resolve_axes(axis, len(x.shape))
    x, one = builder.packed(x, axes), builder.scalar(1, INT64)
    box = [
        builder.stretch(size, builder.call("Sub", builder.length_of(size), one), -1)
        if at in axes
        else builder.stretch(size)
        for at, size in enumerate(x.shape)
    ]
    return builder.shaped(builder.built(take_slice(storage(x), box)), x.shape)


@rule("Pack")
def _pack(builder: ExtentBuilder, name: str, *parts: Value, axis: int) -> Value:
    if any(len(x.shape) != len(parts[0].shape) for x in parts):
        raise ProgramError("the arrays to stack must have one shape")
    shape = _agreed_shape(builder, [x.shape for x in parts])
    at = resolve_axis(axis, len(shape) + 1)
    stored = builder.call(name, *(storage(builder.fitted(x, shape)) for x in parts), axis=axis)
    return builder.shaped(stored, (*shape[:at], len(parts), *shape[at:]))


def _agreed_shape(builder: ExtentBuilder, shapes: Sequence[Shape]) -> Shape:
    """The one shape that several arrays must have, with no broadcasting."""
    if any(len({size == 1 for size in sizes}) > 1 for sizes in zip(*shapes, strict=True)):
        raise SizeNeeded(next(x for shape in shapes for x in extents_in(shape).values()).length)
    return builder.common_shape(shapes)


@rule("ConcatV2")
def _concatenate(builder: ExtentBuilder, name: str, *parts: Value, axis: int) -> Value:
    if any(len(x.shape) != len(parts[0].shape) for x in parts):
        raise ProgramError("the arrays to join must have one rank")
    at = resolve_axis(axis, len(parts[0].shape))
    others = _agreed_shape(builder, [with_size(x.shape, at, 1) for x in parts])
    is_long = len(parts) > _MOST_COPIED and not builder.is_in_body
    parts = parts if is_long or len(parts) == 1 else tuple(builder.packed(x, [at]) for x in parts)
    parts = tuple(builder.fitted(x, with_size(others, at, x.shape[at])) for x in parts)
    if len(parts) == 1:
        return parts[0]
    bound = sum(bound_of(x.shape[at]) for x in parts)
    if not any(isinstance(x.shape[at], Extent) for x in parts):
        joined = builder.call(name, *map(storage, parts), axis=at)
        return builder.shaped(joined, with_size(others, at, bound))
    if is_long:
        # The parts' storage is joined whole, and a mask marks the places that hold elements.
        mask = builder.call(name, *(_occupied(builder, x.shape[at]) for x in parts), axis=0)
        size = builder.extent(builder.call("Sum", implicit_cast(mask, INT64)), bound, mask, bound)
        joined = builder.call(name, *map(storage, parts), axis=at)
        return builder.shaped(joined, with_size(others, at, size))
    starts = [builder.length_of(0)]
    for part in parts:
        starts.append(builder.call("AddV2", starts[-1], builder.length_of(part.shape[at])))
    shape = with_size(others, at, builder.extent(starts[-1], bound))
    joined = storage(builder.call("BroadcastTo", builder.scalar(0, parts[0].dtype), shape=shape))
    for part, start in zip(parts, starts, strict=False):
        box = [builder.stretch(x, start if i == at else None) for i, x in enumerate(part.shape)]
        joined = builder.built(update_slice(joined, storage(part), box))
    return builder.shaped(joined, shape)


def _occupied(builder: ExtentBuilder, size: Any) -> Value:
    """A mask of the places in an axis's storage that hold elements."""
    return builder.filled(
        builder.shaped(
            builder.call("BroadcastTo", builder.scalar(True, BOOLEAN), shape=(bound_of(size),)),
            (size,),
        ),
        False,
    )


@rule("Pad PadV2")
def _pad(
    builder: ExtentBuilder, name: str, x: Value, *fill: Value, paddings: Sequence[Shape]
) -> Value | None:
    extents = extents_in(x.shape)
    if len(paddings) != len(x.shape) or not extents or any(any(paddings[at]) for at in extents):
        return None
    stored = builder.call(name, storage(x), *fill, paddings=paddings)
    shape = [x.shape[at] if at in extents else n for at, n in enumerate(stored.shape)]
    return builder.shaped(stored, tuple(shape))


def _neutral(name: str, x: Value) -> Any:
    """The identity of a reduction: the element that changes none of its results."""
    if name in ("Sum", "Prod"):
        return int(name == "Prod")
    return x.dtype.lowest if name.endswith("Max") else x.dtype.highest


def _reduced(x: Value, axes: Shape, keepdims: bool) -> Shape:
    sizes = [1 if at in axes else size for at, size in enumerate(x.shape)]
    return tuple(size for at, size in enumerate(sizes) if keepdims or at not in axes)


def _unless_empty(builder: ExtentBuilder, result: Value, x: Value, axes: Shape, what: str) -> Value:
    """The result, with a check that no reduced axis is empty at run time."""
    for axis, extent in extents_in(x.shape).items():
        if axis in axes:
            is_empty = builder.call("Equal", extent.length, builder.scalar(0, INT64))
            result = builder.checked_whole(
                result, is_empty, f"there is no {what.lower()} of an empty array"
            )
    return result


@rule("Sum Prod Max Min")
def _reduce(
    builder: ExtentBuilder, name: str, x: Value, *, axis: Shape | None, keepdims: bool
) -> Value:
    axes = resolve_axes(axis, len(x.shape))
    found = builder.call(
        name, builder.filled(x, _neutral(name, x), axes), axis=axes, keepdims=keepdims
    )
    result = builder.shaped(found, _reduced(x, axes, keepdims))
    return _unless_empty(builder, result, x, axes, name) if name in ("Max", "Min") else result


@rule("Any All")
def _reduce_bools(
    builder: ExtentBuilder, name: str, x: Value, *, axis: Shape | None, keepdims: bool
) -> Value:
    axes = resolve_axes(axis, len(x.shape))
    terms = implicit_cast(x if name == "Any" else builder.call("LogicalNot", x), UINT8)
    found = builder.call("Max", builder.filled(terms, 0, axes), axis=axes, keepdims=keepdims)
    result = builder.shaped(implicit_cast(found, BOOLEAN), _reduced(x, axes, keepdims))
    return result if name == "Any" else builder.call("LogicalNot", result)


@rule("Mean")
def _mean(
    builder: ExtentBuilder, name: str, x: Value, *, axis: Shape | None, keepdims: bool
) -> Value | None:
    if x.dtype.is_integer:
        return None
    terms = math.prod(x.shape[at] for at in resolve_axes(axis, len(x.shape)))
    total = builder.call("Sum", x, axis=axis, keepdims=keepdims)
    return builder.call("RealDiv", total, implicit_cast(builder.length_of(terms), x.dtype))


@rule("ArgMax ArgMin")
def _position(
    builder: ExtentBuilder, name: str, x: Value, *, axis: int | None, keepdims: bool, to: object
) -> Value | None:
    if axis is None and len(x.shape) > 1:
        flat = builder.call(name, builder.call("Reshape", x, shape=(-1,)), axis=0, to=to)
        return builder.call("Reshape", flat, shape=(1,) * len(x.shape) * keepdims)
    axes = (resolve_axis(axis or 0, len(x.shape)),)
    terms = builder.filled(builder.packed(x, axes), _neutral(name, x), axes)
    found = builder.call(name, terms, axis=axes[0], keepdims=keepdims, to=to)
    return _unless_empty(builder, builder.shaped(found, _reduced(x, axes, keepdims)), x, axes, name)


@rule("Softmax")
def _softmax(builder: ExtentBuilder, name: str, x: Value, *, axis: Shape | None) -> Value:
    terms = builder.filled(x, -math.inf, resolve_axes(axis, len(x.shape)))
    return builder.shaped(builder.call(name, terms, axis=axis), x.shape)


@rule("Cumsum Cumprod Cummax Cummin")
def _scan(builder: ExtentBuilder, name: str, x: Value, *, axis: int, **attrs: Any) -> Value | None:
    at = resolve_axis(axis, len(x.shape))
    if isinstance(x.shape[at], Extent) and any(attrs.values()):
        return None
    x = builder.packed(x, [at])
    return builder.shaped(builder.call(name, storage(x), axis=at, **attrs), x.shape)


@rule("Sort ArgSort")
def _sort(builder: ExtentBuilder, name: str, x: Value, *, axis: int, descending: bool) -> Value:
    """Fills the spare places with what sorts last, so a stable sort leaves them at the end."""
    at = resolve_axis(axis, len(x.shape))
    last = _neutral("Max", x) if descending else _last_in_order(x)
    x = builder.packed(x, [at])
    ordered = builder.call(name, builder.filled(x, last, [at]), axis=at, descending=descending)
    return builder.shaped(ordered, x.shape)


def _last_in_order(x: Value) -> Any:
    return math.nan if x.dtype.kind == "float" else x.dtype.max


@rule("MatMul")
def _product(
    builder: ExtentBuilder, name: str, a: Value, b: Value, *, transpose_a: bool, transpose_b: bool
) -> Value | None:
    if not a.shape or not b.shape:
        return None
    a, b = (
        builder.swapped(x) if is_swapped else x
        for x, is_swapped in ((a, transpose_a), (b, transpose_b))
    )
    last, first = len(a.shape) - 1, max(0, len(b.shape) - 2)
    if (a.shape[last] == 1) != (b.shape[first] == 1):
        return None
    depth = builder.agreed(a.shape[last], b.shape[first])
    batch = builder.common_shape([a.shape[:-2], b.shape[:-2]])
    rows, columns = a.shape[-2:-1], b.shape[first + 1 :]
    a, b = builder.fitted(a, (*batch, *rows, depth)), builder.fitted(b, (*batch, depth, *columns))
    stored = builder.call(name, builder.filled(a, 0, [last]), builder.filled(b, 0, [first]))
    return builder.shaped(stored, (*batch, *rows, *columns))


@rule("GatherV2")
def _gather(
    builder: ExtentBuilder, name: str, x: Value, indices: Value, *, axis: int, **attrs: Any
) -> Value | None:
    at = resolve_axis(axis, len(x.shape))
    if attrs["batch_dims"] or x.shape[at] == 0:
        return None
    x = builder.packed(x, [at])
    if (places := _places(builder, indices, x.shape[at], attrs["mode"])) is None:
        return None
    found = builder.call(name, storage(x), storage(places), axis=at, mode="clip")
    return builder.shaped(found, (*x.shape[:at], *indices.shape, *x.shape[at + 1 :]))


def _places(builder: ExtentBuilder, indices: Value, size: Any, mode: str) -> Value | None:
    """The indices as safe positions on an axis, or None if the mode needs the exact size."""
    if mode != "clip":
        return builder.positions(indices, size) if mode == "error" else None
    if not isinstance(size, Extent):
        return indices
    last = builder.call("Sub", size.length, builder.scalar(1, INT64))
    return (
        None
        if indices.dtype is UINT64
        else builder.call("Minimum", implicit_cast(indices, INT64), last)
    )


@rule("TakeAlongAxis")
def _take_along(
    builder: ExtentBuilder, name: str, x: Value, indices: Value, *, axis: int, mode: str
) -> Value | None:
    at = resolve_axis(axis, len(x.shape))
    if len(indices.shape) != len(x.shape) or x.shape[at] == 0:
        return None
    x = builder.packed(x, [at])
    if (places := _places(builder, indices, x.shape[at], mode)) is None:
        return None
    shape = builder.broadcast_shape([with_size(x.shape, at, 1), indices.shape])
    x, places = (
        builder.stretched(x, with_size(shape, at, x.shape[at])),
        builder.stretched(places, shape),
    )
    return builder.shaped(
        builder.call(name, storage(x), storage(places), axis=at, mode="clip"), shape
    )


@rule("SearchSorted")
def _search(builder: ExtentBuilder, name: str, table: Value, x: Value, *, side: str) -> Value:
    table = builder.packed(table)
    found = builder.call(name, builder.filled(table, _last_in_order(table)), storage(x), side=side)
    return builder.shaped(builder.call("Minimum", found, builder.length_of(table.size)), x.shape)


def _rows_of(builder: ExtentBuilder, x: Value, indices: Value) -> tuple[Value, Value, int]:
    """`x` with its indexed axes merged, each index's position there, and how many were merged."""
    depth, own = int(indices.shape[-1]), indices.shape[:-1]
    x, flat = builder.packed(x, range(depth)), builder.scalar(0, INT64)
    for axis in range(depth):
        begin = {"begin": [0, axis], "end": [None] * 2, "ellipsis_mask": 1, "shrink_axis_mask": 2}
        column = builder.shaped(builder.call("StridedSlice", storage(indices), **begin), own)
        position = builder.positions(column, x.shape[axis])
        earlier = builder.call("Mul", flat, builder.length_of(bound_of(x.shape[axis])))
        flat = builder.call("AddV2", earlier, position) if axis else position
    bounds = bounds_of(x.shape)
    rows = builder.call("Reshape", storage(x), shape=(math.prod(bounds[:depth]), *bounds[depth:]))
    return rows, flat, depth


@rule("GatherNd")
def _gather_nd(
    builder: ExtentBuilder, name: str, x: Value, indices: Value, **attrs: Any
) -> Value | None:
    if attrs != {"batch_dims": 0, "mode": "error"} or storage(x).size == 0:
        return None
    rows, places, depth = _rows_of(builder, x, indices)
    found = builder.call("GatherV2", rows, storage(places), axis=0, mode="clip")
    return builder.shaped(found, (*indices.shape[:-1], *x.shape[depth:]))


@rule("TensorScatterUpdate TensorScatterAdd TensorScatterMul TensorScatterMin TensorScatterMax")
def _scatter(
    builder: ExtentBuilder, name: str, x: Value, indices: Value, updates: Value, *, mode: str
) -> Value | None:
    if mode != "error" or storage(x).size == 0:
        return None
    x = builder.packed(x)
    rows, places, depth = _rows_of(builder, x, indices)
    updates = builder.call("BroadcastTo", updates, shape=(*places.shape, *x.shape[depth:]))
    places = builder.fitted(places, updates.shape[: len(places.shape)])
    if bounds_of(updates.shape[len(places.shape) :]) != rows.shape[1:]:
        return None
    # Spare indices become -1, which the scatter drops.
    dropped = builder.call("ExpandDims", builder.filled(places, -1), axis=-1)
    written = builder.call(name, rows, dropped, storage(updates), mode="drop")
    return builder.shaped(builder.call("Reshape", written, shape=bounds_of(x.shape)), x.shape)
