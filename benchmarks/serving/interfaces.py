"""What each way in costs: one job through the engine, HTTP, the client and the command line.

"HTTP" is a bare socket with a reused buffer, the least that any client could take. The command is
set beside a NumPy script that loads, computes and saves the same arrays.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.harness import Call, Row, interleaved, report
from benchmarks.serving.bare_client import MIB, Connection, exp_request
from benchmarks.serving.servers import service
from kernelmill import Client
from service.engine import Engine
from tests.servers import KERNELMILL, environment

SIZES = {"64 B": 16, "1 MiB": MIB // 4, "64 MiB": 16 * MIB}
NUMPY_SCRIPT = "import sys, numpy as np; np.save(sys.argv[2], np.exp(np.load(sys.argv[1])))"


def in_milliseconds(seconds: dict[str, float]) -> Row:
    return {f"{name}, ms": value * 1e3 for name, value in seconds.items()}


def calls(x: np.ndarray, engine: Engine, client: Client, port: int) -> Row:
    connection, request = Connection(port, x.nbytes + MIB), exp_request(x)
    contenders = {
        "engine": lambda: engine.run("Exp", x, device="cpu"),
        "HTTP": lambda: connection.ask(request),
        "client": lambda: client.run("Exp", x, device="cpu"),
    }
    seconds = interleaved(contenders, sample_seconds=0.05)
    return {**in_milliseconds(seconds), "client / HTTP": seconds["client"] / seconds["HTTP"]}


def process(*command: str | Path) -> Call:
    return lambda: subprocess.run(command, env=environment(), stdout=subprocess.DEVNULL, check=True)


def commands(x: np.ndarray, url: str, folder: Path) -> Row:
    source, result = folder / "x.npy", folder / "y.npy"
    np.save(source, x)
    run = [*KERNELMILL, "run", "Exp", source, "--device", "cpu", "-o", result]
    contenders = {
        "NumPy script": process(sys.executable, "-c", NUMPY_SCRIPT, source, result),
        "run": process(*run),
        "run --url": process(*run, "--url", url),
    }
    return in_milliseconds(interleaved(contenders, rounds=3, sample_seconds=0))


def main() -> None:
    arrays = {name: np.linspace(-9, 9, size, dtype=np.float32) for name, size in SIZES.items()}
    engine = Engine()
    with service() as (port, _), tempfile.TemporaryDirectory() as folder:
        url = f"http://127.0.0.1:{port}"
        with Client(url) as client:
            by_call = [{"input": n, **calls(x, engine, client, port)} for n, x in arrays.items()]
        by_command = [{"input": n, **commands(x, url, Path(folder))} for n, x in arrays.items()]
    help_seconds = interleaved({"help": process(*KERNELMILL, "--help")}, sample_seconds=0)["help"]
    report(
        "interfaces",
        {"float32 Exp, as a call": by_call, "float32 Exp, from file to file": by_command},
        {"--help, ms": help_seconds * 1e3},
    )


if __name__ == "__main__":
    main()
