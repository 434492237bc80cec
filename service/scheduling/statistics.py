"""Counts and times of this service's calls of each model, in the form that Triton gives them."""

import collections
import math
import time
from typing import Any, NamedTuple

import cachetools

_MOST_VERSIONS = 10_000
_STAGES = ("compute_input", "queue", "compute_infer", "compute_output")


class JobTimes(NamedTuple):
    """When a job was submitted and was done, by `time.perf_counter`, and how long it ran."""

    submitted: float
    done: float
    run_seconds: float
    # How many requests shared that run.
    batch_size: int = 1

    @property
    def queue_seconds(self) -> float:
        return max(0.0, self.done - self.submitted - self.run_seconds)


class _Requests:
    """The requests that have run in batches of one size, and their seconds in each stage."""

    def __init__(self) -> None:
        self.count = 0
        self.seconds = dict.fromkeys(_STAGES, 0.0)

    def describe(self, size: int) -> dict[str, Any]:
        """A batch counts once, with the mean of its requests' times."""
        batches, stages = math.ceil(self.count / size), self.seconds.items()
        durations = {x: _duration(batches, seconds / size) for x, seconds in stages if x != "queue"}
        return {"batch_size": size, **durations}


class ModelCounts:
    """The counts of one version of a model. Use them on the event loop."""

    def __init__(self) -> None:
        self._failures = 0
        self._failed_seconds = self._last_success_at = 0.0
        self._by_batch_size = collections.defaultdict[int, _Requests](_Requests)

    def note_success(self, started: float, job: JobTimes) -> None:
        self._last_success_at = time.time()
        requests = self._by_batch_size[job.batch_size]
        requests.count += 1
        seconds = requests.seconds
        seconds["compute_input"] += job.submitted - started
        seconds["queue"] += job.queue_seconds
        seconds["compute_infer"] += job.run_seconds
        seconds["compute_output"] += time.perf_counter() - job.done

    def note_failure(self, started: float) -> None:
        self._failures += 1
        self._failed_seconds += time.perf_counter() - started

    def describe(self, name: str, version: int) -> dict[str, Any]:
        every = self._by_batch_size.values()
        successes = sum(x.count for x in every)
        stages = {stage: sum(x.seconds[stage] for x in every) for stage in _STAGES}
        batches = [x.describe(size) for size, x in sorted(self._by_batch_size.items())]
        return {
            "name": name,
            "version": str(version),
            "last_inference": int(self._last_success_at * 1e3),
            "inference_count": successes,
            "execution_count": sum(x["compute_infer"]["count"] for x in batches),
            "inference_stats": {
                "success": _duration(successes, sum(stages.values())),
                "fail": _duration(self._failures, self._failed_seconds),
                **{stage: _duration(successes, seconds) for stage, seconds in stages.items()},
                # Triton's clients read these, which are about a cache of answers. We have none.
                "cache_hit": _duration(0, 0),
                "cache_miss": _duration(0, 0),
            },
            "batch_stats": batches,
        }


class Statistics:
    def __init__(self) -> None:
        self._counts = cachetools.FIFOCache[tuple[str, int], ModelCounts](_MOST_VERSIONS)

    def of(self, name: str, version: int) -> ModelCounts:
        try:
            return self._counts[name, version]
        except KeyError:
            return self._counts.setdefault((name, version), ModelCounts())

    def describe(self, name: str, version: int) -> dict[str, Any]:
        return (self._counts.get((name, version)) or ModelCounts()).describe(name, version)


def _duration(count: int, seconds: float) -> dict[str, int]:
    return {"count": count, "ns": round(seconds * 1e9)}
