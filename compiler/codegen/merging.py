"""Finding where a stretch of two merged runs begins, so that stretches can be made side by side."""

from typing import NamedTuple

from compiler.codegen.emitter import Emitter, State
from compiler.codegen.function import UNIFORM
from compiler.codegen.memory import read
from compiler.codegen.pointer import Pointer
from compiler.ir.machine import minimum, select
from compiler.ir.value import Value


class Runs(NamedTuple):
    """Two ranges of a buffer, in each of which the keys ascend."""

    left: Value
    left_end: Value
    right: Value
    right_end: Value

    @classmethod
    def around(cls, row: Value, length: Value, run: Value, place: Value) -> "Runs":
        """The two runs that cover a place in the row that starts at `row`.

        `run` is the length of each, and is a power of two.
        """
        first = place & -(2 * run)
        middle, end = minimum(first + run, length), minimum(first + 2 * run, length)
        return cls(row + first, row + middle, row + middle, row + end)


def runs_at(out: Emitter, keys: Pointer, runs: Runs, merged: Value) -> Runs:
    """What is left of the runs once `merged` keys have been taken, by binary search.

    In a tie, the left run's key is taken first.
    """

    def halve(low: Value, high: Value) -> State:
        middle = low + (high - low >> 1)
        (own,) = read(out, keys, runs.left + middle)
        (other,) = read(out, keys, runs.right + (merged - 1 - middle))
        return [select(own <= other, middle + 1, low), select(own <= other, high, middle)]

    least = merged - minimum(merged, runs.right_end - runs.right)
    most = minimum(merged, runs.left_end - runs.left)
    (taken,) = out.repeat(least, lambda low, high: low < high, halve, [most], UNIFORM, compact=True)
    return runs._replace(left=runs.left + taken, right=runs.right + (merged - taken))
