"""Fourier transforms: their accuracy at every kind of length, and how their work grows."""

import numpy as np
import pytest

from compiler.errors import ProgramError
from compiler.request import Operand, Program, Request
from service.engine import Engine
from tests.onnx.graphs import model_of, normal, read
from tests.programs.tensors import check
from tests.reference.fourier import EPSILONS

pytestmark = pytest.mark.sampled

NUMPYS = {"FFT": np.fft.fft, "IFFT": np.fft.ifft, "RFFT": np.fft.rfft, "IRFFT": np.fft.irfft}
# Direct, split, with a prime that has its own pass, and by convolution.
SAMPLE = [(1, "IRFFT"), (47, "RFFT"), (1000, "FFT"), (254, "IRFFT"), (4099, "IFFT"), (262, "RFFT")]
LENGTHS = [*range(1, 70), 127, 131, 254, 262, 625, 1000, 4099, 127**2, 3**9, 2**17, 100_003]


@pytest.fixture(scope="module")
def engine():
    return Engine()


def signal(op, shape, precision):
    rng = np.random.default_rng(shape)
    x = rng.standard_normal(shape) + 1j * rng.standard_normal(shape)
    return x.real.astype(precision) if op == "RFFT" else x.astype(np.result_type(precision, 1j))


def cases():
    for length in LENGTHS:
        for op in NUMPYS:
            for precision in (np.float32, np.float64):
                is_sampled = (length, op) in SAMPLE and precision is np.float32
                yield pytest.param(
                    length, op, precision, marks=[pytest.mark.sweep] * (not is_sampled)
                )


@pytest.mark.parametrize(("length", "op", "precision"), [*cases()])
def test_the_error_is_within_its_bound(engine, length, op, precision):
    size = length // 2 + 1 if op == "IRFFT" else length
    for shape in [(3, size), (2, size, 5)]:
        x = signal(op, shape, precision)
        got = engine.run(op, x, axis=1, fft_length=length)
        exact = NUMPYS[op](x.astype(np.result_type(x, np.longdouble)), length, 1)
        assert (got.dtype, got.shape) == (NUMPYS[op](x, length, 1).dtype, exact.shape)
        bound = EPSILONS * np.finfo(precision).eps * np.linalg.norm(exact, axis=1)
        assert (np.linalg.norm(got - exact, axis=1) <= bound).all()


@pytest.mark.parametrize(
    ("op", "shape", "attrs"),
    [
        ("FFT", (70, 3), {"axis": 0, "fft_length": 60, "norm": "ortho"}),
        ("RFFT", (2, 90), {"fft_length": 100, "norm": "forward"}),
        ("IFFT", (0, 131), {}),
        ("RFFT", (2, 0), {"fft_length": 4}),
        pytest.param("IFFT", (131,), {}, marks=pytest.mark.sweep),
        pytest.param("IRFFT", (2, 51, 2), {"axis": 1}, marks=pytest.mark.sweep),
    ],
)
def test_on_both_devices(devices, op, shape, attrs):
    check(devices, op, signal(op, shape, np.float32), **attrs)


def test_quarter_turns_are_exact(engine):
    assert engine.run("FFT", np.array([1, 2, 3, 4], complex)).tolist() == [10, -2 + 2j, -2, -2 - 2j]


def test_a_prime_length_takes_memory_in_proportion(engine):
    length, limits = 100_003, engine.limits.for_models()
    onnx = read(model_of(f"(float[1, {length}, 2] x) => (y) {{ y = DFT(x) }}"), limits)
    requests = [
        Request(onnx.program, (Operand("x", "float32", (1, length, 2)),)),
        Request(Program.of(expr="np.fft.fft(x)"), (Operand("x", "complex64", (length,)),)),
    ]
    for request in requests:
        assert sum(engine.plan(request, "host").scratch_bytes) < 40 * 8 * length


def test_one_set_of_kernels_serves_every_batch(engine):
    model = engine.load(model_of("(float[N, 100, 1] x) => (y) { y = DFT<onesided = 1>(x) }"))
    for batch in (2, 37):
        x = normal(batch, 100, 1)
        np.testing.assert_allclose(model(x) @ [1, 1j], np.fft.rfft(x[..., 0]), atol=2e-5)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("np.fft.fft(x, 0)", "at least 1"),
        ("np.fft.fft(x, -1)", "at least 1"),
        ("np.fft.irfft(x[:1])", "at least 1"),
        ("np.fft.fft(x, 2**40)", "over the limit"),
        ("np.fft.rfft(x * 1j)", "takes real numbers"),
        ("fft2(x)", "axis -2 is out of range"),
        ("np.fft.fft(x, norm='unit')", "one of backward, forward, ortho"),
        ("np.fft.fftn(x, (2, 2), (0,))", "as many sizes"),
        ("np.fft.fftfreq(0)", "at least 1"),
    ],
)
def test_a_refusal_names_its_cause(engine, text, words):
    with pytest.raises(ProgramError, match=words):
        engine.evaluate(f"{text}, x", {"x": np.ones(6)})
