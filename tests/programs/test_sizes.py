"""Sizes as formulas: their algebra, and the plans that are evaluated from them."""

import itertools
import operator
import random

import numpy as np
import pytest

from compiler import pipeline
from compiler.errors import ProgramError
from compiler.ir import sizes
from compiler.request import HOST, Operand, Program, Request
from compiler.templates import families
from tests.programs.tensors import tensor
from tests.programs.test_loops import in_numpy

_BINARY = [
    *(operator.add, operator.sub, operator.mul, operator.mul, operator.floordiv, operator.mod),
    *(sizes.smallest, sizes.largest, sizes.ceil_div, min, max),
    *(lambda x, y: x if x < y else y + 1, lambda x, y: x * y // y, lambda x, y: x + (x == y)),
    lambda x, y: 1 << abs(x).bit_length(),
]


def formula(seed, *symbols):
    generator, values = random.Random(seed), [*symbols, 1, 2, 3, -4]
    for _ in range(7):
        values.append(generator.choice(_BINARY)(values[-1], generator.choice(values)))
        values[-1] = values[-1] or symbols[0]
    return values[-1]


@pytest.mark.parametrize("named", [False, True])
def test_a_formula_holds_wherever_its_guards_do(named):
    generator, passed = random.Random(0), 0
    for seed in range(300):
        trace = sizes.SizeTrace()
        symbolic = formula(seed, *(trace.symbol(x, generator.randint(2, 9), named) for x in "ab"))
        for a, b in itertools.product([2, 3, 4, 7, 12], repeat=2):
            value_of = trace.evaluator({"a": a, "b": b})
            if all(guard.holds(value_of(guard.size)) for guard in trace.guards):
                assert value_of(symbolic) == formula(seed, a, b)
                passed += 1
    assert passed > 3000


# Each with its inputs' shapes, as letters for the sizes that vary.
PROGRAMS = {
    "x * y + 1": {"x": "ab", "y": "b"},
    "x.T * 2 + y": {"x": "ab", "y": "ba"},
    "x[1:, ::2] - x[:-1, ::-2]": {"x": "ab"},
    "(x + y).reshape(-1)[::3]": {"x": "ab", "y": "b"},
    "x.reshape(x.shape[1], x.shape[0]) + y": {"x": "ab", "y": "a"},
    "x.sum(axis=0), x - x.sum(axis=1, keepdims=True)": {"x": "ab"},
    "x @ y.T + x.shape[1]": {"x": "ab", "y": "cb"},
    "np.concatenate([x, y, x]) * np.arange(x.shape[1])": {"x": "ab", "y": "cb"},
    "np.pad(x, 2)[1:, 3:].sum(axis=1)": {"x": "ab"},
    "np.einsum('abc,cb->ab', x, y)": {"x": "abc", "y": "cb"},
    "np.tile(x, (2, 1)).argmax(axis=0)": {"x": "ab"},
    "for i in range(x.shape[0]):\n    x = x[:, ::-1] + i\nx": {"x": "ab"},
}


@pytest.mark.sampled
@pytest.mark.parametrize("named", [False, True], ids=["inferred", "named"])
@pytest.mark.parametrize("text", PROGRAMS, ids=range(len(PROGRAMS)))
def test_one_program_on_many_shapes(devices, text, named):
    generator = random.Random(text)
    for _ in range(10):
        size = {letter: generator.choice([0, 1, 2, 2, 3, 3, 4, 5, 6, 40]) for letter in "abc"}
        letters = PROGRAMS[text]
        inputs = {x: tensor(tuple(map(size.get, letters[x])), "int64") for x in letters}
        operands = [
            Operand(name, "int64", x.shape, size_names=tuple(letters[name]) * named)
            for name, x in inputs.items()
        ]
        request = Request(Program.of(expr=text), tuple(operands))
        try:
            expected = in_numpy(text, **inputs)
        except ValueError:
            with pytest.raises(ProgramError):
                pipeline.plan(request, HOST)
            continue
        device = generator.choice(["cpu", "gpu"])
        outputs = devices.engine.execute(request, list(inputs.values()), device).outputs
        for got, value in zip(outputs, expected, strict=True):
            np.testing.assert_array_equal(got, value, strict=True)


@pytest.mark.parametrize("target", [HOST, "sm_90"])
def test_a_new_shape_is_evaluated_and_not_planned(monkeypatch, target):
    def plan(rows):
        operands = (Operand("x", "float32", (rows, 520)), Operand("w", "float32", (520, 200)))
        return pipeline.plan(Request(Program.of(expr="softmax(x @ w) + 1"), operands), target)

    planned, make_plan = [], families.make_plan
    monkeypatch.setattr(families, "make_plan", lambda *x: planned.append(x) or make_plan(*x))
    for plan_of_rows in map(plan, range(20, 300)):
        fresh = make_plan(plan_of_rows.request, target, plan_of_rows.limits)
        assert (plan_of_rows.id, plan_of_rows.steps) == (fresh.id, fresh.steps)
        assert (plan_of_rows.outputs, plan_of_rows.scratch_bytes) == (
            fresh.outputs,
            fresh.scratch_bytes,
        )
    assert len(planned) <= 3


def test_a_name_stands_for_one_size():
    operands = [Operand(x, "int32", (n,), size_names=("N",)) for x, n in (("x", 1), ("y", 3))]
    with pytest.raises(ProgramError, match="both 1 and 3"):
        pipeline.plan(Request(Program.of(expr="x + y"), tuple(operands)), HOST)
