"""Timing a model: the contenders' outputs are compared, and then they take turns."""

import functools
import time
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from benchmarks.harness import Call, against_fastest, interleaved, wall_clock
from benchmarks.models.cases import CASES, Case, Run
from benchmarks.models.contenders import in_kernelmill, in_onnxruntime, in_openvino
from tools.real_models import model_path

_PAUSE_SECONDS, _MOST_PAUSES = 0.002, 250


def clock_from_rest(call: Call, repeats: int) -> float:
    """Time the calls, once the threads of the last contender have stopped spinning."""
    for _ in range(_MOST_PAUSES):
        spent = time.process_time()
        time.sleep(_PAUSE_SECONDS)
        if time.process_time() - spent < _PAUSE_SECONDS / 10:
            return wall_clock(call, repeats)
    raise RuntimeError("a contender's threads go on spinning after its turn")


def _difference(model: str, who: str, found: np.ndarray, expected: np.ndarray) -> float:
    """The largest difference, as a share of the largest output. It fails if that is too much."""
    difference = float(abs(found - expected).max() / abs(expected).max())
    # OpenVINO strays further from ONNX Runtime than we may. Its check shows that it does the work.
    least_cosine, most = (0.95, 1e-3) if who == "openvino" else (0.99, 1e-4)
    if model.endswith("int8"):  # A last bit can move a value to the next of its 256 steps.
        cosine = np.vdot(found, expected) / (np.linalg.norm(found) * np.linalg.norm(expected))
        assert cosine > least_cosine, f"{model} in {who}: the cosine is {cosine}"
    else:
        assert difference < most, f"{model} in {who}: the outputs differ by {difference}"
    return difference


def _row(model: str, case: Case, runs: Mapping[str, Run], rounds: int) -> dict[str, Any]:
    calls = {who: functools.partial(case.job, run) for who, run in runs.items()}
    expected = calls["onnxruntime"]()
    differences = {who: _difference(model, who, call(), expected) for who, call in calls.items()}
    seconds = interleaved(calls, rounds=rounds, sample_seconds=0.05, clock=clock_from_rest)
    return {
        "model": model,
        "case": case.name,
        **{f"{who} ms": 1e3 * time for who, time in seconds.items()},
        "speedup": against_fastest(seconds)[1],
        "difference": f"{differences['kernelmill']:.0e}",
    }


def measure(model: str, threads: int, rounds: int) -> Iterator[dict[str, Any]]:
    path = model_path(model)
    runs = {"kernelmill": in_kernelmill(path, threads)}
    runs["onnxruntime"] = in_onnxruntime(path, threads)
    for case in CASES[model](model):
        runs["openvino"] = in_openvino(path, threads, case.shapes)
        yield _row(model, case, runs, rounds)
