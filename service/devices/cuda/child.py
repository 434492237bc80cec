"""The child process that drives a GPU for a parent that must not touch CUDA."""

import mmap
import os
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle

from service.devices.cuda.commands import CANCELLED_AT
from service.devices.cuda.context import CudaContext
from service.devices.cuda.discovery import import_cuda, usable_gpus
from service.errors import UnavailableError
from service.system.deadline import Deadline, DeadlineError


class _SharedDeadline(Deadline):
    """A deadline that the parent can cancel, through a byte of shared memory."""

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
        connection.send(usable_gpus(import_cuda()))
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
