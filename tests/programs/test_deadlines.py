"""CPU work stops soon after its deadline, however much each element costs."""

import time

import numpy as np
import pytest

from compiler.request import Program
from service.devices.cpu import CpuDevice
from service.engine import Engine
from service.system.deadline import Deadline, DeadlineError
from tests.both_devices import request_for


def costly(x, steps=30):
    """Each step's quotient is huge, so it takes the remainder's longest path."""
    return " + ".join(f"({x}) % {step + 1}e-300" for step in range(steps))


def huge(*shape):
    return np.full(shape, 1e150)


CUBE = {"x": huge(4096, 1, 1), "y": huge(4096, 1), "z": huge(4096)}
POOL = 'max_pool(x * y, ksize=1, strides=1, padding="VALID")'


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.sweep)


@pytest.mark.parametrize(
    ("expr", "inputs"),
    [
        (f"sum({costly('x * y + z')})", CUBE),
        slow(f"t = {costly('x * y + z')}\nsum(t), sum(t * 2), sum(t * 3), sum(t * 4)", CUBE),
        slow(f"max({costly('x * y + z')}, axis=[0, 1])", CUBE),
        slow(f"sum({costly('x * y')}, axis=1)", {"x": huge(8, 1), "y": huge(2**20)}),
        slow(f"sum({costly('x * y')}, axis=0)", {"x": huge(2**14, 1), "y": huge(2**16)}),
        slow(costly("x * y", 200), {"x": huge(2**10, 1), "y": huge(2**14)}),
        slow(f"cumsum({costly('x * y')})", {"x": huge(2**4, 1), "y": huge(2**20)}),
        slow(f"sort({costly('x * y', 200)})", {"x": huge(2**8, 1), "y": huge(2**16)}),
        slow(
            f"UnsortedSegmentSum({costly('x * y')}, i, num_segments=1)",
            {"x": huge(2**20, 1), "y": huge(16), "i": np.zeros(2**20, np.int8)},
        ),
        slow(costly("x @ y", 200), {"x": huge(2**12, 2), "y": huge(2, 2**12)}),
        slow(costly(POOL, 100), {"x": huge(1, 4, 4, 1), "y": huge(2**19)}),
        slow(
            "sum((x * y + z)" + " * 0.999" * 500 + ")",
            {k: v * 1e-305 * 1e-160 for k, v in CUBE.items()},
        ),
    ],
    ids=range(12),
)
def test_costly_elements(expr, inputs):
    """Measured in this thread's CPU time, which a busy machine does not stretch."""
    engine, request = Engine(cpu=CpuDevice(threads=1)), request_for(Program.of(expr=expr), inputs)
    engine.prepare(request, "cpu")
    started = time.thread_time()
    with pytest.raises(DeadlineError):
        engine.execute(request, list(inputs.values()), deadline=Deadline(0.1))
    assert time.thread_time() - started < 1.1


@pytest.mark.parametrize("flags", ["", "transpose_a=True", "transpose_b=True"])
def test_a_very_deep_product_is_split(flags):
    rng, depth = np.random.default_rng(0), 2**24 + 1
    a, b = np.zeros((2, depth), np.int8), np.zeros((depth, 3), np.int8)
    a[:, :: 2**20], b[:: 2**20] = rng.integers(-9, 9, (2, 17)), rng.integers(-9, 9, (17, 3))
    inputs = {"a": a.T.copy() if "_a" in flags else a, "b": b.T.copy() if "_b" in flags else b}
    text, engine = f"matmul(a, b, {flags})", Engine()
    launch = engine.plan(request_for(Program.of(expr=text), inputs), "host").launches[0]
    assert launch.grid[0] > 1
    np.testing.assert_array_equal(engine.evaluate(text, inputs), a[:, :: 2**20] @ b[:: 2**20])


def test_a_pool_with_more_channels_than_a_task_holds():
    x = np.random.default_rng(0).random((1, 2, 3, 20_001), np.float32)
    got = Engine().run("MaxPool", x, ksize=2, strides=1, padding="VALID")
    np.testing.assert_array_equal(got[0, 0], np.maximum(x[0, :, :2], x[0, :, 1:]).max(0))
