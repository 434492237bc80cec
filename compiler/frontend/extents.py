"""Tensors with a size that is known only at run time, such as those of `x[:i]` and `x[mask]`.

Such a tensor is a `bounded` node, with an `Extent` in its shape. Its operand is its storage, which
has the extent's bound in that place. Only storage reaches the graph, so the rest of the compiler
sees sizes that are known when planning, and the ops of `ir/hlo/slices.py`.

The elements lie at the start of their storage, except in `x[mask]`. That is *sparse*: they stay
where they were in `x`, until an op needs their positions and they are packed.
"""

from collections.abc import Sequence
from typing import Any, NoReturn

from compiler.dtypes import INT64, UINT64
from compiler.errors import OUT_OF_RANGE, Failure, ProgramError
from compiler.frontend.builder import Builder, implicit_cast
from compiler.ir.hlo.slices import Stretch, compress, fill_tail, nonzero, take_slice, trim
from compiler.ir.hlo.tensor import count
from compiler.ir.sizes import is_size, largest, smallest, surely_equal
from compiler.ir.value import Number, Value, common_shape, node, padded
from compiler.request import Limits, Shape

_DIFFERENT_LENGTHS = "two arrays have different lengths, and do not fit together"


class SizeNeeded(ProgramError):
    """Something needs, when planning, a size that is known only at run time."""

    def __init__(self, length: Value) -> None:
        super().__init__("this needs a size that is known when planning")
        self.length = length


class Extent:
    """Stands in a shape for a `length`, an int64 scalar from 0 to `bound`.

    Code that is written for ints can pass it on and compare it with other sizes. Two extents count
    as equal, since any op that joins their tensors checks at run time that they are. Whatever needs
    its value raises `SizeNeeded`.
    """

    __slots__ = ("bound", "builder", "length", "mask", "span")

    def __init__(
        self, builder: "ExtentBuilder", length: Value, bound: int, mask: Value | None, span: Any
    ) -> None:
        self.builder, self.length, self.bound = builder, length, bound
        # A sparse extent has a mask of the places that hold elements. Its span is the size of the
        # axis that was masked.
        self.mask, self.span = mask, span

    __hash__ = object.__hash__

    def __repr__(self) -> str:
        return "?"

    def __index__(self) -> NoReturn:
        raise SizeNeeded(self.length)

    def __eq__(self, other: object) -> bool:
        if is_size(other) and other not in (0, 1):
            raise SizeNeeded(self.length)
        return isinstance(other, Extent)

    def __bool__(self) -> bool:
        return True

    def __lt__(self, other: object) -> bool:
        return False if type(other) is int and other <= 0 else self.__index__()

    def __ge__(self, other: object) -> bool:
        return not self < other

    def __mul__(self, other: Any) -> Any:
        if type(other) is int and other in (0, 1):
            return other and self
        builder = self.builder
        length = builder.call("Mul", self.length, builder.length_of(other))
        return builder.extent(length, self.bound * bound_of(other))

    __rmul__ = __mul__

    def _needs_value(self, *_: object) -> NoReturn:
        raise SizeNeeded(self.length)

    __le__ = __gt__ = __neg__ = __abs__ = __add__ = __radd__ = __sub__ = __rsub__ = _needs_value
    __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = __divmod__ = __truediv__ = _needs_value


def is_bounded(x: object) -> bool:
    return isinstance(x, Value) and x.op == "bounded"


def is_sparse(size: object) -> bool:
    return isinstance(size, Extent) and size.mask is not None


def storage(x: Value) -> Value:
    return x.args[0] if x.op == "bounded" else x


def bound_of(size: Any) -> int:
    return size.bound if isinstance(size, Extent) else size


def bounds_of(shape: Shape) -> Shape:
    return tuple(map(bound_of, shape))


def extents_in(shape: Sequence[Any]) -> dict[int, Extent]:
    return {axis: size for axis, size in enumerate(shape) if isinstance(size, Extent)}


def with_size(shape: Shape, axis: int, size: Any) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def with_lengths(outputs: Sequence[Value]) -> list[Value]:
    """The outputs' storage and then, if they have extents, a vector of those lengths."""
    extents = [extent for x in outputs for extent in extents_in(x.shape).values()]
    if not extents:
        return list(outputs)
    builder = extents[0].builder
    lengths = builder.call("Pack", *(x.length for x in extents))
    return [*(storage(builder.packed(x)) for x in outputs), lengths]


class ExtentBuilder(Builder):
    """Makes bounded tensors, and checks that their extents fit each other."""

    def __init__(self, limits: Limits) -> None:
        super().__init__(limits)
        self._extents: dict[tuple[object, ...], Extent] = {}
        # The known intervals of int64 scalars, such as lengths and loop counters.
        self.ranges: dict[Value, tuple[int, int]] = {}
        # This is set if the graph is built only for its types. It never runs, so any bound will do.
        self.only_types = False

    def extent(self, length: Value, bound: int, mask: Value | None = None, span: Any = None) -> Any:
        """The extent for a length that is surely from 0 to `bound`, or 0 if that is the bound."""
        if bound == 0:
            return 0
        key = length, bound, mask, span
        if key not in self._extents:
            self._extents[key] = Extent(self, length, bound, mask, span)
            self.ranges.setdefault(length, (0, bound))
        return self._extents[key]

    def length_of(self, size: Any) -> Value:
        return size.length if isinstance(size, Extent) else count(size)

    def stretch(self, size: Any, start: Value | None = None, step: int = 1) -> Stretch:
        """The part of an axis's storage that holds its elements, if it begins at `start`."""
        length = self.length_of(size.span if is_sparse(size) else size)
        return Stretch(count(0) if start is None else start, length, step, bound_of(size))

    def shaped(self, stored: Value, shape: Shape) -> Value:
        """The tensor of this shape, which may have extents, whose storage is `stored`."""
        extents = extents_in(shape)
        for axis, extent in extents.items():
            if not (stretch := self.stretch(extent)).is_full:
                stored = trim(stored, axis, stretch.length)
        return node("bounded", stored.dtype, (stored,), None, shape) if extents else stored

    def filled(self, x: Value, fill: Number | Value, axes: Sequence[int] | None = None) -> Value:
        """The storage of `x`, with `fill` in its spare places along these axes."""
        stored, rank = storage(x), len(x.shape)
        fill = fill if isinstance(fill, Value) else self.scalar(fill, x.dtype)
        extents = [x for x in extents_in(x.shape).items() if axes is None or x[0] in axes]
        for axis, extent in extents:
            if extent.mask is not None:
                mask = self.call("Reshape", extent.mask, shape=(-1, *[1] * (rank - axis - 1)))
                stored = self.call("SelectV2", mask, stored, fill)
        for axis, extent in extents:
            if not (stretch := self.stretch(extent)).is_full:
                stored = fill_tail(stored, axis, stretch.length, fill)
        return stored

    def dense(self, size: Any) -> Any:
        """The size that an axis has once its elements are packed."""
        return self.extent(size.length, size.bound) if is_sparse(size) else size

    def packed(self, x: Value, axes: Sequence[int] | None = None) -> Value:
        """`x`, with its elements at the start of their storage along these axes."""
        for axis, extent in extents_in(x.shape).items():
            if extent.mask is not None and (axes is None or axis in axes):
                dense = self.dense(extent)
                if len(x.shape) == 1 and not self.is_in_body:
                    found = self.built(compress(storage(x), extent.mask))
                else:
                    places = storage(self.shaped(self.built(nonzero(extent.mask)), (dense,)))
                    found = self.call("GatherV2", storage(x), places, axis=axis, mode="clip")
                x = self.shaped(found, with_size(x.shape, axis, dense))
        return x

    def agreed(self, size: Any, other: Any) -> Any:
        """One size for two that must be equal. Two extents are compared at run time."""
        if size is other:
            return size
        if not (isinstance(size, Extent) and isinstance(other, Extent)):
            fixed, rest = (other, size) if isinstance(size, Extent) else (size, other)
            if fixed > rest.bound if isinstance(rest, Extent) else fixed != rest:
                raise Failure(f"the sizes {size} and {other} do not fit together")
            return fixed
        return self.extent(
            self._equal(size.length, other.length), smallest(size.bound, other.bound)
        )

    def _equal(self, length: Value, other: Value) -> Value:
        if length is other:
            return length
        return self.check(length, self.call("NotEqual", length, other), _DIFFERENT_LENGTHS)

    def fitted(self, x: Value, sizes: Sequence[Any]) -> Value:
        """`x` with sizes that were `agreed` on for its last axes. An axis of size 1 stays."""
        shape = tuple(sizes[len(sizes) - len(x.shape) :])
        shape = tuple(own if own == 1 else new for own, new in zip(x.shape, shape, strict=True))
        changed = [axis for axis in extents_in(x.shape) if x.shape[axis] is not shape[axis]]
        if not changed:
            return x
        x = self.packed(x, changed)
        box = [self.stretch(size) for size in shape]
        for axis in changed:
            if not isinstance(shape[axis], Extent):
                # The new size is fixed and has no length to attach the check to, so the check is
                # attached to the slice's start.
                differs = self.call("NotEqual", self.length_of(x.shape[axis]), count(shape[axis]))
                start = self.check(self.scalar(0, INT64), differs, _DIFFERENT_LENGTHS)
                box[axis] = box[axis]._replace(start=start)
        stored = storage(x)
        if any(
            box[at].start.op != "count" or not surely_equal(box[at].bound, stored.shape[at])
            for at in changed
        ):
            stored = self.built(take_slice(stored, box))
        return self.shaped(stored, shape)

    def common_shape(self, shapes: Sequence[Shape]) -> Shape:
        """The shape that these broadcast to, if no extent is repeated even at a length of 1."""
        if not any(map(extents_in, shapes)):
            return common_shape(list(shapes))
        result: list[Any] = [1] * max(map(len, shapes))
        for shape in shapes:
            for at, size in enumerate(shape, len(result) - len(shape)):
                if size != 1:
                    result[at] = size if result[at] == 1 else self.agreed(result[at], size)
        return tuple(result)

    def broadcast_shape(self, shapes: Sequence[Shape]) -> Shape:
        """As `common_shape`, but an extent of length 1 is repeated where `may_stretch` allows."""
        rank = max(map(len, shapes), default=0)
        result: list[Any] = []
        for sizes in zip(*(padded(shape, rank) for shape in shapes), strict=True):
            size, *others = [x for x in sizes if x != 1] or [1]
            for other in others:
                size = self._broadcast_size(size, other)
            result.append(size)
        return tuple(result)

    def _broadcast_size(self, size: Any, other: Any) -> Any:
        if not (self.may_stretch(size, other) or self.may_stretch(other, size)):
            return self.agreed(size, other)
        if not (isinstance(size, Extent) and isinstance(other, Extent)):
            return other if isinstance(size, Extent) else size
        is_one = self.call("Equal", size.length, count(1))
        length = self.call("SelectV2", is_one, other.length, size.length)
        length = self.check(length, self._misfits(other, length), _DIFFERENT_LENGTHS)
        return self.extent(length, largest(size.bound, other.bound))

    def checked_target(self, size: Any, target: Any) -> Any:
        """The size after broadcasting `size` to `target`. An extent is checked at run time."""
        if size == 1 or (self.may_stretch(size, target) and not isinstance(target, Extent)):
            return target
        if isinstance(target, Extent) and not isinstance(size, Extent):
            # The lesser of the two is safe for both, even in a run that is about to fail.
            fixed = count(self.agreed(size, target))
            is_wrong = self.call("NotEqual", target.length, fixed)
            length = self.call("Minimum", target.length, fixed)
            return self.extent(self.check(length, is_wrong, _DIFFERENT_LENGTHS), size)
        if not self.may_stretch(size, target):
            return self.agreed(size, target)
        length = self.check(target.length, self._misfits(size, target.length), _DIFFERENT_LENGTHS)
        return self.extent(length, target.bound)

    def may_stretch(self, size: Any, other: Any) -> bool:
        """Whether `size` is an extent that is repeated to match `other` if its length is 1.

        In a loop or a branch only the count of a mask is, so that slices there cost no select.
        """
        if not isinstance(size, Extent) or size.length is self.length_of(other):
            return False
        return not self.is_in_body or size.length.op == "Sum"

    def _misfits(self, size: Extent, length: Value) -> Value:
        tests = [self.call("NotEqual", size.length, x) for x in (length, count(1))]
        return self.call("LogicalAnd", *tests)

    def stretched(self, x: Value, sizes: Sequence[Any]) -> Value:
        """As `fitted`, but an extent of length 1 is repeated where `may_stretch` allows."""
        for axis, extent in extents_in(x.shape).items():
            size = sizes[axis - len(x.shape)]
            if size == 1 or not self.may_stretch(extent, size):
                continue
            x, bound, whole = self.packed(x, [axis]), bound_of(size), [None] * axis
            stored, begin = self.filled(x, 0, [axis]), [0] * (axis + 1)
            first = self.call("StridedSlice", stored, begin=begin, end=[*whole, 1])
            if bound > extent.bound:
                paddings = [
                    (0, (bound - extent.bound) * (at == axis)) for at in range(len(x.shape))
                ]
                stored = self.call("Pad", stored, paddings=paddings)
            elif bound < extent.bound:
                stored = self.call("StridedSlice", stored, begin=begin, end=[*whole, bound])
            is_one = self.call("Equal", extent.length, count(1))
            is_wrong = self._misfits(extent, self.length_of(size))
            is_one = self.check(is_one, is_wrong, _DIFFERENT_LENGTHS)
            stored = self.call("SelectV2", is_one, first, stored)
            x = self.shaped(stored, with_size(x.shape, axis, self.dense(size)))
        return self.fitted(x, sizes)

    def checked_whole(self, x: Value, is_wrong: Value, cause: str) -> Value:
        """As `check`, for a scalar `is_wrong` that is tested even if `x` turns out to be empty."""
        for axis, extent in extents_in(x.shape).items():
            length = self.check(extent.length, is_wrong, cause)
            size = self.extent(length, extent.bound)
            return self.shaped(storage(self.packed(x, [axis])), with_size(x.shape, axis, size))
        return self.check(x, is_wrong, cause)

    def check(self, x: Value, is_wrong: Value, cause: str) -> Value:
        if not is_bounded(x):
            return super().check(x, is_wrong, cause)
        is_wrong = self.filled(self.call("BroadcastTo", is_wrong, shape=x.shape), False)
        return self.shaped(super().check(storage(x), is_wrong, cause), x.shape)

    def positions(self, indices: Value, size: Any, may_be_negative: bool = True) -> Value:
        """The indices as checked int64 positions on an axis. Negative ones count from its end."""
        if indices.dtype is UINT64:  # A huge one must not wrap to count from the end.
            indices = self.call("Minimum", indices, self.scalar(INT64.max, UINT64))
        at, length, zero = (
            implicit_cast(indices, INT64),
            self.length_of(size),
            self.scalar(0, INT64),
        )
        if may_be_negative and indices.dtype.kind == "signed":
            at = self.call(
                "SelectV2", self.call("Less", at, zero), self.call("AddV2", at, length), at
            )
        is_outside = self.call(
            "GreaterEqual", implicit_cast(at, UINT64), implicit_cast(length, UINT64)
        )
        return self.check(at, is_outside, OUT_OF_RANGE.cause)
