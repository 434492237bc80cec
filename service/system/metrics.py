"""What the service tells Prometheus."""

import functools
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

NAMESPACE = "kernelmill"

_SECONDS = (0.0001, 0.0003, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 60)

_BATCH_SIZES = (1, 2, 4, 8, 16, 32, 64)

MOST_MODEL_NAMES = 100
# The models beyond that many share this label, which no model can have as its name.
OTHER_MODELS = "(other)"
# A name that has had no request for this long gives way to a new one.
_IDLE_SECONDS = 3600

ReadValues = Callable[[], Mapping[tuple[str, ...], float]]


class Metrics:
    """Every label's values come from a small fixed set, never from a request's text."""

    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        self.models = ModelMetrics()
        ProcessCollector(namespace=NAMESPACE, registry=self.registry)
        requests = self._counter("requests", "Requests answered", "route", "status")
        self.executions = self._counter("executions", "Executions that succeeded", "device")
        self.retries = self._counter("retries", "Jobs sent again because their worker was lost")
        self.cpu_fallbacks = self._counter(
            "cpu_fallbacks", "Requests for the device auto that found no GPU"
        )
        request_seconds = self._histogram("request_seconds", "Whole requests", "route")
        stage_seconds = self._histogram("stage_seconds", "Stages of a request", "stage")
        # Finding a series by its labels costs more than updating it.
        self._requests = functools.cache(requests.labels)
        self._request_seconds = functools.cache(request_seconds.labels)
        self._stage_seconds = functools.cache(stage_seconds.labels)

    def observe_request(self, route: str, status: int, seconds: float) -> None:
        self._requests(route, status).inc()
        self._request_seconds(route).observe(seconds)

    def observe_stages(self, timings_ms: Mapping[str, float]) -> None:
        for stage, milliseconds in timings_ms.items():
            self._stage_seconds(stage).observe(milliseconds / 1e3)

    def watch_gauge(self, name: str, summary: str, labels: list[str], read: ReadValues) -> None:
        """Report a level that its owner keeps, by reading it at each scrape."""
        self.registry.register(_Watcher(GaugeMetricFamily, name, summary, labels, read))

    def watch_counter(self, name: str, summary: str, labels: list[str], read: ReadValues) -> None:
        self.registry.register(_Watcher(CounterMetricFamily, name, summary, labels, read))

    def _counter(self, name: str, summary: str, *labels: str) -> Counter:
        return Counter(name, summary, labels, NAMESPACE, registry=self.registry)

    def _histogram(self, name: str, summary: str, *labels: str) -> Histogram:
        return Histogram(name, summary, labels, NAMESPACE, registry=self.registry, buckets=_SECONDS)


class _ModelSeries(NamedTuple):
    requests: Any
    errors: Any
    queue_seconds: Any
    run_seconds: Any
    batch_size: Any


class ModelMetrics:
    """Each model's metrics, in a registry of their own, as only keys may see a model's name.

    Use it only on the event loop, and only with the names of models that exist.
    """

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.registry = CollectorRegistry()
        common: Any = {"labelnames": ["model"], "namespace": NAMESPACE, "registry": self.registry}
        self._families = _ModelSeries(
            Counter("model_requests", "Requests for a model", **common),
            Counter("model_errors", "Requests for a model that failed", **common),
            Histogram("model_queue_seconds", "Waits for a run", buckets=_SECONDS, **common),
            Histogram("model_run_seconds", "Each request's run", buckets=_SECONDS, **common),
            Histogram("model_batch_size", "Each request's batch", buckets=_BATCH_SIZES, **common),
        )
        self._clock = clock
        # Each name has its series and the time of its last request. The idlest comes first.
        self._named: dict[str, tuple[_ModelSeries, float]] = {}

    def note_success(
        self, name: str, queue_seconds: float, run_seconds: float, batch_size: int
    ) -> None:
        series = self._series_of(name)
        series.requests.inc()
        series.queue_seconds.observe(queue_seconds)
        series.run_seconds.observe(run_seconds)
        series.batch_size.observe(batch_size)

    def note_failure(self, name: str) -> None:
        series = self._series_of(name)
        series.requests.inc()
        series.errors.inc()

    def _series_of(self, name: str) -> _ModelSeries:
        now, known = self._clock(), self._named.pop(name, None)
        if known is None and len(self._named) >= MOST_MODEL_NAMES:
            idlest, (_, used) = next(iter(self._named.items()))
            if now - used < _IDLE_SECONDS:
                return self._labelled(OTHER_MODELS)
            del self._named[idlest]
            for family in self._families:
                family.remove(idlest)
        series = known[0] if known else self._labelled(name)
        self._named[name] = series, now
        return series

    def _labelled(self, name: str) -> _ModelSeries:
        return _ModelSeries(*(family.labels(name) for family in self._families))


class _Watcher(Collector):
    def __init__(
        self,
        family: type[GaugeMetricFamily | CounterMetricFamily],
        name: str,
        summary: str,
        labels: list[str],
        read: ReadValues,
    ) -> None:
        self._new_family = functools.partial(family, f"{NAMESPACE}_{name}", summary, labels=labels)
        self._read = read

    def collect(self) -> Iterator[Metric]:
        family = self._new_family()
        for labels, value in self._read().items():
            family.add_metric(labels, value)
        yield family
