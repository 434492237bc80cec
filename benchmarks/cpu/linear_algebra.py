"""Solvers and factorisations beside NumPy's and SciPy's, which run OpenBLAS on all cores."""

import functools
from typing import Any

import numpy as np
import scipy.linalg

from benchmarks.comparison import comparison, speedup_summary
from benchmarks.harness import Call, interleaved, report
from compiler.request import Shape
from service.engine import Engine

TEXTS = {
    "cholesky": "np.linalg.cholesky(p)",
    "solve": "np.linalg.solve(a, v)",
    "inv": "np.linalg.inv(a)",
    "slogdet": "np.linalg.slogdet(a)[1]",
    "solve_triangular": "scipy.linalg.solve_triangular(p, a, check_finite=False)",
}
CASES: list[tuple[Shape, str]] = [
    *[((size, size), "float64") for size in (8, 100, 500, 2000)],
    ((200, 200), "complex128"),
    ((10_000, 3, 3), "float64"),
]


def measure(engine: Engine, name: str, shape: Shape, dtype: str) -> dict[str, Any]:
    re, im = np.random.default_rng(0).standard_normal((2, *shape))
    a = re if dtype == "float64" else re + 1j * im
    arrays = {
        "a": a,
        "p": a @ a.conj().mT + shape[-1] * np.eye(shape[-1]),
        "v": a.flat[: shape[-1]],
    }
    code = compile(TEXTS[name], name, "eval")
    used = {x: arrays[x] for x in arrays if x in code.co_names}
    calls: dict[str, Call] = {
        "kernelmill": functools.partial(engine.evaluate, TEXTS[name], used, "cpu"),
        "numpy": functools.partial(eval, code, {"np": np, "scipy": scipy}, used),
    }
    expected = np.asarray(calls["numpy"]())
    np.testing.assert_allclose(calls["kernelmill"](), expected, atol=1e-9 * abs(expected).max())
    seconds = interleaved(calls)
    case = f"{name}: {'x'.join(map(str, shape))} {dtype}"
    return {"case": case, **comparison(seconds)}


def main() -> None:
    engine = Engine()
    # SciPy goes over a batch in Python, which is no fair peer.
    cases = [(x, *y) for y in CASES for x in TEXTS if len(y[0]) == 2 or "scipy" not in TEXTS[x]]
    rows = [measure(engine, *case) for case in cases]
    summary = speedup_summary(rows)
    report("linear_algebra", {"Solvers and factorisations": rows}, summary)


if __name__ == "__main__":
    main()
