"""Checks a GPU's results and times it against the peers, the most telling cases first.

Each step is saved as it ends. The steps run in a child process, which is replaced after an error
or a hang. It exits with 1 unless every chosen step passed and every peer ran some case.
"""

import argparse
import contextlib
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.gpu.kernels import WrongResultError
from benchmarks.gpu.peers import PEERS
from benchmarks.gpu.results import FAILED, LEFT_OUT, PASSED, Results
from benchmarks.gpu.steps import Options, Step, serve, steps
from benchmarks.harness import RESULTS
from benchmarks.processes import descendants, kill_all
from service.errors import UnavailableError
from service.system.deadline import Deadline, DeadlineError
from service.system.supervisor import ChildDiedError, Supervisor

OPERAND_BYTES = 256 * 2**20  # An H100's L2 cache holds 50 MB.


class Child:
    """The process that uses the GPU. A new one is started when it is next needed."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._process: Supervisor | None = None
        self._gpu = ""

    def open(self, end: Deadline) -> str:
        """Start the process if need be, and return the GPU's name."""
        if not self._process:
            self._process = Supervisor("the benchmark", serve)
            self._gpu = self._ask(self._options, end)
        return self._gpu

    def take(self, step: Step, seconds: float, end: Deadline) -> Any:
        self.open(end)
        return self._ask(step.name, Deadline(seconds), end)

    def close(self) -> None:
        if process := self._process:
            self._process = None
            if process.exit_status is None:
                kill_all(descendants(process.pid))
            process.end()

    def _ask(self, message: object, *deadlines: Deadline) -> Any:
        assert self._process
        try:
            self._process.send(message)
            if isinstance(answer := self._process.receive(*deadlines), Exception):
                raise answer
        except BaseException as error:
            if not isinstance(error, WrongResultError):
                self.close()  # Any other error may have left CUDA unusable.
            raise
        return answer


def run(
    child: Child, chosen: Sequence[Step], results: Results, step_seconds: float, end: Deadline
) -> None:
    """Take the steps that have not passed yet. Those that failed before go last."""
    waiting = [step for step in chosen if results.outcome(step) != PASSED]
    waiting.sort(key=lambda step: results.outcome(step) == FAILED)
    for step in waiting:
        if results.outcome(step) is None:
            results.note(step, outcome=LEFT_OUT, why="out of time")
    results.save()
    for step in waiting:
        if end.seconds_left <= 0:
            break
        started, tables, why = time.monotonic(), None, None
        try:
            tables = child.take(step, step_seconds, end)
        except DeadlineError:
            if end.seconds_left <= 0:
                break
            why = f"it did not end within {step_seconds:g} s"
        except ChildDiedError as error:
            why = f"its process ended ({error})"
        except (WrongResultError, RuntimeError, UnavailableError) as error:
            why = str(error)
        outcome = FAILED if why else PASSED
        results.note(step, tables, outcome=outcome, seconds=time.monotonic() - started, why=why)
        results.save()
        print(f"{step.name}: {outcome}", *[why] * bool(why), sep=": ", flush=True)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    add = parser.add_argument
    add("words", nargs="*", help="take only the steps that have one of these in their names")
    add("--list", action="store_true", help="print the chosen steps, in order")
    add("--resume", action="store_true", help="keep the saved steps that passed")
    add("-o", "--output", type=Path, default=RESULTS, help="the folder of gpu.json")
    add("--seconds", type=float, default=float("inf"), help="the time limit of the whole run")
    add("--step-seconds", type=float, default=120, help="after which a step is taken to hang")
    add("--without", action="append", default=[], choices=PEERS, help="a peer to leave out")
    add("--operand-bytes", type=int, default=OPERAND_BYTES, help="of a case's largest operand")
    add("--rounds", type=int, default=7, help="how many samples a median is taken of")
    return parser


def main(arguments: Sequence[str] | None = None) -> None:
    parser = _parser()
    given = parser.parse_intermixed_args(arguments)
    if given.operand_bytes < 4096 or given.rounds < 1:
        parser.error("--operand-bytes must be at least 4096, and --rounds at least 1")
    end = Deadline(given.seconds)
    peers = [name for name in PEERS if name not in given.without]
    options = Options(given.operand_bytes, given.rounds, peers)
    every_step = steps(options)
    for word in given.words:
        if not _matching(every_step, [word]):
            parser.error(f"no step has {word!r} in its name; --list prints them")
    chosen = _matching(every_step, given.words or [""])
    if given.list:
        return print(*(step.name for step in chosen), sep="\n")

    with contextlib.closing(Child(options)) as child:
        try:
            setting = {"gpu": child.open(end), "operand bytes": given.operand_bytes}
        except (UnavailableError, ChildDiedError) as error:
            sys.exit(f"This needs a GPU: {error}")
        except DeadlineError:
            sys.exit("The time ran out before the GPU was open, so every step is left out.")
        results = Results(given.output, every_step, setting | {"peers": ", ".join(peers)})
        try:
            if given.resume:
                results.resume()
        except ValueError as error:
            sys.exit(f"It cannot resume: {error}")
        run(child, chosen, results, given.step_seconds, end)
    results.report()
    sys.exit(any(results.outcome(step) != PASSED for step in chosen) or bool(results.lost_peers()))


def _matching(every_step: Sequence[Step], words: Sequence[str]) -> list[Step]:
    return [x for x in every_step if any(word.lower() in x.name.lower() for word in words)]
