"""A served model under many clients: throughput, the 99th percentile, and the server's cost."""

import json
import math
import statistics
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from benchmarks.harness import Row
from benchmarks.serving.bare_client import Connection, Message, message
from benchmarks.serving.crowd import Round, crowd
from service.api.open_inference.requests import DATATYPES

MOST_CLIENTS = 64
_ROUNDS, _ROUND_SECONDS = 3, 1.0


class Case(NamedTuple):
    title: str
    # One request's inputs, by name.
    draw: Callable[[np.random.Generator], Mapping[str, np.ndarray]]
    # The shape of the model's one output, which is float32.
    shape: tuple[int, ...]


class Served:
    """One model on one server. Each client has inputs of its own, and their unbatched answer."""

    def __init__(self, server: tuple[int, int], model: str, case: Case) -> None:
        self._server, self._bytes = server, 4 * math.prod(case.shape)
        rng, connection = np.random.default_rng(0), Connection(server[0])
        self._requests = [_infer(model, case.draw(rng)) for _ in range(MOST_CLIENTS)]
        self.alone = [bytes(connection.ask(x)[-self._bytes :]) for x in self._requests]

    def round(self, clients: int, seconds: float) -> Round:
        def check(client: int, answer: memoryview) -> None:
            assert bytes(answer[-self._bytes :]) == self.alone[client], "its bits have changed"

        return crowd(*self._server, self._requests[:clients], seconds, check)


def _infer(model: str, inputs: Mapping[str, np.ndarray]) -> Message:
    described = [
        {"name": name, "shape": x.shape, "datatype": DATATYPES[x.dtype.name]}
        | {"parameters": {"binary_data_size": x.nbytes}}
        for name, x in inputs.items()
    ]
    text = json.dumps({"inputs": described, "parameters": {"binary_data_output": True}}).encode()
    headers = {"Inference-Header-Content-Length": str(len(text))}
    tensors = [x.tobytes() for x in inputs.values()]
    return message(f"POST /v2/models/{model}/infer", headers, text, *tensors)


def _in_turns(contenders: Mapping[str, Served], clients: int) -> dict[str, list[Round]]:
    rounds: dict[str, list[Round]] = {name: [] for name in contenders}
    for _ in range(_ROUNDS):
        for name, served in contenders.items():
            served.round(clients, _ROUND_SECONDS / 5)  # The other's threads stop meanwhile.
            rounds[name].append(served.round(clients, _ROUND_SECONDS))
    return rounds


def beside_peer(case: Case, ours: Served, theirs: Served, clients: int) -> Row:
    answers = (np.frombuffer(b"".join(x.alone), np.float32) for x in (ours, theirs))
    np.testing.assert_allclose(*answers, atol=1e-4)
    rates, slowest = {}, {}
    for name, rounds in _in_turns({"kernelmill": ours, "kserve": theirs}, clients).items():
        rates[name] = statistics.median(len(x.latencies) / x.seconds for x in rounds)
        slowest[name] = float(np.percentile([y for x in rounds for y in x.latencies], 99))
    return {
        "case": case.title,
        "clients": clients,
        **{f"{name} per second": rate for name, rate in rates.items()},
        "speedup": rates["kernelmill"] / rates["kserve"],
        **{f"{name} p99 ms": seconds * 1e3 for name, seconds in slowest.items()},
    }


def cost(case: Case, batched: Served, unbatched: Served, clients: int) -> Row:
    row: dict[str, float] = {}
    for name, rounds in _in_turns({"batched": batched, "unbatched": unbatched}, clients).items():
        latencies = [y for x in rounds for y in x.latencies]
        row[f"{name} CPU ms"] = sum(x.cpu_seconds for x in rounds) / len(latencies) * 1e3
        row[f"{name} median ms"] = statistics.median(latencies) * 1e3
    saving = row["unbatched CPU ms"] / row["batched CPU ms"]
    return {"case": case.title, "clients": clients, **row, "times less CPU": saving}
