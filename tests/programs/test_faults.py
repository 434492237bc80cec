"""A fault in a loop names its line, and touches no memory but the program's own."""

import types

import numpy as np
import pytest

from compiler.errors import ProgramError
from service.devices.cpu import CpuDevice, device
from service.engine import Engine
from tests.programs.faulty import FAULTY
from tests.programs.fences import fenced
from tests.ptx import interpreted_gpu

pytestmark = pytest.mark.sampled

SAMPLE = {("a write", "cpu", 8), ("a read among steps", "cpu", 2**19), ("a fancy write", "gpu", 8)}
PLACES = [("cpu", 8), ("cpu", 2**19), ("gpu", 8), ("gpu", 2048)]
CASES = [
    pytest.param(name, *place, marks=[] if (name, *place) in SAMPLE else pytest.mark.sweep)
    for name in FAULTY
    for place in PLACES
]


@pytest.fixture(scope="module")
def engine():
    return Engine(cpu=CpuDevice(threads=2), gpu=interpreted_gpu())


def with_numpy(text, x, k):
    *statements, last = text.splitlines()
    exec("\n".join(statements), names := {"np": np, "x": x, "k": k})
    return eval(last, names)


@pytest.mark.parametrize(("name", "kind", "size"), CASES)
def test_a_fault_names_its_line(engine, name, kind, size, monkeypatch):
    """The CPU's buffers lie against guard pages, and the interpreter checks every access."""
    text, line, cause = FAULTY[name]
    for at_end in (True, False) if kind == "cpu" else (True,):

        def allocate(shape, dtype, at_end=at_end):
            return fenced(shape, np.dtype(dtype), at_end)

        monkeypatch.setattr(device, "pool", types.SimpleNamespace(allocate=allocate))
        x, k = allocate((size,), "float64"), allocate((4,), "int64")
        x[:] = np.arange(size) % 7 + 1
        for wrong in (size, -size - 2, size + 600, 2**32 + 1, -(2**32), 2**63 - 1, -(2**63)):
            k[:] = 1, -2, 3, wrong
            with pytest.raises(ProgramError, match=cause) as caught:
                engine.evaluate(text, {"x": x, "k": k}, kind)
            assert caught.value.line == line and caught.value.column >= 5
        k[-1] = -1
        got = engine.evaluate(text, {"x": x, "k": k}, kind)
        np.testing.assert_allclose(got, with_numpy(text, x, k), rtol=1e-12)
