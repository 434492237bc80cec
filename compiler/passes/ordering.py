"""Scans, sorts and scatters become the launches that a target makes of them.

Each depends on the order of its elements, so a long one takes several launches to run in parallel:

    scan(x)          ->    the total of each range, a scan of those, and a scan of each range
    sort(x)          ->    a sort of each run, and then merges that each double the runs' length
    compact(x, m)    ->    a count of each range, and appends from there; or a binary search
    scatter(...)     ->    the updates in order; or sorted by row, so that each row finds its own
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from compiler.dtypes import INT32, INT64, DType
from compiler.ir.hlo.movement import Span, gather, iota, pad, stored, take_span
from compiler.ir.hlo.ordering import (
    Scatter,
    Scheduled,
    partition_point,
    range_length,
    scan,
    sorting_order,
    take,
)
from compiler.ir.hlo.tensor import Combiner, before_reshape, cast, count, identity, reduce, reshape
from compiler.ir.kinds import ORDERINGS, is_elementwise
from compiler.ir.machine import convert, from_parts, parts_of, select
from compiler.ir.rewrite import rewrite, walk
from compiler.ir.sizes import Symbolic, ceil_div, largest, smallest
from compiler.ir.value import Value, broadcast, const, node
from compiler.math.scaling import times_power_of_two
from compiler.passes.scalar.cost import work_per_term
from compiler.passes.scalar.rescale import scaled_reductions
from compiler.passes.split import Partial, SplitRule

# A sort's run and a scatter's updates cannot be cut into smaller tasks to suit costly elements.
# So past these many instructions, the work around them goes in kernels of its own.
_MOST_WORK_IN_A_SORT, _MOST_WORK_IN_A_SCATTER = 2048, 128
# One task may have to apply all of a launch's updates, to a register's worth of their columns.
_MOST_UPDATES, _COLUMNS_TOGETHER = 1 << 23, 16
_MOST_IN_ONE_RANGE, _COMPACTED_RANGE = 1 << 20, 1 << 15


class OrderingRules(NamedTuple):
    """What a target's schedules ask of this pass."""

    scan_splits: SplitRule
    # The bytes of keys that one launch can sort, which are a power of two.
    run_bytes: int
    # Whether a task can go through all of a scatter's updates. Otherwise they are sorted by row.
    scatters_in_order: bool


def lower_ordering(outputs: Sequence[Value], rules: OrderingRules) -> Sequence[Value]:
    if all(value.op not in ORDERINGS and value.op != "compact" for value in walk(outputs)):
        return outputs
    if rules.scatters_in_order:
        outputs = _counted_by_ranges(outputs)
    work = work_per_term(outputs)

    def rule(value: Value) -> Value | None:
        if value.op == "compact":
            mask, x = value.args
            if not rules.scatters_in_order:
                return _compact_by_searching(mask, x)
            return _compact_in_ranges(mask, x, work(x.size) > _MOST_WORK_IN_A_SCATTER)
        if value.op not in ORDERINGS or isinstance(value.attr, Scheduled):
            return None
        cost = work(value.args[-1].size)
        if value.op == "scan":
            return _scan(value, lambda *sizes: rules.scan_splits(*sizes, cost))  # type: ignore[call-arg]
        if value.op == "sort":
            return _sort(value.args[0], rules.run_bytes, cost > _MOST_WORK_IN_A_SORT)
        if rules.scatters_in_order:
            return _scatter_in_order(value, cost > _MOST_WORK_IN_A_SCATTER)
        return reshape(_scatter_by_sorting(value), value.shape)

    return rewrite(outputs, rule)


def _scan(scan: Value, splits_for: Callable[[int, int, bool], int]) -> Value:
    """A scan's launches. A float product keeps its exponent apart, as a range's may overflow."""
    (x,), (combiner, axis) = scan.args, scan.attr
    if combiner != "mul" or x.dtype.is_integer:
        return _running({combiner: x.dtype}, (x,), axis, splits_for)[0]
    results = scaled_reductions("mul", x)
    exponents = const(0, results["mul.scale"], x.shape)
    scaled, scale = _running(results, (x, exponents), axis, splits_for)
    return from_parts([times_power_of_two(part, scale) for part in parts_of(scaled)])


def _running(
    results: dict[Combiner, DType],
    terms: tuple[Value, ...],
    axis: int,
    splits_for: Callable[[int, int, bool], int],
) -> tuple[Value, ...]:
    """The running results. A long scan starts each range from a scan of the ranges' totals."""
    shape, length = terms[0].shape, terms[0].shape[axis]
    starts = [_start(name, dtype) for name, dtype in results.items()]
    splits = splits_for(terms[0].size // length, length, math.prod(shape[axis + 1 :]) == 1)
    if splits > 1:
        splits = ceil_div(length, range_length(length, splits))  # No range is empty.
    if splits > 1:
        chunk = range_length(length, splits)
        totals = _totals(results, terms, axis, splits - 1, chunk)
        paddings = [(int(at == axis), 0) for at in range(len(shape))]
        before = tuple(pad(x, paddings, first) for x, first in zip(totals, starts, strict=True))
        positions = iota(shape, axis)
        ranges = positions / count(chunk, positions.dtype)
        places = [ranges if at == axis else at for at in range(len(shape))]
        starts = [gather(x, places, shape) for x in _running(results, before, axis, splits_for)]
    else:
        splits = 1
    operands = (*(broadcast(x, shape) for x in starts), *terms)
    return tuple(
        node("scan", dtype, operands, Scheduled(name, axis, splits), shape)
        for name, dtype in results.items()
    )


def _start(name: Combiner, dtype: DType) -> Value:
    """The value that a scan starts from. A float sum starts from -0, which changes no float."""
    if name == "add" and not dtype.is_integer:
        return const(complex(-0.0, -0.0) if dtype.kind == "complex" else -0.0, dtype)
    return const(name == "mul.scaled", dtype) if "." in name else identity(name, dtype)


def _totals(
    results: dict[Combiner, DType], terms: tuple[Value, ...], axis: int, ranges: int, chunk: int
) -> list[Value]:
    """The totals of the first `ranges` ranges, each of which has `chunk` terms."""
    outer, inner = terms[0].shape[:axis], terms[0].shape[axis + 1 :]
    taken = scaled_reductions("add", terms[0]) if "add" in results else results
    whole = [take_span(x, axis, Span(0, ranges * chunk)) for x in terms]
    terms = tuple(reshape(x, (*outer, ranges, chunk, *inner)) for x in whole)
    totals = [
        node("partial", dtype, terms, Partial(name, (axis + 1,), 1), (*outer, ranges, *inner))
        for name, dtype in taken.items()
    ]
    if "add.scale" in taken:
        return [from_parts([x * scale for x, scale in zip(*map(parts_of, totals), strict=True)])]
    return totals


def _sort(keys: Value, run_bytes: int, stands_alone: bool) -> Value:
    """A merge sort: one launch sorts runs, and each of the others doubles their length."""
    dtype, shape, last = keys.dtype, keys.shape, len(keys.shape) - 1
    run = run_bytes // dtype.itemsize
    operands = (stored(keys) if stands_alone else keys,)
    runs = node("sort", dtype, operands, Scheduled(None, last), shape)
    while shape[last] > run:
        runs = node("merge", dtype, (count(run), runs), Scheduled(None, last, whole=2), shape)
        run *= 2
    return stored(runs) if stands_alone else runs


def _scatter_in_order(scatter: Value, stands_alone: bool) -> Value:
    tensor, positions, updates = scatter.args
    (rows, columns), length = tensor.shape, positions.size
    # Each launch copies the tensor, so it takes at least as many updates as that has rows.
    most = largest(rows, _MOST_UPDATES // smallest(columns, _COLUMNS_TOGETHER))
    if isinstance(length, Symbolic) and length.named:
        # A few counts of launches must serve every length, so that an export has few plans.
        launches = next((n for n in (64, 8) if length > n * most), 1)
        most = ceil_div(length, launches)
    else:
        launches = int(ceil_div(length, most)) if length > most else 1
    for number in range(launches):
        start = number * most
        span = Span(start, most if number < launches - 1 else length - start)
        places, own = positions, updates
        if launches > 1:
            places = _computed_for(positions, span)
            own = _computed_for(updates, span) if columns == 1 else take_span(updates, 0, span)
        if stands_alone:
            places, own = stored(places), own if _only_element(own) is not None else stored(own)
        own = reshape(own, (span.length, columns))
        places = broadcast(reshape(places, (span.length, 1)), own.shape)
        element = _only_element(tensor)
        attr = Scheduled(scatter.attr._replace(is_filled=element is not None), 0, whole=2)
        operands = (
            before_reshape(tensor) if element is None else element,
            count(rows),
            places,
            own,
        )
        tensor = node("scatter", scatter.dtype, operands, attr, scatter.shape)
    return tensor


def _computed_for(x: Value, span: Span) -> Value:
    """A span of the flat elements, computed from only that span of its elementwise operands.

    If each launch took its span of the one value `x`, fusion would store all of `x`.
    """

    def follows(value: Value) -> Sequence[Value]:
        if value.op == "gather" and not any(axis is not None for axis in value.attr):
            return value.args[1:]
        is_passed = is_elementwise(value.op) and value.op not in ("copy", "pad")
        return value.args if is_passed or value.op == "reshape" else ()

    new, shape = dict[Value, Value](), (span.length,)
    for value in walk([x], children=follows):
        if own := follows(value):
            args = (*value.args[: -len(own)], *(new[y] for y in own))
            if value.op == "reshape":
                new[value] = args[0]
            else:
                new[value] = node(value.op, value.dtype, args, value.attr, shape)
        elif (element := _only_element(value)) is not None:
            new[value] = broadcast(reshape(element, ()), shape)
        else:
            new[value] = take_span(reshape(value, (x.size,)), 0, span)
    return new[x]


def _range_counts(mask: Value) -> Value:
    """How many elements are true in each range of a long mask, except the last."""
    ranges = (mask.size - 1) // _COMPACTED_RANGE
    (totals,) = _totals({"add": INT32}, (convert(mask, INT32),), 0, ranges, _COMPACTED_RANGE)
    return convert(totals, INT64)


def _counted_by_ranges(outputs: Sequence[Value]) -> Sequence[Value]:
    """Takes the count of a long compacted mask from its ranges' counts, which saves a pass."""
    order, counts = walk(outputs), {}
    masks = {x.args[0] for x in order if x.op == "compact" and x.size > _MOST_IN_ONE_RANGE}
    for value in order:
        match value:
            case Value("reduce", (Value("cast", (mask,)),)) if mask in masks:
                if (value.dtype, value.attr.combiner) == (INT64, "add"):
                    totals = _range_counts(mask)
                    counted = totals.size * _COMPACTED_RANGE
                    rest = take_span(mask, 0, Span(counted, mask.size - counted))
                    sums = [reduce(convert(x, INT64), "add", (0,)) for x in (totals, rest)]
                    counts[value] = sums[0] + sums[1]
    return rewrite(outputs, counts.get) if counts else outputs


def _compact_in_ranges(mask: Value, x: Value, stands_alone: bool) -> Value:
    """Each range is counted first, so that a task can append it while others append theirs."""
    length, chunk, starts = x.size, x.size, const(0, INT64)
    if length > _MOST_IN_ONE_RANGE:
        chunk = _COMPACTED_RANGE
        # One more entry, past the end, says where the last range must stop.
        counts = pad(pad(_range_counts(mask), [(1, 0)], starts), [(0, 1)], count(length))
        starts = scan(counts, "add", 0)
    if stands_alone:
        mask, x = stored(mask), stored(x)
    attr = Scheduled(Scatter("append", is_filled=not starts.shape), 0, whole=2)
    operands = (starts, count(chunk), *(reshape(y, (length, 1)) for y in (mask, x)))
    return node("scatter", x.dtype, operands, attr, x.shape)


def _compact_by_searching(mask: Value, x: Value) -> Value:
    """Each element of the result finds its source among the mask's running counts."""
    ranks = iota(mask.shape, 0)
    totals = scan(convert(mask, ranks.dtype), "add", 0)
    return gather(x, [partition_point(totals, mask.shape, lambda total: total <= ranks)], x.shape)


def _only_element(x: Value) -> Value | None:
    """The scalar that fills a tensor, if it is plain that one does."""
    while x.op in ("reshape", "broadcast"):
        x = x.args[0]
    if x.op == "const":
        return node("const", x.dtype, (), x.attr)
    return x if x.size == 1 else None


def _scatter_by_sorting(scatter: Value) -> Value:
    """Once the updates are sorted by row, each element can find its own and apply them."""
    tensor, positions, updates = scatter.args
    (rows, columns), shape, positions = tensor.shape, tensor.shape, stored(positions)
    order = stored(sorting_order(positions))
    numbers = iota((rows + 1,), 0, positions.dtype)
    bounds = partition_point(stored(take(positions, order)), (rows + 1,), lambda x: x < numbers)
    first, end = (reshape(take_span(stored(bounds), 0, Span(at, rows)), (rows, 1)) for at in (0, 1))
    if scatter.attr.update == "replace":
        latest = gather(updates, [gather(order, [end - 1], (rows, 1)), 1], shape)
        wide = scatter.dtype.carrier
        return cast(select(first < end, cast(latest, wide), cast(tensor, wide)), scatter.dtype)
    terms = gather(updates, [reshape(order, (order.size, 1)), 1], updates.shape)
    first, end = (convert(x, INT64) * count(columns) + iota(shape, 1, INT64) for x in (first, end))
    attr = Scheduled(Scatter(scatter.attr.update), None, whole=2)
    return node("fold", scatter.dtype, (terms, count(columns), first, end, tensor), attr, shape)
