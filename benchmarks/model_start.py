"""How soon a stored model first answers, and in how much memory, beside ONNX Runtime's loading.

python -m benchmarks.model_start [--model minilm] [--rounds 5]
"""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

from benchmarks.harness import report
from kernelmill import Client
from tests.servers import Server
from tools.real_models import MAKERS, model_path, reference_cases

_PEER = """
import sys, time
import onnxruntime
cpu, started = time.process_time(), time.perf_counter()
onnxruntime.InferenceSession(sys.argv[1])
print(time.perf_counter() - started, time.process_time() - cpu)
"""


def _family(pid):
    children = " ".join(x.read_text() for x in Path(f"/proc/{pid}/task").glob("*/children"))
    return [pid, *(descendant for child in children.split() for descendant in _family(child))]


def memory_bytes(pid):
    """Of a process and its descendants, with each shared page counted once."""
    total = 0
    with contextlib.suppress(OSError):
        for one in _family(pid):
            fields = Path(f"/proc/{one}/smaps_rollup").read_text().split()
            total += 1024 * int(fields[fields.index("Pss:") + 1]) if fields else 0
    return total


@contextlib.contextmanager
def peak_memory(pid):
    """Gives a list that ends up with the most that was in use beyond what is now."""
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


def _cpu_seconds(pid):
    """Of a process and its descendants, living or ended."""
    stats = [Path(f"/proc/{one}/stat").read_text().rpartition(")")[2] for one in _family(pid)]
    return sum(int(x) for stat in stats for x in stat.split()[11:15]) / os.sysconf("SC_CLK_TCK")


def _timed(what, pid, call):
    """CPU time depends far less than elapsed time on what else the machine is doing."""
    cpu, started = _cpu_seconds(pid), time.perf_counter()
    call()
    return {what: time.perf_counter() - started, f"{what}, CPU": _cpu_seconds(pid) - cpu}


def one_round(name, watches_memory):
    """Watching memory slows the service, so a round gives either times or bytes."""
    path, (inputs, _), found = model_path(name), next(reference_cases(name)), {}
    with tempfile.TemporaryDirectory() as folder:
        for stage in ("from an empty cache", "after a restart"):
            with contextlib.closing(_Service(folder)) as service:
                mill, pid = service.client, service.server.process.pid
                watching = peak_memory(pid) if watches_memory else contextlib.nullcontext()
                with watching as peak:
                    if stage == "from an empty cache":
                        found |= _timed("upload", pid, lambda m=mill: m.load(path, name=name))
                    what = f"first answer {stage}"
                    found |= _timed(what, pid, lambda m=mill: m.model(name)(inputs))
                found[f"peak {stage}"] = peak and peak[0]
    return {key: x for key, x in found.items() if key.startswith("peak") == watches_memory}


class _Service:
    def __init__(self, folder):
        self.server = Server(folder)
        self.client = Client(self.server.url)
        # An idle service: its compile process has started, and its connection is open.
        self.client.evaluate("x + 1", {"x": 1.0})
        spent = None
        while spent != (spent := round(_cpu_seconds(self.server.process.pid), 1)):
            time.sleep(1)

    def close(self):
        self.client.close()
        self.server.stop()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="minilm", choices=MAKERS)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    path, rounds = model_path(options.model), []
    for _ in range(options.rounds):
        wall, cpu = map(float, subprocess.check_output([sys.executable, "-c", _PEER, path]).split())
        peer = {"ONNX Runtime's load": wall, "ONNX Runtime's load, CPU": cpu}
        rounds.append(one_round(options.model, False) | peer)
    times = [{"figure": key, "seconds": min(one[key] for one in rounds)} for key in rounds[0]]
    weights = sum(file.stat().st_size for file in path.parent.glob("*.onnx*"))
    peaks = one_round(options.model, True)
    summary = {f"{key}, over the model's bytes": peak / weights for key, peak in peaks.items()}
    best = {row["figure"]: row["seconds"] for row in times}
    for key in (
        "first answer from an empty cache",
        "first answer after a restart",
        *list(peer)[:1],
    ):
        summary[f"{key}, s"] = best[key]
    report("model_start", {f"{options.model}, the best of {len(rounds)}": times}, summary)


if __name__ == "__main__":
    main()
