"""Running a program that is cut into parts where it needs numbers that only a run can tell.

Those numbers are a *reading*. A part that ends at a cut gives its reading as its first output, and
then the tensors that it hands on to later parts. A *probe* is such a part with nothing planned
after it yet.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from compiler.errors import CompilerError, ProgramError
from compiler.plan import Plan
from compiler.request import Reading

# Each try but the last follows a reading that was new. A program has at most a few of those.
_MOST_TRIES = 100


class _Done(NamedTuple):
    part: Plan
    reading: Reading
    handed_on: Sequence[Any]


def run_in_parts(
    guess: tuple[Reading, ...],
    parts_for: Callable[[tuple[Reading, ...]], Sequence[Plan]],
    run: Callable[[Plan, list[Any]], list[Any]],
) -> tuple[list[Any], tuple[Reading, ...]]:
    """The outputs, and the readings that led to them, which are the best guess for the next call.

    A part hands on what the later ones need, so it is planned with those, for a guess at the
    readings. It runs only once all the readings before it are true. If its own then differs from
    the guess, the plan for the true one mostly begins with the same parts, which are not run again.
    """
    done: list[_Done] = []
    readings, confirmed = guess, 0
    for _ in range(_MOST_TRIES):
        try:
            parts = parts_for(readings)
        except ProgramError:
            if len(readings) == confirmed:
                raise
            readings = readings[:confirmed]  # The fault may lie in the guess.
            continue
        for at, part in enumerate(parts):
            is_last = at + 1 == len(parts)
            gives_outputs = is_last and not part.is_probe
            if gives_outputs or at == len(done) or not part.runs_as(done[at].part):
                del done[at:]
                outputs = run(part, [x for earlier in done for x in earlier.handed_on])
                if gives_outputs:
                    return outputs, readings[:at]
                done.append(_Done(part, tuple(outputs[0].tolist()), outputs[1:]))
            if is_last or done[at].reading != readings[at]:
                readings = (*readings[:at], done[at].reading, *readings[at + 1 :])
                confirmed = at + 1
                break
    raise CompilerError("the sizes that a program computes did not settle")
