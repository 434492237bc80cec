"""NPBench's kernels under `jit`, if the variable NPBENCH names a folder with a folder for each."""

import json
import os
import runpy
from pathlib import Path

import numpy as np
import pytest

FOLDER = os.getenv("NPBENCH")
KERNELS = sorted(Path(FOLDER).glob("*/info.json")) if FOLDER else []


def leaves(result):
    return [] if result is None else [*result] if isinstance(result, tuple) else [result]


@pytest.mark.sweep
@pytest.mark.skipif(not KERNELS, reason="NPBENCH names no folder of kernels")
@pytest.mark.parametrize("mill", ["engine", "client"])
@pytest.mark.parametrize("info", KERNELS or [Path()], ids=lambda x: x.parent.name)
def test_a_kernel_has_numpys_results_and_effects(request, mill, info):
    about = json.loads(info.read_text())["benchmark"]
    data = dict(about["parameters"]["S"])
    if init := about.get("init"):
        make = runpy.run_path(info.parent / "inputs.py")[init["func_name"]]
        made = make(*[data[name] for name in init["input_args"]])
        data.update(zip(init["output_args"], leaves(made), strict=False))
    kernel = runpy.run_path(info.parent / "with_numpy.py")[about["func_name"]]
    outcomes = []
    for function in (request.getfixturevalue(mill).jit(kernel), kernel):
        args = [data[name] for name in about["input_args"]]
        args = [x.copy() if isinstance(x, np.ndarray) else x for x in args]
        outcomes.append([*leaves(function(*args)), *args])
    for got, expected in zip(*outcomes, strict=True):
        assert type(got) is type(expected) and np.result_type(got) == np.result_type(expected)
        # NPBench's own test of a result.
        is_close = np.allclose(got, expected, 1e-5, 1e-8, equal_nan=True)
        assert is_close or np.linalg.norm(got - expected) <= 1e-5 * np.linalg.norm(expected)
