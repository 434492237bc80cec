"""How soon a stored model first answers, and in how much memory, beside ONNX Runtime's loading.

python -m benchmarks.model_start [MODEL ...] [--rounds N]
"""

import argparse
import collections
import contextlib
import os
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import onnx

from benchmarks.harness import report
from benchmarks.models.decoding import inputs_for
from benchmarks.processes import cpu_seconds, descendants
from kernelmill import Client
from tests.servers import Server
from tools import decoders
from tools.real_models import model_path, reference_cases

_MODELS = ("minilm", "mobilenetv3", "smollm2")
# Each script is given a model's file and a file of its inputs, and prints its seconds.
_TIMED = """
import sys, time
import numpy as np
{}
inputs, started = dict(np.load(sys.argv[2])), time.perf_counter()
{}
print(time.perf_counter() - started)
"""
_PEER = _TIMED.format(
    "import onnxruntime", "onnxruntime.InferenceSession(sys.argv[1]).run(None, inputs)"
)
_ENGINE = _TIMED.format("from service.engine import Engine", "Engine().load(sys.argv[1])(inputs)")
_EMPTY, _RESTARTED = "from an empty cache", "after a restart"


def _family(pid):
    return [pid, *descendants(pid)]


def memory_bytes(pid):
    """The memory of a process and its descendants, with each shared page counted once."""
    total = 0
    with contextlib.suppress(OSError):
        for one in _family(pid):
            fields = Path(f"/proc/{one}/smaps_rollup").read_text().split()
            total += 1024 * int(fields[fields.index("Pss:") + 1]) if fields else 0
    return total


@contextlib.contextmanager
def peak_memory(pid):
    """Gives a list whose one item ends up as the most bytes that were added during the block."""
    idle, peak, done = memory_bytes(pid), [0], threading.Event()

    def watch():
        while not done.wait(0.01):
            peak[0] = max(peak[0], memory_bytes(pid) - idle)

    (thread := threading.Thread(target=watch)).start()
    try:
        yield peak
    finally:
        done.set()
        thread.join()


def _case(name):
    """The model's file, and the inputs of a first call."""
    if name != "smollm2":
        return model_path(name), next(reference_cases(name))[0]
    path = decoders.model_path("plain")
    names = [x.name for x in onnx.load(path, load_external_data=False).graph.input]
    empty = np.zeros((1, decoders.KEY_HEADS, 0, decoders.HEAD_SIZE), np.float32)
    return path, inputs_for(names, 8, 0, [empty] * len(names))


def _in_a_new_process(script, path, inputs):
    with tempfile.TemporaryDirectory() as folder:
        np.savez(saved := Path(folder, "inputs.npz"), **inputs)
        environment = os.environ | {"KERNELMILL_CACHE_DIR": folder}
        command = [sys.executable, "-c", script, path, saved]
        return float(subprocess.check_output(command, env=environment))


def through_a_service(path, inputs, restarts, watches_memory):
    """Each stage's least seconds or, as watching memory slows the service, its least bytes."""
    found = collections.defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        for stage in (_EMPTY, *[_RESTARTED] * restarts):
            with contextlib.closing(_Service(folder)) as service:
                mill, pid = service.client, service.server.process.pid
                with peak_memory(pid) if watches_memory else contextlib.nullcontext() as peak:
                    started = time.perf_counter()
                    if stage == _EMPTY:
                        mill.load(path, name="model")
                    mill.model("model")(inputs)
                    seconds = time.perf_counter() - started
                found[stage].append(peak[0] if peak else seconds)
    return {stage: min(each) for stage, each in found.items()}


def measure(name, rounds):
    path, inputs = _case(name)
    ours = through_a_service(path, inputs, rounds, watches_memory=False)
    peer = min(_in_a_new_process(_PEER, path, inputs) for _ in range(rounds))
    return {
        "model": name,
        f"a service's upload and answer {_EMPTY}": ours[_EMPTY],
        f"an Engine's load and answer {_EMPTY}": _in_a_new_process(_ENGINE, path, inputs),
        f"a service's answer {_RESTARTED}": ours[_RESTARTED],
        "ONNX Runtime's load and answer": peer,
        f"speedup {_RESTARTED}": peer / ours[_RESTARTED],
    }


class _Service:
    def __init__(self, folder):
        self.server = Server(folder)
        self.client = Client(self.server.url)
        # Wait until the service is idle, with its compile process started and a connection open.
        self.client.evaluate("x + 1", {"x": 1.0})
        spent, pid = None, self.server.process.pid
        while spent != (spent := round(sum(map(cpu_seconds, _family(pid))), 1)):
            time.sleep(1)

    def close(self):
        self.client.close()
        self.server.stop()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help=f"by default {', '.join(_MODELS)}")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    rows = [measure(name, options.rounds) for name in options.models or _MODELS]
    summary = {f"{x['model']}: speedup {_RESTARTED}": x[f"speedup {_RESTARTED}"] for x in rows}
    path, inputs = _case(first := rows[0]["model"])
    nbytes = sum(file.stat().st_size for file in path.parent.glob("*.onnx*"))
    for stage, peak in through_a_service(path, inputs, 1, watches_memory=True).items():
        summary[f"{first}: peak {stage}, over the model's bytes"] = peak / nbytes
    report("model_start", {"Seconds": rows}, summary, is_whole=not options.models)


if __name__ == "__main__":
    main()
