"""Which loop of a statement goes along the lanes of a vector, if any does.

The choice is by a rough count of cycles. A load or a store is cheap if its lanes are neighbours in
memory, and a reduction along the lanes pays once to bring them together.
"""

import math
from collections.abc import Container, Iterable, Mapping, Sequence

from compiler.ir.rewrite import walk
from compiler.ir.serial import (
    Fold,
    For,
    If,
    Statement,
    Statements,
    While,
    Write,
    depends_on,
    each_statement,
    lane_variables,
    own_values,
    step_along,
    vector_width,
)
from compiler.ir.sizes import surely_at_most
from compiler.ir.value import Value
from compiler.passes.scalar.cost import instructions
from compiler.passes.serial.draft import Draft

_SCALAR_OP, _VECTOR_OP = 0.4, 0.6
# For each lane.
_GATHER, _SCATTER = 1.0, 2.5
_MASK, _JOINING_LANES, _ADDITION_LATENCY = 3, 12, 3
_CACHED_BYTES, _BYTES_PER_CYCLE = 1 << 22, 6
# Several vectors a trip hide latency, but only a short body is worth writing out so often.
_VECTORS, _LONGEST_REPEATED = 4, 150


def sweep_loops(draft: Draft, extents: Mapping[Value, Value], body: Statements) -> Statements:
    """Loops around a body whose trips are all independent, in the best order."""
    lanes = _Lanes(draft, body, extents)
    scalar = tuple(lanes.best_fold(x)[0] if isinstance(x, Fold) else x for x in body)
    trips = {counter: draft.trips[counter] for counter in extents}
    costs: dict[Value | None, float] = {None: math.prod(trips.values()) * lanes.cost(scalar)}
    for counter in reversed(trips) if lanes.width else ():
        others = math.prod(trips.values()) // trips[counter]
        costs[counter] = others * lanes.vector_cost(counter, body)
    best = min(costs, key=costs.__getitem__)
    if best is not None:
        scalar = (For(best, extents[best], body, is_independent=True, vectors=lanes.vectors(best)),)
    for counter in reversed([x for x in extents if x is not best]):
        scalar = (For(counter, extents[counter], scalar, is_independent=True),)
    return scalar


def vectorised(draft: Draft, loop: For) -> For:
    """A loop of the program's own, with several trips at once if that pays and is possible."""
    inner = list(each_statement(loop.body))
    lanes, varying = (
        _Lanes(draft, loop.body, [loop.counter]),
        lane_variables(loop.counter, loop.body),
    )

    def allows_lanes(x: Statement) -> bool:
        if isinstance(x, For | Fold):
            extents = [x.extent] if isinstance(x, For) else x.extents
            is_free = not x.vectors or (isinstance(x, Fold) and x in loop.body)
            return is_free and varying.isdisjoint(walk(extents))
        if isinstance(x, If):
            return not x.targets and varying.isdisjoint(walk([x.condition]))
        return not isinstance(x, While)

    if not (lanes.width and loop.is_independent and all(map(allows_lanes, inner))):
        return loop
    scalar_cost = draft.trips[loop.counter] * lanes.cost(loop.body)
    if lanes.vector_cost(loop.counter, loop.body) >= scalar_cost:
        return loop
    body = tuple(x._replace(vectors=0) if isinstance(x, Fold) else x for x in loop.body)
    return loop._replace(body=body, vectors=lanes.vectors(loop.counter))


class _Lanes:
    def __init__(self, draft: Draft, body: Statements, counters: Iterable[Value]) -> None:
        self.trips, self.most, self.buffers = draft.trips, draft.most, draft.buffers
        self.width = vector_width(body, draft.buffers, draft.rules.vector_bytes)
        values = [x for statement in each_statement(body) for x in own_values(statement)]
        # The rest is computed once, before the loops.
        self.changing = {*counters, *(x for one in each_statement(body) for x in _set_by(one))}
        for value in walk(values):
            if value.op == "load" or not self.changing.isdisjoint(value.args):
                self.changing.add(value)
        self.size = sum(map(instructions, self.changing))

    def vectors(self, counter: Value) -> int:
        is_long = self.trips[counter] >= 2 * _VECTORS * self.width
        return _VECTORS if is_long and self.size <= _LONGEST_REPEATED else 1

    def vector_cost(self, counter: Value, body: Statements) -> float:
        trip = self.cost(body, counter, lane_variables(counter, body))
        return _MASK + math.ceil(self.trips[counter] / self.width) * (trip + 1)

    def best_fold(self, fold: Fold) -> tuple[Fold, float]:
        terms = math.prod(self.trips[x] for x in fold.counters)
        best = fold, terms * max(_ADDITION_LATENCY, self._of_values(fold.terms, None, ()))
        for at, counter in enumerate(fold.counters if self.width else ()):
            steps = terms // self.trips[counter] * math.ceil(self.trips[counter] / self.width)
            step = 2 + self._of_values(fold.terms, counter, {counter})
            cost = _JOINING_LANES + steps * max(step, self.width * self._fetching(fold))
            if cost <= best[1]:
                counters, extents = (
                    (*x[:at], *x[at + 1 :], x[at]) for x in (fold.counters, fold.extents)
                )
                vectors = self.vectors(counter)
                best = fold._replace(counters=counters, extents=extents, vectors=vectors), cost
        return best

    def _fetching(self, fold: Fold) -> float:
        """The cycles that each term waits for memory, if the terms are too many for the caches."""
        loads = [
            x for x in walk(fold.terms) if x.op == "load" and depends_on(x.args, fold.counters)
        ]
        size = sum(x.dtype.itemsize for x in loads)
        terms = math.prod(self.most[x] or 1 for x in fold.counters)
        return 0 if surely_at_most(terms * size, _CACHED_BYTES) else size / _BYTES_PER_CYCLE

    def cost(
        self, body: Statements, along: Value | None = None, varying: Container[Value] = ()
    ) -> float:
        cycles, values = 0.0, list[Value]()
        for statement in body:
            if isinstance(statement, Fold) and along is None:
                cycles += self.best_fold(statement)[1]
            elif isinstance(statement, Fold):
                term = max(_ADDITION_LATENCY, self._of_values(statement.terms, along, varying))
                cycles += term * math.prod(self.trips[x] for x in statement.counters)
            elif isinstance(statement, For):
                trip = self.cost(statement.body, along, varying)
                trip += self._of_values(statement.following, along, varying)
                cycles += self.trips[statement.counter] * max(_ADDITION_LATENCY, trip)
            elif isinstance(statement, Write):
                is_dense = along is None or step_along(statement.position, along, varying) == 1
                cycles += 1 if is_dense else _SCATTER * self.width
                values += statement.values
            elif not isinstance(statement, If):
                values += own_values(statement)
        return cycles + self._of_values(values, along, varying)

    def _of_values(
        self, values: Sequence[Value], along: Value | None, varying: Container[Value]
    ) -> float:
        def is_gathered(x: Value) -> bool:
            return along is not None and step_along(x.args[0], along, varying) not in range(-1, 5)

        cycles = 0.0
        for x in walk(values, children=lambda x: () if x.op == "load" else x.args):
            if x.op == "load" and is_gathered(x):
                cycles += _GATHER * self.width * (2 if x.dtype.kind == "complex" else 1)
            elif x.args and x in self.changing:
                cycles += instructions(x) * (_SCALAR_OP if along is None else _VECTOR_OP)
        return cycles


def _set_by(statement: Statement) -> list[Value]:
    own = [statement.counter] if isinstance(statement, For | While) else []
    fields = ("targets", "state", "counters")
    return [*own, *(x for name in fields for x in getattr(statement, name, ()))]
