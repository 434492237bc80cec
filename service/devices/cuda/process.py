"""A GPU behind a child process, which is replaced after a sticky CUDA error or an overrun.

Nothing here touches CUDA, so the caller stays free to fork and outlives any fault of the GPU.
"""

import contextlib
import ctypes
import importlib.util
import logging
import mmap
from multiprocessing.reduction import send_handle
from typing import Any

from service.devices.cuda.child import serve
from service.devices.cuda.commands import CANCELLED_AT, Command, Gpu
from service.devices.cuda.context import GRACE_SECONDS, GpuLostError, GpuOverrunError
from service.devices.cuda.device import GpuDevice
from service.errors import UnavailableError
from service.system.deadline import Deadline, DeadlineError
from service.system.supervisor import ChildDiedError, Supervisor

_START_SECONDS = 60.0
_CLOSE_ON_EXEC = 1  # MFD_CLOEXEC

_log = logging.getLogger(__name__)


class _ChildChannel:
    """Commands go through a socket, and tensors through memory that both processes map."""

    def __init__(self, ordinal: int | None) -> None:
        self.child = _start_child()
        usable: list[Gpu] = _start_up_answer(self.child)
        if not (wanted := [gpu for gpu in usable if ordinal in (None, gpu.ordinal)]):
            self.child.end()
            raise UnavailableError(f"GPU {ordinal} cannot be opened")
        self.gpu = wanted[0]
        self.is_closed = False
        self._replacements = 0
        self._open_gpu()

    @property
    def generation(self) -> int:
        return self._replacements + bool(self.child.ending)

    def open(self, deadline: Deadline) -> None:
        if self.child.ending:
            self._replace_child("it had ended")
        if self.is_closed:
            raise UnavailableError("the GPU is shutting down")
        if not self._is_open:
            if self.gpu not in _start_up_answer(self.child, deadline):
                self.child.end()
                raise UnavailableError(f"GPU {self.gpu.ordinal} ({self.gpu.name}) is gone")
            self._open_gpu()

    def start(self, batch: list[Command], deadline: Deadline) -> None:
        self.staging[CANCELLED_AT] = 0
        with contextlib.suppress(ChildDiedError):  # A death shows in the answer.
            self.child.send((batch, deadline.seconds_left))

    def finish(self, deadline: Deadline) -> None:
        try:
            failure, interruption = self._answer(deadline)
        except ChildDiedError as error:
            ended = GpuLostError(f"the process of GPU {self.gpu.ordinal} ended ({error})")
            failure, interruption = ended, None
        except BaseException as error:
            self._replace_child(error)  # It is in the middle of a batch.
            raise
        if isinstance(failure, GpuLostError | GpuOverrunError):
            self._replace_child(failure)
        if raised := interruption or failure:
            raise raised

    def _answer(self, deadline: Deadline) -> tuple[Any, BaseException | None]:
        """The batch's error or None, and any Ctrl-C that came meanwhile.

        A batch that is called off gets time to stop, which spares the kept tensors.
        """
        try:
            return self.child.receive(deadline), None
        except (DeadlineError, KeyboardInterrupt) as error:
            interruption = error if isinstance(error, KeyboardInterrupt) else None
        self.staging[CANCELLED_AT] = 1
        try:
            return self.child.receive(deadline.for_unstoppable_work(GRACE_SECONDS)), interruption
        except DeadlineError as error:
            return GpuOverrunError(*error.args), interruption

    def _open_gpu(self) -> None:
        # The C library is called because conda-forge's Python has no `os.memfd_create`.
        with open(ctypes.CDLL(None).memfd_create(b"staging", _CLOSE_ON_EXEC), "r+b") as file:
            file.truncate(CANCELLED_AT + 1)
            self.staging = memoryview(mmap.mmap(file.fileno(), 0))
            with contextlib.suppress(ChildDiedError, OSError):  # A death shows in the answer.
                self.child.send(self.gpu.ordinal)
                send_handle(self.child.connection, file.fileno(), self.child.pid)
        _start_up_answer(self.child)
        self._is_open = True

    def _replace_child(self, reason: object) -> None:
        """The new child starts in the background, and the next job opens the GPU in it."""
        self._is_open = False
        self._replacements += 1
        self.child.replace(reason)


class CudaProcess(GpuDevice):
    """A GPU that a child process drives. By default it is the first usable one."""

    def __init__(self, ordinal: int | None = None) -> None:
        self._channel = _ChildChannel(ordinal)
        super().__init__(self._channel)

    def close(self) -> None:
        self._channel.is_closed = True
        self._channel.child.retire()  # A job in progress then fails, and gives up its turn.
        with self._turn:
            self._channel.child.end()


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
