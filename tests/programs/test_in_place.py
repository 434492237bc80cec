"""Loops that change a few rows of their state on each trip."""

import numpy as np
import pytest

from compiler.request import Program
from compiler.steps import Launch, each_step
from tests.both_devices import request_for
from tests.programs.tensors import tensor

_BODIES = [
    "x[k[i]] = v * 2\n    v = -v",
    "x[k[i]] += v",
    "x[k] = v\n    v = v + v",
    "x[k[i]] = x[k[i]][::-1] - x[0]",
    "x[k[i], k[i]] = v[i]\n    y[k[i], k[i]] = v[i]",
    "x[k[i]] = v\n    v = x[2] - v",
    "t = x[3].copy()\n    x[k[i]] = v\n    v = t",
    "x[k[i]] = v\n    y = x.copy()",
    "for j in range(9):\n        x[k[j]] = v\n        v = -v\n    y = y - x",
]
_QUICK = {(0, "float16"), (3, "complex64"), (4, "int8"), (6, "float32")}


def _program(body, trips):
    return f"for i in range({trips}):\n    {body}\nx + 0, y + 0, v + 0, k + 0"


def _inputs(dtype, rows=12):
    x, y = (np.round(tensor((rows, 300), "float32", seed) * 2).astype(dtype) for seed in (0, 1))
    return {"x": x, "y": y, "v": x[1] - y[2], "k": np.int32([3, 0, 3, 11, 2, -1, 5, 5, 7, 1, 3])}


@pytest.mark.parametrize(
    ("body", "dtype"),
    [
        pytest.param(body, dtype, marks=() if (at, dtype) in _QUICK else pytest.mark.sweep)
        for at, body in enumerate(_BODIES)
        for dtype in ("int8", "float16", "float32", "complex64")
    ],
)
def test_a_loop_of_updates_agrees_with_numpy(devices, body, dtype):
    for trips in (10, 11):
        inputs = _inputs(dtype)
        expected = {name: x.copy() for name, x in inputs.items()}
        exec(_program(body, trips), {}, expected)
        for got, name in zip(devices.evaluate(_program(body, trips), inputs), "xyvk", strict=True):
            np.testing.assert_array_equal(got, expected[name])


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("target", ["host", "sm_80"])
def test_a_trip_costs_the_same_however_many_rows_there_are(cpu_engine, target, dtype):
    def trip(rows):
        request = request_for(Program.of(expr=_program(_BODIES[3], 10)), _inputs(dtype, rows))
        steps = each_step(cpu_engine.plan(request, target).steps)
        launches = [(x, times) for x, times in steps if isinstance(x, Launch)]
        in_loop = [x for x, times in launches if times > 1 or x.entry.startswith("serial")]
        assert in_loop
        return [(launch.grid, launch.task_cost) for launch in in_loop]

    assert trip(5000) == trip(50)
