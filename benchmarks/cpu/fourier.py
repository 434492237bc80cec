"""Fourier transforms beside NumPy's, and SciPy's on all cores."""

import functools
import itertools
from typing import Any

import numpy as np
import scipy.fft

from benchmarks.comparison import comparison, speedup_summary
from benchmarks.harness import Call, interleaved, report
from compiler.request import Shape
from service.engine import Engine

CASES: list[tuple[str, Shape]] = [
    *[("fft", (length,)) for length in (1024, 4099, 2**16, 100_003, 2**20)],
    *[("fft", shape) for shape in ((8192, 16), (256, 1000), (256, 1024))],
    ("fft2", (512, 512)),
    *[("rfft", shape) for shape in ((2**20,), (3000, 400), (256, 625))],
    ("irfft", (256, 513)),
]


def measure(engine: Engine, name: str, shape: Shape, dtype: str) -> dict[str, Any]:
    re, im = np.random.default_rng(0).standard_normal((2, *shape)).astype(dtype)
    x = re if name == "rfft" else re + 1j * im
    calls: dict[str, Call] = {
        "kernelmill": functools.partial(engine.evaluate, f"np.fft.{name}(x)", {"x": x}, "cpu"),
        "numpy": functools.partial(getattr(np.fft, name), x),
        "scipy": functools.partial(getattr(scipy.fft, name), x, workers=-1),
    }
    expected = np.asarray(calls["numpy"]())
    np.testing.assert_allclose(calls["kernelmill"](), expected, atol=1e-5 * abs(expected).max())
    seconds = interleaved(calls)
    case = f"{name}: {'x'.join(map(str, shape))} {x.dtype}"
    return {"case": case, **comparison(seconds)}


def main() -> None:
    engine, cases = Engine(), itertools.product(CASES, ("float32", "float64"))
    rows = [measure(engine, name, shape, dtype) for (name, shape), dtype in cases]
    summary = speedup_summary(rows)
    report("fourier", {"Transforms": rows}, summary)


if __name__ == "__main__":
    main()
