"""A `while` that only counters end runs as a counted loop, with the same results."""

import itertools

import numpy as np
import pytest

from compiler.dtypes import BOOLEAN, INT8, INT64, UINT8
from compiler.ir.hlo.flow import TRIP, TensorLoop, placeholder
from compiler.ir.rewrite import walk
from compiler.ir.value import const, node
from compiler.passes.flow.counting import counted
from compiler.passes.scalar.evaluate import as_elements, evaluated
from compiler.request import Operand, Program, Request
from compiler.steps import launch_count
from service.engine import Engine

pytestmark = pytest.mark.sampled

TESTS = {
    "<": lambda i, n: i < n,
    "<=": lambda i, n: i <= n,
    ">": lambda i, n: i > n,
    ">=": lambda i, n: i >= n,
}


def trips_in_python(dtype, test, start, limit, step, tests_first):
    for trips in range(600):
        if (trips or tests_first) and not test(start, limit):
            return trips
        start = (start + step - dtype.min) % 2**dtype.bits + dtype.min
    return None


@pytest.mark.parametrize("dtype", [INT8, UINT8, INT64])
@pytest.mark.parametrize("is_planned", [True, False])
def test_a_count_is_right_wherever_one_is_found(dtype, is_planned):
    ends = [dtype.min, dtype.min + 3, 5, 20, dtype.max - 2, dtype.max]
    ends, found = ends if dtype.bits == 8 else [-30, 0, 5, 20], 0
    cases = itertools.product(TESTS.values(), ends, ends, (1, -1, 3, -7), (True, False))
    for test, start, limit, step, tests_first in cases:
        given = {node("input", dtype, (), at): x for at, x in enumerate((start, limit))}
        first, last = [const(x, dtype) for x in (start, limit)] if is_planned else given
        entry = test(first, last) if tests_first else const(True, BOOLEAN)
        trip, going, i = map(placeholder, (TRIP, entry, first))
        moved = i + step if step > 0 else i - -step
        loop = TensorLoop(None, None, trip, (going, i), (entry, first), (test(moved, last), moved))
        if (trips := counted(loop, set(given)).count) is None:
            continue
        if not isinstance(trips, int):
            elements = {x: as_elements([number], ()) for x, number in given.items()}
            trips = evaluated(walk([trips], given), elements)[trips].item()
        assert trips == trips_in_python(dtype, test, start, limit, step, tests_first)
        found += 1
    assert found >= 72


@pytest.mark.parametrize("trips", [10**3, 10**7])
def test_a_while_in_an_expression_is_counted(trips):
    text = f"i = 0\nwhile i < {trips}:\n    x = x @ x\n    i += 1\nx"
    plan = Engine().plan(
        Request(Program.of(expr=text), (Operand("x", "float32", (64, 64)),)), "host"
    )
    assert launch_count(plan.steps) >= trips


def test_a_counter_has_its_last_value_after_the_loop():
    text = "i = 1\nwhile i <= k[0]:\n    x[i] = x[i - 1] + i\n    i += 2\nx, i"
    engine = Engine()
    for limit in (-5, 1, 2, 9):
        names = {"x": np.arange(10.0), "k": np.array([limit])}
        x, i = engine.evaluate(text, names)
        exec(text, names)
        assert (x.tolist(), i) == (names["x"].tolist(), names["i"])
