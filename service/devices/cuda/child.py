"""The process that touches CUDA for a parent that must not. See `process`."""

import mmap
import os
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle

from service.devices.cuda.commands import CANCELLED_AT, Gpu
from service.devices.cuda.context import CudaContext, describe_gpu, import_cuda
from service.errors import UnavailableError
from service.system.deadline import Deadline, DeadlineError


class _SharedDeadline(Deadline):
    """One that the parent can cancel."""

    def __init__(self, seconds: float, staging: mmap.mmap) -> None:
        super().__init__(seconds)
        self._staging = staging

    def check(self) -> None:
        if self._staging[CANCELLED_AT]:
            self.cancel()
        super().check()


def serve(connection: Connection) -> None:
    """Say which GPUs there are. Then, if asked to open one, run batches on it until it is lost."""
    try:
        connection.send(_usable_gpus())
        ordinal = connection.recv()
        staging = mmap.mmap(recv_handle(connection), 0)
        context = CudaContext(ordinal, staging=staging)
    except UnavailableError as error:
        connection.send(error)
        return
    connection.send(None)
    while not context.is_lost:
        batch, seconds = connection.recv()
        deadline = _SharedDeadline(seconds, staging)
        try:
            context.start(batch, deadline)
            context.finish(deadline)
        except (UnavailableError, DeadlineError) as error:
            connection.send(error)
        else:
            connection.send(None)
    os._exit(0)  # CUDA's own clean-up would wait for a kernel that never ends.


def _usable_gpus() -> list[Gpu]:
    cuda = import_cuda()
    gpus, refusal = [], UnavailableError("CUDA sees no GPU")
    try:
        for ordinal in range(cuda.runtime.getDeviceCount()):
            try:
                gpus.append(describe_gpu(cuda, ordinal))
            except UnavailableError as error:
                refusal = error
    except cuda.runtime.CUDARuntimeError as error:
        raise UnavailableError(f"CUDA cannot start: {error}") from error
    if not gpus:
        raise refusal
    return gpus
