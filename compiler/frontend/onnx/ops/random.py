"""Ops that draw random numbers.

Each draw is a stream of Philox, whose seed is two numbers. The first is the node's `seed`, or else
the request's. The second tells this draw from all others: it comes from the node's number and the
trips of the loops around it.
"""

import contextlib
import math
import struct
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any

from compiler.dtypes import BOOLEAN, FLOAT32, FLOAT64, UINT64, DType
from compiler.errors import ProgramError
from compiler.frontend.arrays.indexing import slice_axis
from compiler.frontend.builder import implicit_cast
from compiler.frontend.known import if_known
from compiler.frontend.onnx.graph import dtype_of, element_type_of
from compiler.frontend.onnx.ops.common import add, div, known_number, less, mul, sub
from compiler.frontend.onnx.ops.table import onnx_op
from compiler.frontend.tensors import cast, full, iota, reshaped, scalar, select
from compiler.frontend.tracing import current, op
from compiler.ir.value import Value

# The golden ratio's fraction is odd and has no pattern in its bits, so it mixes them well.
_SPREAD = 0x9E3779B97F4A7C15

_trips: ContextVar[tuple[Value, ...]] = ContextVar("trips", default=())


@contextlib.contextmanager
def on_trip(trip: Value) -> Iterator[None]:
    """Wraps the tracing of a loop's body, so that each trip draws numbers of its own."""
    token = _trips.set((*_trips.get(), trip))
    try:
        yield
    finally:
        _trips.reset(token)


def _drawn(
    name: str,
    shape: Sequence[int],
    dtype: DType,
    *,
    draw: int,
    seed: float | None = None,
    seed_input: int = 0,
) -> Value:
    """The importer adds the attributes `draw`, a number for each node, and `seed_input`."""
    if seed is None:
        key = current().builder.input(seed_input, UINT64, ())
    else:
        key = scalar(struct.unpack("Q", struct.pack("d", seed))[0], UINT64)
    stream = current().builder.size(draw, UINT64)
    for trip in _trips.get():
        stream = mul(add(mul(stream, _SPREAD), add(cast(trip, UINT64), 1)), _SPREAD)
    return op(f"StatelessRandom{name}", op("Pack", key, stream), shape=shape, to=dtype)


@onnx_op("RandomNormal")
def normal(*, shape: Sequence[int], dtype: int, mean: float, scale: float, **attrs: Any) -> Value:
    return add(mul(_drawn("Normal", shape, dtype_of(dtype), **attrs), scale), mean)


@onnx_op("RandomUniform")
def uniform(*, shape: Sequence[int], dtype: int, low: float, high: float, **attrs: Any) -> Value:
    return add(mul(_drawn("Uniform", shape, dtype_of(dtype), **attrs), high - low), low)


@onnx_op("RandomNormalLike")
def normal_like(x: Value, *, dtype: int = 0, **attrs: Any) -> Value:
    return normal(shape=x.shape, dtype=dtype or element_type_of(x.dtype), **attrs)


@onnx_op("RandomUniformLike")
def uniform_like(x: Value, *, dtype: int = 0, **attrs: Any) -> Value:
    return uniform(shape=x.shape, dtype=dtype or element_type_of(x.dtype), **attrs)


@onnx_op("Bernoulli")
def bernoulli(chances: Value, *, dtype: int = 0, **attrs: Any) -> Value:
    wide = chances.dtype.carrier
    is_one = less(_drawn("Uniform", chances.shape, wide, **attrs), implicit_cast(chances, wide))
    return cast(is_one, dtype_of(dtype) if dtype else chances.dtype)


@onnx_op("Multinomial")
def multinomial(logits: Value, *, dtype: int, sample_size: int, **attrs: Any) -> Value:
    """Row r's cumulative chances are offset by r, so one sorted vector serves all the rows."""
    rows, classes = logits.shape
    if classes == 0:
        raise ProgramError("it has no classes to draw from")
    wide = cast(logits, FLOAT64)
    # As in ONNX Runtime, a class whose logit is not finite is never drawn.
    chances = op("Softmax", select(op("IsFinite", wide), wide, -math.inf), axis=1)
    running = op("Cumsum", chances, axis=1)
    running = div(running, slice_axis(running, 1, -1, None))
    row = reshaped(iota(rows), (rows, 1))
    table = add(select(op("IsNan", running), 1, running), cast(row, FLOAT64))
    points = add(_drawn("Uniform", (rows, sample_size), FLOAT64, **attrs), cast(row, FLOAT64))
    found = op("SearchSorted", reshaped(table, (table.size,)), points, side="right")
    return cast(op("Minimum", sub(found, mul(row, classes)), classes - 1), dtype_of(dtype))


@onnx_op("Dropout")
def dropout(
    x: Value,
    ratio: Value | float | None = None,
    training: Value | None = None,
    *,
    version: int,
    **attrs: Any,
) -> tuple[Value, Value]:
    if not isinstance(ratio, Value):
        ratio = scalar(0.5 if ratio is None else ratio, FLOAT32)
    if training is None or if_known(ratio) == 0 or not known_number(training, "training_mode"):
        return x, full(True, BOOLEAN if version >= 10 else x.dtype, x.shape)
    ratio = cast(reshaped(ratio, ()), FLOAT32)
    is_valid = op("LogicalAnd", op("LessEqual", 0, ratio), less(ratio, 1))
    cause = "the ratio must be from 0 up to, and not including, 1"
    ratio = current().builder.check(ratio, op("LogicalNot", is_valid), cause)
    is_kept = op("GreaterEqual", _drawn("Uniform", x.shape, FLOAT32, **attrs), ratio)
    return select(is_kept, div(x, sub(1, implicit_cast(ratio, x.dtype))), 0), is_kept
