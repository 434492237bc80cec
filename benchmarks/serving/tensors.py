"""What surrounds a kernel: on a tensor that a worker keeps, and on the way to a service's own GPU.

The GPU is a stub whose kernels and PCIe copies take no time, so that only our own path is timed.
"""

import contextlib
import importlib
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.gpu.decoder import Decoder, step
from benchmarks.harness import Row, interleaved, report
from benchmarks.serving.bare_client import MIB, Connection, execute_request
from kernelmill import Client
from service.devices.cuda.device import CudaDevice
from service.devices.cuda.process import CudaProcess
from service.engine import Engine
from tests.fleet.rig import Rig, wait_for_workers
from tests.ptx import StandInGpus
from tests.servers import Server

STEP = "t - 0.1 * tanh(t)"
STEPS = 300


def kept_steps(rig: Rig, server: Server, nbytes: int) -> Row:
    """Time steps through the Python client, and have Redis count the bytes that enter it."""

    def received() -> int:
        return rig.redis.client.info("stats")["total_net_input_bytes"]

    with Client(server.url) as mill:
        t, kernels, extras = mill.put(np.ones(nbytes // 4, np.float32)), [], []
        t = mill.evaluate(STEP, {"t": t}, keep=True)
        before = received()
        for _ in range(STEPS):
            started = time.perf_counter()
            execution = mill.execute(STEP, {"t": t}, keep=True)
            (t,) = execution.outputs
            kernels.append(execution.timings_ms["run"])
            extras.append((time.perf_counter() - started) * 1e3 - kernels[-1])
        return {
            "tensor, KiB": nbytes // 1024,
            "kernel, ms": statistics.median(kernels),
            "extra, ms": statistics.median(extras),
            "bytes into Redis": (received() - before) // STEPS,
        }


def gpu_path(engine: Engine, server: Server, elements: int) -> Row:
    """Time AddV2 against "one copy": NumPy copying the inputs and the output to warm memory."""
    x, y, z = (np.full(elements, n, np.float32) for n in range(3))
    targets = [x.copy(), y.copy(), z.copy()]
    connection = Connection(server.http.base_url.port, x.nbytes + MIB)

    body = {"op": "AddV2", "dtype": "float32", "shape": x.shape, "inputs": [{}, {}]}
    on_gpu, on_cpu = (execute_request(body | {"device": one}, x, y) for one in ("gpu", "cpu"))
    contenders = {
        "one copy": lambda: list(map(np.copyto, targets, (x, y, z))),
        "engine, GPU": lambda: engine.run("AddV2", x, y, device="gpu"),
        "engine, CPU": lambda: engine.run("AddV2", x, y, device="cpu"),
        "HTTP, GPU": lambda: connection.ask(on_gpu),
        "HTTP, CPU": lambda: connection.ask(on_cpu),
    }
    ms = {name: s * 1e3 for name, s in interleaved(contenders, rounds=21).items()}
    copies = ms["engine, GPU"] / ms["one copy"]
    return {"elements": elements, **{f"{k}, ms": v for k, v in ms.items()}, "copies": copies}


def decoding(engine: Engine, place: str) -> Row:
    """A step of distilgpt2's shape, each with a cache of a length that none before it had."""
    decoder, seconds = Decoder(), []
    model, cache = decoder.load(engine), [engine.put(x) for x in decoder.first_cache(64)]
    for _ in range(STEPS):
        started = time.perf_counter()
        _, cache = step(model, 1, cache, "gpu")
        seconds.append(time.perf_counter() - started)
    return {"the GPU is driven by": place, "median, ms": 1e3 * statistics.median(seconds)}


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, Rig(folder) as rig:
        api, worker = rig.serve(), rig.worker()
        wait_for_workers(api, 1)
        steps = [kept_steps(rig, api, nbytes) for nbytes in (4096, 64 * MIB)]
        worker.stop()

        stub = str(Path(__file__).with_name("instant_gpu"))
        sys.path.insert(0, stub)
        os.environ["LD_LIBRARY_PATH"] = StandInGpus(folder).environment["LD_LIBRARY_PATH"]
        # A GPU that computes nothing would fail its self-check.
        server = rig.serve(redis="", gpu_self_check=False, env={"PYTHONPATH": stub})
        with contextlib.closing(CudaProcess()) as gpu:
            paths = [gpu_path(Engine(gpu=gpu), server, n) for n in (16, 2**20, 2**23, 2**25)]
            own = Engine(gpu=CudaDevice(0, importlib.import_module("cupy").cuda))
            decoded = [decoding(own, "this process"), decoding(Engine(gpu=gpu), "a child")]
    summary = {
        "a step on a kept 64 MiB tensor, extra ms (at most 3)": steps[-1]["extra, ms"],
        "the same, bytes into Redis (under 4096)": steps[-1]["bytes into Redis"],
        "the GPU path for 2^23 elements, in copies (at most 2)": paths[2]["copies"],
        "a decoder's step on a GPU, host ms (under 0.3)": decoded[0]["median, ms"],
    }
    tables = {
        f"`{STEP}` on a float32 tensor that a worker keeps": steps,
        "AddV2 of float32 on a GPU that takes no time, and on the CPU": paths,
        "A decoder's step on a GPU that takes no time": decoded,
    }
    report("tensors", tables, summary)


if __name__ == "__main__":
    main()
