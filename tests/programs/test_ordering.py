"""Scans, sorts and scatters, against their references on both devices."""

import numpy as np
import pytest

from tests.programs.ordering_cases import MAKERS, OrderingCases, case
from tests.programs.tensors import check, tensor

sweep = pytest.mark.sweep


def seeds(quick, total):
    return [*range(quick), *(pytest.param(seed, marks=sweep) for seed in range(quick, total))]


@pytest.mark.parametrize("seed", seeds(3, 45))
@pytest.mark.parametrize("op", MAKERS)
def test_an_op_matches_its_reference(devices, op, seed):
    operands, attrs = case(op, seed)
    check(devices, op, *operands, **attrs)


@pytest.mark.parametrize(
    ("op", "dtype", "shape", "attrs"),
    [
        ("Cumsum", "float32", (600_001,), {}),
        ("Cummax", "int16", (200_001, 3), {}),
        ("Cumprod", "complex64", (2, 4500), {"axis": 1}),
        ("Sort", "float32", (33_001,), {}),
        ("ArgSort", "float64", (2, 4501), {}),
        ("TopKV2", "float32", (2, 9001), {"k": 3}),
        pytest.param("Cumprod", "float64", (600_001,), {}, marks=sweep),
        pytest.param("Cumsum", "complex128", (3, 1100, 70), {"axis": 1}, marks=sweep),
        pytest.param("Sort", "uint8", (2, 140_001), {}, marks=sweep),
        pytest.param("ArgSort", "float16", (70_001,), {"descending": True}, marks=sweep),
        pytest.param("TopKV2", "int64", (200_001,), {"k": 20}, marks=sweep),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_long_axis(devices, op, dtype, shape, attrs):
    cases = OrderingCases(np.random.default_rng(0), dtype)
    x = tensor(shape, dtype) if op.startswith("Cum") else cases.tied(shape)
    check(devices, op, 1 + x / 100 if op == "Cumprod" else x, **attrs)
