"""A GPU behind a child process, which is replaced after a sticky CUDA error or an overrun.

Nothing here touches CUDA, so the caller stays free to fork and outlives any fault of the GPU.
"""

import contextlib
import importlib.util
import logging
import threading
from collections.abc import Callable, Sequence
from typing import Any

from compiler.plan import Plan
from kernel_cache.lru import Lru
from service.devices.base import LOADED_MODULES, Array
from service.devices.buffers import pool
from service.devices.cuda.child import receive_arrays, send_arrays, serve
from service.devices.cuda.device import (
    GRACE_SECONDS,
    Gpu,
    GpuLostError,
    GpuOverrunError,
    taking_turn,
)
from service.errors import UnavailableError
from service.system.deadline import Deadline, DeadlineError
from service.system.supervisor import ChildDiedError, Supervisor

_START_SECONDS = 60.0

_log = logging.getLogger(__name__)


class CudaProcess:
    """A `Device` on the first usable GPU. Thread-safe; jobs take turns."""

    def __init__(self) -> None:
        self._binaries = Lru[str, bytes](LOADED_MODULES)
        self._turn = threading.Lock()
        self._is_closed = False
        self._child = _start_child()
        self.gpu: Gpu = _start_up_answer(self._child)[0]
        self._open()

    @property
    def target(self) -> str:
        return self.gpu.target

    def run(
        self,
        plan: Plan,
        inputs: Sequence[Array],
        fetch_binary: Callable[[Plan], bytes],
        deadline: Deadline,
    ) -> list[Array]:
        outputs = pool.allocate_for(plan.outputs)
        if not plan.launches:
            return outputs
        # It goes with every job, so that a new child needs to be told nothing else.
        binary = self._binaries.get(plan.id) or self._binaries.put(plan.id, fetch_binary(plan))
        with taking_turn(self._turn, deadline):
            child = self._ready_child(deadline)
            try:
                child.send((plan, binary, deadline.seconds_left))
                send_arrays(child.connection, inputs)
                if (failure := _job_answer(child, deadline)) is None:
                    receive_arrays(child.connection, outputs)
                    return outputs
            except (ChildDiedError, EOFError, OSError) as error:
                failure = GpuLostError(f"the process of GPU {self.gpu.ordinal} ended ({error})")
            except BaseException as error:
                self._replace_child(error)  # It is in the middle of a job.
                raise
            if isinstance(failure, GpuLostError | GpuOverrunError):
                self._replace_child(failure)
            raise failure

    def close(self) -> None:
        self._is_closed = True
        self._child.retire()  # A job in progress then fails, and gives up its turn.
        with self._turn:
            self._child.end()

    def _ready_child(self, deadline: Deadline) -> Supervisor:
        if self._child.ending:
            self._replace_child("it had ended")
        if self._is_closed:
            raise UnavailableError("the GPU is shutting down")
        if not self._is_open:
            if self.gpu not in _start_up_answer(self._child, deadline):
                self._child.end()
                raise UnavailableError(f"GPU {self.gpu.ordinal} ({self.gpu.name}) is gone")
            self._open()
        return self._child

    def _open(self) -> None:
        with contextlib.suppress(ChildDiedError):  # That shows in the answer.
            self._child.send(self.gpu.ordinal)
        _start_up_answer(self._child)
        self._is_open = True

    def _replace_child(self, reason: object) -> None:
        """The new one starts in the background, and the next job opens the GPU in it."""
        self._is_open = False
        self._child.replace(reason)


def _start_child() -> Supervisor:
    if importlib.util.find_spec("cupy") is None:
        raise UnavailableError("CuPy is not installed; install Kernelmill with its `gpu` extra")
    return Supervisor("the GPU", serve)


def _start_up_answer(child: Supervisor, *job_deadlines: Deadline) -> Any:
    """A child that fails to start is closed. A job that gives up on it leaves it to the next."""
    try:
        answer = child.receive(Deadline(_START_SECONDS), *job_deadlines)
    except ChildDiedError as error:
        answer = UnavailableError(f"the CUDA process ended as it started ({error})")
    except DeadlineError:
        for deadline in job_deadlines:
            deadline.check()
        answer = UnavailableError(f"CUDA did not start within {_START_SECONDS:g} s")
    if isinstance(answer, UnavailableError):
        child.end()
        raise answer
    return answer


def _job_answer(child: Supervisor, deadline: Deadline) -> Any:
    """The job's error, or None. A cancelled job may finish: that is cheaper than a new child."""
    try:
        return child.receive(deadline)
    except DeadlineError:
        return child.receive(Deadline(GRACE_SECONDS))


def discover_gpus() -> list[Gpu]:
    """The usable GPUs. With none, raises UnavailableError, which says why."""
    child = _start_child()
    try:
        gpus: list[Gpu] = _start_up_answer(child)
        return gpus
    finally:
        child.end()


def open_gpu() -> CudaProcess | None:
    """The first usable GPU, or None, which is found at once where CuPy is not installed."""
    try:
        return CudaProcess()
    except UnavailableError as error:
        _log.info("running without a GPU: %s", error)
        return None
