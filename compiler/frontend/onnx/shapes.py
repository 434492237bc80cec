"""Shape arithmetic on lengths that are known only at run time.

An exporter spells `x[mask].reshape(n, -1)` as Shape, Gather, Concat and Reshape. Here such small
tensors are followed element by element, so that Reshape sees a known number for each size that has
one, and the very length of `x[mask]` for the other. The model can then be planned whole, without
running its first part to learn that length.
"""

import functools
import itertools
import math
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from compiler.dtypes import BOOLEAN, INT64, DType
from compiler.frontend.arrays import integers
from compiler.frontend.arrays.indexing import get_item
from compiler.frontend.extents import Extent, bound_of, extents_in
from compiler.frontend.known import elements, is_few, is_within_reach
from compiler.frontend.onnx.planning import REARRANGING, given_tensors, needs_no_run, planned
from compiler.frontend.tensors import cast, reshaped, scalar
from compiler.frontend.tracing import TracingContext, current, op
from compiler.ir.rewrite import walk
from compiler.ir.sizes import Symbolic, surely_at_most
from compiler.ir.value import Value, node
from compiler.ops.table import OPS
from compiler.passes.scalar.evaluate import Elements, as_elements
from compiler.request import Shape

_REDUCTIONS = {"Sum": "AddV2", "Prod": "Mul", "Min": "Minimum", "Max": "Maximum"}
_ARITHMETIC: dict[str, Any] = {
    "AddV2": integers.plus,
    "Sub": integers.minus,
    "Mul": integers.times,
    "Minimum": integers.lesser,
    "Maximum": integers.greater,
}
# Two bounds that multiply into more elements than this are likely to be far from the true sizes.
_MOST_BY_BOUNDS = 1 << 20

# This remembers, for each trace, whether a small tensor depends on a run-time length.
_with_lengths = weakref.WeakKeyDictionary[TracingContext, dict[Value, bool]]()


def constant(numbers: Sequence[Any], dtype: DType, shape: Shape) -> Value:
    """A small tensor, whose elements may be numbers, symbolic sizes or run-time scalars."""
    if len(numbers) == 1:
        return reshaped(_as_scalar(numbers[0], dtype), shape)
    if any(isinstance(x, Symbolic | Value) for x in numbers):
        return reshaped(op("Pack", *[_as_scalar(x, dtype) for x in numbers]), shape)
    return current().builder.constant(numbers, dtype, shape)


def _as_scalar(x: Any, dtype: DType) -> Value:
    return x if isinstance(x, Value) else scalar(x, dtype)


def size_or_length(size: int) -> int | Value:
    """A size as it is, or an extent's run-time length."""
    return size.length if isinstance(size, Extent) else size


def is_shape_like(x: Value) -> bool:
    return (x.dtype.is_integer or x.dtype is BOOLEAN) and is_few(x)


def simplified(x: Value) -> Value:
    """The same small tensor, rebuilt from its known numbers and its run-time scalars."""
    return constant([*_elements_of(x).flat], x.dtype, x.shape)


def integers_of(x: Value, what: str) -> list[integers.Integer]:
    """Each element as a size, or as an int64 scalar if it is known only at run time."""
    may_vary = is_shape_like(x) and current().makes_extents
    if not may_vary or (not _depends_on_lengths(x) and needs_no_run(x)):
        return [*planned(x, what).flat]
    return [cast(y, INT64) if isinstance(y, Value) else y for y in _elements_of(x).flat]


def extents_of(x: Value, what: str) -> list[Any]:
    """Each element as a size, or as an extent if it follows from the lengths of other tensors."""
    if is_shape_like(x) and _depends_on_lengths(x):
        sizes = [as_extent(y) for y in integers_of(x, what)]
        if all(size is not None for size in sizes) and not _is_wasteful(sizes):
            return sizes
    return [*planned(x, what).flat]


def as_extent(x: integers.Integer) -> Any:
    """Leaves a size as it is, and makes a run-time scalar an extent.

    The result is None if the scalar has no bound, or may be negative.
    """
    if not isinstance(x, Value):
        return x
    if not current().makes_extents:
        return None
    builder = current().builder
    least, most = integers.extremes(x)
    is_from_data = any(
        y not in builder.ranges
        and not _followed_operands(y)
        and not is_within_reach(y, given_tensors)
        for y in walk([x], children=_followed_operands)
    )
    return None if is_from_data or not surely_at_most(0, least) else builder.extent(x, most)


def _is_wasteful(sizes: Sequence[Any]) -> bool:
    is_product = len(extents_in(sizes)) > 1 and not current().builder.is_in_body
    return is_product and abs(math.prod(map(bound_of, sizes))) > _MOST_BY_BOUNDS


def _depends_on_lengths(x: Value) -> bool:
    tracing = current()
    if not (ranges := tracing.builder.ranges):
        return False
    found = _with_lengths.setdefault(tracing, {})
    for y in walk([x], found, _followed_operands):
        found[y] = y in ranges or any(found[operand] for operand in _followed_operands(y))
    return found[x] or x in ranges


def _followed_operands(x: Value) -> Sequence[Value]:
    """The operands that the elements of `x` can be followed back to. A length has none."""
    is_followed = x.op in ("implicit_cast", "located", *_REDUCTIONS) or x.op in REARRANGING
    is_followed |= x.op in OPS and OPS[x.op].elementwise
    if x.op in _REDUCTIONS:  # Only a reduction of a whole shape to one number is followed.
        is_followed = is_few(x.args[0]) and x.size == 1 <= x.args[0].size <= current().limits.rank
    is_followed &= x not in current().builder.ranges and all(map(is_shape_like, x.args))
    return x.args if is_followed else ()


def _elements_of(root: Value) -> Elements:
    """A small tensor's elements, as numbers where they are known and otherwise as scalars."""
    if not _depends_on_lengths(root) and is_within_reach(root, given_tensors):
        return planned(root, "")
    found: dict[Value, Elements] = {}
    for x in walk([root], children=_followed_operands):
        operands = [found[y] for y in _followed_operands(x)]
        if any(isinstance(item, Value) for y in operands for item in y.flat):
            found[x] = _applied_to_elements(x, operands)
        elif x not in current().builder.ranges and is_within_reach(x, given_tensors):
            found[x] = planned(x, "")
        elif operands:
            found[x] = _applied_to_elements(x, operands)
        else:
            found[x] = _as_scalars(x)
    return found[root]


def _as_scalars(x: Value) -> Elements:
    return as_elements([get_item(x, at) for at in np.ndindex(x.shape)], x.shape)


def _applied_to_elements(x: Value, operands: list[Elements]) -> Elements:
    if x.op == "located":
        return operands[0]
    if x.op in REARRANGING:
        return _rearranged(x, operands)
    if x.op in _REDUCTIONS:
        combine = functools.partial(_applied, _REDUCTIONS[x.op], x.dtype)
        return as_elements([functools.reduce(combine, operands[0].flat)], x.shape)
    places = zip(*(np.broadcast_to(y, x.shape).flat for y in operands), strict=True)
    return as_elements([_element(x, items) for items in places], x.shape)


def _rearranged(x: Value, operands: list[Elements]) -> Elements:
    """Evaluates the op on the elements' serial numbers, which shows where each element goes."""
    indices = operands[1] if x.op == "GatherV2" else None
    if indices is not None and any(isinstance(item, Value) for item in indices.flat):
        return _as_scalars(x)
    builder, numbers = current().builder, itertools.count()
    stand_ins = [builder.input(-1 - at, INT64, y.shape) for at, y in enumerate(operands)]
    given = {y: as_elements(list(itertools.islice(numbers, y.size)), y.shape) for y in stand_ins}
    if indices is not None:
        given[stand_ins[1]] = indices
    moved = node(x.op, INT64, tuple(stand_ins), x.attr, x.shape)
    items = [item for y in operands for item in y.flat]
    (sources,) = elements([moved], "a part of a shape", given_tensors, given)
    return as_elements([items[source] for source in sources.flat], x.shape)


def _element(x: Value, items: Sequence[Any]) -> Any:
    """One element of an elementwise op, simplified where its operands' ranges decide it."""
    name = "Cast" if x.op == "implicit_cast" else x.op
    if name == "SelectV2" and not isinstance(items[0], Value):
        return items[1] if items[0] else items[2]
    if name == "Cast" and isinstance(item := items[0], Value):
        wide = item.args[0] if item.op == "Cast" else item
        if wide.dtype is x.dtype is INT64 and _fits(wide, item.dtype):
            return wide
    if name in ("Equal", "NotEqual") and x.args[0].dtype is INT64:
        first, second = items
        if integers.extremes(first)[1] < integers.extremes(second)[0] or (
            integers.extremes(second)[1] < integers.extremes(first)[0]
        ):
            return name == "NotEqual"
    if name in _ARITHMETIC and x.dtype is INT64:
        return _applied(name, x.dtype, *items)
    scalars = [_as_scalar(item, y.dtype) for item, y in zip(items, x.args, strict=True)]
    if name == "Cast":
        return _number_if_known(cast(scalars[0], x.dtype))
    return _number_if_known(op(name, *scalars, **dict(x.attr)))


def _fits(x: Value, dtype: DType) -> bool:
    least, most = integers.extremes(x)
    return dtype.is_integer and dtype.min <= least and most <= dtype.max


def _applied(name: str, dtype: DType, *items: Any) -> Any:
    if dtype is INT64 and any(isinstance(item, Value) for item in items):
        return _ARITHMETIC[name](*items)
    return _number_if_known(op(name, *(_as_scalar(item, dtype) for item in items)))


def _number_if_known(x: Value) -> Any:
    is_known = not _depends_on_lengths(x) and is_within_reach(x, given_tensors)
    return planned(x, "").item() if is_known else x
