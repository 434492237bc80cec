"""The tests of openxla/stablehlo. None may give a wrong value, and few may be refused."""

import contextlib
import random
import re

import numpy as np
import pytest

from compiler.dtypes import parse_dtype
from compiler.errors import ProgramError
from compiler.ir.printing.stages import tensor_type
from tests.reference.errors import assert_same_bits
from tests.reference.formats import widened
from tests.stablehlo.corpus import as_array, cases, needs_corpus, programs
from tests.stablehlo.modules import define, plan, run

pytestmark = [pytest.mark.xla, needs_corpus]

_TOLERANCES = {"float16": 1e-2, "bfloat16": 5e-2, "float32": 1e-4, "float64": 1e-9}
_PARTS = 16
_ENUMS = {"comparison_direction": "comparison_direction", "compare_type": "comparison_type"}


def check_program(program, engine=None):
    arrays = map(as_array, program["inputs"])
    outputs = run(program["module"], *arrays, engine=engine)
    for got, expected in zip(outputs, map(as_array, program["expected"]), strict=True):
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape), program["id"]
        tolerance = _TOLERANCES.get(parse_dtype(got.dtype.name).part.name)
        if program["exact"] or tolerance is None:
            np.testing.assert_array_equal(widened(got), widened(expected), program["id"])
        else:
            pair = widened(got), widened(expected)
            np.testing.assert_allclose(*pair, tolerance, tolerance, err_msg=program["id"])


def check_case(case):
    expected = as_array(case["expected"])
    *types, result = (
        tensor_type(parse_dtype(x["dtype"]), x["shape"])
        for x in (*case["inputs"], case["expected"])
    )
    names = [f"%x{at}" for at in range(len(types))]
    enums = [f"{k} = #stablehlo<{_ENUMS[k]} {x}>" for k, x in case["attrs"].items() if k in _ENUMS]
    module = f"""func.func @main({", ".join(map("{}: {}".format, names, types))}) -> {result} {{
      %y = "{case["op"]}"({", ".join(names)}) {{{", ".join(enums)}}}
        : ({", ".join(types)}) -> {result}
      return %y : {result}
    }}"""
    (got,) = run(module, *map(as_array, case["inputs"]))
    if case["exact"] or expected.dtype.kind in "biu":
        assert_same_bits(got, expected)
    else:
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
        np.testing.assert_allclose(widened(got), widened(expected), 0, 1e-4, err_msg=case["id"])


def test_a_sample_on_the_cpu():
    for program in random.Random(0).sample(programs(), 25):
        check_program(program)
    for case in random.Random(0).sample(cases(), 8):
        check_case(case)


def test_a_sample_on_a_gpu(gpu_engine):
    for program in random.Random(1).sample(programs(), 6):
        check_program(program, gpu_engine)


@pytest.mark.sweep
@pytest.mark.parametrize("part", range(_PARTS))
def test_everything_on_the_cpu(part):
    for program in programs()[part::_PARTS]:
        check_program(program)
    for case in cases()[part::_PARTS]:
        check_case(case)


@pytest.mark.sweep
@pytest.mark.parametrize("part", range(_PARTS))
def test_every_program_on_a_gpu(gpu_engine, part):
    for program in programs()[part::_PARTS]:
        check_program(program, gpu_engine)


@pytest.mark.sweep
def test_an_edited_module_is_planned_or_refused():
    """Dynamic sizes hide from MLIR's checks whatever another edit then breaks."""
    chance = random.Random(2)
    for program in chance.choices([x for x in programs() if len(x["module"]) < 5000], k=1500):
        text, arrays = program["module"], list(map(as_array, program["inputs"]))
        if arrays and arrays[0].ndim and chance.random() < 0.7:
            text = re.sub(rf"(?<=[<x]){chance.choice(arrays[0].shape)}x", "?x", text)
        if chance.random() < 0.5:
            start, end = chance.choice([x.span() for x in re.finditer(r"\b\d+\b", text)])
            text = f"{text[:start]}{chance.choice([-1, 0, 1, 2, 7, 2**40])}{text[end:]}"
        with contextlib.suppress(ProgramError):
            specs = define(text).inputs
            shapes = [[chance.randrange(7) if n is None else n for n in x.shape] for x in specs]
            plan(text, *(np.broadcast_to(0, shape) for shape in shapes))
