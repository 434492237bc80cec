"""Memory that has been dropped can be used again, whatever was allocated in between."""

import gc
import mmap
import random

import numpy as np
import pytest

from service.devices.cuda.commands import HALF_BYTES
from service.devices.cuda.context import IDLE_SHARE, CudaContext, GpuMemoryError
from service.devices.cuda.device import GpuDevice
from service.engine import Engine
from tests.ptx import interpreted_gpu
from tests.ptx.cuda_standin import CUDARuntimeError, StandInCuda

CARD = 2**22
SMALL = np.arange(4, dtype=np.int32)


@pytest.fixture
def engine():
    """Memory must come back at once, and not when the garbage collector next runs."""
    gc.disable()
    yield Engine(gpu=interpreted_gpu(memory_bytes=CARD))
    gc.enable()


def share(fraction):
    return np.ones(int(CARD * fraction) // 8, np.int64)


def warm_program(engine):
    """From its second run, a program of several launches keeps its buffers."""
    return engine.evaluate("x @ x @ x", {"x": SMALL.reshape(2, 2)})


@pytest.mark.parametrize(
    "allocate",
    [
        lambda engine: engine.put(SMALL),
        lambda engine: engine.run("Neg", SMALL, keep=True),
        lambda engine: engine.put(share(0.31)),
        warm_program,
    ],
    ids=["put", "kept output", "half the size", "workspace"],
)
def test_a_smaller_tensor_does_not_pin_a_dropped_block(engine, allocate):
    warm_program(engine)
    engine.put(share(0.6)).delete()  # This leaves no small block idle.
    engine.put(share(0.6))
    kept = allocate(engine)  # noqa: F841
    assert engine.put(share(0.65)).numpy().all()


def test_a_put_takes_the_room_of_idle_workspaces(engine):
    x = np.ones((96, 96), np.int64)
    for _ in range(2):
        engine.evaluate("x @ x @ x", {"x": x})
    assert engine.gpu.workspaces.size > CARD // 32
    assert engine.put(share(0.96)).numpy().all()
    with pytest.raises(GpuMemoryError):
        engine.put(share(1.01))


@pytest.mark.parametrize("seed", range(5))
def test_what_is_held_follows_what_is_kept(engine, seed):
    generator, kept = random.Random(seed), []
    for _ in range(150):
        array = share(0.7 * generator.random() ** 4)
        while sum(x.nbytes for x in kept) + array.nbytes > engine.gpu.room_bytes:
            del kept[generator.randrange(len(kept))]
        kept.append(engine.put(array))
        needed = sum(x.nbytes * 17 / 16 + 512 for x in kept)
        assert engine.gpu.cuda.held_bytes <= needed + CARD * IDLE_SHARE


def test_a_tensor_that_grows_a_little_at_each_step_reuses_its_blocks(engine):
    cuda, held = engine.gpu.cuda, set()
    for count in range(8200, 8700, 10):
        kept = engine.put(np.ones(count, np.int64))  # noqa: F841
        held.add(cuda.held_bytes)
    assert len(held) == 2


def test_a_driver_that_cannot_pin_shared_memory_still_runs_jobs(caplog):
    def refuse(address, size, flags):
        cuda.pinned.append((address, size))  # Such copies block the host, which is now expected.
        raise CUDARuntimeError(801, "cudaErrorNotSupported: operation not supported")

    cuda = StandInCuda("sm_90")
    cuda.runtime.hostRegister = refuse
    gpu = GpuDevice(CudaContext(0, cuda, mmap.mmap(-1, 2 * HALF_BYTES)))
    assert Engine(gpu=gpu).run("Neg", SMALL).tolist() == [0, -1, -2, -3]
    assert "cudaErrorNotSupported" in caplog.text
