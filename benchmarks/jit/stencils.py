"""Stencils that write in place under `jit`, beside the same loops rewritten for JAX.

Ours writes to the caller's NumPy arrays. XLA takes and gives its own, with no conversion.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from benchmarks.harness import Call, Row, geometric_mean, interleaved, report
from benchmarks.jit.programs import check
from service.engine import Engine

Array = Any
Rule = Callable[[Array], Array]


def line(u: Array) -> Array:
    return (u[:-2] + u[1:-1] + u[2:]) * 0.33333


def plane(u: Array) -> Array:
    return (u[1:-1, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] + u[2:, 1:-1] + u[:-2, 1:-1]) * 0.2


def volume(u: Array) -> Array:
    middle = u[1:-1, 1:-1, 1:-1]
    return (
        0.125 * (u[2:, 1:-1, 1:-1] - 2 * middle + u[:-2, 1:-1, 1:-1])
        + 0.125 * (u[1:-1, 2:, 1:-1] - 2 * middle + u[1:-1, :-2, 1:-1])
        + 0.125 * (u[1:-1, 1:-1, 2:] - 2 * middle + u[1:-1, 1:-1, :-2])
        + middle
    )


def with_numpy(rule: Rule, steps: int, a: Array, b: Array) -> None:
    inside = (slice(1, -1),) * a.ndim
    for _ in range(steps):
        b[inside] = rule(a)
        a[inside] = rule(b)


@functools.partial(jax.jit, static_argnums=(0, 1))
def with_jax(rule: Rule, steps: int, a: Array, b: Array) -> tuple[Array, Array]:
    inside = (slice(1, -1),) * a.ndim

    def step(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        b = state[1].at[inside].set(rule(state[0]))
        return state[0].at[inside].set(rule(b)), b

    return jax.lax.fori_loop(0, steps, step, (a, b))


CASES = [
    *((line, (12_000,), 3000), (line, (1_000_000,), 50)),
    *((plane, (350, 350), 80), (plane, (2000, 2000), 10)),
    *((volume, (40, 40, 40), 50), (volume, (150, 150, 150), 10)),
]


def measure(engine: Engine, rule: Rule, shape: tuple[int, ...], steps: int) -> Row:
    a, b = np.random.default_rng(0).uniform(1, 2, (2, *shape))
    ours, placed = engine.jit(with_numpy, device="cpu"), jax.device_put((a.copy(), b.copy()))
    calls: dict[str, Call] = {
        "kernelmill": lambda: ours(rule, steps, a, b),
        "xla": lambda: jax.block_until_ready(with_jax(rule, steps, *placed)),
    }
    name = f"{rule.__name__}, {'x'.join(map(str, shape))}, {steps} steps"
    calls["kernelmill"]()
    check(name, (a, b), calls["xla"]())
    seconds = interleaved(calls)
    times = {f"{who}, ms": value * 1e3 for who, value in seconds.items()}
    return {"case": name, **times, "speedup": seconds["xla"] / seconds["kernelmill"]}


def main() -> None:
    engine = Engine()
    rows: list[Any] = [measure(engine, *case) for case in CASES]
    speedups = [row["speedup"] for row in rows]
    summary = {
        f"speedup over XLA, geometric mean of {len(rows)}": geometric_mean(speedups),
        "the least speedup": min(speedups),
    }
    report("stencils", {"float64": rows}, summary)


if __name__ == "__main__":
    main()
