"""Views and gathers, restated as the StableHLO ops that move elements."""

import functools
import operator
from collections.abc import Sequence

from compiler.dtypes import INT64
from compiler.ir.hlo.movement import iota
from compiler.ir.hlo.slices import box_of, expansion
from compiler.ir.hlo.tensor import reshape
from compiler.ir.machine import convert, maximum, minimum
from compiler.ir.value import Value, broadcast, const, node
from compiler.request import Shape


def restated_view(view: Value) -> Value:
    """A view as a reverse, a pad, a slice and a transpose, or as a gather if those cannot do it."""
    (x,), coordinates, shape = view.args, view.attr.coordinates, view.shape
    followed = [axis for at in coordinates for axis, _ in at.steps]
    if any(len(at.steps) > 1 for at in coordinates) or len(set(followed)) < len(followed):
        positions = [
            sum(
                (iota(shape, axis, INT64) * step for axis, step in at.steps), const(at.start, INT64)
            )
            for at in coordinates
        ]
        return _flat_gather(x, positions, shape)
    starts, steps, lengths, backwards = [], [], [], []
    for axis, at in enumerate(coordinates):
        length, step = (shape[at.steps[0][0]], at.steps[0][1]) if at.steps else (1, 1)
        backwards += [axis] * (step < 0)
        starts.append(at.start if step > 0 else x.shape[axis] - 1 - at.start)
        steps.append(abs(step))
        lengths.append(length)
    if backwards:
        x = _op("reverse", (x,), x.shape, dimensions=backwards)
    x = _sliced(x, starts, steps, tuple(lengths))
    x = reshape(x, tuple(shape[axis] for axis in followed))
    if len(followed) < len(shape):
        return _op("broadcast_in_dim", (x,), shape, broadcast_dimensions=followed)
    if followed == sorted(followed):
        return x
    return _op("transpose", (x,), shape, permutation=list(map(followed.index, range(len(shape)))))


def _sliced(x: Value, starts: list[int], steps: list[int], shape: Shape) -> Value:
    stops = [a + (n - 1) * step + 1 for a, n, step in zip(starts, shape, steps, strict=True)]
    low = [max(0, -start) for start in starts]
    high = [max(0, stop - size) for stop, size in zip(stops, x.shape, strict=True)]
    if any(low) or any(high):
        wider = tuple(map(sum, zip(x.shape, low, high, strict=True)))
        edges = {"edge_padding_low": low, "edge_padding_high": high}
        x = _op("pad", (x, const(0, x.dtype)), wider, interior_padding=[0] * len(low), **edges)
    if x.shape == shape:
        return x
    starts, stops = (list(map(operator.add, bounds, low)) for bounds in (starts, stops))
    return _op("slice", (x,), shape, start_indices=starts, limit_indices=stops, strides=steps)


def restated_slice(value: Value) -> Value | None:
    """A box that only moves is a dynamic slice. One whose size changes too needs gathers."""
    if value.op not in ("slice", "update_slice"):
        return expansion(value)
    box, x = box_of(value), value.args[0]
    if not all(
        at.is_full and at.step == 1 and at.bound <= n for at, n in zip(box, x.shape, strict=True)
    ):
        return expansion(value)
    starts = [at.start for at in box]
    if value.op == "slice":
        return _op("dynamic_slice", (x, *starts), value.shape, slice_sizes=value.shape)
    return _op("dynamic_update_slice", (x, value.args[1], *starts), x.shape)


def restated_gather(gather: Value) -> Value:
    x, *tensors = gather.args
    remaining, shape = iter(tensors), gather.shape
    positions = [next(remaining) if at is None else iota(shape, at, INT64) for at in gather.attr]
    return _flat_gather(x, positions, shape)


def _flat_gather(x: Value, positions: Sequence[Value], shape: Shape) -> Value:
    def step(flat: Value, axis: int) -> Value:
        position = convert(positions[axis], INT64)
        return flat * x.shape[axis] + minimum(maximum(position, 0), x.shape[axis] - 1)

    flat = broadcast(functools.reduce(step, range(len(x.shape)), const(0, INT64)), shape)
    numbers = f"collapsed_slice_dims = [0], start_index_map = [0], index_vector_dim = {len(shape)}"
    attrs = {"dimension_numbers": f"#stablehlo.gather<{numbers}>"}
    return _op("gather", (reshape(x, (x.size,)), flat), shape, slice_sizes=[1], **attrs)


def _op(name: str, args: tuple[Value, ...], shape: Shape, **attrs: str | Sequence[int]) -> Value:
    frozen = tuple((key, x if isinstance(x, str) else tuple(x)) for key, x in attrs.items())
    return node(f"stablehlo.{name}", args[0].dtype, args, frozen, shape)
