"""One element of a tensor, as an expression of a serial nest.

A tensor that is not stored is computed where it is read, from the elements of its operands:

    (a.T * 2)[i, j]    ->    load(a, j * columns + i) * 2
"""

import math

from compiler.dtypes import INT32, INT64, UINT64
from compiler.ir.hlo.slices import box_of
from compiler.ir.hlo.tensor import Combiner, identity
from compiler.ir.machine import (
    bitcast,
    convert,
    from_parts,
    minimum,
    parts_of,
    select,
)
from compiler.ir.serial import Fold
from compiler.ir.sizes import surely_at_most
from compiler.ir.value import Value, node
from compiler.passes.fusion.nest import table_lookup
from compiler.passes.overwrites import underlying
from compiler.passes.serial.draft import ZERO, Draft, Position, scaled, total
from compiler.passes.serial.lengths import Tail, Tails
from compiler.passes.serial.survey import axis_groups
from compiler.request import Shape

# A plain sum of up to this many terms stays within the bound that longer ones are compensated to.
LONGEST_PLAIN_SUM = 96
# Products with at least this many rows, columns and terms are much quicker in tiles.
_LEAST_TILED = 24


class Elements:
    """The values of one body. Each is a scalar, is in a buffer, or is computed when it is read."""

    def __init__(self, draft: Draft, equal: dict[Value, Value]) -> None:
        self.draft = draft
        self.scalars: dict[Value, Value] = {}
        self.slots: dict[Value, int] = {}
        self.tails: dict[Value, Tails] = {}
        # Lengths that a check has found equal to another, with that one.
        self.equal = dict(equal)
        # Positions, each with a length that it is known to be below.
        self._below: set[tuple[Value, Value]] = set()
        self._computed: dict[tuple[Value, Position, bool], Value] = {}
        # Of the statement that is being written: the terms of its reductions for each result,
        # whether a length cuts one of its loops, and whether it is a large product.
        self.terms, self.is_cut, self.is_product = 1, False, False

    def begin_statement(self) -> None:
        self._computed.clear()
        self.terms, self.is_cut, self.is_product = 1, False, False

    def loops(self, shape: Shape, tails: Tails) -> tuple[Position, dict[Value, Value]]:
        """A position that goes over a tensor up to its tails, and each counter's extent."""
        position, extents = [], {}
        for axis, size in enumerate(shape):
            at = ZERO if size == 1 and axis not in tails else self.draft.counter(size)
            position.append(at)
            if axis in tails:
                extents[at], self.is_cut = tails[axis].length, True
                self._below.add((at, self._first_equal(extents[at])))
            elif at is not ZERO:
                extents[at] = self.draft.size(size)
        return tuple(position), extents

    def agree(self, length: Value, other: Value) -> None:
        """Notes that two lengths are equal from here on."""
        if (first := self._first_equal(length)) is not (second := self._first_equal(other)):
            self.equal[second] = first

    def _first_equal(self, length: Value) -> Value:
        while length in self.equal:
            length = self.equal[length]
        return length

    def _is_below(self, position: Value, length: Value) -> bool:
        return (position, self._first_equal(length)) in self._below

    def element(self, value: Value, at: Position, may_stray: bool = False) -> Value:
        """The value's element at a position.

        With `may_stray`, the position may be outside the tensor, and the element is then not used.
        """
        if value in self.scalars:
            return self.scalars[value]
        key = value, at, may_stray
        if key not in self._computed:
            if (slot := self.slots.get(underlying(value))) is None:
                self._computed[key] = self.computed(value, at, may_stray)
            else:
                self._computed[key] = self.draft.load(slot, value.shape, at, may_stray)
        return self._computed[key]

    def computed(self, value: Value, at: Position, may_stray: bool = False) -> Value:
        """As `element`, but from the value's operands, whether or not it is stored itself."""
        draft, args = self.draft, value.args
        match value.op:
            case "const":
                return node("const", value.dtype, (), value.attr)
            case "count":
                return convert(draft.size(value.attr), value.dtype)
            case "iota":
                return convert(at[0], value.dtype)
            case "table":
                return table_lookup(value, convert(draft.flat(value.shape, at), INT32))
            case "reduce":
                return self._reduced(value, at)
            case "fill_tail":
                inside, length = self.element(args[0], at, may_stray), self.scalars[args[1]]
                if self._is_below(at[value.attr], length):
                    return inside
                return select(at[value.attr] < length, inside, self.scalars[args[2]])
            case "copy" | "trim":
                return self.element(args[0], at, may_stray)
            case "slice":
                return self._sliced(value, at, may_stray)
            case "broadcast" | "reshape" | "view" | "gather":
                strays = may_stray or (value.op == "view" and value.attr.padded)
                if args[0] in self.scalars:
                    return self.scalars[args[0]]
                if underlying(value) in self.slots:
                    return draft.load(self.slots[underlying(value)], value.shape, at, may_stray)
                return self.element(args[0], self._moved(value, at, may_stray), strays)
        operands = tuple([self.element(x, at, may_stray) for x in args])
        attr = draft.fault(value.attr) if value.op == "check" else value.attr
        return node("select" if value.op == "pad" else value.op, value.dtype, operands, attr)

    def _moved(self, value: Value, at: Position, may_stray: bool) -> Position:
        draft, shape = self.draft, value.args[0].shape
        if value.op == "broadcast":
            own = at[len(at) - len(shape) :]
            return tuple(ZERO if size == 1 else x for size, x in zip(shape, own, strict=True))
        if value.op == "reshape":
            groups = axis_groups(value.shape, shape) or ()
            return tuple(
                draft.flat(tuple(value.shape[x] for x in group), tuple(at[x] for x in group))
                for group in groups
            )
        if value.op == "view":
            return tuple(
                total([draft.size(start), *(scaled(at[x], draft.size(by)) for x, by in steps)])
                for steps, start in value.attr.coordinates
            )
        indices = iter(value.args[1:])
        return tuple(
            _clamped(self.element(next(indices), at, may_stray), draft.size(size - 1))
            if axis is None
            else at[axis]
            for size, axis in zip(shape, value.attr, strict=True)
        )

    def _sliced(self, value: Value, at: Position, may_stray: bool) -> Value:
        source, positions = value.args[0], []
        for axis, stretch in enumerate(box_of(value)):
            offset = scaled(at[axis], self.draft.size(stretch.step))
            positions.append(total([self.scalars[stretch.start], offset]))
            if not (stretch.is_full or self._is_below(at[axis], self.scalars[stretch.length])):
                may_stray = True
            elif (tail := self.tails.get(source, {}).get(axis)) and not stretch.is_full:
                self._below.add((positions[-1], self._first_equal(tail.length)))
        return self.element(source, tuple(positions), may_stray)

    def _reduced(self, value: Value, at: Position) -> Value:
        terms, axes = value.args[0], value.attr.axes
        combiner: Combiner = "add" if value.attr.combiner == "mean" else value.attr.combiner
        neutral, tails = identity(combiner, terms.dtype), self.tails.get(terms, {})
        cuts = {
            number: Tail(tails[axis].length)
            for number, axis in enumerate(axes)
            if axis in tails and tails[axis].fill is neutral
        }
        inner, extents = self.loops(tuple(terms.shape[axis] for axis in axes), cuts)
        kept, reduced = iter(at), iter(inner)
        position = tuple(next(reduced if x in axes else kept) for x in range(len(terms.shape)))
        count = math.prod(terms.shape[axis] for axis in axes)
        self.terms += count
        self.is_product |= _is_large_product(value)
        result, term = self.draft.variable(value.dtype), self.element(terms, position)
        is_long = not surely_at_most(count, LONGEST_PLAIN_SUM)
        self.draft.statements.append(
            Fold((result,), combiner, (*extents,), (*extents.values(),), (term,), is_long)
        )
        if value.attr.combiner != "mean":
            return result
        divisor = self.element(value.args[1], (ZERO,) * len(position))
        return from_parts([part / divisor for part in parts_of(result)])


def _clamped(index: Value, last: Value) -> Value:
    """An index clamped to its axis. It is compared as unsigned, so a negative one gives `last`."""
    wide = bitcast(index if index.dtype is UINT64 else convert(index, INT64), UINT64)
    return bitcast(minimum(wide, bitcast(last, UINT64)), INT64)


def _is_large_product(reduction: Value) -> bool:
    terms = reduction.args[0]
    if terms.op != "mul" or any(x.op != "broadcast" for x in terms.args) or len(terms.shape) < 3:
        return False
    return not any(surely_at_most(size, _LEAST_TILED - 1) for size in terms.shape[-3:])
