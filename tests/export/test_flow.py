"""Libraries of programs that loop and branch, with named sizes, against NumPy."""

import ctypes
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest

from compiler.errors import ProgramError
from kernelmill import TensorType
from service.engine import Engine
from tests.export.libraries import BAD_DATA, BAD_INDEX, OK, Library, exported, needs_compiler
from tests.export.standin_driver import StandInDriver
from tests.export.test_cpu import against_guard_pages
from tests.programs.test_faults import with_numpy

pytestmark = needs_compiler

MESSAGE = 'a "ré??/\\" */ %s'
CHECKED = f"for j in k:\n    assert j != 7**9, {MESSAGE!r}\n    y[j] += 1\ny"
PROGRAMS = {
    "newton": f"y = x + 1\nwhile abs(y * y - x).max() > 1e-9:\n    y = (y + x / y) / 2\n{CHECKED}",
    "recurrence": f"y = x * 1\nfor i in range(1, len(x)):\n    y[i] += y[i - 1] / 2\n{CHECKED}",
    "branch": f"if x.sum() > 50:\n    y = x / x.sum()\nelse:\n    y = x * x\n{CHECKED}",
    "triangle": f"y = x * 1\nfor i in range(len(x) // 9):\n    y[i] = x[:i] @ y[:i]/1e4\n{CHECKED}",
    "halving": (
        "y = x * 1\nfor i in range(len(x)):\n    while y[i] > 1:\n        y[i] /= 2\n" + CHECKED
    ),
    "repeat": f"y = x * 1\nfor i in range(301):\n    y = y[::-1] / 2 + x\n{CHECKED}",
}
NAMES = [
    name if name == "branch" else pytest.param(name, marks=pytest.mark.sweep) for name in PROGRAMS
]
TYPES = {"x": ("float64", ("N",)), "k": ("int64", (2,))}


def check(library, text, run, sizes):
    """`run` gives the status and the output."""
    last_fault, lines = library.function("last_fault"), len(text.splitlines())
    last_fault.restype = ctypes.c_char_p
    for size in sizes:
        x = np.random.default_rng(size).uniform(1, 9, size)
        assert run(x, np.array([0, size + 80]))[0] == BAD_INDEX
        assert (
            last_fault(library.handle).decode().startswith(f"line {lines - 1}, column 5: an index")
        )
        assert run(x, np.array([0, 7**9]))[0] == BAD_DATA
        found = last_fault(library.handle).decode()
        assert found.startswith(f"line {lines - 2}, column 5: ") and "ré??/" in found
        status, y = run(x, k := np.array([0, -1]))
        assert (status, last_fault(library.handle)) == (OK, b"")
        np.testing.assert_allclose(y, with_numpy(text, x, k), rtol=1e-9)


@pytest.mark.parametrize("name", NAMES)
def test_on_the_cpu(name, tmp_path):
    def run(x, k):
        buffers = against_guard_pages(x, k, x)
        return library.run(library.handle, buffers, [len(x)]), buffers[-1]

    with exported(tmp_path, "flow", PROGRAMS[name], **TYPES) as library:
        check(
            library,
            PROGRAMS[name],
            run,
            [1, 2, 3, 17, 1000, 20_001 if name == "triangle" else 300_001],
        )


def on_the_stand_in(folder, text):
    driver = StandInDriver(folder)
    driver.images = {x.name.removeprefix("flow."): x.read_bytes() for x in folder.glob("*.sm_*")}

    def run(x, k):
        buffers = [driver.memory.allocate(array.nbytes) for array in (x, k, x)]
        buffers[0].write(x)
        buffers[1].write(k)
        status = library.run(library.handle, [one.address for one in buffers], [len(x)], 1)
        return status, status or buffers[2].read(np.float64, len(x))

    with Library(folder, "flow") as library:
        check(library, text, run, [1, 2, 17, 1100])


@pytest.mark.sweep
@pytest.mark.parametrize("name", PROGRAMS)
def test_on_a_stand_in_for_the_driver(name, tmp_path):
    exported(tmp_path, "flow", PROGRAMS[name], ["sm_90"], **TYPES)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        process.submit(on_the_stand_in, tmp_path, PROGRAMS[name]).result()


def test_an_output_whose_size_data_decides_is_refused_by_name():
    with pytest.raises(ProgramError, match="output 1 has a size that data decides"):
        Engine().export("x, x[x > 0]", {"x": TensorType("float32", ("N",))})
