"""The code for other processors than this one, and sizes past 32 bits."""

import platform

import ml_dtypes
import numpy as np
import pytest

from compiler.backends.cpu.backend import CpuBackend
from compiler.backends.cpu.processor import Processor, detect
from compiler.errors import CompilerError
from compiler.request import HOST, Program
from service.engine import Engine
from service.system.deadline import Deadline, DeadlineError
from tests.both_devices import request_for
from tests.compiler.plans import object_files, plan_for, use_backend

X86_64_V3 = "+avx2,+fma,+f16c,+bmi2"
X86_64_V4 = f"{X86_64_V3},+avx512f,+avx512bw,+avx512dq,+avx512vl"
LIBRARY_CALLS = (b"\0__", b"\0fma", b"\0mem", b"\0round")
POOL = "ksize=3, strides=2, padding='SAME', data_format='NCHW'"
PROGRAMS = [
    ("sin(x * 1e3) + log(abs(x)) * erf(x) + x % b", np.float32),
    ("exp(x) + pow(abs(x), b) + lgamma(x)", np.float64),
    ("tanh(x) * b, cast(cast(x, to=float64), to=float16), cast(x, to=uint64)", ml_dtypes.bfloat16),
    ("maximum(x, b) / sqrt(b), max(x, axis=1), min(x, axis=3)", np.float16),
    ("x // b, x << b, popcount(x), sum(x, axis=3), matmul(x, x, transpose_b=True)", np.int8),
    ("Sort(x), ArgSort(Reshape(x, shape=-1)), Cummax(x, axis=3), Cumsum(Rint(x))", np.float32),
    ("UnsortedSegmentSum(x[0, 0].T, ArgSort(b) // 2, num_segments=19), b[ArgSort(x)]", np.float16),
    ("exp(x) / b", np.complex64),
    ("b[b > 0], (b > 3)[b > 0], np.flatnonzero(x), (b + 1j)[b < 0]", np.float16),
    ("b[b > 0], x[x < 0]", np.int8),
    ("p = cast(matmul(x, x, transpose_a=True), to=float32)\nmaximum(p, -p), erfc(p)", np.int8),
    ("Attention(x / 9, x / 9, x, causal=True), x @ Transpose(x, perm=[0, 1, 3, 2])", np.float32),
    ("m = cast(x[0, 0], to=int32)\n(cast(x, to=int32) - 3) @ m.T, m.T @ (m + 1)", np.uint8),
    (f"y = maxpool(x, {POOL})\ny, maxpoolgrad(x, y, y, {POOL})", np.float32),
    (
        "y = conv2d(rint(x), broadcast_to(rint(b[0]), (3, 3, 3, 16)), padding=1, "
        "data_format='NCHW')\n"
        "w = broadcast_to(sign(y[0, :, 0, 0]), (3, 3, 4, 16))\n"
        "y, conv2d(transpose(y, [0, 2, 3, 1]), w, padding=1)",
        np.float32,
    ),
]


def use_processor(monkeypatch, *description):
    backend = CpuBackend(Processor.of(*description))
    use_backend(monkeypatch, backend)


@pytest.mark.sampled
@pytest.mark.skipif(platform.machine() != "x86_64", reason="runs x86-64 code")
@pytest.mark.parametrize("columns", [3, 37])
@pytest.mark.parametrize(("expr", "dtype"), PROGRAMS)
def test_avx2_gives_the_same_bits(monkeypatch, expr, dtype, columns):
    generator = np.random.default_rng(3)
    x, b = ((generator.normal(size=s) * 9).astype(dtype) for s in [(2, 3, 5, columns), (columns,)])
    native = Engine().evaluate(expr, {"x": x, "b": b})
    use_processor(monkeypatch, detect().triple, "x86-64-v3", X86_64_V3)
    narrow = Engine().evaluate(expr, {"x": x, "b": b})
    for got, expected in zip(narrow, native, strict=True):
        np.testing.assert_array_equal(got.astype(complex), expected.astype(complex))


@pytest.mark.parametrize(("expr", "dtype"), PROGRAMS)
def test_aarch64_code_needs_no_library(monkeypatch, expr, dtype):
    use_processor(monkeypatch, "aarch64-unknown-linux-gnu", "generic", "")
    name = np.dtype(dtype).name
    binary = b"".join(object_files(plan_for(expr, HOST, x=(name, (2, 3, 5, 37)), b=(name, (37,)))))
    assert binary[18] == 183  # ELF's number for AArch64
    assert not any(prefix in binary for prefix in LIBRARY_CALLS)


@pytest.mark.sampled
@pytest.mark.parametrize("columns", [3, 37])
@pytest.mark.parametrize(("expr", "dtype"), PROGRAMS)
def test_avx512_code_is_generated_on_any_machine(monkeypatch, expr, dtype, columns):
    use_processor(monkeypatch, "x86_64-unknown-linux-gnu", "x86-64-v4", X86_64_V4)
    name = np.dtype(dtype).name
    plan = plan_for(expr, HOST, x=(name, (2, 3, 25, columns)), b=(name, (columns,)))
    assert not any(prefix in x for x in object_files(plan) for prefix in LIBRARY_CALLS)


def test_an_older_processor_is_refused():
    with pytest.raises(CompilerError, match="x86-64-v3"):
        Processor.of("x86_64-unknown-linux-gnu", "nehalem", "+sse4.2")


@pytest.mark.sweep
def test_more_than_2_to_the_31_elements():
    engine = Engine()
    rows = (np.arange(65539) % 251).astype(np.uint8)[:, None]
    columns = (np.arange(32771) % 241).astype(np.uint8)
    table = engine.run("AddV2", rows, columns)
    assert table.size > 2**31
    for row in (0, 65529, 65530, 65531, -1):
        np.testing.assert_array_equal(table[row], rows[row] + columns)
    values = np.arange(256)
    counts = np.outer(*(np.bincount(x.reshape(-1), minlength=256) for x in (rows, columns)))
    total = (counts * ((values[:, None] + values) % 256)).sum()
    assert engine.evaluate("sum(cast(t, to=uint64))", {"t": table}) == total
    inverted = engine.run("Invert", table).reshape(-1)
    for part in (slice(0, 99), slice(2**31 - 99, 2**31 + 99), slice(-99, None)):
        np.testing.assert_array_equal(inverted[part], ~table.reshape(-1)[part])


def test_a_long_kernel_stops_at_its_deadline():
    size = 2**19
    inputs = {"x": np.ones((size, 1)), "y": np.ones(size)}
    engine, request = Engine(), request_for(Program.of(expr="sum(lgamma(x * y))"), inputs)
    engine.prepare(request, "cpu")
    with pytest.raises(DeadlineError):
        engine.execute(request, list(inputs.values()), deadline=Deadline(0.05))
