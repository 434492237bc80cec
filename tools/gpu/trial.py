"""Gets all that it can from a few minutes on a GPU, the most valuable first.

It runs the self-check, the main job, the tests, compute-sanitizer and the benchmark, and ends
within its time. It exits with 1 unless every chosen step ran to its end and passed.
"""

import argparse
import contextlib
import importlib.util
import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks.harness import table
from benchmarks.processes import descendants, kill_all
from service.system.deadline import Deadline
from tests.servers import ROOT

# Collecting the other tests would need ONNX, which is not packed.
TEST_PATHS = (
    *("tests/gpu", "tests/export/test_gpu.py", "tests/programs", "tests/ops"),
    *(f"tests/language/test_{x}.py" for x in "jit kernels data_sizes dynamic_flow lists".split()),
    *(["tests/stablehlo"] if importlib.util.find_spec("jax") else []),
)
# A step is interrupted this long before it is killed, so that it can say how far it came.
GRACE_SECONDS = 5.0
_LOG_BYTES = 8 * 2**20


class Step(NamedTuple):
    stage: str  # A stage's steps share a log file.
    name: str
    # Its share of the time that is left when it starts. Later steps get what it does not use.
    share: float
    # Here "{seconds}" stands for the step's time.
    command: Sequence[str]


def steps(folder: Path, benchmark_options: Sequence[str]) -> list[Step]:
    python = [sys.executable, "-u", "-X", "faulthandler", "-m"]
    check = [*python, "tools.gpu.self_check"]
    pytest = [*python, "pytest", "-q", "-m", "gpu and not sweep", "--tb=short", "--maxfail=100"]
    pytest += ["-p", "no:cacheprovider", "-o", "faulthandler_timeout=60"]
    pytest += ["--continue-on-collection-errors", "-n", "auto", "--maxprocesses=12"]
    pytest += ["--dist=worksteal", "-ra", "-p", "tools.gpu.early_failures"]

    def sanitized(tool: str, *command: str) -> list[str]:
        # Libraries probe the driver with calls that may fail. Our own failed calls raise errors.
        options = ["--error-exitcode=1", "--report-api-errors=no", "--target-processes=all"]
        return ["compute-sanitizer", f"--tool={tool}", *options, *command]

    tools = ("memcheck", "racecheck", "synccheck")
    benchmark = [*python, "benchmarks.gpu", "-o", str(folder), "--seconds", "{seconds}"]
    return [
        Step("self-check", "self-check", 0.5, check),
        Step("main-job", "main job", 0.5, [*python, "tests.gpu.main_job"]),
        Step("tests", "tests", 0.35, [*pytest, *TEST_PATHS]),
        *(
            Step("sanitizer", f"self-check under {x}", 0.15, sanitized(x, *check, "--in-process"))
            for x in tools
        ),
        Step(
            "sanitizer", "tests under memcheck", 0.25, sanitized("memcheck", *pytest, "tests/gpu")
        ),
        Step("benchmark", "benchmark", 1, [*benchmark, *benchmark_options]),
    ]


def run_step(step: Step, seconds: float, log_path: Path) -> tuple[str, str]:
    """The outcome, and the last line of the step's output."""
    command = [x.replace("{seconds}", f"{seconds - GRACE_SECONDS:.0f}") for x in step.command]
    with log_path.open("ab", buffering=0) as log:
        log.write(f"$ {subprocess.list2cmdline(command)}\n".encode())
        try:
            process = subprocess.Popen(
                command, cwd=ROOT, stdin=subprocess.DEVNULL, stdout=log, stderr=log, process_group=0
            )
        except FileNotFoundError:
            return "not run", f"{command[0]} is not on the PATH"
    try:
        outcome = "failed" if process.wait(seconds) else "passed"
    except subprocess.TimeoutExpired:
        outcome = "out of time"
    finally:
        _end(process)
    output = log_path.read_bytes()
    if len(output) > _LOG_BYTES:
        half = _LOG_BYTES // 2
        log_path.write_bytes(output[:half] + b"\n[...]\n" + output[-half:])
    return outcome, output[-2000:].decode(errors="replace").strip().splitlines()[-1][:160]


def _end(process: subprocess.Popen[bytes]) -> None:
    """End a step and all that it started, as a worker in its own process group holds the GPU."""
    if process.poll() is None:
        family = descendants(process.pid)
        os.killpg(process.pid, signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(GRACE_SECONDS - 1)
        if process.poll() is None:
            family += [process.pid, *descendants(process.pid)]
        kill_all(family)


def run(chosen: Sequence[Step], folder: Path, end: Deadline) -> bool:
    """Writes summary.md after each step, and says whether all of them passed."""
    folder.mkdir(parents=True, exist_ok=True)
    rows: list[dict[str, object]] = [{"step": x.name, "outcome": "not run"} for x in chosen]
    for step in chosen:
        (folder / f"{step.stage}.log").unlink(missing_ok=True)
    for step, row in zip(chosen, rows, strict=True):
        (folder / "summary.md").write_text(table(rows) + "\n")
        # Stages that were not chosen need no time kept for them.
        share = max(step.share, step.share / sum(x.share for x in chosen[chosen.index(step) :]))
        seconds, started = share * (end.seconds_left - GRACE_SECONDS), time.monotonic()
        outcome, last_line = "not run", "there was no time left"
        if seconds > 0:
            outcome, last_line = run_step(step, seconds, folder / f"{step.stage}.log")
        row |= {"outcome": outcome, "seconds": time.monotonic() - started, "last line": last_line}
        print(f"{step.name}: {outcome}: {last_line}", flush=True)
    (folder / "summary.md").write_text(table(rows) + "\n")
    print(f"\n{table(rows)}\nThe logs are in {folder}")
    return all(row["outcome"] == "passed" for row in rows)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other arguments go to the benchmark.", allow_abbrev=False
    )
    parser.add_argument("--seconds", type=float, default=540, help="the time limit (%(default)s)")
    parser.add_argument("-o", "--output", type=Path, default=ROOT / "build/gpu-trial")
    stages = list(dict.fromkeys(step.stage for step in steps(ROOT, [])))
    parser.add_argument("--stage", action="append", choices=stages, help="by default, all")
    options, others = parser.parse_known_args()
    folder = options.output.resolve()
    chosen = [step for step in steps(folder, others) if step.stage in (options.stage or stages)]
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.exit(not run(chosen, folder, Deadline(options.seconds)))


if __name__ == "__main__":
    main()
