"""A second process on a GPU, for the jobs that another lane's long one would hold up.

A kernel cannot be paused, but NVIDIA's driver shares a GPU's time between processes.
"""

import contextlib
import functools
import logging
import threading
import time
from collections.abc import Callable, Sequence

from service.devices.cuda.context import GpuMemoryError
from service.devices.cuda.device import GpuDevice, GpuTakenError
from service.devices.cuda.process import CudaProcess
from service.engine import Engine, Execution
from service.errors import UnavailableError
from service.system.deadline import Deadline

log = logging.getLogger(__name__)

# A context takes GPU memory, so the second is opened only once a job has held the GPU this long.
_OPEN_AFTER_SECONDS = 0.25
_CLOSE_AFTER_SECONDS = 600
_POLL_SECONDS = 0.05
_WEIGHTS_SHARE = 1 / 8


class SecondContext:
    """Opens and closes the second process, and lends it to one lane at a time. Thread-safe."""

    def __init__(self, first: Engine, gpu: GpuDevice) -> None:
        self._first, self._gpu = first, gpu
        self._engine: Engine | None = None
        self._jobs: set[Deadline] = set()
        self._lock = threading.Lock()
        threading.Thread(target=self._watch, name="second context", daemon=True).start()

    def execute(self, run: Callable[[Engine], Execution], deadline: Deadline) -> Execution:
        """Run a job in whichever context is free. `run` may be called more than once.

        The job must have no tensor on the GPU, and leave none there.
        """
        try:
            deadline.goes_elsewhere = functools.partial(self._admits, deadline)
            if not deadline.goes_elsewhere(self._gpu.holds_up(deadline.lane)):
                with contextlib.suppress(GpuTakenError):
                    return run(self._first)
            deadline.goes_elsewhere = None
            with contextlib.suppress(GpuMemoryError):
                return run(self._engine or self._first)
        finally:
            deadline.goes_elsewhere = None
            with self._lock:
                self._jobs.discard(deadline)
        return run(self._first)  # The second context lacks memory, so the job waits its turn.

    def forget(self, digests: Sequence[str]) -> None:
        if engine := self._engine:
            engine.weights["gpu"].forget(digests)
            engine.device("gpu").collect()

    def _admits(self, deadline: Deadline, is_held_up: bool) -> bool:
        """Whether the job may move here. A lane brings all its jobs, so it never holds both."""
        if self._engine is None:
            return False
        with self._lock:
            if self._engine is None:  # It has just been closed.
                return False
            is_here = any(x.lane is deadline.lane for x in self._jobs)
            if is_admitted := is_here or (is_held_up and not self._jobs):
                self._jobs.add(deadline)
        return is_admitted

    def _watch(self) -> None:
        while True:
            while self._gpu.held_seconds < _OPEN_AFTER_SECONDS:
                time.sleep(_POLL_SECONDS)
            try:
                second = CudaProcess(self._gpu.gpu.ordinal)
            except (UnavailableError, OSError) as error:
                log.warning(
                    "jobs will wait behind long ones, for lack of a second context: %s", error
                )
                time.sleep(_CLOSE_AFTER_SECONDS)
                continue
            self._engine = self._engine_on(second)
            log.info("GPU %d has a second context, as a job is taking long", second.gpu.ordinal)
            wanted = Deadline(_CLOSE_AFTER_SECONDS)
            while wanted.seconds_left > 0 or not self._retire_if_idle():
                time.sleep(_POLL_SECONDS)
                if self._jobs or self._gpu.held_seconds > _OPEN_AFTER_SECONDS:
                    wanted = Deadline(_CLOSE_AFTER_SECONDS)
            second.close()

    def _retire_if_idle(self) -> bool:
        """Stop admitting jobs if there is none. The lock keeps one from slipping in meanwhile."""
        with self._lock:
            if not self._jobs:
                self._engine = None
            return self._engine is None

    def _engine_on(self, gpu: CudaProcess) -> Engine:
        first = self._first
        return Engine(
            gpu=gpu,
            cpu=first.cpu,
            cache=first.cache,
            compiler=first.compiler,
            limits=first.limits,
            max_output_bytes=first.max_output_bytes,
            max_kept_bytes=int(first.weights["gpu"].limit_bytes * _WEIGHTS_SHARE) or 1,
        )
