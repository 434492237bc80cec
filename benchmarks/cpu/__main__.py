"""CPU kernels through `Engine.evaluate`, beside NumPy with SciPy, jitted XLA and numexpr.

Every contender uses the same inputs and all the cores it can, and allocates its outputs per call.
"""

import argparse
import re
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from os import cpu_count
from typing import Any

import numpy as np

from benchmarks.comparison import speedup_summary
from benchmarks.cpu import cases
from benchmarks.cpu.cases import Case
from benchmarks.cpu.peers import PEERS
from benchmarks.harness import (
    Call,
    against_fastest,
    interleaved,
    report,
    wall_clock,
)
from service.engine import Engine

Row = dict[str, Any]

OURS = "kernelmill"
SECTIONS: dict[str, Callable[[], Iterator[Case]]] = {
    "math": cases.math_functions,
    "fused": cases.fused_expressions,
    "memory": cases.memory_bound,
    "small": cases.small_calls,
    "table": cases.op_table,
    "casts": cases.casts,
    "broadcasts": cases.broadcasts,
    "reductions": cases.reductions,
    "pooling": cases.pooling,
    "matmul": cases.matrix_products,
}
GROUPS = {"headline": list(SECTIONS)[:4], "sweep": list(SECTIONS)[4:]}

_SAMPLE_SECONDS = 0.003
# A peer that is this many times slower than the fastest one is not timed in full.
_OUTCLASSED = 3


def agrees(ours: Any, theirs: Any) -> bool:
    """Compare a sample loosely, only to show that the peer was given the same job."""
    for a, b in zip(*(x if isinstance(x, tuple) else (x,) for x in (ours, theirs)), strict=True):
        a, b = np.asarray(a), np.asarray(b)
        if a.shape != b.shape:
            return False
        a, b = (x.ravel()[:1024].astype(np.complex128) for x in (a, b))
        if np.mean(np.isclose(a, b, rtol=0.05, atol=0.05, equal_nan=True)) < 0.9:
            return False
    return True


def peer_calls(case: Case, values: Mapping[str, Any]) -> Iterator[tuple[str, Call, Any]]:
    """Each peer that has the op in this dtype: its name, its call, and its first result."""
    for name, prepare in PEERS.items():
        try:
            call = prepare(case.expr, values)
            result = call()
        except (TypeError, ValueError, NameError, NotImplementedError):
            continue
        yield name, call, result


def _time(calls: Mapping[str, Call], rounds: int) -> dict[str, float]:
    """Seconds per call. The peers have run once, and the outclassed ones run just once more."""
    once = {name: wall_clock(call, 1) for name, call in calls.items() if name != OURS}
    quickest = min(once.values())
    limit = _OUTCLASSED * max(quickest, _SAMPLE_SECONDS)
    close = {name: call for name, call in calls.items() if once.get(name, 0) <= limit}
    if quickest > 10 * _SAMPLE_SECONDS:
        rounds = min(rounds, 3)
    return once | interleaved(close, rounds=rounds, sample_seconds=_SAMPLE_SECONDS)


def measure(engine: Engine, case: Case, rounds: int) -> Row:
    values = case.values()
    calls: dict[str, Call] = {OURS: lambda: engine.evaluate(case.expr, values, device="cpu")}
    result, differing = calls[OURS](), []
    for name, call, theirs in peer_calls(case, values):
        calls[name] = call
        differing += [] if agrees(result, theirs) else [name]
    seconds = _time(calls, rounds)
    fastest, ratio = against_fastest(seconds)
    arrays = [*values.values(), *(result if isinstance(result, tuple) else [result])]
    return {
        "case": case.name,
        "dtype": case.dtype,
        "elements": max(np.size(array) for array in arrays),
        **{f"{name} µs": seconds[name] * 1e6 if name in calls else None for name in (OURS, *PEERS)},
        "GB/s": sum(np.asarray(array).nbytes for array in arrays) / seconds[OURS] / 1e9,
        "fastest peer": fastest,
        "speedup": ratio,
        **({"other result": ", ".join(differing)} if differing else {}),
    }


def copy_bandwidth() -> float:
    """GB/s read and written by memcpy between existing buffers, on one core or on all."""
    source, target = np.ones((2, 2**27), np.uint8)
    threads = cpu_count() or 1
    parts = np.array_split(target, threads), np.array_split(source, threads)
    with ThreadPoolExecutor(threads) as pool:
        copies: dict[str, Call] = {
            "one": lambda: np.copyto(target, source),
            "all": lambda: list(pool.map(np.copyto, *parts)),
        }
        return 2 * source.nbytes / min(interleaved(copies).values()) / 1e9


def summarise(tables: Mapping[str, Sequence[Row]]) -> Row:
    summary: Row = {}
    for section, rows in tables.items():
        speedups = [row["speedup"] for row in rows]
        if section == "small":
            summary["small: slowest call, µs"] = max(row[f"{OURS} µs"] for row in rows)
            continue
        if section == "memory":
            summary["memory: lowest share of a copy"] = min(row["of a copy"] for row in rows)
        summary |= speedup_summary(rows, f"{section}: ")
        summary[f"{section}: under 0.8x"] = f"{sum(s < 0.8 for s in speedups)} of {len(rows)}"
    return summary


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.cpu", description=__doc__)
    choices = [*GROUPS, *SECTIONS]
    parser.add_argument("sections", nargs="*", help=f"of {', '.join(choices)}; default headline")
    parser.add_argument("--only", default="", help="a regular expression for 'CASE DTYPE'")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    named = options.sections or ["headline"]
    if unknown := set(named) - set(choices):
        parser.error(f"no section {', '.join(unknown)}; choose from {', '.join(choices)}")
    warnings.simplefilter("ignore")  # The peers warn of overflow in float16.

    engine, tables = Engine(), {}
    for section in [part for name in named for part in GROUPS.get(name, [name])]:
        chosen = [c for c in SECTIONS[section]() if re.search(options.only, f"{c.name} {c.dtype}")]
        print(f"{section}: {len(chosen)} cases", file=sys.stderr)
        if rows := [measure(engine, case, options.rounds) for case in chosen]:
            tables[section] = rows
        if section == "memory":
            copy = copy_bandwidth()
            for row in rows:
                row["of a copy"] = row["GB/s"] / copy
    is_whole = not options.only and len(named) == 1 and named[0] in GROUPS
    report(f"cpu_{named[0]}", tables, summarise(tables), is_whole=is_whole)


if __name__ == "__main__":
    main()
