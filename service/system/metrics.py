"""What the service tells Prometheus."""

import functools
from collections.abc import Callable, Iterator, Mapping

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

NAMESPACE = "kernelmill"

_SECONDS = (0.0001, 0.0003, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 60)

Readings = Callable[[], Mapping[tuple[str, ...], float]]


class Metrics:
    """Every label's values come from a small fixed set, never from a request's text."""

    def __init__(self) -> None:
        self.registry = CollectorRegistry()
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

    def watch_gauge(self, name: str, summary: str, labels: list[str], read: Readings) -> None:
        """Report a level that its owner keeps, by reading it at each scrape."""
        self.registry.register(_Watcher(GaugeMetricFamily, name, summary, labels, read))

    def watch_counter(self, name: str, summary: str, labels: list[str], read: Readings) -> None:
        self.registry.register(_Watcher(CounterMetricFamily, name, summary, labels, read))

    def _counter(self, name: str, summary: str, *labels: str) -> Counter:
        return Counter(name, summary, labels, NAMESPACE, registry=self.registry)

    def _histogram(self, name: str, summary: str, *labels: str) -> Histogram:
        return Histogram(name, summary, labels, NAMESPACE, registry=self.registry, buckets=_SECONDS)


class _Watcher(Collector):
    def __init__(
        self,
        family: type[GaugeMetricFamily | CounterMetricFamily],
        name: str,
        summary: str,
        labels: list[str],
        read: Readings,
    ) -> None:
        self._new_family = functools.partial(family, f"{NAMESPACE}_{name}", summary, labels=labels)
        self._read = read

    def collect(self) -> Iterator[Metric]:
        family = self._new_family()
        for labels, value in self._read().items():
            family.add_metric(labels, value)
        yield family
