"""Sums, extremes and statistics over axes."""

import functools
import math
from typing import Any

from compiler.dtypes import BOOLEAN, INT64, UINT8, DType
from compiler.errors import ProgramError
from compiler.frontend.arrays.arguments import (
    AnyOperand,
    Array,
    Axes,
    Axis,
    Flag,
    Type,
    known_number,
)
from compiler.frontend.arrays.conversion import astype, truth
from compiler.frontend.arrays.exact import exact
from compiler.frontend.arrays.promotion import accumulating, inexact, is_inexact, promoted
from compiler.frontend.arrays.untyped import Operand, size_as_number, typed, widest
from compiler.frontend.builder import implicit_cast
from compiler.frontend.functions import ufuncs
from compiler.frontend.functions.elementwise import isclose
from compiler.frontend.functions.python_math import as_python
from compiler.frontend.functions.table import function
from compiler.frontend.tensors import broadcast_to, reshaped
from compiler.frontend.tracing import current, op
from compiler.ir.value import Value
from compiler.ops.attributes import resolve_axes
from compiler.request import Shape


def _kept(a: Value, where: Value | None, otherwise: Operand) -> Value:
    """`a`, with `otherwise` in place of the elements that `where` leaves out."""
    if where is None:
        return a
    return op("SelectV2", broadcast_to(where, a.shape), a, typed(otherwise, a.dtype))


def _total(name: str, a: Value, axis: Shape | None, dtype: DType | None, keepdims: bool) -> Value:
    if (
        a.op == "Pack"
        and len(a.shape) == 1
        and a.dtype is INT64
        and axis is None
        and dtype is None
        and not keepdims
    ):
        # The items are combined one by one, so that `np.prod(x.shape)` is known when planning.
        return functools.reduce(functools.partial(op, "AddV2" if name == "Sum" else "Mul"), a.args)
    if dtype is BOOLEAN:
        return op("Any" if name == "Sum" else "All", truth(a), axis=axis, keepdims=keepdims)
    return op(
        name, accumulating(a) if dtype is None else astype(a, dtype), axis=axis, keepdims=keepdims
    )


@function("np.sum")
def total(
    a: Array,
    axis: Axes | None = None,
    dtype: Type | None = None,
    *,
    keepdims: Flag = False,
    where: Array | None = None,
) -> Value:
    return _total("Sum", _kept(a, where, 0), axis, dtype, keepdims)


@function("np.prod")
def product(
    a: Array,
    axis: Axes | None = None,
    dtype: Type | None = None,
    *,
    keepdims: Flag = False,
    where: Array | None = None,
) -> Value:
    return _total("Prod", _kept(a, where, 1), axis, dtype, keepdims)


def _count(a: Value, axis: Shape | None, keepdims: bool, where: Value | None) -> Operand:
    if where is None:
        return size_as_number(math.prod(a.shape[at] for at in resolve_axes(axis, len(a.shape))))
    return total(broadcast_to(where, a.shape), axis, keepdims=keepdims)


def _over(x: Value, count: Operand) -> Value:
    return op("RealDiv", x, typed(count, x.dtype))


@function("np.mean")
def mean(
    a: Array,
    axis: Axes | None = None,
    dtype: Type | None = None,
    *,
    keepdims: Flag = False,
    where: Array | None = None,
) -> Value:
    a = inexact(a) if dtype is None else _as_inexact(a, dtype)
    if where is None:
        return op("Mean", a, axis=axis, keepdims=keepdims)
    return _over(total(a, axis, keepdims=keepdims, where=where), _count(a, axis, keepdims, where))


def _as_inexact(a: Value, dtype: DType) -> Value:
    if not is_inexact(dtype):
        raise ProgramError(f"a mean is computed in a float dtype, not in {dtype}")
    return astype(a, dtype)


def squared_magnitude(x: Value) -> Value:
    if x.dtype.kind != "complex":
        return op("Square", x)
    return op("AddV2", op("Square", op("Real", x)), op("Square", op("Imag", x)))


@function("np.var")
def var(
    a: Array,
    axis: Axes | None = None,
    dtype: Type | None = None,
    *,
    ddof: AnyOperand = 0,
    keepdims: Flag = False,
    where: Array | None = None,
    correction: AnyOperand | None = None,
) -> Value:
    a = inexact(a) if dtype is None else _as_inexact(a, dtype)
    squares = squared_magnitude(op("Sub", a, mean(a, axis, keepdims=True, where=where)))
    ddof = ddof if correction is None else correction
    if type(ddof) is int and ddof == 0:
        return mean(squares, axis, keepdims=keepdims, where=where)
    freedom = ufuncs.maximum(ufuncs.subtract(_count(a, axis, keepdims, where), ddof), 0)
    return _over(total(squares, axis, keepdims=keepdims, where=where), freedom)


@function("np.std")
def std(
    a: Array,
    axis: Axes | None = None,
    dtype: Type | None = None,
    *,
    ddof: AnyOperand = 0,
    keepdims: Flag = False,
    where: Array | None = None,
    correction: AnyOperand | None = None,
) -> Value:
    options: dict[str, Any] = {"keepdims": keepdims, "where": where, "correction": correction}
    return op("Sqrt", var(a, axis, dtype, ddof=ddof, **options))


def extreme(name: str, a: Value, axis: Shape | None, keepdims: bool = False) -> Value:
    if a.dtype is BOOLEAN:
        return implicit_cast(extreme(name, implicit_cast(a, UINT8), axis, keepdims), BOOLEAN)
    return op(name, a, axis=axis, keepdims=keepdims)


def largest_or(a: Value, least: int) -> Value:
    """The largest of some integers and `least`, even if there are none."""
    stored = current().builder.filled(a, least)
    return typed(least, a.dtype) if stored.size == 0 else op("Maximum", op("Max", stored), least)


def _extremes(name: str, pairwise: ufuncs.Ufunc, beyond: float) -> None:
    word = name.lower()

    @function(f"np.{word} np.a{word}")
    def plain(
        a: Array,
        axis: Axes | None = None,
        *,
        keepdims: Flag = False,
        initial: AnyOperand | None = None,
        where: Array | None = None,
    ) -> Operand:
        if initial is None:
            if where is not None:
                raise ProgramError(f"{word} with where= needs initial=, for when nothing is kept")
            return extreme(name, a, axis, keepdims)
        start = astype(initial, a.dtype)
        if a.size == 0:
            return broadcast_to(start, total(a, axis, keepdims=keepdims).shape)
        builder, axes = current().builder, resolve_axes(axis, len(a.shape))
        terms = _kept(a, where, start)
        found = extreme(name, builder.filled(terms, start, axes), axis, keepdims)
        return pairwise(builder.shaped(found, total(terms, axis, keepdims=keepdims).shape), start)

    @function(f"np.nan{word}")
    def ignoring_nan(a: Array, axis: Axes | None = None, *, keepdims: Flag = False) -> Value:
        if a.dtype.kind != "float":
            return extreme(name, a, axis, keepdims)
        found = extreme(name, _kept(a, _present(a), beyond), axis, keepdims)
        return op(
            "SelectV2", op("All", op("IsNan", a), axis=axis, keepdims=keepdims), math.nan, found
        )

    @function(f"np.arg{word}")
    def position(a: Array, axis: Axis | None = None, *, keepdims: Flag = False) -> Value:
        a = implicit_cast(a, UINT8) if a.dtype is BOOLEAN else a
        return op(f"Arg{name}", a, axis=axis, keepdims=keepdims)

    @function(f"np.nanarg{word}")
    def position_ignoring_nan(
        a: Array, axis: Axis | None = None, *, keepdims: Flag = False
    ) -> Value:
        if (present := _present(a)) is None:
            return position(a, axis, keepdims=keepdims)
        found = position(_kept(a, present, beyond), axis, keepdims=keepdims)
        return current().builder.check(
            found,
            op("All", op("IsNan", a), axis=axis, keepdims=keepdims),
            f"nanarg{word} was given nothing but NaN",
        )


_extremes("Max", ufuncs.maximum, -math.inf)
_extremes("Min", ufuncs.minimum, math.inf)


@function("np.ptp")
def peak_to_peak(a: Array, axis: Axes | None = None, *, keepdims: Flag = False) -> Operand:
    return ufuncs.subtract(extreme("Max", a, axis, keepdims), extreme("Min", a, axis, keepdims))


@function("np.all")
def every(
    a: Array, axis: Axes | None = None, *, keepdims: Flag = False, where: Array | None = None
) -> Value:
    return op("All", _kept(truth(a), where, True), axis=axis, keepdims=keepdims)


@function("np.any")
def some(
    a: Array, axis: Axes | None = None, *, keepdims: Flag = False, where: Array | None = None
) -> Value:
    return op("Any", _kept(truth(a), where, False), axis=axis, keepdims=keepdims)


@function("np.allclose")
def allclose(
    a: AnyOperand,
    b: AnyOperand,
    rtol: AnyOperand = 1e-5,
    atol: AnyOperand = 1e-8,
    equal_nan: Flag = False,
) -> Operand:
    return as_python(every(widest(isclose(a, b, rtol, atol, equal_nan))))


@function("np.array_equal")
def array_equal(a1: Array, a2: Array) -> Operand:
    if any(x is not y for x, y in zip(a1.shape, a2.shape, strict=False)):
        a1, a2 = exact((a1, a2))
    return a1.shape == a2.shape and as_python(every(widest(ufuncs.equal(a1, a2))))


@function("np.count_nonzero")
def count_nonzero(a: Array, axis: Axes | None = None, *, keepdims: Flag = False) -> Value:
    return total(truth(a), axis, keepdims=keepdims)


def _present(a: Value) -> Value | None:
    """A mask of the elements that are not NaN, or None if the dtype has no NaN."""
    return op("Equal", a, a) if is_inexact(a.dtype) else None


@function("np.nansum")
def nansum(
    a: Array, axis: Axes | None = None, dtype: Type | None = None, *, keepdims: Flag = False
) -> Value:
    return total(a, axis, dtype, keepdims=keepdims, where=_present(a))


@function("np.nanprod")
def nanprod(
    a: Array, axis: Axes | None = None, dtype: Type | None = None, *, keepdims: Flag = False
) -> Value:
    return product(a, axis, dtype, keepdims=keepdims, where=_present(a))


@function("np.nanmean")
def nanmean(
    a: Array, axis: Axes | None = None, dtype: Type | None = None, *, keepdims: Flag = False
) -> Value:
    return mean(a, axis, dtype, keepdims=keepdims, where=_present(a))


@function("np.nanvar")
def nanvar(
    a: Array, axis: Axes | None = None, *, ddof: AnyOperand = 0, keepdims: Flag = False
) -> Value:
    present = _present(a)
    spread = var(a, axis, ddof=ddof, keepdims=keepdims, where=present)
    if present is None:
        return spread
    enough = ufuncs.greater(_count(a, axis, keepdims, present), ddof)
    return op("SelectV2", widest(enough), spread, math.nan)


@function("np.nanstd")
def nanstd(
    a: Array, axis: Axes | None = None, *, ddof: AnyOperand = 0, keepdims: Flag = False
) -> Value:
    return op("Sqrt", nanvar(a, axis, ddof=ddof, keepdims=keepdims))


@function("np.average")
def average(
    a: Array, axis: Axes | None = None, weights: Array | None = None, *, keepdims: Flag = False
) -> Value:
    if weights is None:
        return mean(a, axis, keepdims=keepdims)
    a, weights = promoted(inexact(a), weights)
    if weights.shape != a.shape:
        axes = resolve_axes(axis, len(a.shape))
        if axis is None or len(axes) != 1 or weights.shape != (a.shape[axes[0]],):
            raise ProgramError("average's weights must have the shape of a, or of its one axis")
        weights = reshaped(weights, weights.shape + (1,) * (len(a.shape) - axes[0] - 1))
    weight = total(broadcast_to(weights, a.shape), axis, keepdims=keepdims)
    return op("RealDiv", total(op("Mul", a, weights), axis, keepdims=keepdims), weight)


@function("np.linalg.norm scipy.linalg.norm norm")
def norm(x: Array, ord: object = None, axis: Axes | None = None, keepdims: Flag = False) -> Value:
    x, axes = inexact(x), resolve_axes(axis, len(x.shape))
    order: Any = ord if ord is None or isinstance(ord, str) else known_number(ord, "norm's ord")
    if (order is None and (axis is None or len(axes) <= 2)) or (order, len(axes)) in (
        (2, 1),
        ("fro", 2),
    ):
        return op("Sqrt", total(squared_magnitude(x), axes, keepdims=keepdims))
    size = op("Abs", x)
    if len(axes) == 2 and order in (1, -1, math.inf, -math.inf):
        rows, columns = axis or axes
        summed = total(size, (rows if abs(order) == 1 else columns,), keepdims=True)
        return extreme("Max" if order > 0 else "Min", summed, axes, keepdims)
    if len(axes) != 1 or isinstance(order, str | complex):
        raise ProgramError(
            "norm takes any real ord for vectors, and 'fro', ±1 or ±inf for matrices"
        )
    if abs(order) == math.inf:
        return extreme("Max" if order > 0 else "Min", size, axes, keepdims)
    if order in (0, 1):
        terms = size if order else implicit_cast(op("NotEqual", size, 0), size.dtype)
        return total(terms, axes, keepdims=keepdims)
    return op("Pow", total(op("Pow", size, order), axes, keepdims=keepdims), 1 / order)


@function("np.linalg.vector_norm")
def vector_norm(x: Array, *, axis: Axes | None = None, keepdims: Flag = False) -> Value:
    return op("Sqrt", total(squared_magnitude(inexact(x)), axis, keepdims=keepdims))


def _below_peak(x: Value, axis: Shape | None) -> tuple[Value, Value]:
    """x less its largest value, where that is finite, and what was taken off."""
    peak = op("Max", x, axis=axis, keepdims=True)
    peak = op("SelectV2", op("IsFinite", peak), peak, 0)
    return op("Sub", x, peak), peak


@function("scipy.special.logsumexp logsumexp")
def logsumexp(a: Array, axis: Axes | None = None, *, keepdims: Flag = False) -> Value:
    shifted, peak = _below_peak(inexact(a), axis)
    logarithm = op("Log", total(op("Exp", shifted), axis, keepdims=keepdims))
    return op("AddV2", logarithm, reshaped(peak, logarithm.shape))


@function("scipy.special.softmax")
def softmax(x: Array, axis: Axes | None = None) -> Value:
    return op("Softmax", implicit_cast(x, ufuncs.smallest_inexact([x])), axis=axis)


@function("scipy.special.log_softmax")
def log_softmax(x: Array, axis: Axes | None = None) -> Value:
    shifted, _ = _below_peak(implicit_cast(x, ufuncs.smallest_inexact([x])), axis)
    return op("Sub", shifted, op("Log", total(op("Exp", shifted), axis, keepdims=True)))


@function("log_softmax tf.nn.log_softmax")
def log_softmax_of_rows(x: Array, axis: Axes | None = (-1,)) -> Value:
    """Works along the last axis by default, as `softmax` with no prefix does."""
    return log_softmax(x, axis)
