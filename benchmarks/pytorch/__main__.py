"""Unchanged modules under `torch.compile`, beside eager PyTorch and Inductor, on the CPU.

    python -m benchmarks.pytorch [PATTERN]

Each contender's result is first compared with eager mode's. Inductor's own freezing is timed too,
though it is not on by default. First calls are timed in new processes, after PyTorch is imported.
"""

import argparse
import copy
import functools
import json
import os
import re
import subprocess
import sys
import tempfile
import time
import warnings

import torch

from benchmarks.harness import Call, Row, geometric_mean, interleaved, report, wall_clock
from benchmarks.pytorch.cases import CASES, TRAINING, Case, made

_COMPILERS = {
    "inductor": {"backend": "inductor"},
    "inductor, frozen": {"backend": "inductor", "options": {"freezing": True}},
    "kernelmill": {"backend": "kernelmill", "options": {"strict": True}},
    "kernelmill, frozen": {"backend": "kernelmill", "options": {"strict": True, "freeze": True}},
}
_STARTED = ("MiniLM, 128 tokens", "MobileNetV3")
_TOLERANCE = 1e-4
# PyTorch's threads spin for about this long after a call, and would slow the next contender.
_SPIN_SECONDS = 0.02


def _after_a_pause(call: Call, repeats: int) -> float:
    time.sleep(_SPIN_SECONDS)
    call()
    return wall_clock(call, repeats)


def _timed(calls: dict[str, Call]) -> dict[str, float]:
    want = calls["eager"]()
    for name, call in calls.items():
        error = (call() - want).abs().max() / want.abs().max()
        assert error < _TOLERANCE, f"{name} is off by {error:.2g}"
    seconds = interleaved(calls, sample_seconds=0.04, clock=_after_a_pause)
    return {name: 1e3 * x for name, x in seconds.items()}


def _inference(name: str) -> Row:
    torch._dynamo.reset()
    module, request = made(CASES, name)
    calls = {"eager": functools.partial(request, module)}
    with torch.no_grad():
        for contender, options in _COMPILERS.items():
            # Dynamo reads Inductor's setting as it traces.
            with torch._inductor.config.patch(freezing=contender == "inductor, frozen"):
                calls[contender] = functools.partial(request, torch.compile(module, **options))
                calls[contender]()
        ms = _timed(calls)
    peer = min(ms["eager"], ms["inductor"])
    return {
        "model": name,
        **{f"{contender}, ms": x for contender, x in ms.items()},
        "speedup": peer / ms["kernelmill"],
        "frozen speedup": peer / ms["kernelmill, frozen"],
        "over frozen Inductor": min(peer, ms["inductor, frozen"]) / ms["kernelmill, frozen"],
    }


def _step(case: Case, forward: object, optimiser: torch.optim.Optimizer) -> torch.Tensor:
    optimiser.zero_grad()
    (loss := case.request(forward).square().mean()).backward()
    optimiser.step()
    return loss.detach()


def _training(name: str) -> Row:
    """The rate is 0, so that every step starts from the same parameters."""
    torch._dynamo.reset()
    case, calls = made(TRAINING, name), {}
    for contender in ("eager", "inductor", "kernelmill"):
        module = copy.deepcopy(case.module)
        forward = (
            torch.compile(module, **_COMPILERS[contender]) if contender in _COMPILERS else module
        )
        calls[contender] = functools.partial(
            _step, case, forward, torch.optim.SGD(module.parameters(), 0)
        )
    ms = _timed(calls)
    speedup = min(ms["eager"], ms["inductor"]) / ms["kernelmill"]
    return {"model": name, **{f"{x}, ms": ms[x] for x in ms}, "training speedup": speedup}


def _first_call(name: str, contender: str) -> None:
    module, request = made(CASES, name)
    started = time.perf_counter()
    with torch.no_grad():
        request(torch.compile(module, **_COMPILERS[contender]))
    print(json.dumps(time.perf_counter() - started))


def _first_calls(name: str) -> Row:
    seconds = {}
    for contender in ("inductor", "kernelmill"):
        with tempfile.TemporaryDirectory() as folder:
            # Inductor keeps its precompiled headers under TMPDIR, whatever its cache's folder is.
            caches = ("TMPDIR", "TORCHINDUCTOR_CACHE_DIR", "KERNELMILL_CACHE_DIR")
            command = [sys.executable, "-m", "benchmarks.pytorch", "--first-call", name, contender]
            for cache in ("cold", "second process"):
                environment = os.environ | dict.fromkeys(caches, folder)
                printed = subprocess.check_output(command, env=environment, text=True)
                seconds[f"{contender}, {cache}, s"] = json.loads(printed.splitlines()[-1])
    return {
        "model": name,
        **seconds,
        "sooner": seconds["inductor, cold, s"] / seconds["kernelmill, cold, s"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="of the models' names")
    parser.add_argument("--first-call", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    if arguments.first_call:
        return _first_call(*arguments.first_call)

    def rows(measure, names):
        return [measure(name) for name in names if re.search(arguments.pattern, name)]

    tables = {"Inference": rows(_inference, CASES), "A training step": rows(_training, TRAINING)}
    tables["The first call"] = rows(_first_calls, _STARTED)
    summary = {}
    for column in ("speedup", "frozen speedup", "over frozen Inductor"):
        speedups = [row[column] for row in tables["Inference"]]
        summary[f"{column}, geometric mean"] = geometric_mean(speedups)
        summary[f"{column}, lowest"] = min(speedups)
    for row in tables["A training step"]:
        summary[f"training speedup, {row['model']}"] = row["training speedup"]
    for row in tables["The first call"]:
        summary[f"cold first call, times as soon as Inductor's, {row['model']}"] = row["sooner"]
    report("pytorch", tables, summary, is_whole=not arguments.pattern)


if __name__ == "__main__":
    main()
