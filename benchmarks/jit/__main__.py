"""The examples under `jit` on an engine, beside the same functions in NumPy."""

import runpy
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.harness import Row, interleaved, report
from service.engine import Engine
from tests.servers import ROOT


def example(page: str, name: str) -> Callable[..., Any]:
    return runpy.run_path(str(ROOT / "examples" / f"{page}.py"))[name].__wrapped__


def compare(engine: Engine, name: str, function: Callable[..., Any], *args: Any) -> Row:
    jitted = engine.jit(function, device="cpu")
    seconds = interleaved({"jit": lambda: jitted(*args), "NumPy": lambda: function(*args)})
    times = {f"{who}, ms": value * 1e3 for who, value in seconds.items()}
    return {"function": name, **times, "speed-up": seconds["NumPy"] / seconds["jit"]}


def main() -> None:
    engine, rng, tiny = Engine(), np.random.default_rng(0), np.ones(4, np.float32)
    book = rng.uniform(80, 120, 10**6), 100.0, rng.uniform(0.5, 2, 10**6), 0.05, 0.2
    points = rng.normal(size=(10**5, 8))
    plane = np.linspace(-2, 0.6, 400) + 1j * np.linspace(-1.1, 1.1, 300)[:, None]
    cases = {
        "tanh(x) * s + 1, 4 elements": (lambda x, s: np.tanh(x) * s + 1, tiny, 2.0),
        "Black-Scholes, 10^6 options": (example("black_scholes", "call_option"), *book),
        "k-means, 10^5 points": (example("kmeans", "step"), points, points[:16]),
        "heat, 512², 100 steps": (example("heat", "diffuse"), np.ones((512, 512), "f4"), 0.2, 100),
        "Mandelbrot, 100 steps": (example("mandelbrot", "escape_times"), plane, 100),
    }
    rows = [compare(engine, name, *case) for name, case in cases.items()]
    report("jit", {"Warm calls": rows}, {"a tiny call, µs": rows[0]["jit, ms"] * 1e3})


if __name__ == "__main__":
    main()
