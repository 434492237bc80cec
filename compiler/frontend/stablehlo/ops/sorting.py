"""Sorts. A comparator that compares keys becomes ArgSort, and any other a sorting network."""

import itertools
from collections.abc import Sequence

from compiler.dtypes import INT32
from compiler.errors import ProgramError
from compiler.frontend.known import known
from compiler.frontend.stablehlo.module import Type
from compiler.frontend.stablehlo.ops.table import rule
from compiler.frontend.stablehlo.regions import Region, ScalarFunction
from compiler.frontend.stablehlo.tensors import converted, in_total_order, sliced_along
from compiler.frontend.tensors import broadcast_to, positions_on, reshaped, select, select_each
from compiler.frontend.tracing import current, op
from compiler.ir.rewrite import substitute, walk
from compiler.ir.value import Value


@rule("sort")
def sort(*inputs: Value, dimension: int = -1, regions: list[Region]) -> list[Value]:
    """A stable sort. The comparator takes each input's two elements in turn."""
    axis = dimension % len(inputs[0].shape)
    precedes = ScalarFunction.traced(regions[0].run, [x.dtype for x in inputs for _ in "ab"])
    left, right = precedes.parameters[::2], precedes.parameters[1::2]
    if 0 in inputs[0].shape:
        return list(inputs)
    if (keys := _keys(precedes.results[0], left, right)) is None:
        return _network(inputs, precedes, axis)
    if keys == left[:1] == left and left[0].dtype.is_integer:  # Sort would not tie 0 with -0.
        return [op("Sort", inputs[0], axis=axis)]

    def take(x: Value, order: Value) -> Value:
        return op("TakeAlongAxis", x, order, axis=axis, mode="clip")

    last, *others = ScalarFunction(left, keys[::-1])(*inputs)
    order = op("ArgSort", last, axis=axis)
    for key in others:
        order = take(order, op("ArgSort", take(key, order), axis=axis))
    return [take(x, order) for x in inputs]


def _keys(test: Value, left: list[Value], right: list[Value]) -> list[Value] | None:
    """What a lexicographic comparator sorts by, ascending, as functions of its left elements."""
    keys = []
    while True:
        match test:
            case Value(
                "BitwiseOr", (first, Value("BitwiseAnd", (Value("Equal") as tie, rest)))
            ) if set(first.args) == set(tie.args):
                keys.append(_key(first, left, right))
                test = rest
            case _:
                keys.append(_key(test, left, right))
                found = [key for key in keys if key is not None]
                return found if len(found) == len(keys) else None


def _key(test: Value, left: list[Value], right: list[Value]) -> Value | None:
    if test.op not in ("Less", "Greater"):
        return None
    for (key, other), ascending in ((test.args, "Less"), (test.args[::-1], "Greater")):
        is_of_left = set(right).isdisjoint(walk([key]))
        if is_of_left and substitute([key], dict(zip(left, right, strict=True)))[0] is other:
            backwards = "Invert" if key.dtype.is_integer else "Neg"
            return key if test.op == ascending else op(backwards, key)
    return None


def _network(inputs: Sequence[Value], precedes: ScalarFunction, axis: int) -> list[Value]:
    """A bitonic sort whose exchanges all ascend, so that partners past the end can be skipped."""
    shape, builder = inputs[0].shape, current().builder
    size, places = shape[axis], positions_on(shape, axis)
    masks = [
        mask
        for level in range((size - 1).bit_length())
        for mask in ((2 << level) - 1, *(1 << bit for bit in reversed(range(level))))
    ]

    def is_before(first: Sequence[Value], second: Sequence[Value]) -> Value:
        return precedes(*itertools.chain(*zip(first[1:], second[1:], strict=True)))[0]

    def exchange(trip: Value, *own: Value) -> list[Value]:
        table = builder.constant(masks, places.dtype, (len(masks),))
        partners = op("BitwiseXor", places, op("GatherV2", table, trip, mode="clip"))
        line = reshaped(partners, [size])
        other = [op("GatherV2", x, line, axis=axis, mode="clip") for x in own]
        is_lower = op("Less", places, partners)
        low, high = select_each(is_lower, own, other), select_each(is_lower, other, own)
        forward, backward = is_before(low, high), is_before(high, low)
        swaps = select(op("Equal", forward, backward), op("Greater", low[0], high[0]), backward)
        return select_each(op("BitwiseAnd", swaps, op("Less", partners, size)), other, own)

    return list(builder.loop(len(masks), [broadcast_to(places, shape), *inputs], exchange)[1:])


@rule("chlo.top_k", "mhlo.topk", "@mhlo.topk")
def top_k(x: Value, *, k: int, largest: bool = True) -> list[Value]:
    keys = in_total_order(x) if largest else op("Invert", in_total_order(x))
    _, indices = current().builder.call_all("TopKV2", keys, k=k)
    return [op("TakeAlongAxis", x, indices, axis=-1, mode="clip"), converted(indices, INT32)]


@rule("@ApproxTopK")
def approx_top_k(
    x: Value, positions: Value, *_: Value, reduction_dim: int, regions: list[Region], result: Type
) -> list[Value]:
    """It gives the exact answer."""
    if (count := result.shape[reduction_dim]) is None:
        raise ProgramError("k must be a constant")
    whole = sort(x, positions, dimension=reduction_dim, regions=regions)
    return [sliced_along(one, reduction_dim, 0, count) for one in whole]


@rule("@stablehlo.dynamic_top_k")
def dynamic_top_k(x: Value, k: Value) -> list[Value]:
    return top_k(x, k=known(k, "k"))
