"""Whole NumPy programs under `jit`, beside NumPy itself and jitted XLA.

Ours and NumPy take and give NumPy arrays. XLA takes and gives its own, with no conversion.
"""

import argparse
import re
import types
from typing import Any

import jax
import numpy as np

from benchmarks.comparison import comparison, speedup_summary
from benchmarks.harness import Call, interleaved, report
from benchmarks.jit.numpy_programs import PROGRAMS, Function, NumpyProgram
from service.engine import Engine

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_platforms", "cpu")

# The tolerance, in epsilons of the largest value. NumPy's own sums and scans gather this much.
_EPSILONS = 1000


def with_jax(function: Function) -> Function:
    """The function, and those of its module that it calls, with `jax.numpy` for `np`."""
    names: dict[str, Any] = {}
    for name, value in function.__globals__.items():
        is_own = isinstance(value, types.FunctionType) and value.__globals__ is function.__globals__
        names[name] = types.FunctionType(value.__code__, names) if is_own else value
    names["np"] = jax.numpy
    return types.FunctionType(function.__code__, names)


def check(name: str, got: Any, expected: Any) -> None:
    got, expected = np.asarray(got), np.asarray(expected)
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape), f"{name}: {got.dtype}"
    is_float = expected.dtype.kind == "f"
    tolerance = _EPSILONS * np.finfo(got.dtype).eps * abs(expected).max() if is_float else 0
    np.testing.assert_allclose(got, expected, rtol=0, atol=tolerance, err_msg=name)


def measure(engine: Engine, name: str, program: NumpyProgram, rounds: int) -> dict[str, Any]:
    rng = np.random.default_rng(0)
    inputs = [make(rng) for make in program.inputs]
    ours, xla = engine.jit(program.function, device="cpu"), jax.jit(with_jax(program.for_jax))
    placed = jax.device_put(inputs)
    calls: dict[str, Call] = {
        "kernelmill": lambda: ours(*inputs),
        "numpy": lambda: program.function(*inputs),
        "xla": lambda: xla(*placed).block_until_ready(),
    }
    expected = calls["numpy"]()
    for contender in ("kernelmill", "xla"):
        check(f"{name} by {contender}", calls[contender](), expected)
    seconds = interleaved(calls, rounds=rounds)
    return {"case": name, "family": program.family, **comparison(seconds)}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.jit.programs", description=__doc__)
    parser.add_argument("--only", default="", help="a regular expression for 'CASE FAMILY'")
    parser.add_argument("--rounds", type=int, default=7)
    options, engine = parser.parse_args(), Engine()
    rows = [
        measure(engine, name, program, options.rounds)
        for name, program in PROGRAMS.items()
        if re.search(options.only, f"{name} {program.family}")
    ]
    slow = sum(row["speedup"] < 0.8 for row in rows)
    summary = speedup_summary(rows) | {"under 0.8x": f"{slow} of {len(rows)}"}
    report("programs", {"NumPy programs": rows}, summary, is_whole=not options.only)


if __name__ == "__main__":
    main()
