"""Running sums, products and extremes along an axis."""

from compiler.dtypes import BOOL, NUMBER, REAL, UINT8
from compiler.ir.hlo import movement
from compiler.ir.hlo.ordering import scan
from compiler.ir.hlo.tensor import Combiner, cast, identity
from compiler.ir.value import Value
from compiler.ops.attributes import Axis, Flag, resolve_axis
from compiler.ops.table import op


def _scan(x: Value, combiner: Combiner, axis: int, exclusive: bool, reverse: bool) -> Value:
    at, terms = resolve_axis(axis, len(x.shape)), cast(x, UINT8) if x.dtype in BOOL else x
    if x.size == 0:
        return x
    terms = movement.reverse(terms, [at] * reverse)
    if exclusive:
        paddings = [(1, -1) if i == at else (0, 0) for i in range(len(x.shape))]
        terms = movement.pad(terms, paddings, identity(combiner, terms.dtype))
    return movement.reverse(cast(scan(terms, combiner, at), x.dtype), [at] * reverse)


@op("Cumsum", NUMBER, aliases=("cumulative_sum",), max_ulps=None, elementwise=False)
def cumsum(x: Value, *, axis: Axis = 0, exclusive: Flag = False, reverse: Flag = False) -> Value:
    """The sum up to each place on the axis; if exclusive, without the element there."""
    return _scan(x, "add", axis, exclusive, reverse)


@op("Cumprod", NUMBER, aliases=("cumulative_prod",), max_ulps=None, elementwise=False)
def cumprod(x: Value, *, axis: Axis = 0, exclusive: Flag = False, reverse: Flag = False) -> Value:
    """The product up to each place on the axis; if exclusive, without the element there."""
    return _scan(x, "mul", axis, exclusive, reverse)


@op("Cummax", BOOL | REAL, elementwise=False)
def cummax(x: Value, *, axis: Axis = 0, exclusive: Flag = False, reverse: Flag = False) -> Value:
    """The largest value up to each place on the axis. NaN propagates."""
    return _scan(x, "max", axis, exclusive, reverse)


@op("Cummin", BOOL | REAL, elementwise=False)
def cummin(x: Value, *, axis: Axis = 0, exclusive: Flag = False, reverse: Flag = False) -> Value:
    """The smallest value up to each place on the axis. NaN propagates."""
    return _scan(x, "min", axis, exclusive, reverse)
