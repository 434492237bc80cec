"""NPBench's NumPy kernels under `jit`, beside its Numba versions. NPBENCH names their folder."""

import argparse
import functools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import Call, Row, geometric_mean, interleaved, report, wall_clock
from service.engine import Engine
from tests.language import npbench


def measure(folder: Path, preset: str, rounds: int) -> Row:
    kernel, given = npbench.kernel_in(folder, "numpy"), npbench.arguments(folder, preset)
    ours, args = Engine().jit(kernel, device="cpu"), npbench.copied(given)
    first = wall_clock(lambda: ours(*args), 1)
    pairs = zip(args, given, strict=True)
    written = [(x, y) for x, y in pairs if isinstance(x, np.ndarray) and not np.array_equal(x, y)]

    def clock(call: Call, repeats: int) -> float:
        """Every call starts from the same arguments."""
        seconds = 0.0
        for _ in range(repeats):
            for argument, original in written:
                argument[...] = original
            started = time.perf_counter()
            call()
            seconds += time.perf_counter() - started
        return seconds

    npbench.assert_same_outcome(folder, *(npbench.outcome(x, given) for x in (ours, kernel)))
    functions: dict[str, Callable[..., Any]] = {"kernelmill": ours}
    functions["numba"] = npbench.kernel_in(folder, "numba")
    calls = {name: functools.partial(function, *args) for name, function in functions.items()}
    seconds = interleaved(calls, rounds=rounds, clock=clock)
    return {
        "case": folder.name,
        "first call, ms": first * 1e3,
        **{f"{name}, ms": value * 1e3 for name, value in seconds.items()},
        "speedup": seconds["numba"] / seconds["kernelmill"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="just these kernels, with no results file")
    parser.add_argument("--preset", default="M")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if not npbench.KERNELS:
        print("npbench is left out: NPBENCH names no folder of kernels")
        return
    folders = [x for x in npbench.KERNELS if x.name in options.names or not options.names]
    rows: list[Any] = [measure(x, options.preset, options.rounds) for x in folders]
    speedups = [row["speedup"] for row in rows]
    summary = {
        f"speedup over Numba, geometric mean of {len(rows)}": geometric_mean(speedups),
        "the least speedup": min(speedups),
        "the longest first call, ms": max(row["first call, ms"] for row in rows),
    }
    is_whole = not options.names and options.preset == parser.get_default("preset")
    report("npbench", {f"Preset {options.preset}": rows}, summary, is_whole=is_whole)


if __name__ == "__main__":
    main()
