"""The process that touches CUDA for a parent that must not. See `process`."""

import os
from collections.abc import Sequence
from multiprocessing.connection import Connection

from kernelmill.wire import raw_bytes
from service.devices.base import Array
from service.devices.buffers import pool
from service.devices.cuda.device import CudaDevice, Gpu, describe_gpu, import_cuda
from service.errors import UnavailableError
from service.system.deadline import Deadline, DeadlineError


def send_arrays(connection: Connection, arrays: Sequence[Array]) -> None:
    """Bare bytes, as the plan gives their sizes. `Connection` would copy them on receipt."""
    for rest in map(raw_bytes, arrays):
        while len(rest):
            rest = rest[os.write(connection.fileno(), rest) :]


def receive_arrays(connection: Connection, arrays: Sequence[Array]) -> None:
    for rest in map(raw_bytes, arrays):
        while len(rest):
            if not (count := os.readv(connection.fileno(), [rest])):
                raise EOFError
            rest = rest[count:]


def serve(connection: Connection) -> None:
    """Say which GPUs there are. Then, if asked to open one, run jobs on it until it is lost."""
    try:
        connection.send(_usable_gpus())
        device = CudaDevice(connection.recv())
    except UnavailableError as error:
        connection.send(error)
        return
    connection.send(None)
    while not device.is_lost:
        _answer_job(connection, device)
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


def _answer_job(connection: Connection, device: CudaDevice) -> None:
    plan, binary, seconds = connection.recv()
    deadline = Deadline(seconds)
    inputs = pool.allocate_for(plan.inputs)
    receive_arrays(connection, inputs)
    try:
        outputs = device.run(plan, inputs, lambda _: binary, deadline)
    except (UnavailableError, DeadlineError) as error:
        connection.send(error)
    else:
        connection.send(None)
        send_arrays(connection, outputs)
