"""NPBench's kernels, from the folder that the variable NPBENCH names. Each has a folder in it."""

import json
import os
import runpy
from pathlib import Path

import numpy as np

FOLDER = os.getenv("NPBENCH")
KERNELS = sorted(x.parent for x in Path(FOLDER).glob("*/info.json")) if FOLDER else []


def _about(folder):
    return json.loads((folder / "info.json").read_text())["benchmark"]


def _leaves(result):
    return [] if result is None else [*result] if isinstance(result, tuple) else [result]


def kernel_in(folder, library):
    return runpy.run_path(folder / f"with_{library}.py")[_about(folder)["func_name"]]


def arguments(folder, preset):
    about = _about(folder)
    data = dict(about["parameters"][preset])
    if init := about.get("init"):
        make = runpy.run_path(folder / "inputs.py")[init["func_name"]]
        made = make(*[data[name] for name in init["input_args"]])
        data.update(zip(init["output_args"], _leaves(made), strict=False))
    return [data[name] for name in about["input_args"]]


def copied(args):
    return [x.copy(order="K") if isinstance(x, np.ndarray) else x for x in args]


def outcome(function, args):
    """What it returns, and then its arguments."""
    args = copied(args)
    return [*_leaves(function(*args)), *args]


def assert_same_outcome(folder, got, expected):
    """By NPBench's own test of a result."""
    about = {"rtol": 1e-5, "atol": 1e-8, "norm_error": 1e-5} | _about(folder)
    for ours, theirs in zip(got, expected, strict=True):
        assert type(ours) is type(theirs) and np.result_type(ours) == np.result_type(theirs)
        if not np.allclose(ours, theirs, about["rtol"], about["atol"], equal_nan=True):
            assert np.linalg.norm(ours - theirs) <= about["norm_error"] * np.linalg.norm(theirs)
