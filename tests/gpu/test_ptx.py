"""Properties of the PTX and cubins that we ship."""

import re

import numpy as np
import pytest

from compiler import pipeline
from compiler.dtypes import DTYPES
from compiler.request import Operand, Program, Request
from compiler.targets import gpu_targets
from tests.compiler.plans import built
from tests.ptx.instructions import access_bytes
from tests.ptx.machine import LoadedModule
from tests.ptx.memory import GlobalMemory
from tests.ptx.parser import parse


def compiled(expr, dtype, shapes, target="sm_90"):
    operands = tuple(Operand(name, None, shape) for name, shape in shapes.items())
    plan = pipeline.plan(Request(Program.of(expr=expr), operands, dtype), target)
    return plan, built(plan)


def widths(ptx, verb):
    return [access_bytes(opcode) for opcode in re.findall(rf"\b{verb}\.global\S*", ptx)]


@pytest.mark.parametrize("dtype", [dtype.name for dtype in DTYPES])
def test_loads_and_stores_move_16_bytes_with_several_loads_in_flight(dtype):
    _, code = compiled("x & y" if dtype == "bool" else "x + y", dtype, {"x": (99,), "y": (99,)})
    assert max(widths(code.ptx, "st")) == 16
    assert widths(code.ptx, "ld").count(16) >= 2


@pytest.mark.parametrize("other", [(), (64,), (50, 1)])
def test_broadcasts_keep_wide_accesses_and_never_divide(other):
    _, code = compiled("x + y", "float16", {"x": (50, 64), "y": other})
    assert max(widths(code.ptx, "ld")) == max(widths(code.ptx, "st")) == 16
    assert not re.search(r"\b(div|rem)\.[su]", code.ptx)


@pytest.mark.parametrize(
    ("expr", "dtype"),
    [
        ("x * y + x / y", "float32"),
        ("x * y + sqrt(x)", "bfloat16"),
        ("x * y - x", "complex64"),
        ("sin(x) * rsqrt(y)", "float32"),
        ("x @ y", "float32"),
        ("softmax(x * y)", "float16"),
    ],
)
def test_blackwell_code_has_nothing_inexact_and_no_local_memory(expr, dtype):
    _, code = compiled(expr, dtype, {"x": (64, 64), "y": (64, 64)}, "sm_100")
    assert not re.search(r"f32x2|\.approx|\.ftz|\.local", code.ptx)
    assert parse(code.ptx).kernels  # Which also refuses arithmetic that may be contracted.


@pytest.mark.parametrize("target", gpu_targets())
def test_every_target_assembles(target):
    _, code = compiled("maximum(x, 1) * 3", "bfloat16", {"x": (9,)}, target)
    assert code.binary.startswith(b"\x7fELF")
    assert parse(code.ptx).target == target


def test_float32_functions_avoid_float64():
    for function in ("exp", "log", "tanh", "erf", "sigmoid"):
        assert ".f64" not in compiled(f"{function}(x)", "float32", {"x": (9,)})[1].ptx, function


def test_the_unranked_kernel_runs_any_size_by_its_abi_alone():
    plan, code = compiled("x * k + y, x < y", "int16", {"x": None, "k": (), "y": None})
    entry, block, per_block = plan.abi
    assert plan.launches is None
    memory = GlobalMemory()
    module = LoadedModule(code.ptx, memory)
    for n in (1, 7, per_block - 1, per_block, per_block + 1, 3 * per_block + 9):
        x, y = np.random.default_rng(n).integers(-999, 999, (2, n), np.int16)
        buffers = [memory.allocate(size) for size in (2 * n, 2, 2 * n, 2 * n, n)]
        for buffer, array in zip(buffers, (x, np.int16(3), y), strict=False):
            buffer.write(array)
        arguments = [*(np.uint64(buffer.address) for buffer in buffers), np.uint64(n)]
        module.launch(entry, (-(-n // per_block), 1, 1), block, arguments)
        np.testing.assert_array_equal(buffers[3].read(np.int16, n), 3 * x + y)
        np.testing.assert_array_equal(buffers[4].read(bool, n), x < y)
