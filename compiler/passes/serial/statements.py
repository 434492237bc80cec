"""A body in `hlo` becomes statements of a serial nest, in an order that its overwrites allow.

A scalar becomes an expression, and each tensor that is stored or updated becomes a *sweep*: loops
over its elements. A long loop also counts its work, so that it can be stopped.

    a = update(a, [i, :], a[i - 1, :] * s)    ->    for j < columns:
                                                      a[i, j] = a[i - 1, j] * s
"""

import math
from collections.abc import Callable, Container, Mapping, Sequence

from compiler.dtypes import BOOLEAN, INT64
from compiler.ir.hlo.flow import FLOW, TRIP, results_of
from compiler.ir.hlo.slices import box_of
from compiler.ir.hlo.tensor import cast, identity
from compiler.ir.machine import COMBINE, convert, eq, is_finite, select
from compiler.ir.rewrite import walk
from compiler.ir.serial import (
    Assign,
    Check,
    Fold,
    For,
    If,
    Spend,
    Statement,
    While,
    each_statement,
    own_values,
)
from compiler.ir.sizes import smallest, surely_at_most
from compiler.ir.value import Value, const
from compiler.passes.overwrites import ordered, overwritten, underlying
from compiler.passes.scalar.cost import instructions
from compiler.passes.serial.dependence import is_independent, may_see
from compiler.passes.serial.draft import ZERO, Draft, Position, scaled, total
from compiler.passes.serial.elements import Elements
from compiler.passes.serial.lanes import sweep_loops, vectorised
from compiler.passes.serial.lengths import Tail, Tails, tails_of
from compiler.passes.serial.rules import Sweep
from compiler.passes.serial.strips import SweepSource, in_strips
from compiler.passes.serial.survey import stored_tensors
from compiler.request import Shape

# A scalar's expression, or the slot of a tensor's buffer.
Binding = Value | int

# An inner loop with less work than this never polls for a stop. Its outer loop counts that work.
_UNWATCHED = 1 << 16
_MOST_SPENT = 1 << 22


class Body:
    """Adds the statements of one body to a draft."""

    def __init__(self, draft: Draft, outer: "Body | None" = None) -> None:
        self.draft, self.is_nested = draft, outer is not None
        self.elements: Elements = Elements(draft, outer.elements.equal if outer else {})
        # An upper estimate of its instructions, or None if there is no bound.
        self.work: int | None = 1
        # The same, without the work that its statements `Spend` themselves.
        self.unspent = 1
        self.sweeps: dict[Statement, SweepSource] = {}

    def run(
        self,
        outputs: Sequence[Value],
        inputs: Mapping[int, Binding],
        own_inputs: Container[int],
        kept: Container[int],
    ) -> list[Binding]:
        """Adds the statements for the outputs. `own_inputs` and `kept` are as for `ordered`."""
        program, elements = ordered(outputs, own_inputs, kept), self.elements
        order = walk(program.outputs, children=program.needs)
        if checks := _checks_as_written(order):
            order = walk([*checks, *program.outputs], children=program.needs)
        stored = stored_tensors(order)
        for value in order:
            if value.op == "input":
                self._bind(value, inputs[value.attr])
            elif value.op == "if":
                self._branch(value)
            elif value.op in FLOW:
                self._loop(value)
            elif value.op != "result":
                elements.tails[value] = tails_of(value, elements.tails, elements.scalars)
                if overwritten(value) or value.op in ("scan", "nonzero"):
                    self._bind(value, _WRITERS[value.op](self, value))
                elif value.size == 1:
                    self._scalar(value)
                elif value in stored:
                    elements.slots[value] = self._stored(value)
        return [self._binding(x) for x in program.outputs]

    def _bind(self, value: Value, binding: Binding) -> None:
        if isinstance(binding, int) and value.size == 1:
            binding = self._assigned(self.draft.load(binding, (), ()))
        if isinstance(binding, int):
            self.elements.slots[value] = binding
        else:
            self.elements.scalars[value] = binding

    def _binding(self, value: Value) -> Binding:
        elements = self.elements
        return elements.scalars[value] if value.size == 1 else elements.slots[underlying(value)]

    def _assigned(self, expression: Value) -> Value:
        variable = self.draft.variable(expression.dtype)
        self.draft.statements.append(Assign((variable,), (expression,)))
        return variable

    def _count(self, work: int | None, unspent: int) -> None:
        self.work = None if work is None or self.work is None else self.work + work
        self.unspent += unspent

    def _scalar(self, value: Value) -> None:
        elements, at = self.elements, (ZERO,) * len(value.shape)
        if all(x.size == 1 for x in value.args):
            result = elements.computed(value, at)
            self._count(work := instructions(value, running=True), work)
        else:
            elements.begin_statement()
            with self.draft.nested() as body:
                result = self._assigned(elements.computed(value, at))
            self._sweep(1, {}, body)
        if value.op == "check":
            (result, is_wrong), code = result.args, result.attr
            self.draft.statements.append(Check(is_wrong, code))
            if is_wrong.op == "ne":
                elements.agree(*is_wrong.args)
        elements.scalars[value] = result

    def _sweep(self, size: int, extents: Mapping[Value, Value], body: Sequence[Statement]) -> None:
        """Adds loops over `size` elements at most, whose trips are independent."""
        self._account(size, extents, body)
        self.draft.statements += sweep_loops(self.draft, extents, tuple(body))
        if extents:
            self.sweeps[self.draft.statements[-1]] = SweepSource(extents, tuple(body))

    def _account(
        self, size: int, extents: Mapping[Value, Value], body: Sequence[Statement]
    ) -> None:
        """Counts the work of loops over `size` elements. If a length cuts them, the kernel does."""
        elements, every = self.elements, list(each_statement(tuple(body)))
        values = [x for statement in every for x in own_values(statement)]
        outside = set(elements.scalars.values())
        computed = walk(values, outside, lambda x: () if x.op == "load" else x.args)
        each = sum(instructions(x, running=True) for x in computed if x.args) + 1
        work = size * elements.terms * each
        self.draft.sweeps.append(Sweep(work, elements.is_cut, elements.is_product))
        if elements.is_cut and self.is_nested and not surely_at_most(work, _UNWATCHED):
            inner = [x for one in every if isinstance(one, Fold) for x in one.extents]
            spent = math.prod([*extents.values(), *inner], start=const(each, INT64))
            self.draft.statements.append(Spend(spent))
            self._count(work, 1)
        else:
            self._count(work, work)

    def _stored(self, value: Value) -> int:
        """A new buffer with the value in it."""
        slot = self.draft.temporary(value)
        if not (value.op == "copy" and value.args[0].op == "empty"):
            self._write(slot, value.shape, value, _lengths(self.elements.tails.get(value, {})))
        return slot

    def _write(
        self,
        slot: int,
        shape: Shape,
        part: Value,
        tails: Tails,
        place: Callable[[Position], Position] = lambda at: at,
    ) -> None:
        """Write a part to its places in a buffer, through a temporary if it reads that buffer."""
        draft, elements = self.draft, self.elements
        elements.begin_statement()
        first_touch = len(draft.touches)
        at, extents = elements.loops(part.shape, tails)
        with draft.nested() as body:
            draft.write(slot, shape, place(at), elements.element(part, at))
        *reads, write = draft.touches[first_touch:]
        has_fold = any(isinstance(x, Fold) for x in body)
        if extents and any(
            may_see(x, write, extents) or (has_fold and x.slot == slot) for x in reads
        ):
            del draft.touches[first_touch:]
            temporary = draft.temporary(part)
            self._write(temporary, part.shape, part, tails)
            elements.begin_statement()
            at, extents = elements.loops(part.shape, tails)
            with draft.nested() as body:
                draft.write(slot, shape, place(at), draft.load(temporary, part.shape, at))
        self._sweep(part.size, extents, body)

    def _base(self, update: Value) -> int:
        """The buffer that an update writes to."""
        base = update.args[0]
        return self._stored(base) if base.size == 1 else self.elements.slots[underlying(base)]

    def _overwrite(self, value: Value) -> int:
        slot, tails = self._base(value), _lengths(self.elements.tails[value])
        self._write(slot, value.shape, value.args[1], tails)
        return slot

    def _update_slice(self, value: Value) -> int:
        slot, box, scalars = self._base(value), box_of(value), self.elements.scalars

        def place(at: Position) -> Position:
            return tuple(
                total([scalars[x.start], scaled(offset, self.draft.size(x.step))])
                for x, offset in zip(box, at, strict=True)
            )

        tails = {axis: Tail(scalars[x.length]) for axis, x in enumerate(box) if not x.is_full}
        self._write(slot, value.shape, value.args[1], tails, place)
        return slot

    def _scatter(self, value: Value) -> int:
        draft, elements, slot = self.draft, self.elements, self._base(value)
        tensor, positions, updates = value.args
        for x in map(underlying, (positions, updates)):
            inline = walk([x], children=lambda y: () if underlying(y) in elements.slots else y.args)
            if x.size != 1 and any(elements.slots.get(underlying(y)) == slot for y in inline):
                elements.slots[x] = self._stored(x)  # They are complete before anything changes.
        elements.begin_statement()
        tails = _lengths(elements.tails.get(updates, {}), 0)
        (number,), outer = elements.loops(positions.shape, tails)
        (column,), inner = elements.loops(updates.shape[1:], {})
        with draft.nested() as one_row:
            row = self._assigned(convert(elements.element(positions, (number,)), INT64))
            with draft.nested() as body:
                new = elements.element(updates, (number, column))
                if value.attr.update != "replace":
                    pair = (draft.load(slot, tensor.shape, (row, column)), new)
                    wide = [cast(x, x.dtype.carrier) for x in pair]
                    new = cast(COMBINE[value.attr.update](*wide), new.dtype)
                draft.write(slot, tensor.shape, (row, column), new)
            is_kept = row < draft.size(tensor.shape[0])
            one_row.append(If(is_kept, sweep_loops(draft, inner, tuple(body))))
        self._in_order(updates.size, outer, one_row)
        return slot

    def _scan(self, value: Value) -> int:
        draft, elements, slot = self.draft, self.elements, self.draft.temporary(value)
        (combiner, axis), dtype = value.attr, value.dtype
        elements.begin_statement()
        at, extents = elements.loops(value.shape, elements.tails[value])
        extent = extents.pop(at[axis])
        state: tuple[Value, ...] = (draft.variable(dtype),)
        initial: tuple[Value, ...] = (identity(combiner, dtype),)
        with draft.nested() as body:
            term = self._assigned(elements.element(value.args[0], at))
            following: tuple[Value, ...] = (COMBINE[combiner](state[0], term),)
            if combiner == "add" and dtype.kind == "float":
                # The second value is what the additions have lost, as in Kahan's sum.
                state, initial = (*state, draft.variable(dtype)), (const(-0.0, dtype),) * 2
                term += state[1]
                lost = term - (state[0] + term - state[0])
                following = (state[0] + term, select(is_finite(lost) & ~eq(lost, 0), lost, -0.0))
            draft.write(slot, value.shape, at, following[0])
        line = For(at[axis], extent, tuple(body), state, initial, following)
        self._in_order(value.size, extents, [line])
        return slot

    def _nonzero(self, value: Value) -> int:
        """Writes each position at the end of the result, which moves on only for a true one."""
        draft, elements, slot = self.draft, self.elements, self.draft.temporary(value)
        elements.begin_statement()
        tails = elements.tails.get(value.args[0], {}).items()
        cuts = {axis: Tail(x.length) for axis, x in tails if x.fill is const(False, BOOLEAN)}
        (at,), extents = elements.loops(value.shape, cuts)
        found = draft.variable(INT64)
        with draft.nested() as body:
            is_true = self._assigned(elements.element(value.args[0], (at,)))
            draft.write(slot, value.shape, (found,), at)
        if extents:
            following = (found + convert(is_true, INT64),)
            body = [For(at, extents[at], tuple(body), (found,), (ZERO,), following)]
        else:
            body.insert(0, Assign((found,), (ZERO,)))
        self._account(value.size, extents, body)
        draft.statements += body
        return slot

    def _in_order(
        self, size: int, extents: Mapping[Value, Value], body: Sequence[Statement]
    ) -> None:
        self._account(size, extents, body)
        for counter in reversed(list(extents)):
            body = [For(counter, extents[counter], tuple(body))]
        self.draft.statements += body

    def _branch(self, branch: Value) -> None:
        draft, taken = self.draft, overwritten(branch)
        inputs = dict(enumerate(map(self._binding, branch.args)))
        results = results_of(branch, branch.attr.then)
        scalars = [at for at, x in enumerate(results) if x.size == 1]
        blocks, values = [], []
        for arm in branch.attr:
            with draft.nested() as statements:
                body = Body(draft, self)
                found = body.run(arm, inputs, set(taken.values()), taken)
            self._count(body.work, body.unspent)
            blocks.append(tuple(statements))
            values.append(_expressions(found, scalars))
        targets = tuple(draft.variable(results[at].dtype) for at in scalars)
        (condition,) = _expressions(inputs, [0])
        draft.statements.append(If(condition, blocks[0], blocks[1], targets, values[0], values[1]))
        for at, result in enumerate(results):
            self._bind(result, targets[scalars.index(at)] if at in scalars else inputs[taken[at]])

    def _loop(self, loop: Value) -> None:
        draft, (following, trips, most) = self.draft, loop.attr
        first_touch, first_private = len(draft.touches), len(draft.buffers)
        operands, counter = list(map(self._binding, loop.args)), draft.counter(most)
        scalars = [at for at, x in enumerate(following) if x.size == 1]
        tensors = set(range(len(following))).difference(scalars)
        state = tuple(draft.variable(following[at].dtype) for at in scalars)
        inputs = dict(enumerate(operands)) | dict(zip(scalars, state, strict=True))
        with draft.nested() as statements:
            body = Body(draft, self)
            found = body.run(following, inputs | {TRIP.attr: counter}, tensors, tensors)
        changes = state, _expressions(operands, scalars), _expressions(found, scalars)
        work = None if most is None or body.work is None else most * body.work
        made: For | While
        strips = None
        if loop.op == "while":
            made = While(counter, tuple(statements), *changes)
        else:
            extent = operands[-1] if trips is None else draft.argument(trips, counter)
            touches = draft.touches[first_touch:]
            is_free = not state and is_independent(counter, touches, first_private, counter)
            made = For(
                counter, _expressions([extent], [0])[0], tuple(statements), *changes, is_free
            )
            if len(draft.buffers) == first_private:
                made = vectorised(draft, made)
            if not is_free:
                strips = in_strips(draft, made, body.sweeps, touches)
                made = strips[2] if strips else made
            draft.shareable += [work] * (bool(is_free or strips) and self.is_nested)
        if self.is_nested and work is not None and surely_at_most(work, _UNWATCHED):
            self._count(work, work)
        else:
            self._count(work, _UNWATCHED)
            made = made._replace(body=(*made.body, *self._watch(made, body.unspent)))
        draft.statements.append(For(*strips[:2], (made,), is_independent=True) if strips else made)
        for at, result in enumerate(results_of(loop, following)):
            self._bind(result, inputs[at])

    def _watch(self, loop: For | While, trip_work: int) -> list[Statement]:
        """The statements that let a long loop be stopped. A short body polls once in many trips."""
        if any(isinstance(x, For | While | Fold) for x in each_statement(loop.body)):
            return [Spend(self.draft.argument(smallest(trip_work, _MOST_SPENT), "spent"))]
        if isinstance(loop, For) and loop.vectors:
            return []  # Each trip writes an element of its own, so they are no more than those.
        trips = self.draft.rules.trips_between_polls
        is_due = eq(loop.counter & trips - 1, trips - 1)
        return [If(is_due, (Spend(self.draft.argument(trips * trip_work, "spent")),))]


def _checks_as_written(order: Sequence[Value]) -> list[Value]:
    """The scalar checks in source order, if any is an assertion.

    An assertion must fail before the index that it guards, though neither depends on the other.
    """
    checks = [x for x in order if x.op == "check" and x.size == 1 and x.attr.place.line]
    if all(x.attr.is_index for x in checks):
        return []
    return sorted(checks, key=lambda x: x.attr.place[:2])


# The ops that have statements of their own. Each method gives the slot that it has written.
_WRITERS: dict[str, Callable[[Body, Value], int]] = {
    "overwrite": Body._overwrite,
    "update_slice": Body._update_slice,
    "scatter": Body._scatter,
    "scan": Body._scan,
    "nonzero": Body._nonzero,
}


def _lengths(tails: Tails, only: int | None = None) -> Tails:
    return {axis: x for axis, x in tails.items() if x.fill is None and only in (None, axis)}


def _expressions(
    bindings: Sequence[Binding] | Mapping[int, Binding], positions: Sequence[int]
) -> tuple[Value, ...]:
    return tuple(x for at in positions if isinstance(x := bindings[at], Value))
