"""Functions that make arrays."""

import functools
import math

from compiler.dtypes import FLOAT32, FLOAT64, INT64
from compiler.errors import ProgramError
from compiler.frontend.arrays import conversion
from compiler.frontend.arrays.arguments import (
    AnyOperand,
    Array,
    FixedInt,
    Flag,
    Length,
    Size,
    Sizes,
    Type,
    Word,
    choice,
    known_int,
    known_number,
    size_or_extent,
)
from compiler.frontend.arrays.conversion import astype
from compiler.frontend.arrays.integers import as_scalar, at_run_time, greater, minus
from compiler.frontend.arrays.promotion import result_type
from compiler.frontend.arrays.untyped import Operand, Untyped, highest_kind, shape_of, typed, widest
from compiler.frontend.builder import implicit_cast
from compiler.frontend.counts import as_count
from compiler.frontend.extents import Extent
from compiler.frontend.functions import ufuncs
from compiler.frontend.functions.moving import band, broadcast_arrays, concatenate, stack
from compiler.frontend.functions.python import make_range
from compiler.frontend.functions.table import FUNCTIONS, function
from compiler.frontend.functions.ufuncs import add, divide, multiply, subtract
from compiler.frontend.known import is_within_reach, scalars
from compiler.frontend.tensors import broadcast_to, iota, reshaped
from compiler.frontend.tracing import current, op
from compiler.ir.value import Value, padded


@function("np.array", elementwise=True)
@function("np.asarray np.asanyarray", elementwise=True)
def array(
    object: object, dtype: Type | None = None, *, copy: Flag | None = True, ndmin: FixedInt = 0
) -> Value:
    made = conversion.array(object, dtype)
    if copy is False and not (isinstance(object, Value) and object.dtype is made.dtype):
        raise ProgramError("copy=False cannot be kept to, as a new array is needed: use asarray")
    if ndmin > 0:
        current().need_shapes("ndmin")
    return reshaped(made, padded(made.shape, min(ndmin, current().limits.rank + 1)))


@function("np.ascontiguousarray", elementwise=True)
def ascontiguousarray(
    object: object, dtype: Type | None = None, *, copy: Flag | None = True, ndmin: FixedInt = 0
) -> Value:
    made = array(object, dtype, copy=copy, ndmin=ndmin)
    return reshaped(made, padded(made.shape, 1)) if current().ranked else made


@function("np.full")
def full(shape: Sizes, fill_value: AnyOperand, dtype: Type | None = None) -> Value:
    return broadcast_to(conversion.array(fill_value, dtype), shape)


@function("np.full_like", elementwise=True)
def full_like(
    a: Array, fill_value: AnyOperand, dtype: Type | None = None, *, shape: Sizes | None = None
) -> Value:
    if shape is None and not shape_of(fill_value):
        blank = op("ZerosLike", a)
        # The fill is made by an elementwise op, so that an unranked kernel can have it.
        return op(
            "SelectV2", op("Equal", blank, blank), *[astype(fill_value, dtype or a.dtype)] * 2
        )
    current().need_shapes("a shape")
    return full(a.shape if shape is None else shape, fill_value, dtype or a.dtype)


def _constants(names: str, number: int, like: str) -> None:
    @function(" ".join(f"np.{name}" for name in names.split()))
    def filled(shape: Sizes, dtype: Type | None = None, order: Word = "C") -> Value:
        return broadcast_to(typed(number, dtype or FLOAT64), shape)

    @function(" ".join(f"np.{name}_like" for name in names.split()), elementwise=True)
    def filled_like(a: Array, dtype: Type | None = None, *, shape: Sizes | None = None) -> Value:
        if shape is None:
            return implicit_cast(op(like, a), dtype or a.dtype)
        current().need_shapes("a shape")
        return filled(shape, dtype or a.dtype)


_constants("zeros empty", 0, "ZerosLike")
_constants("ones", 1, "OnesLike")
function("np.ndarray")(FUNCTIONS["np.empty"].define)


@function(".fill", in_place=True)
def fill(a: Array, value: AnyOperand) -> Value:
    return full(a.shape, value, a.dtype)


@function("np.arange")
def arange(
    start: AnyOperand,
    stop: AnyOperand | None = None,
    step: AnyOperand | None = None,
    dtype: Type | None = None,
) -> Value:
    start, stop, step = (0, start, step) if stop is None else (start, stop, step)
    ends = [start, stop, 1 if step is None else step]
    if highest_kind(ends) == "complex":
        raise ProgramError("arange takes real numbers")
    if highest_kind(ends) == "int" and any(at_run_time(x) is not None for x in ends):
        steps = make_range(*ends)
        places = iota(size_or_extent(Untyped.whole(as_scalar(steps.count)), "arange's length"))
        return astype(add(multiply(places, ends[2]), typed(start, INT64)), dtype or INT64)
    if highest_kind(ends) != "float":
        first, limit, delta = (known_int(x, "each of arange's arguments") for x in ends)
        if delta == 0:
            raise ProgramError("arange's step cannot be 0")
        return astype(
            op("Range", start=first, limit=limit, delta=delta, dtype=INT64), dtype or INT64
        )
    if dtype is not None and dtype.kind != "float":
        raise ProgramError(f"arange cannot step through {dtype} by floats: convert it with astype")
    origin = typed(start, FLOAT64)
    # NumPy steps by the distance between its first two elements.
    stride = subtract(add(origin, ends[2]), origin)
    return astype(add(origin, multiply(iota(_steps_in(ends)), stride)), dtype or FLOAT64)


def _steps_in(ends: list[Operand]) -> int:
    """The length of a range of floats.

    If data decides the range, only its length is read, so one plan serves all its values.
    """
    if all(is_within_reach(typed(x, FLOAT64), scalars) for x in ends):
        first, limit, delta = (known_number(x, "each of arange's arguments") for x in ends)
        if delta == 0:
            raise ProgramError("arange's step cannot be 0")
        span: float = (limit - first) / delta  # type: ignore[assignment]
        if not abs(span) < 2**62:
            raise ProgramError("arange would have too many elements")
        return max(0, math.ceil(span))
    steps = op("Ceil", typed(divide(subtract(ends[1], ends[0]), ends[2]), FLOAT64))
    is_wrong = op("LogicalNot", op("Less", op("Abs", steps), 2.0**62))
    steps = current().builder.check(steps, is_wrong, "arange's step is 0, or its length not finite")
    return size_or_extent(implicit_cast(op("Maximum", steps, 0), INT64), "arange's length")


@function("np.linspace")
def linspace(
    start: AnyOperand,
    stop: AnyOperand,
    num: Length = 50,
    endpoint: Flag = True,
    *,
    dtype: Type | None = None,
) -> Value:
    if num < 0:
        raise ProgramError("linspace's num cannot be negative")
    working = result_type([start, stop, 0.0])
    first, last = broadcast_arrays(typed(start, working), typed(stop, working))
    count = reshaped(iota(num), (num, *[1] * len(first.shape)))
    steps = greater(minus(num.length if isinstance(num, Extent) else num, int(endpoint)), 1)
    step = divide(subtract(last, first), Untyped.whole(as_scalar(steps)))
    points = widest(add(multiply(implicit_cast(count, working), step), first))
    if endpoint:
        points = op("SelectV2", op("Equal", count, as_scalar(steps)), last, points)
    if dtype is None:
        return points
    return astype(ufuncs.floor(points) if dtype.is_integer else points, dtype)


@function("np.logspace")
def logspace(
    start: AnyOperand,
    stop: AnyOperand,
    num: Size = 50,
    endpoint: Flag = True,
    base: AnyOperand = 10.0,
    dtype: Type | None = None,
) -> Value:
    if shape_of(base):
        raise ProgramError("logspace's base must be one number")
    return conversion.array(ufuncs.power(base, linspace(start, stop, num, endpoint)), dtype)


@function("np.geomspace")
def geomspace(start: AnyOperand, stop: AnyOperand, num: Size = 50, endpoint: Flag = True) -> Value:
    """The ends are exact, as in NumPy."""
    if highest_kind([start, stop]) == "complex" or shape_of(start) or shape_of(stop):
        raise ProgramError("geomspace takes two real numbers")
    first, last = typed(start, FLOAT64), typed(stop, FLOAT64)
    sign = op("Sign", first)
    ends = [op("Log10", op("RealDiv", x, sign)) for x in (first, last)]
    points = op("Mul", logspace(ends[0], ends[1], num, endpoint), sign)
    if endpoint:
        points = op("SelectV2", op("Equal", iota(num), as_count(num - 1)), last, points)
    return op("SelectV2", op("Equal", iota(num), 0), first, points)


def _range_or_operand(item: object) -> Operand:
    """An item of `r_` or `c_`. A slice is a range, and an imaginary step is a count of points."""
    if isinstance(item, str):
        raise ProgramError("r_ and c_ take no text here: write concatenate(arrays, axis)")
    if not isinstance(item, slice):
        return conversion.as_operand(item)
    start = conversion.as_operand(0 if item.start is None else item.start)
    stop = conversion.as_operand(item.stop)
    if isinstance(item.step, complex):
        return linspace(start, stop, known_int(abs(item.step), "the count of points"))
    return arange(start, stop, None if item.step is None else conversion.as_operand(item.step))


def _joined(items: tuple[object, ...]) -> list[Value]:
    if not items:
        raise ProgramError("r_ and c_ need at least one array or number")
    parts = [*map(_range_or_operand, items)]
    return [typed(x, result_type(parts)) for x in parts]


@function("np.r_", is_indexed=True)
def join_rows(*items: object) -> Value:
    return concatenate([reshaped(x, padded(x.shape, 1)) for x in _joined(items)])


@function("np.c_", is_indexed=True)
def join_columns(*items: object) -> Value:
    parts = [x if len(x.shape) > 1 else reshaped(x, (x.size, 1)) for x in _joined(items)]
    return concatenate(parts, -1)


def _grid(items: tuple[object, ...], sparse: bool) -> tuple[Value, ...]:
    if not items or not all(isinstance(x, slice) for x in items):
        raise ProgramError("mgrid and ogrid take slices, such as [0:4, 0:1:5j]")
    return meshgrid(*_joined(items), sparse=sparse, indexing="ij")


@function("np.mgrid", is_indexed=True)
def dense_grid(*items: object) -> Value:
    lines = _grid(items, sparse=False)
    return lines[0] if len(lines) == 1 else stack(list(lines))


@function("np.ogrid", is_indexed=True)
def open_grid(*items: object) -> Value | tuple[Value, ...]:
    lines = _grid(items, sparse=True)
    return lines[0] if len(lines) == 1 else lines


def _window(name: str, *weights: float) -> None:
    """Adds a window that is a weighted sum of cosines of multiples of an angle from -pi to pi."""

    @function(f"np.{name}")
    def window(M: Size) -> Operand:
        if M < 2:
            return full((max(M, 0),), 1.0)
        angle = linspace(-math.pi, math.pi, M)
        terms = [multiply(op("Cos", op("Mul", angle, at)), x) for at, x in enumerate(weights) if at]
        return functools.reduce(add, [weights[0], *terms])


_window("hanning", 0.5, 0.5)
_window("hamming", 0.54, 0.46)
_window("blackman", 0.42, 0.5, 0.08)


@function("np.eye")
def eye(N: Size, M: Size | None = None, k: Size = 0, dtype: Type | None = None) -> Value:
    return implicit_cast(band("Equal", *_sizes(N, N if M is None else M), k), dtype or FLOAT64)


@function("np.tri")
def tri(N: Size, M: Size | None = None, k: Size = 0, dtype: Type | None = None) -> Value:
    return implicit_cast(band("LessEqual", *_sizes(N, N if M is None else M), k), dtype or FLOAT64)


def _sizes(rows: int, columns: int) -> tuple[int, int]:
    if rows < 0 or columns < 0:
        raise ProgramError("a size cannot be negative")
    return rows, columns


@function("np.identity")
def identity(n: Size, dtype: Type | None = None) -> Value:
    return eye(n, dtype=dtype)


@function("np.meshgrid")
def meshgrid(*xi: Array, sparse: Flag = False, indexing: Word = "xy") -> tuple[Value, ...]:
    axes = list(range(len(xi)))
    if choice(indexing, "meshgrid's indexing", "xy", "ij") == "xy":
        axes[:2] = axes[:2][::-1]
    lines = tuple(
        reshaped(x, tuple(x.size if at == axis else 1 for at in range(len(xi))))
        for x, axis in zip(xi, axes, strict=True)
    )
    return lines if sparse else broadcast_arrays(*lines)


@function("np.indices")
def indices(dimensions: Sizes, dtype: Type = INT64) -> Value:
    if not dimensions or any(size < 0 for size in dimensions):
        raise ProgramError("indices needs a shape with at least one axis, and no negative size")
    return astype(stack(list(meshgrid(*map(iota, dimensions), indexing="ij"))), dtype)


def _random(name: str, primitive: str) -> None:
    @function(name)
    def random(seed: Array, shape: Sizes, dtype: Type = FLOAT32) -> Value:
        return op(primitive, seed, shape=shape, dtype=dtype)


_random("random_uniform", "StatelessRandomUniform")
_random("random_normal", "StatelessRandomNormal")
