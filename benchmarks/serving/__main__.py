"""ONNX models over the Open Inference Protocol, beside KServe around ONNX Runtime.

Both servers have their defaults and are asked by the same code: `tritonclient` for one request at
a time, and bare sockets for many clients. KServe pins its own versions of what we depend on, so it
has a separate environment, which `make bench` creates.
"""

import functools
import itertools
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import tritonclient.http as triton
from onnx import helper, numpy_helper

from benchmarks.comparison import speedup_summary
from benchmarks.harness import Call, Row, geometric_mean, interleaved, report
from benchmarks.serving.clients import MOST_CLIENTS, Case, Served, beside_peer, cost
from benchmarks.serving.servers import running, service
from kernelmill import Client
from tools.real_models import model_path

_PEER = [str(Path(sys.prefix, "kserve/bin/python")), "-m", "benchmarks.serving.kserve_peer"]
_WIDTHS = (784, 128, 64, 10)
_TOKENS = 8
_COMPILING_SECONDS = 8


def _text(rng: np.random.Generator) -> dict[str, np.ndarray]:
    ids = rng.integers(1000, 30_000, (1, _TOKENS))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}


CASES = {
    "classifier": Case(
        "the classifier", lambda rng: {"x": rng.standard_normal((1, 784), np.float32)}, (1, 10)
    ),
    "minilm": Case(f"MiniLM, {_TOKENS} tokens", _text, (1, _TOKENS, 384)),
}


def classifier() -> onnx.ModelProto:
    """Three dense layers and a softmax, for any number of rows."""
    rng, nodes, weights, x = np.random.default_rng(0), [], [], "x"
    for n, shape in enumerate(itertools.pairwise(_WIDTHS)):
        w, b = rng.standard_normal(shape, np.float32), rng.standard_normal(shape[1], np.float32)
        w *= shape[0] ** -0.5
        weights += [numpy_helper.from_array(w, f"w{n}"), numpy_helper.from_array(b, f"b{n}")]
        nodes.append(helper.make_node("Gemm", [x, f"w{n}", f"b{n}"], [f"dense{n}"]))
        activation, x = ("Softmax", "y") if shape[1] == _WIDTHS[-1] else ("Relu", f"relu{n}")
        nodes.append(helper.make_node(activation, [f"dense{n}"], [x]))
    inputs, outputs = (
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["N", width])]
        for name, width in (("x", _WIDTHS[0]), ("y", _WIDTHS[-1]))
    )
    graph = helper.make_graph(nodes, "classifier", inputs, outputs, weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)


def request(port: int, x: np.ndarray, binary: bool) -> Call:
    client = triton.InferenceServerClient(f"127.0.0.1:{port}")
    inputs = [triton.InferInput("x", x.shape, "FP32").set_data_from_numpy(x, binary)]
    outputs = [triton.InferRequestedOutput("y", binary)]
    # KServe reads a body as JSON only if it is told to.
    headers = {} if binary else {"Content-Type": "application/json"}
    infer = functools.partial(client.infer, "classifier", inputs, outputs=outputs)
    return lambda: infer(headers=dict(headers)).as_numpy("y")


def measure(ports: dict[str, int], rows: int, binary: bool) -> Row:
    x = np.random.default_rng(rows).standard_normal((rows, _WIDTHS[0]), np.float32)
    calls = {name: request(port, x, binary) for name, port in ports.items()}
    np.testing.assert_allclose(*(call() for call in calls.values()), rtol=1e-4)
    seconds = interleaved(calls, rounds=11, sample_seconds=0.1)
    return {
        "case": f"{rows} x {_WIDTHS[0]} as {'bytes' if binary else 'JSON'}",
        **{f"{name} per second": 1 / each for name, each in seconds.items()},
        "speedup": seconds["kserve"] / seconds["kernelmill"],
    }


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(classifier(), path := Path(folder, "classifier.onnx"))
        minilm = model_path("minilm")
        peer = running([*_PEER, str(path), str(minilm)], "/v2/models/minilm/ready")
        with service() as ours, peer as theirs:
            with Client(f"http://127.0.0.1:{ours[0]}") as mill:
                mill.load(path)
                mill.load(minilm)
                mill.load(minilm, name="unbatched", batching=False)
            ports = {"kernelmill": ours[0], "kserve": theirs[0]}
            cases = [(1, True), (32, True), (1, False), (32, False)]
            rows = [measure(ports, *case) for case in cases]
            pairs = {x: [Served(y, x, CASES[x]) for y in (ours, theirs)] for x in CASES}
            batched, unbatched = pairs["minilm"][0], Served(ours, "unbatched", CASES["minilm"])
            batched.round(MOST_CLIENTS, _COMPILING_SECONDS)
            crowds = [beside_peer(CASES[x], *pairs[x], n) for x in CASES for n in (1, 8, 64)]
            costs = [cost(CASES["minilm"], batched, unbatched, n) for n in (1, 16)]
    summary = speedup_summary(rows)
    summary["speedup with 1 to 64 clients"] = geometric_mean(x["speedup"] for x in crowds)
    summary["times less CPU for a batched request"] = costs[-1]["times less CPU"]
    tables = {"Requests, one at a time": rows, "Many clients": crowds, "The server's cost": costs}
    report("serving", tables, summary)


if __name__ == "__main__":
    main()
