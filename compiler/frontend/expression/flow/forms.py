"""How a variable passes through a loop or a branch: as some tensors, whose types never change.

A variable's *form* is its type there. It says which tensors carry it, and how to rebuild it.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from compiler.dtypes import BOOLEAN, COMPLEX128, FLOAT64, INT64, DType
from compiler.frontend.arrays.python_numbers import Bounds, interval_of
from compiler.frontend.arrays.untyped import (
    KINDS,
    WIDEST,
    Operand,
    Untyped,
    kind_of,
    typed,
    unchecked_integer,
)
from compiler.frontend.builder import implicit_cast
from compiler.frontend.extents import Extent, bound_of, storage
from compiler.frontend.tensors import broadcast_to
from compiler.frontend.tracing import current, op
from compiler.ir.sizes import largest, smallest, surely_at_most
from compiler.ir.value import Value
from compiler.request import NumberKind

# A counter that starts within these and moves by short steps cannot leave int64 in any real run.
_FAR = 2**60 - 1
_SHORT_STEP = 256
_ASSUMED: tuple[Bounds, ...] = ((0, _FAR), (-_FAR - 1, _FAR), (INT64.min, INT64.max))


class Mismatch(Exception):
    """Two values have no form in common. The message says how they differ."""


class Varying(NamedTuple):
    """A size that differs between paths or trips, so that its length is carried as a scalar."""

    bound: int


class ArrayForm(NamedTuple):
    dtype: DType
    shape: tuple[Any, ...]
    # Whether it is one of Python's bools, which counts as a number with no dtype.
    is_python: bool = False
    # An array with no dtype, such as `where(c, 1, 0)`, is carried in the widest of its kind.
    is_untyped: bool = False
    default: DType | None = None

    def __str__(self) -> str:
        sizes = ", ".join("?" if isinstance(x, Varying) else repr(x) for x in self.shape)
        return f"{self.dtype} [{sizes}]" if self.shape else str(self.dtype)


class NumberForm(NamedTuple):
    """One of Python's numbers. A whole one that may outgrow int64 is carried as a float too."""

    kind: NumberKind
    default: DType | None = None
    # The interval of a whole number that surely fits int64.
    limits: Bounds | None = None
    has_integer: bool = False

    def __str__(self) -> str:
        return f"a Python {self.kind}"


Form = ArrayForm | NumberForm


def form_of(x: Operand) -> Form:
    if isinstance(x, bool):
        return ArrayForm(BOOLEAN, (), is_python=True)
    if isinstance(x, Value):
        return ArrayForm(x.dtype, x.shape, x in current().python_bools)
    if isinstance(x, Untyped) and x.shape:
        return ArrayForm(WIDEST[x.kind], x.shape, is_untyped=True, default=x.default)
    default, whole = getattr(x, "default", None), None
    if kind_of(x) == "int" and (whole := unchecked_integer(x)) is not None:
        interval = interval_of(whole)
        if not interval.may_wrap or (isinstance(x, Untyped) and x.is_exact):
            return NumberForm("int", default, interval[:2], has_integer=True)
    return NumberForm(kind_of(x), default, has_integer=whole is not None)


def joined(a: Form, b: Form) -> Form:
    """The form that holds both. A Python number is promoted to meet the other."""
    if isinstance(a, ArrayForm) and isinstance(b, ArrayForm):
        if a.is_python != b.is_python and a.dtype is not b.dtype:
            a, b = (NumberForm("bool") if x.is_python else x for x in (a, b))
        elif len(a.shape) == len(b.shape) and (wider := _holding_both(a, b)):
            sizes = tuple(map(_joined_size, a.shape, b.shape))
            return wider._replace(shape=sizes, is_python=a.is_python and b.is_python)
    if isinstance(a, ArrayForm) != isinstance(b, ArrayForm):
        tensor, number = (a, b) if isinstance(a, ArrayForm) else (b, a)
        assert isinstance(tensor, ArrayForm) and isinstance(number, NumberForm)
        if tensor.is_python:
            return joined(number, NumberForm("int", None, (0, 1), has_integer=True))
        if not tensor.shape and KINDS.index(number.kind) <= KINDS.index(kind_of(tensor.dtype)):
            return tensor
    if not (isinstance(a, NumberForm) and isinstance(b, NumberForm)):
        raise Mismatch(f"{a} on one path, and {b} on another")
    limits = None
    if a.limits and b.limits:
        limits = smallest(a.limits[0], b.limits[0]), largest(a.limits[1], b.limits[1])
    kind = max(a.kind, b.kind, key=KINDS.index)
    return NumberForm(kind, a.default or b.default, limits, a.has_integer and b.has_integer)


def _holding_both(a: ArrayForm, b: ArrayForm) -> ArrayForm | None:
    """The one whose dtype serves both. An array with no dtype is promoted, as a number is."""
    if not (a.is_untyped or b.is_untyped):
        return a if a.dtype is b.dtype else None
    lower, higher = sorted((a, b), key=lambda x: (KINDS.index(kind_of(x.dtype)), not x.is_untyped))
    return higher if lower.is_untyped else None


def _joined_size(a: Any, b: Any) -> Any:
    are_fixed = not any(isinstance(x, Extent | Varying) for x in (a, b))
    if a is b or (are_fixed and a == b):
        return a
    return Varying(largest(_bound(a), _bound(b)))


def _bound(size: Any) -> int:
    return size.bound if isinstance(size, Varying) else bound_of(size)


def is_exact(form: Form, own: Form) -> bool:
    """Whether a value of the form `own` keeps its dtype and its known sizes in `form`."""
    if isinstance(form, NumberForm) or isinstance(own, NumberForm):
        return getattr(form, "kind", None) == getattr(own, "kind", None)
    pairs = zip(form.shape, own.shape, strict=True)
    stays_known = all(isinstance(b, Extent | Varying) for a, b in pairs if isinstance(a, Varying))
    return form.dtype is own.dtype and form.is_untyped == own.is_untyped and stays_known


def with_assumed_limits(form: Form) -> Form:
    """The form with an interval that many trips of a loop are likely to stay in."""
    if isinstance(form, NumberForm) and form.limits:
        return form._replace(limits=next(x for x in _ASSUMED if _is_within(form.limits, x, 0)))
    return form


def holds(form: Form, following: Form) -> bool:
    """Whether state that has this form before a trip has it afterwards too."""
    both = joined(form, following)
    if isinstance(form, NumberForm) and isinstance(both, NumberForm):
        if form.limits and both.limits:
            return _is_within(both.limits, form.limits, _SHORT_STEP)
        return (both.kind, both.limits, both.has_integer) == (
            form.kind,
            form.limits,
            form.has_integer,
        )
    if isinstance(form, NumberForm) or isinstance(both, NumberForm):
        return False
    return (
        (both.is_python, both.is_untyped) == (form.is_python, form.is_untyped)
        and both.dtype is form.dtype
        and all(
            a is b or (isinstance(a, Varying) and surely_at_most(b.bound, a.bound))
            for a, b in zip(form.shape, both.shape, strict=True)
        )
    )


def _is_within(inner: Bounds, outer: Bounds, slack: int) -> bool:
    lowest = outer[0] and outer[0] - slack
    return inner[0] >= lowest and inner[1] <= outer[1] + slack


def with_own_lengths(form: Form) -> Form:
    """The form with its extents' lengths carried, for a value that leaves their body."""
    if isinstance(form, NumberForm):
        return form
    sizes = tuple(Varying(x.bound) if isinstance(x, Extent) else x for x in form.shape)
    return form._replace(shape=sizes)


def flattened(x: Operand | None, form: Form) -> list[Value]:
    """The tensors that carry a value. For None they are zeros, which are never read."""
    builder = current().builder
    if isinstance(form, NumberForm):
        number = 0 if x is None else x
        if isinstance(number, Value):
            number = Untyped.whole(implicit_cast(number, INT64))
        if form.limits:
            return [typed(number, INT64)]
        whole = [unchecked_integer(number)] if form.has_integer else []
        wide = typed(number, COMPLEX128 if form.kind == "complex" else FLOAT64)
        return [wide, *(y for y in whole if y is not None)]
    varying = [axis for axis, size in enumerate(form.shape) if isinstance(size, Varying)]
    bounds = tuple(map(_bound, form.shape))
    if x is None:
        return [broadcast_to(typed(0, form.dtype), bounds), *(typed(0, INT64) for _ in varying)]
    tensor = builder.packed(typed(x, form.dtype), varying)
    stored = storage(tensor)
    paddings = [(0, bound - size) for bound, size in zip(bounds, stored.shape, strict=True)]
    if any(after != 0 for _, after in paddings):
        stored = op("Pad", stored, paddings=paddings)
    return [stored, *(builder.length_of(tensor.shape[axis]) for axis in varying)]


def rebuilt(form: Form, values: Iterator[Value]) -> Value | Untyped:
    """The inverse of `flattened`, which takes as many of the tensors as it needs."""
    tracing, first = current(), next(values)
    if isinstance(form, ArrayForm):
        tracing.python_bools.update([first] * form.is_python)
        extent = tracing.builder.extent
        shape = tuple(
            extent(next(values), x.bound) if isinstance(x, Varying) else x for x in form.shape
        )
        tensor = tracing.builder.shaped(first, shape)
        if not form.is_untyped:
            return tensor
        if form.dtype is INT64:
            return Untyped("int", implicit_cast(tensor, FLOAT64), tensor, form.default)
        return Untyped(kind_of(tensor), tensor, None, form.default)
    if form.limits:
        tracing.builder.ranges[first] = form.limits
        return Untyped("int", implicit_cast(first, FLOAT64), first, form.default)
    if not form.has_integer:
        return Untyped(form.kind, first, None, form.default)
    tracing.wrapping.add(whole := next(values))
    return Untyped(form.kind, first, whole, form.default)


def all_flattened(items: Sequence[Operand | None], forms: Sequence[Form]) -> list[Value]:
    return [x for item, form in zip(items, forms, strict=True) for x in flattened(item, form)]
