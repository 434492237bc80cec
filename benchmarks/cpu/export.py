"""Exported CPU libraries beside the engine, on the same arrays and threads, and their tiny calls.

The tiny call is timed from C, as a call through ctypes would take longer than the library does.
"""

import subprocess
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.harness import Row, geometric_mean, interleaved, report
from service.devices.buffers import pool
from service.engine import Engine
from tests.export.libraries import OK, Library, exported

STENCIL = "x[2:, 1:-1] + x[:-2, 1:-1] + x[1:-1, 2:] + x[1:-1, :-2] - 4 * x[1:-1, 1:-1]"
# A program, its input's declared shape, and the shapes to time.
PROGRAMS = {
    "softmax": ("softmax(x * 0.5)", ("N", 512), [(3001, 512), (40_000, 512)]),
    "stencil": (STENCIL, ("H", "W"), [(1000, 1500), (4000, 5000)]),
    "gelu": ("gelu(x)", ("N",), [(2_000_003,), (20_000_000,)]),
    "gram": ("x @ x.T", ("N", 384), [(700, 384), (2000, 384)]),
}

_TINY_CALLS = """
#include <stdio.h>
#include <time.h>
#include "softmax.h"
int main(void) {
    static float x[512], y[512];
    struct timespec start, end;
    softmax_t *self;
    int status = softmax_create(&self, 0);
    clock_gettime(CLOCK_MONOTONIC, &start);
    for (int i = 0; i < 1000000; i++) status |= softmax_run(self, x, y, 1);
    clock_gettime(CLOCK_MONOTONIC, &end);
    printf("%f", (end.tv_sec - start.tv_sec) + (end.tv_nsec - start.tv_nsec) / 1e9);
    return status;
}
"""


def beside_the_engine(engine: Engine, library: Library, text: str, x: np.ndarray) -> Row:
    expected = engine.evaluate(text, {"x": x}, "cpu")
    # The output is aligned to a cache line, as the engine's own outputs are.
    got, declared = pool.allocate(expected.shape, expected.dtype), PROGRAMS[library.name][1]
    sizes = [size for size, name in zip(x.shape, declared, strict=True) if isinstance(name, str)]
    assert library.run(library.handle, [x, got], sizes) == OK
    np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-4)
    contenders = {
        "engine": lambda: engine.evaluate(text, {"x": x}, "cpu"),
        "library": lambda: library.run(library.handle, [x, got], sizes),
    }
    seconds = interleaved(contenders, rounds=15, sample_seconds=0.02)
    return {
        "program": library.name,
        "shape": "x".join(map(str, x.shape)),
        **{f"{name}, ms": value * 1e3 for name, value in seconds.items()},
        "speed against the engine": seconds["engine"] / seconds["library"],
    }


def tiny_call_microseconds(folder: Path) -> float:
    command = ["cc", "-O2", "-pthread", "-I.", "-xc", "-", "-xnone", "libsoftmax.a", "-o", "tiny"]
    subprocess.run(command, input=_TINY_CALLS, text=True, check=True, cwd=folder)
    return float(subprocess.check_output([folder / "tiny"]))


def main() -> None:
    engine, generator, rows = Engine(), np.random.default_rng(0), []
    with tempfile.TemporaryDirectory() as scratch:
        for name, (text, declared, shapes) in PROGRAMS.items():
            with exported(Path(scratch, name), name, text, x=("float32", declared)) as library:
                arrays = (generator.standard_normal(shape, np.float32) for shape in shapes)
                rows += [beside_the_engine(engine, library, text, x) for x in arrays]
        softmax = Path(scratch, "softmax")
        speeds = [row["speed against the engine"] for row in rows]
        summary = {
            "speed against the engine, geometric mean": geometric_mean(speeds),
            "lowest": min(speeds),
            "softmax of 1x512 from C, µs": tiny_call_microseconds(softmax),
            "libsoftmax.so, KB": (softmax / "libsoftmax.so").stat().st_size / 1000,
        }
    report("export", {"float32, exported for any size": rows}, summary)


if __name__ == "__main__":
    main()
