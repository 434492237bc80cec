"""`for` and `while`, with the body traced once for all the trips.

What the body changes becomes the loop's state: the variables that it binds again, and the arrays
that it writes to. The body is traced on a guess at that state and its forms, and again if the guess
was wrong. A first trip that is unlike the others is peeled off.
"""

import ast
from collections.abc import Callable
from typing import Protocol

from compiler.dtypes import BOOLEAN
from compiler.errors import Failure, LimitError, ProgramError, ValuesNeeded
from compiler.frontend.arrays import integers
from compiler.frontend.arrays.cells import changes, forget_sharers, next_serial
from compiler.frontend.arrays.integers import Integer
from compiler.frontend.arrays.sequences import RandomAccess
from compiler.frontend.arrays.untyped import typed
from compiler.frontend.expression.flow.branches import Condition, Exit, branch
from compiler.frontend.expression.flow.liveness import Liveness
from compiler.frontend.expression.flow.loop_memory import LoopMemory
from compiler.frontend.expression.flow.loop_slots import StateTensor, TripsDiffer
from compiler.frontend.expression.flow.loop_state import GuessChanged, LoopState
from compiler.frontend.expression.free_names import stored_names
from compiler.frontend.expression.scopes import UNBOUND, Scope
from compiler.frontend.tracing import MustUnroll, current, op
from compiler.ir.hlo.flow import TRIP, TensorLoop, placeholder
from compiler.ir.value import Value

_MOST_PEELED = 2
_MOST_ATTEMPTS = 12
_STEPS_PER_ATTEMPT = 60
# A loop this short is unrolled if its shapes change, so that every size in it stays known.
_SHORT = 64

Loop = ast.For | ast.While


class LoopInterpreter(Protocol):
    """What a loop needs of the interpreter."""

    scope: Scope
    # The loops whose first trip must be peeled, and for each loop the names that it writes to.
    peeled: set[object]
    written: dict[Loop, set[str]]

    @property
    def liveness(self) -> Liveness: ...
    def assign(self, target: ast.expr, value: object) -> None: ...
    def run(self, body: list[ast.stmt]) -> Exit: ...
    def test(self, tree: ast.expr) -> Condition: ...


def unless_broken(
    interpreter: LoopInterpreter, loop: Loop, last: Exit, rest: Callable[[], Exit]
) -> Exit:
    """Runs the `rest` of a loop, unless its `last` trip has ended in a `break` or a `return`."""
    live = interpreter.liveness.after[loop] | interpreter.liveness.into_trip[loop]
    ended = last._replace(jumped=True, broke=True)
    return branch(interpreter.scope, loop, last.broke, lambda: ended, rest, live)


class TracedLoop:
    """A loop that stays in the graph. `items` are what a `for` runs over."""

    def __init__(
        self, interpreter: LoopInterpreter, loop: Loop, items: RandomAccess | None
    ) -> None:
        self.interpreter, self.loop, self.items, self.tracing = interpreter, loop, items, current()
        self.count: Integer | None = items and items.count
        self.is_counted = self.count is not None and not isinstance(self.count, Value)
        self.live = interpreter.liveness.after[loop] | interpreter.liveness.into_trip[loop]

    @property
    def is_short(self) -> bool:
        return bool(self.is_counted and self.count <= _SHORT)  # type: ignore[operator]

    def run(self, done: int = 0) -> Exit:
        """Traces the trips after the `done` that are peeled. The exit says if a jump ended them."""
        going = self._goes_on(done)
        if going is False:
            return Exit()
        is_last = self.is_counted and self.count == done + 1
        if not is_last and (done or self.loop not in self.interpreter.peeled):
            try:
                return self._traced(done, going)
            except TripsDiffer as difference:
                if done == _MOST_PEELED:
                    raise MustUnroll(self.loop, str(difference)) from None

        def peeled() -> Exit:
            return unless_broken(
                self.interpreter, self.loop, self._trip(done), lambda: self.run(done + 1)
            )

        return branch(
            self.interpreter.scope, self.loop, going, peeled, Exit, self.live, prefers_then=True
        )

    def _goes_on(self, done: Integer) -> Condition:
        if isinstance(self.loop, ast.While):
            return self.interpreter.test(self.loop.test)
        assert self.count is not None
        return integers.is_below(done, self.count)

    def _trip(self, at: Integer) -> Exit:
        if isinstance(self.loop, ast.For) and self.items:
            self.interpreter.assign(self.loop.target, self.items.item(at))
        return self.interpreter.run(self.loop.body)

    def _traced(self, done: int, going: Condition) -> Exit:
        interpreter, loop, ops = self.interpreter, self.loop, self.tracing.ops
        head = [loop.target] if isinstance(loop, ast.For) else []
        bound = set(stored_names([*head, *loop.body]))
        written = interpreter.written.setdefault(loop, _written_names(loop))
        may_widen = not self.is_short
        memory = LoopMemory(loop, carries_sharers=loop in interpreter.peeled)
        state = LoopState(interpreter.scope, loop, memory, not self.is_counted, may_widen)
        state.guess(bound & interpreter.liveness.into_trip[loop], _only_updated(loop), written)
        for _ in range(_MOST_ATTEMPTS):
            try:
                return self._attempt(state, done, going, bound)
            except GuessChanged:
                self.tracing.ops = ops
                written.update(state.written_names())
            except (LimitError, ValuesNeeded):
                raise
            except (TripsDiffer, ProgramError, MustUnroll) as stop:
                self.tracing.ops = ops
                # A real error shows again in the trip that is peeled, where more is known.
                is_own = isinstance(stop, MustUnroll) and stop.flow is loop and not done
                is_error = isinstance(stop, Failure) or (
                    self.is_counted and isinstance(stop, ProgramError)
                )
                if not (is_own or is_error or isinstance(stop, TripsDiffer)):
                    raise
                raise TripsDiffer(getattr(stop, "cause", getattr(stop, "reason", stop))) from None
        raise TripsDiffer("the shapes of its variables keep growing")

    def _attempt(self, state: LoopState, done: int, going: Condition, bound: set[str]) -> Exit:
        """Traces the body once, on the current guess. `bound` has the names that it may bind."""
        tracing, scope, liveness = self.tracing, self.interpreter.scope, self.interpreter.liveness
        tracing.spend(_STEPS_PER_ATTEMPT + 2 * len(scope.names))
        remaining = None if self.count is None else integers.minus(self.count, done)
        most = None if remaining is None else integers.extremes(remaining)[1]
        most = most if most is None or most < 2**48 else None
        trip, before, began = placeholder(TRIP), scope.names, next_serial()
        tracing.flows[trip] = self.loop
        if most is not None:
            tracing.builder.ranges[trip] = 0, most - 1
            tracing.counters.add(trip)
        state.begin(began)
        tracing.trips[began], appends = most, len(tracing.appends)
        scope.names = before | dict.fromkeys(bound - liveness.into_trip[self.loop], UNBOUND)
        try:
            with tracing.body(self.loop, began), changes() as written:
                state.enter()
                ended = self._trip(integers.plus(trip, done))
                ends_by_count = ended.broke is False and remaining is not None
                again = None if ends_by_count else self._again(ended, integers.plus(trip, done + 1))
                state.leave(bound & liveness.after[self.loop], ended)
            state.check(written)
        except Exception:
            forget_sharers(began, next_serial())
            del tracing.appends[appends:]
            raise
        finally:
            scope.names = before
        tensors = [*state.tensors]
        if again is not None:
            tensors.insert(0, StateTensor(typed(going, BOOLEAN), placeholder(again), again))
        inside, initial = tuple(x.inside for x in tensors), tuple(x.initial for x in tensors)
        following = tuple(x.following for x in tensors)
        count = remaining if again is None else None
        loop = TensorLoop(count, most, trip, inside, initial, following)
        results = tracing.builder.closed(loop) if tensors else ()
        tracing.flows |= dict.fromkeys(results, self.loop)
        if again is not None and remaining is None:
            if not tracing.bodies:
                tracing.loop_flags += (results[0],)
            elif not state.tensors or again is typed(True, BOOLEAN):
                # Once it has begun it never ends, which no later value would show.
                tracing.add_token(op("LogicalNot", results[0]))
        end = next_serial()
        finished = state.finish(results[again is not None :], going)
        forget_sharers(began, end)
        if self.is_counted and ends_by_count:
            self._assign_last_number()
            lists = dict.fromkeys(x.owner for x in tracing.appends[appends:])
            for owner in lists:
                owner.count_trips(loop, results)
        return finished

    def _assign_last_number(self) -> None:
        """Binds the target to the range's last number, so that it stays known when planning."""
        loop, items = self.loop, self.items
        assert isinstance(loop, ast.For) and items is not None
        if items.is_range and set(stored_names(loop.body)).isdisjoint(stored_names([loop.target])):
            self.interpreter.assign(loop.target, items.item(integers.minus(items.count, 1)))

    def _again(self, ended: Exit, following: Integer) -> Value:
        """A bool scalar that says whether another trip follows this one."""

        def goes_on() -> Exit:
            return Exit(value=self._goes_on(following))

        found = branch(
            self.interpreter.scope, self.loop, ended.broke, lambda: Exit(value=False), goes_on
        )
        return typed(found.value, BOOLEAN)  # type: ignore[arg-type]


def _written_names(loop: Loop) -> set[str]:
    """The names of the arrays that the loop's own text assigns into."""
    names = set()
    for tree in ast.walk(loop):
        if isinstance(tree, ast.Subscript) and isinstance(tree.ctx, ast.Store):
            while isinstance(tree, ast.Subscript):
                tree = tree.value
            names.update([tree.id] if isinstance(tree, ast.Name) else [])
    return names


def _only_updated(loop: Loop) -> set[str]:
    """The names that only augmented assignments bind. Those change an array in place."""
    targets = [x.target for x in ast.walk(loop) if isinstance(x, ast.AugAssign)]
    updated = [x.id for x in targets if isinstance(x, ast.Name)]
    bound = list(stored_names([loop]))
    return {name for name in updated if updated.count(name) == bound.count(name)}
