"""Another library may make a thread flush subnormals or round another way, which we ignore."""

import contextlib
import ctypes
import platform
import subprocess
import sys

import numpy as np
import pytest

from compiler.request import Operand, Program, Request
from service.devices.cpu import CpuDevice
from service.engine import Engine

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="sets x86's MXCSR")

FLUSH, UPWARD = 0x8040, 0x4000
_MXCSR, _FLAGS = 7, 0x3F  # Its place in C's fenv_t, and the bits that only record exceptions.
libc = ctypes.CDLL(None)


def environment():
    words = (ctypes.c_uint32 * 8)()
    libc.fegetenv(words)
    return words


@contextlib.contextmanager
def mode(bits):
    before, during = environment(), environment()
    during[_MXCSR] |= bits
    libc.fesetenv(during)
    try:
        yield
        assert environment()[_MXCSR] | _FLAGS == during[_MXCSR] | _FLAGS
    finally:
        libc.fesetenv(before)


@pytest.mark.parametrize(("bits", "threads"), [(FLUSH, 3), (UPWARD, 5)])
@pytest.mark.parametrize("size", [5, 2**20])
def test_kernels_and_the_threads_that_they_start(bits, threads, size):
    x = np.linspace(1e-41, 1e-37, size, dtype=np.float32)
    expected, engine = x / np.float32(3), Engine(cpu=CpuDevice(threads))
    with mode(bits):
        during = engine.evaluate("x / 3", {"x": x})
    for got in (during, engine.evaluate("x / 3", {"x": x})):
        np.testing.assert_array_equal(got, expected)


@pytest.mark.parametrize("bits", [FLUSH, UPWARD])
@pytest.mark.parametrize(("dtype", "small"), [("float32", 1e-20), ("float64", 1e-160)])
def test_literals_folded_constants_and_bare_numbers(bits, dtype, small):
    expr, number = f"x + {small} * {small}, x + 0.7, x + n", small * small
    x = np.zeros(3, dtype)
    request = Request(Program.of(expr=f"exp(x) * {number}"), (Operand("x", dtype, (3,)),))
    with mode(bits):
        got = Engine().evaluate(expr, {"x": x, "n": number})
        stages = Engine().explain(request)
    np.testing.assert_array_equal(got, np.array([[number] * 3, [0.7] * 3, [number] * 3], dtype))
    assert stages == Engine().explain(request)


def test_a_mode_that_is_set_before_the_import():
    script = f"""
import ctypes, numpy as np
x = np.array([1e-310, 5e-324, -745.0, -87.5, 0.7])
libc, words = ctypes.CDLL(None), (ctypes.c_uint32 * 8)()
libc.fegetenv(words)
words[{_MXCSR}] |= %d
libc.fesetenv(words)
from service.engine import Engine
text = "y = cast(x, to=float32)\\nexp(x), log(x), sin(x), exp(y), erfc(y), x + 1e-320"
print([y.tobytes() for y in Engine().evaluate(text, dict(x=x))])
"""
    plain, flushed = (
        subprocess.check_output([sys.executable, "-c", script % bits]) for bits in (0, FLUSH)
    )
    assert flushed == plain
