"""The distinct elements of a vector, or the distinct rows of an array, found by sorting."""

import math

from compiler.caching import cached_property
from compiler.dtypes import INT64
from compiler.frontend.arrays.indexing import get_item, set_item, slice_axis
from compiler.frontend.arrays.masks import flat_nonzero, masked
from compiler.frontend.builder import implicit_cast
from compiler.frontend.tensors import full, iota, reshaped
from compiler.frontend.tracing import current, op
from compiler.ir.value import Value


class Distinct:
    """The distinct items along the first axis, in rising order, each part computed on demand."""

    def __init__(self, x: Value, equal_nan: bool = True) -> None:
        self._x, self._equal_nan = current().builder.packed(x), equal_nan
        self._positions = iota(self._x.shape[0])

    @property
    def values(self) -> Value:
        return masked(self._sorted, 0, self._is_first)

    @property
    def first_positions(self) -> Value:
        return masked(self._order, 0, self._is_first)

    @property
    def inverse(self) -> Value:
        """For each element, its place among the distinct ones."""
        ranks = op("Sub", op("Cumsum", implicit_cast(self._is_first, INT64), axis=0), 1)
        return set_item(full(0, INT64, ranks.shape), self._order, ranks)

    @property
    def counts(self) -> Value:
        builder = current().builder
        starts = builder.packed(flat_nonzero(self._is_first))
        if starts.size == 0:
            return starts
        following = op("AddV2", iota(starts.shape[0]), 1)
        is_last = op("Equal", following, builder.length_of(starts.shape[0]))
        ends = op("GatherV2", starts, following, axis=0, mode="clip")
        return op("Sub", op("SelectV2", is_last, builder.length_of(self._x.shape[0]), ends), starts)

    @cached_property
    def _order(self) -> Value:
        """The positions that sort the rows: a stable sort by each column in turn, from the last."""
        order, rows = self._positions, self._as_rows(self._x)
        current().spend(100 * int(rows.shape[1]))
        for column in reversed(range(rows.shape[1])):
            for key in reversed(_parts(get_item(rows, (slice(None), column)))):
                if order is self._positions:
                    order = op("ArgSort", key, axis=0)
                else:
                    order = get_item(order, op("ArgSort", get_item(key, order), axis=0))
        return order

    @cached_property
    def _sorted(self) -> Value:
        if len(self._x.shape) == 1 and self._x.dtype.kind != "complex":
            return op("Sort", self._x, axis=0)
        return get_item(self._x, self._order) if self._x.shape[0] != 0 else self._x

    @cached_property
    def _is_first(self) -> Value:
        x, is_start = self._sorted, op("Equal", self._positions, 0)
        if x.shape[0] in (0, 1):
            return is_start
        before = op("ConcatV2", slice_axis(x, 0, None, 1), slice_axis(x, 0, None, -1), axis=0)
        before = current().builder.fitted(before, x.shape)
        differs = op("NotEqual", x, before)
        if self._equal_nan and len(x.shape) == 1 and x.dtype.kind in ("float", "complex"):
            differs = op("LogicalAnd", differs, op("Equal", before, before))
        if len(x.shape) > 1:
            differs = op("Any", self._as_rows(differs), axis=1)
        return op("LogicalOr", is_start, differs)

    @staticmethod
    def _as_rows(x: Value) -> Value:
        return reshaped(x, (x.shape[0], math.prod(x.shape[1:])))


def _parts(x: Value) -> list[Value]:
    """The sort keys of a number, most significant first. A complex one with a NaN comes last."""
    if x.dtype.kind != "complex":
        return [x]
    return [op("NotEqual", x, x), op("Real", x), op("Imag", x)]
