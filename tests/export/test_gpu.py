"""A GPU library, built with no CUDA toolkit, on a stand-in for the driver and on a real card."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest

from kernelmill import TensorType
from service.engine import Engine
from tests.export.libraries import (
    BAD_ARGUMENT,
    BAD_DEVICE,
    BAD_INDEX,
    BAD_SIZE,
    NO_MEMORY,
    OK,
    Library,
    make,
    needs_compiler,
    unpacked,
)
from tests.export.standin_driver import StandInDriver
from tests.gpu.engines import require_gpu
from tests.programs.tensors import tensor

pytestmark = needs_compiler

TABLE, WEIGHTS = tensor((50, 24), "float32"), tensor((40, 24), "float32", 1)
SIZES = (0, 1, 2, 3, 31, 32, 33, 130, 257, 5, 1000)
STREAM = 0x5EA


def expected(ids):
    scores = np.exp(TABLE[ids].astype(float) @ WEIGHTS.T)
    return scores / scores.sum(axis=1, keepdims=True)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    engine, folder = Engine(), tmp_path_factory.mktemp("gpu")
    (folder / "model.py").write_text("softmax(table[ids] @ w.T)")
    inputs, weights = {"ids": TensorType("int32", ("N",))}, {"table": TABLE, "w": WEIGHTS}
    model = engine.load(folder / "model.py", weights=weights, inputs=inputs)
    make(unpacked(engine.export(model, name="model", targets=["sm_80", "sm_90"]), folder))
    return folder


def on_the_stand_in(folder):
    driver, library = StandInDriver(folder), Library(folder, "model")
    driver.images = {x.name.removeprefix("model."): x.read_bytes() for x in folder.glob("*.sm_*")}

    def run(ids, size=None, skip=0):
        given, result = driver.memory.allocate(ids.nbytes), driver.memory.allocate(160 * len(ids))
        given.write(ids)
        buffers, sizes = [given.address + skip, result.address], [size or len(ids)]
        status = library.run(library.handle, buffers, sizes, STREAM)
        return status or result.read(np.float32, 40 * len(ids)).reshape(-1, 40)

    cards = {90: "sm_90.cubin", 80: "sm_80.cubin", 89: "sm_80.cubin", 120: "sm_90.ptx"}
    for driver.capability, image in cards.items():
        with library:
            assert driver.loaded[-1] == image
            for size in SIZES if driver.capability == 90 else (7,):
                ids = np.random.default_rng(size).integers(-50, 50, size, np.int32)
                np.testing.assert_allclose(run(ids), expected(ids), rtol=1e-4)
    assert STREAM in driver.streams
    with library:
        ids = np.int32([0, 1, 2])
        assert run(np.int32([0, 50, 2])) == BAD_INDEX
        assert run(ids, size=-1) == run(ids, size=2**50) == BAD_SIZE
        assert run(ids, skip=4) == BAD_ARGUMENT
        assert run(ids, size=2**28) == NO_MEMORY
        np.testing.assert_allclose(run(ids), expected(ids), rtol=1e-4)
    assert library.create(3)[0] == BAD_ARGUMENT
    driver.capability = 75
    assert library.create()[0] == BAD_DEVICE
    assert (driver.buffers, driver.modules, driver.pushed, driver.retained) == ({}, {}, 0, 0)


def test_on_a_stand_in_for_the_driver(folder):
    """In a process of its own, so that no other test meets the stand-in."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        process.submit(on_the_stand_in, folder).result()


@pytest.mark.gpu
def test_on_a_card(folder):
    require_gpu()
    import cupy

    with cupy.cuda.Stream(non_blocking=True) as stream, Library(folder, "model") as library:
        for size in SIZES:
            ids = np.random.default_rng(size).integers(-50, 50, size, np.int32)
            given, result = cupy.asarray(ids), cupy.empty((size, 40), np.float32)
            buffers = [given.data.ptr, result.data.ptr]
            assert library.run(library.handle, buffers, [size], stream.ptr) == OK
            np.testing.assert_allclose(result.get(), expected(ids), rtol=1e-4)
