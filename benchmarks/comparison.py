"""The columns and the summary that most comparisons with peers share."""

from collections.abc import Mapping, Sequence
from typing import Any

from benchmarks.harness import against_fastest, geometric_mean


def comparison(seconds: Mapping[str, float]) -> dict[str, Any]:
    """Each contender's microseconds, the fastest peer, and our speedup over it."""
    fastest, speedup = against_fastest(seconds)
    times = {f"{contender} µs": 1e6 * each for contender, each in seconds.items()}
    return {**times, "fastest peer": fastest, "speedup": speedup}


def speedup_summary(rows: Sequence[Mapping[str, Any]], prefix: str = "") -> dict[str, Any]:
    speedups = [row["speedup"] for row in rows]
    return {
        f"{prefix}geometric mean speedup": geometric_mean(speedups),
        f"{prefix}lowest speedup": min(speedups),
    }
