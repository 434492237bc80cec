"""The elementwise interpreter tests of openxla/stablehlo, where a copy lies beside the project."""

import numpy as np
import pytest

from tests.reference import REFERENCES
from tests.reference.errors import assert_same_bits
from tests.reference.formats import widened
from tests.stablehlo.corpus import as_array, cases, needs_corpus

_RENAMED = {
    "add": "AddV2",
    "and": "BitwiseAnd",
    "clamp": "ClipByValue",
    "convert": "Cast",
    "cosine": "Cos",
    "divide": "Div",
    "exponential": "Exp",
    "exponential_minus_one": "Expm1",
    "log_plus_one": "Log1p",
    "logistic": "Sigmoid",
    "multiply": "Mul",
    "negate": "Neg",
    "not": "Invert",
    "or": "BitwiseOr",
    "popcnt": "PopulationCount",
    "power": "Pow",
    "remainder": "TruncateMod",
    "round_nearest_even": "Rint",
    "select": "SelectV2",
    "shift_left": "LeftShift",
    "sine": "Sin",
    "subtract": "Sub",
    "xor": "BitwiseXor",
    "EQ": "Equal",
    "NE": "NotEqual",
    "LT": "Less",
    "LE": "LessEqual",
    "GT": "Greater",
    "GE": "GreaterEqual",
}


def our_op(case):
    name = case["attrs"].get("comparison_direction") or case["op"].removeprefix("stablehlo.")
    return _RENAMED.get(name) or name.title().replace("_", "")


def _cases():
    if not cases():  # An empty list of parameters is an error.
        return [pytest.param(None, id="no corpus", marks=needs_corpus)]
    return [
        pytest.param(case, id=case["id"])
        for case in cases()
        if case["inputs"][-1]["dtype"] in REFERENCES.get(our_op(case), ())
    ]


@pytest.mark.sampled
@pytest.mark.parametrize("case", _cases())
def test_stablehlo_case(cpu_engine, case):
    op, expected = our_op(case), as_array(case["expected"])
    inputs = [as_array(tensor) for tensor in case["inputs"]]
    attrs = {"to": expected.dtype.name} if op == "Cast" else {}
    if op == "ClipByValue":
        inputs[:2] = inputs[1::-1]
    if op == "Cast" and inputs[0].dtype.kind == "c" and expected.dtype == bool:
        expected = expected | (inputs[0].imag != 0)  # StableHLO looks at the real part alone.
    got = cpu_engine.run(op, *inputs, **attrs)
    if op == "PopulationCount":
        expected = expected.astype(np.uint8)
    if case["exact"] or expected.dtype.kind in "biu":
        assert_same_bits(got, expected)
    else:
        assert got.dtype == expected.dtype
        np.testing.assert_allclose(widened(got), widened(expected), rtol=0, atol=1e-4)
