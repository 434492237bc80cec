"""One fixture that runs a test twice: on the PTX interpreter, and marked `gpu` through CuPy."""

import functools
import importlib.util
import shutil
import subprocess

import pytest

from service.devices.cuda.process import CudaProcess
from service.engine import Engine
from tests.ptx import interpreted_engine


@functools.cache
def has_gpu():
    """Asks the driver's own tool, so that a fault in our device code cannot cause a skip."""
    if not shutil.which("nvidia-smi"):
        return False
    return b"GPU 0" in subprocess.run(["nvidia-smi", "-L"], capture_output=True).stdout


def require_gpu():
    if not has_gpu():
        pytest.skip("there is no NVIDIA GPU")
    assert importlib.util.find_spec("cupy"), "there is a GPU: install the `gpu` extra"


@functools.cache
def _engine(kind):
    """A real GPU is behind a child process, so that a sticky error fails one test and not all."""
    return interpreted_engine() if kind == "interpreter" else Engine(gpu=CudaProcess())


@pytest.fixture(params=["interpreter", pytest.param("cupy", marks=pytest.mark.gpu)])
def gpu_engine(request):
    if request.param == "cupy":
        require_gpu()
    return _engine(request.param)


def device_cases(device, *values, marks=()):
    """Parameters ("gpu_engine", "device", ...), with a twin for a real GPU only on "gpu"."""
    yield pytest.param("interpreter", device, *values, marks=marks)
    if device == "gpu":
        yield pytest.param("cupy", device, *values, marks=[*marks, pytest.mark.gpu])


on_each_device = pytest.mark.parametrize(
    ("gpu_engine", "device"), [*device_cases("cpu"), *device_cases("gpu")], indirect=["gpu_engine"]
)
