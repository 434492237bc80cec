"""Where a batch's rows lie in each tensor, and the first op that would mix them.

The batch's size is a symbol, B. A tensor whose shape lacks it must be the same for every row. Any
other has B in one axis, and each of its elements must come from its own row alone:

    x: [B, L, 384]                  Rows(1)
    reshape(x): [B * L, 384]        Rows(L), as a row has L neighbours along that axis
    reduce(x, axis 0): [L, 384]     Mixed

Exporters also look a row up by its number, as in `mask[arange(B)[:, None], j]`. Such positions are
followed as `Numbered`, and pass if their bounds keep each within its own row.
"""

import itertools
import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from compiler.ir.kinds import is_elementwise
from compiler.ir.sizes import Symbolic, is_same_formula
from compiler.ir.value import Value
from compiler.request import Request, Shape


class Rows(NamedTuple):
    """Each element belongs to one row of the batch."""

    # The distance along the batch's axis from one row to the next, or None if the tensor only
    # repeats along that axis, so that any distance will do.
    step: int | None


class Numbered(NamedTuple):
    """Integers that are their row's number times `scale`, plus something within `rest`."""

    rows: Rows
    scale: int
    rest: "Bounds"


class Mixed(NamedTuple):
    """An element may depend on other rows, or on how many there are."""

    how: str


class Bounds(NamedTuple):
    least: int
    most: int


# None is for a tensor that all rows share.
Layout = Rows | Numbered | Mixed | None

REPEATED = Rows(None)
BY_NUMBER = Mixed("a row's result depends on its place in the batch")
BY_COUNT = Mixed("a row's result depends on the size of the batch")
_MOVED = Mixed("it moves elements from one row to another")
_COMBINED = Mixed("it combines the rows, in a sum, a maximum, a product or a sort")


class Batch:
    """Arithmetic on sizes that may have the batch's size as a factor.

    That size is a symbol, unless the batch has just one row.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self._atom = next(iter(size.terms))[0] if isinstance(size, Symbolic) else None
        self._for_one: dict[int, int | None] = {}

    def is_in(self, size: int) -> bool:
        return isinstance(size, Symbolic) and self.for_one(size) is not size

    def for_one(self, size: int) -> int | None:
        """The size with a batch of 1. None unless it is a multiple of the batch or lacks it."""
        if not isinstance(size, Symbolic):
            return size
        if size not in self._for_one:
            share = size // self.size if self._holds(size) else size
            self._for_one[size] = None if self._holds(share) else share
        return self._for_one[size]

    def _holds(self, size: int) -> bool:
        if not isinstance(size, Symbolic):
            return False
        numbers = itertools.chain(*size.terms)
        return any(self._atom in size.trace.needed_for(number, ()) for number in numbers)

    def axis_of(self, shape: Shape) -> int | None:
        return next((axis for axis, size in enumerate(shape) if self.is_in(size)), None)

    def fits(self, shape: Shape) -> bool:
        """Whether the shape is a whole number of rows, along one axis at most."""
        shares = [self.for_one(size) for size in shape if self.is_in(size)]
        return len(shares) <= 1 and all(share is not None for share in shares)

    def row_shape(self, shape: Shape) -> Shape:
        return tuple(self.for_one(size) or 0 for size in shape)


def batched_inputs(request: Request) -> tuple[int, ...]:
    """The positions of the inputs whose first size is the batch's: the first named one.

    Sizes that were declared to vary with no name are taken to be one size, where they are equal.
    """
    leading = {
        at: (x.shape[0], "[" if x.size_names[0].endswith("[0]") else x.size_names[0])
        for at, x in enumerate(request.operands)
        if x.shape and x.size_names and x.size_names[0]
    }
    first = next(iter(leading.values()), None)
    return tuple(at for at, size in leading.items() if size == first)


def with_rows(request: Request, positions: Collection[int], rows: int) -> Request:
    operands = list(request.operands)
    for at in positions:
        operands[at] = operands[at]._replace(shape=(rows, *(operands[at].shape or ())[1:]))
    return request._replace(operands=tuple(operands))


def batch_of(request: Request) -> Batch | None:
    """None unless it is a model's request, and has inputs that could be joined with another's."""
    positions = batched_inputs(request) if request.program.is_model else ()
    return Batch((request.operands[positions[0]].shape or ())[0]) if positions else None


def layout_of(
    value: Value, operands: Sequence[Layout], bounds: Sequence[Bounds | None], batch: Batch
) -> Layout:
    """A value's layout from its operands', for any op but an input, a loop or a branch.

    `bounds` has those of its operands, and then its own.
    """
    if mixed := next((x for x in operands if isinstance(x, Mixed)), None):
        return mixed
    if not batch.fits(value.shape):
        return _MOVED
    axis = batch.axis_of(value.shape)
    if value.op == "count":
        return BY_COUNT if batch.is_in(value.attr) else None
    if axis is None:
        is_moved = value.op in ("view", "gather", "reshape")
        return None if not any(operands) else _MOVED if is_moved else _COMBINED
    if value.op == "iota":
        is_batch = is_same_formula(value.size, batch.size)
        return Numbered(Rows(1), 1, Bounds(0, 0)) if is_batch else BY_NUMBER
    if value.op in ("reshape", "broadcast", "view"):
        (source,) = operands
        if not isinstance(source, Numbered):
            return _moved(value, source, axis, batch)
        rows = _moved(value, source.rows, axis, batch)
        return source._replace(rows=rows) if isinstance(rows, Rows) else rows
    if value.op == "gather":
        return _gathered(value, operands, axis, batch)
    if any(isinstance(x, Numbered) for x in operands):
        return _numbered(value, operands, bounds)
    if value.op == "scatter":
        return _scattered(value, operands, axis, batch)
    if value.op in ("scan", "sort"):
        along = value.attr.axis if value.op == "scan" else len(value.shape) - 1
        return _COMBINED if along == axis else together(operands)
    # A reduction over the rows has lost their axis, and a product over them too or has it twice.
    if is_elementwise(value.op) or value.op in ("const", "reduce", "dot"):
        return together(operands)
    return Mixed(f"it has an op on rows ({value.op}) that is not known to keep them apart")


def together(layouts: Sequence[Layout]) -> Rows | Mixed:
    """The layout of a result that takes the same row from each of several operands."""
    found = REPEATED
    for layout in layouts:
        if isinstance(layout, Mixed | Numbered):
            return layout if isinstance(layout, Mixed) else BY_NUMBER
        if layout and layout.step is not None:
            if found.step is not None and not is_same_formula(found.step, layout.step):
                return _MOVED
            found = layout
    return found


def _moved(value: Value, rows: Layout, axis: int, batch: Batch) -> Layout:
    source = value.args[0]
    if value.op == "broadcast":
        return rows or REPEATED
    own = batch.axis_of(source.shape)
    if value.op == "reshape":
        if own is None or not isinstance(rows, Rows):
            return _MOVED
        return _reshaped(rows, batch.row_shape(source.shape)[own:], value.shape[axis:], batch)
    followers = [
        at
        for at, coordinate in enumerate(value.attr.coordinates)
        if any(along == axis for along, _ in coordinate.steps)
    ]
    if own is None:
        return BY_NUMBER if followers else REPEATED
    steps, start = value.attr.coordinates[own]
    moving = [x for x in steps if not is_same_formula(value.shape[x[0]], 1)]
    is_whole = is_same_formula(source.shape[own], value.shape[axis]) and is_same_formula(start, 0)
    is_alone = followers == [own] and len(moving) == 1 and is_same_formula(moving[0][1], 1)
    return rows if is_whole and is_alone else _MOVED


def _reshaped(rows: Rows, before: Shape, after: Shape, batch: Batch) -> Layout:
    """The layout after a reshape, which keeps the distance between rows in the flat tensor.

    Both shapes start at the batch's axis.
    """
    after = batch.row_shape(after)
    low, high, new_low, new_high = (math.prod(x[n:]) for x in (before, after) for n in (1, 0))
    if rows.step is None and _divides(low, new_low) and _divides(new_high, high):
        return REPEATED
    distance = high if rows.step is None else rows.step * low
    is_within = _divides(new_low, distance) and _divides(distance, new_high)
    return Rows(distance // new_low) if is_within else _MOVED


def _divides(divisor: int, size: int) -> bool:
    return is_same_formula(size % divisor, 0)


def _gathered(value: Value, operands: Sequence[Layout], axis: int, batch: Batch) -> Layout:
    (source, *positions), shape = operands, value.args[0].shape
    own = batch.axis_of(shape)
    if any(at != own and along == axis for at, along in enumerate(value.attr)):
        return BY_NUMBER
    if own is None:
        return together(positions)
    if value.attr[own] is not None:
        is_whole = value.attr[own] == axis and is_same_formula(shape[own], value.shape[axis])
        return together(operands) if is_whole else _MOVED
    number, length = positions.pop(value.attr[:own].count(None)), batch.row_shape(shape)[own]
    if not (isinstance(number, Numbered) and is_same_formula(number.scale, length)):
        return _MOVED
    is_own_row = number.rest.least >= 0 and number.rest.most < length
    if not (is_own_row and isinstance(together([source, Rows(length)]), Rows)):
        return _MOVED
    return together([number.rows, *positions])


def _scattered(value: Value, operands: Sequence[Layout], axis: int, batch: Batch) -> Layout:
    """Whole lines that cross the batch may be written anywhere, as a loop stacks its outputs."""
    rows, matrix = together(operands), value.args[0].shape
    if operands[1] or batch.axis_of(matrix) != 1 or not isinstance(rows, Rows):
        return _MOVED
    return _reshaped(rows, batch.row_shape(matrix)[1:], value.shape[axis:], batch)


def _numbered(value: Value, operands: Sequence[Layout], bounds: Sequence[Bounds | None]) -> Layout:
    """The layout of arithmetic on row numbers. A result with no bounds may have wrapped around."""
    known = [
        x if isinstance(x, Numbered) else within and Numbered(x or REPEATED, 0, within)  # type: ignore[arg-type]
        for x, within in zip(operands, bounds, strict=False)
    ]
    terms = [x for x in known if x]
    rows = together([x.rows for x in terms])
    if bounds[-1] is None or len(terms) < len(known) or isinstance(rows, Mixed):
        return BY_NUMBER
    if value.op in ("cast", "convert", "bitcast"):
        return terms[0]
    if len(terms) != 2:
        return BY_NUMBER
    x, y = sorted(terms, key=lambda term: is_same_formula(term.scale, 0))
    if value.op == "add":
        return Numbered(
            rows, x.scale + y.scale, Bounds(*map(sum, zip(x.rest, y.rest, strict=True)))
        )
    if value.op == "mul" and is_same_formula(y.scale, 0) and is_same_formula(*y.rest):
        factor = y.rest.least
        return Numbered(rows, x.scale * factor, Bounds(x.rest.least * factor, x.rest.most * factor))
    return BY_NUMBER


def bounds_of(value: Value, operands: Sequence[Bounds | None]) -> Bounds | None:
    """The range of integers that come from sizes and are never negative, or of their comparison."""
    if value.dtype.kind not in ("signed", "unsigned", "bool"):
        return None
    match value.op, operands:
        case "const" | "count", _:
            number = value.number if value.op == "const" else value.attr
            found = Bounds(number, number)
        case "iota", _:
            found = Bounds(0, value.size - 1)
        case "reshape" | "broadcast" | "view" | "cast" | "convert" | "bitcast", [Bounds() as x]:
            found = x
        case "add", [Bounds() as x, Bounds() as y]:
            found = Bounds(x.least + y.least, x.most + y.most)
        case "mul", [Bounds() as x, Bounds() as y]:
            found = Bounds(x.least * y.least, x.most * y.most)
        case "lt", [Bounds() as x, Bounds() as y] if x.least >= y.most:
            found = Bounds(0, 0)
        case "le", [Bounds() as x, Bounds() as y] if x.least > y.most:
            found = Bounds(0, 0)
        case _:
            return None
    return found if found.least >= 0 and found.most <= value.dtype.max else None
