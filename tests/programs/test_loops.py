"""Counted loops: inside one kernel if they are elementwise, and as repeated launches if not."""

import numpy as np
import pytest

from compiler.passes.flow import elementwise
from compiler.request import HOST
from compiler.steps import Repeat, each_launch, launch_count
from tests.compiler.plans import plan_for
from tests.programs.tensors import tensor

ELEMENTWISE = {
    "logistic": "for i in range({n}):\n    x = x * (3 - x) % 7\nx",
    "counter": "for i in range({n}):\n    x = x * 3 + i\nx",
    "swap": "y = x + 1\nfor i in range({n}):\n    x, y = y, x + y\nx, y",
    "invariant row": "r = x[0] * 5\nfor i in range({n}):\n    x = x * r + 1\nx",
    "scalar state": "s = x[0, 0]\nfor i in range({n}):\n    s = s * 3 + 1\n    x = x ^ s\nx, s",
    "nested": "for i in range({n}):\n    for j in range(3):\n        x = x * i + j + 1\nx",
    "bool state": "m = x > 0\nfor i in range({n}):\n    m = m ^ (x % 3 == 0)\n    x = x + 1\nm",
    "two loops": "for i in range({n}):\n    x = x * 3\nfor i in range({n}):\n    x = x + 7\nx",
}
LAUNCHED = {
    "stencil": "for i in range({n}):\n    x = x + np.roll(x, 1, axis=1)\nx",
    "reduction": "for i in range({n}):\n    x = x - x.max(axis=0) + i\nx * 2",
    "product": "w = x.T @ x\nfor i in range({n}):\n    x = x @ w + 1\nx",
    "swap": "y = x[::-1]\nfor i in range({n}):\n    x, y = y[:, ::-1], x + y\ny, x",
    "rows": "s = x[0] * 0\nfor i in range({n}):\n    s = s * 3 + x[i % 5]\ns",
    "nested": "for i in range({n}):\n    for j in range(3):\n        x = x[::-1] * j + x\nx",
    "two": "for i in range({n}):\n    x = x[::-1] * 3\nfor i in range(3):\n    x = -x[::-1]\nx",
}


def in_numpy(text, **inputs):
    *lines, last = text.splitlines()
    names = {"np": np, **inputs}
    with np.errstate(all="ignore"):
        exec("\n".join([*lines, f"outputs = {last}"]), names)
    return names["outputs"] if isinstance(names["outputs"], tuple) else (names["outputs"],)


def check(devices, text, **inputs):
    for outputs in devices.evaluate_each(text, inputs):
        for got, expected in zip(outputs, in_numpy(text, **inputs), strict=True):
            np.testing.assert_array_equal(got, expected, strict=True)


@pytest.mark.parametrize(
    "text", [*ELEMENTWISE.values(), *LAUNCHED.values()], ids=[*ELEMENTWISE, *LAUNCHED]
)
def test_a_loop_gives_numpys_values(devices, text):
    for trips in (0, 1, 6, 7):
        check(devices, text.format(n=trips), x=tensor((5, 37), "int64"))


def test_complex_state(devices):
    c = np.random.default_rng(0).integers(-1, 2, (70, 2)) @ [1, 1j]
    check(devices, "z = c\nfor i in range(4):\n    z = z * z + c\nz", c=c)


@pytest.mark.parametrize("target", [HOST, "sm_90"])
@pytest.mark.parametrize(
    "text", [*ELEMENTWISE.values(), *LAUNCHED.values()], ids=[*ELEMENTWISE, *LAUNCHED]
)
def test_the_number_of_trips_is_not_in_the_kernels(target, text):
    few, many = (plan_for(text.format(n=n), target, x=("int64", (5, 37))) for n in (10, 1000))
    assert (few.id, len(few.steps)) == (many.id, len(many.steps))


@pytest.mark.parametrize("target", [HOST, "sm_90"])
@pytest.mark.parametrize("name", ["logistic", "counter", "swap", "invariant row", "nested"])
def test_an_elementwise_loop_is_one_launch(target, name):
    plan = plan_for(ELEMENTWISE[name].format(n=1000), target, x=("int64", (5, 37)))
    assert (len(plan.launches), plan.scratch_bytes) == (1, ())


def test_a_loop_too_long_for_one_launch_goes_in_several(devices, monkeypatch):
    monkeypatch.setattr(elementwise, "_MOST_WORK", 50)
    monkeypatch.setattr(elementwise, "_WORK_IN_A_LAUNCH", 50)
    text = "for i in range(103):\n    x = x * 9 + i\nx"
    check(devices, text, x=tensor((37,), "int64"))
    assert any(isinstance(step, Repeat) for step in plan_for(text, x=("int64", (37,))).steps)


@pytest.mark.parametrize("target", [HOST, "sm_90"])
@pytest.mark.parametrize("trips", [(3000, 3000), (20_000, 1000), (300, 300, 300)])
def test_nested_loops_too_long_for_one_launch_are_planned(target, trips):
    heads = [f"{'    ' * depth}for i{depth} in range({n}):\n" for depth, n in enumerate(trips)]
    text = f"{''.join(heads)}{'    ' * len(trips)}x = sin(x) + 1\nx"
    plan = plan_for(text, target, x=("float32", (4,)))
    assert any(isinstance(step, Repeat) for step in plan.steps)


@pytest.mark.parametrize("most_work", [30, 100, 333, 1000])
def test_nested_loops_in_several_launches_give_numpys_values(devices, monkeypatch, most_work):
    monkeypatch.setattr(elementwise, "_MOST_WORK", most_work)
    text = "r = x[0] * 2\nfor i in range(23):\n    for j in range(17):\n        x = x * 9 + r\nx"
    check(devices, text, x=tensor((2, most_work), "int64"))


def test_a_loop_of_any_count_is_a_few_steps():
    plan = plan_for(LAUNCHED["stencil"].format(n=10**12), x=("int64", (5000, 3700)))
    assert launch_count(plan.steps) >= 10**12 and len(each_launch(plan.steps)) < 5
