"""Loading host code, wherever in the address space there happens to be room for it."""

import subprocess
import sys
from pathlib import Path

import pytest

from compiler.backends.cpu.backend import CpuBackend
from compiler.backends.cpu.processor import Processor
from compiler.request import HOST
from service.devices.cpu.native import load_object
from tests.compiler.plans import object_files, plan_for, use_backend

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's memory maps")

# Before each load, the next free pages are made to lie 4 GiB from each other.
SCATTERED = """
import ctypes, mmap
import numpy as np
from llvmlite import binding
from service.engine import Engine

libc = ctypes.CDLL(None)
libc.mmap.restype = ctypes.c_int64
libc.mmap.argtypes = [ctypes.c_int64, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
libc.munmap.argtypes = [ctypes.c_int64, ctypes.c_size_t]
link, GAP = binding.JITLibraryBuilder.link, 4 << 30

def reserve(size):
    return libc.mmap(0, size, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)

def scattered_link(*arguments):
    start = reserve(5 * GAP)
    while reserve(mmap.PAGESIZE) > start:
        pass
    for hole in range(1, 5):
        libc.munmap(start + hole * GAP, mmap.PAGESIZE)
    return link(*arguments)

binding.JITLibraryBuilder.link = scattered_link
x = np.linspace(-1, 1, 1 << 20)
for k in range(3):
    y = Engine().evaluate(f"tanh(x) * {k}.5 + exp(x)", {"x": x})
    np.testing.assert_allclose(y, np.tanh(x) * (k + 0.5) + np.exp(x), atol=1e-14)
"""


def _kernel():
    plan = plan_for("tanh(x) * 3.5 + exp(x)", HOST, x=("float32", (100,)))
    return object_files(plan)[0], [plan.kernels[0].entry]


def test_kernels_and_the_driver_load_when_free_pages_are_gigabytes_apart():
    done = subprocess.run([sys.executable, "-c", SCATTERED], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_aarch64_code_is_linked_too(monkeypatch):
    use_backend(monkeypatch, CpuBackend(Processor.of("aarch64-unknown-linux-gnu", "generic", "")))
    assert all(load_object(*_kernel()).values())


def test_a_dropped_kernel_is_unmapped():
    def is_code(address):
        rows = [line.split()[:2] for line in Path("/proc/self/maps").read_text().splitlines()]
        spans = [[int(end, 16) for end in span.split("-")] for span, mode in rows if "x" in mode]
        return any(start <= address < end for start, end in spans)

    library = load_object(*_kernel())
    (address,) = library.values()
    assert is_code(address)
    del library
    assert not is_code(address)
