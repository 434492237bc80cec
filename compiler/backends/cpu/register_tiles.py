"""The inner loop of every product: a tile of sums that stays in registers."""

from collections.abc import Callable

from compiler.backends.cpu.emitter import CpuEmitter
from compiler.codegen.accumulators import multiply_add
from compiler.codegen.emitter import State
from compiler.codegen.function import Lanes
from compiler.codegen.memory import Parts
from compiler.ir.value import Value

MultiplyAdd = Callable[[Parts, Parts, Parts], Parts]


def outer_products(
    out: CpuEmitter,
    sums: list[Parts],
    lanes: Lanes,
    length: Value,
    a: Callable[[int, Value], Parts],
    b: Callable[[Value], Parts],
    add: MultiplyAdd = multiply_add,
) -> list[Parts]:
    """`sums[row] += a(row, k) * b(k)` for each k below `length`: `a` is a scalar, `b` has lanes."""
    parts = len(sums[0])

    def rows(state: State) -> list[Parts]:
        return [state[at : at + parts] for at in range(0, len(state), parts)]

    def step(k: Value, *state: Value) -> State:
        vector = b(k)
        after: list[Value] = []
        for row, before in enumerate(rows(state)):
            after += add(before, a(row, k), vector)
            out.emit(after)  # Row by row, so that one element of `a` is live at a time.
        return after

    return rows(out.loop(0, length, 1, step, [part for row in sums for part in row], lanes))
