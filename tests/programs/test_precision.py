"""The bounds of docs/precision.md, and what a precision must leave alone."""

import functools

import ml_dtypes
import numpy as np
import pytest
import scipy.special

from compiler.backends.cpu.backend import CpuBackend
from compiler.backends.cpu.processor import Processor, detect
from compiler.errors import ProgramError
from compiler.request import HOST, Program
from kernelmill import TensorType
from service.devices.buffers import pool
from service.engine import Engine
from tests.both_devices import request_for
from tests.compiler.plans import use_backend
from tests.gpu.engines import on_each_device
from tests.programs.fences import fenced
from tests.programs.tensors import tensor
from tests.programs.test_packing import Model, small, swept

# As shares of the sum of the terms' magnitudes.
BOUNDS = {"high": 2**-10 + 2**-16, "medium": 2**-7 + 2**-14}
# The same, where each pixel counts as the largest within five rows of it.
WINOGRAD_BOUNDS = {"high": 2**-10, "medium": 2**-3}

with_bfloat16 = pytest.mark.skipif(
    not detect().has_bfloat16_products, reason="this processor ignores medium precision"
)


@pytest.fixture
def engine(monkeypatch):
    monkeypatch.setattr(pool, "allocate", functools.partial(fenced, at_end=True))
    return Engine()


def blurred(whole):
    """Numbers that become the whole ones again when they are rounded to bfloat16."""
    array = fenced(whole.shape, whole.dtype, at_end=True)
    array[...] = whole * np.float32(1 - 2**-10)
    return array


def kernels(engine, text, precision, **inputs):
    request = request_for(Program.of(expr=text), inputs)._replace(precision=precision)
    return [kernel.id for kernel in engine.plan(request, HOST).kernels]


@on_each_device
@pytest.mark.parametrize("precision", BOUNDS)
def test_a_product_is_within_its_bound_where_every_rounding_is_the_worst(
    devices, device, precision
):
    half_step = 2**-11 if precision == "high" else 2**-8
    x = np.full((64, 32), 1 + half_step * 0.999, np.float32)
    x[32:] = tensor((32, 32), "float32")
    got = devices.engine.evaluate("x @ w", {"x": x, "w": x.T}, device, precision=precision)
    wide = x.astype(float)
    assert (abs(got - wide @ wide.T) <= BOUNDS[precision] * (abs(wide) @ abs(wide.T))).all()


@with_bfloat16
@pytest.mark.parametrize(
    ("text", "shape", "weights"),
    [
        ("relu(x @ w.T + 1) @ w", (7, 3301), (70, 3301)),
        ("conv2d(x, w, strides=2, padding='SAME')", (2, 9, 7, 6), (3, 3, 6, 20)),
        *swept(
            ("x @ w", (1, 64), (64, 17)),
            ("w @ x + 1", (65,), (70, 65)),
            ("w.T @ x", (64, 5), (64, 70)),
            ("x.T @ w", (40, 13), (40, 33)),
            ("x[:, 1:33] @ w", (13, 35), (32, 17)),
            ("x[:, ::2] @ w", (13, 64), (32, 17)),
            ("x[::-1, ::-1] @ w", (13, 32), (32, 17)),
            ("x[-1] @ w", (130, 32), (32, 17)),
            ("x.transpose(1, 0, 2).reshape(5, 24) @ w", (4, 5, 6), (24, 100)),
            ("x.transpose(1, 0, 2).reshape(5, 24) @ w", (12, 5, 2), (24, 100)),
            ("x.transpose(1, 0, 2).reshape(5, 24) @ w", (8, 5, 3), (24, 100)),
            ("np.broadcast_to(x, (9, 32)) @ w", (32,), (32, 17)),
            ("conv(x, w, strides=2, padding='VALID', data_format='NCHW')", (2, 8, 21), (3, 8, 20)),
            ("x @ w", (3, 5, 33), (3, 33, 70)),
            ("conv2d(x, w, strides=2, padding=3)", (2, 9, 9, 3), (7, 7, 3, 20)),
            # With up to 32 results, a dilated window takes a kernel that stays in float32.
            ("conv2d(x, w, padding='SAME', dilations=2)", (1, 8, 8, 4), (3, 2, 4, 40)),
            ("conv2d(x, w, padding='SAME', dilations=4)", (1, 8, 8, 96), (3, 3, 96, 40)),
            ("conv2d(x, w, strides=2, padding='VALID')", (1, 8, 8, 32), (1, 1, 32, 16)),
            ("conv2d(x, w, padding='SAME', data_format='NCHW')", (1, 8, 5, 8), (3, 3, 8, 20)),
            # The sum's other term cuts the rows across the image's own.
            (
                "conv2d(x, w, padding='SAME').reshape(4, 9, 20) + x.round().reshape(9, 4, 20)"
                ".transpose(1, 0, 2)",
                (1, 6, 6, 20),
                (3, 3, 20, 20),
            ),
        ),
    ],
)
def test_operands_are_rounded_to_bfloat16_however_they_lie(engine, text, shape, weights):
    x, w = small(shape, "float32"), small(weights, "float32", 1)
    if text.startswith("relu"):  # Its second product's operand must be exact in bfloat16 too.
        x[:, 40:-40] = 0
    got = Model(engine, text, w=blurred(w))(x=blurred(x), precision="medium")
    np.testing.assert_array_equal(got, engine.evaluate(text, {"x": x, "w": w}))


@with_bfloat16
def test_a_dilated_window_with_few_results_stays_exact(engine):
    text, x = "conv2d(x, w, padding='SAME', dilations=2)", tensor((1, 8, 8, 4), "float32")
    model = Model(engine, text, w=tensor((3, 2, 4, 20), "float32", 1))
    np.testing.assert_array_equal(model(x=x, precision="medium"), model(x=x))


@pytest.mark.parametrize("shape", [(3, 7, 40), *swept(((2, 3, 1, 33),), ((2, 140, 800),))], ids=str)
def test_a_batch_of_weights_is_packed(engine, shape):
    x, w = small(shape, "float32"), small((*shape[:-2], shape[-1], 70), "float32", 1)
    model = Model(engine, "x @ w + x[..., :1]", w=w)
    np.testing.assert_array_equal(model(x=x), x @ w + x[..., :1])
    assert len(engine.plan(model.request(x=x), HOST).setups) == 1


@with_bfloat16
@pytest.mark.parametrize(
    ("text", "shape"),
    [("x @ x.T", (65, 33)), *swept(("x.T @ x", (33, 70)), ("x @ x.swapaxes(1, 2)", (2, 64, 40)))],
)
def test_operands_that_are_not_weights_are_rounded_in_each_call(engine, text, shape):
    x = small(shape, "float32")
    got = engine.evaluate(text, {"x": blurred(x)}, precision="medium")
    np.testing.assert_array_equal(got, eval(text))


@with_bfloat16
@pytest.mark.parametrize(
    ("queries", "keys", "depth", "columns", "mask"),
    [
        (150, 199, 18, 21, "(j <= i + 2) & (j > i - 101)"),
        *swept(
            (33, 97, 256, 256, "j >= 0 * i"),
            (40, 3, 16, 2, "j >= 0 * i"),
            (70, 70, 64, 64, "j <= i"),
            (70, 300, 32, 40, "(i + j) % 3 > 0"),
        ),
    ],
)
def test_attention_multiplies_in_bfloat16(engine, queries, keys, depth, columns, mask):
    q, k = small((2, queries, depth), "float32"), small((2, keys, depth), "float32", 1)
    v = blurred(tensor((2, keys, columns), "float32"))
    positions = f"i, j = np.arange({queries})[:, None], np.arange({keys})"
    scores = f"np.where({mask}, q @ k.swapaxes(1, 2) * 0.5, -np.inf)"
    inputs = {"q": blurred(q), "k": blurred(k), "v": v}
    got = engine.evaluate(f"{positions}\nsoftmax({scores}) @ v", inputs, precision="medium")
    # The scores are those of the whole numbers, so only the second product has errors.
    exec(positions, names := {"np": np, "q": q.astype(float), "k": k})
    weights = scipy.special.softmax(eval(scores, names), axis=-1)
    assert (abs(got - weights @ v) <= BOUNDS["medium"] * (weights @ abs(v))).all()
    assert abs(got - weights @ v).max() > 2**-12


def convolution(x, w, padding):
    """In float64, with the channels last."""
    x = np.pad(x.astype(float), [(0, 0), *padding, (0, 0)])
    axes = range(1, x.ndim - 1)
    windows = np.lib.stride_tricks.sliding_window_view(x, w.shape[:-2], axis=tuple(axes))
    return np.tensordot(np.moveaxis(windows, x.ndim - 1, -1), w, w.ndim - 1)


def largest_nearby(x, padding):
    """Each magnitude, or a larger one within five rows of it, with the padding written out."""
    x = np.pad(abs(x), [(0, 0), *padding, (0, 0)])
    x = np.pad(x, [(5, 5) if axis == 1 else (0, 0) for axis in range(x.ndim)])
    return np.lib.stride_tricks.sliding_window_view(x, 11, axis=1).max(axis=-1)


@pytest.mark.parametrize("precision", BOUNDS)
@pytest.mark.parametrize(
    ("shape", "window", "padding"),
    [
        ((2, 10, 7, 48), (3, 3), [(1, 1), (1, 1)]),
        *swept(
            ((1, 13, 9, 47), (3, 3), [(0, 0), (0, 0)]),
            ((1, 4, 20, 32), (3, 5), [(2, 0), (0, 3)]),
            ((1, 3, 70, 48), (3, 3), [(3, 3), (1, 1)]),
            ((3, 66, 160), (3,), [(1, 1)]),
            ((1, 8, 8, 160), (3, 1), [(1, 1), (0, 0)]),
            ((1, 5, 4, 5, 20), (3, 3, 3), [(1, 1)] * 3),
        ),
    ],
    ids=str,
)
def test_winograds_method_is_within_its_bound(engine, precision, shape, window, padding):
    # Rows of very different sizes are the worst case, as the large ones swamp their neighbours.
    rows = np.float32(10) ** (np.arange(shape[1]) * 7 % 5).reshape(-1, *[1] * (len(shape) - 2))
    x, w = (
        (tensor(shape, "float32") * rows).astype("f"),
        tensor((*window, shape[-1], 200), "float32", 1),
    )
    model = Model(engine, f"conv(x, w, padding='EXPLICIT', explicit_paddings={padding})", w=w)
    (setup,) = engine.plan(model.request(precision, x=x), HOST).setups
    assert setup.result.shape[0] == 6
    error = abs(model(x=x, precision=precision) - convolution(x, w, padding))
    terms = convolution(largest_nearby(x, padding), abs(w), [(0, 0)] * len(window))
    assert (error <= WINOGRAD_BOUNDS[precision] * terms).all()
    # Errors fall at random, so they are far below the bound.
    assert (error / terms).max() < {"high": 2**-20, "medium": 2**-7}[precision]


def test_what_is_not_finite_stays_within_three_rows_of_its_windows(engine):
    x, w = tensor((2, 20, 8, 32), "float32"), tensor((3, 3, 32, 32), "float32", 1)
    x[0, 7, 3, 0], x[0, 19, 7, 0] = np.inf, np.nan
    got = Model(engine, "conv2d(x, w, padding='SAME')", w=w)(x=x, precision="high")
    may_be_spoiled = np.zeros(got.shape, bool)
    may_be_spoiled[0, 3:12, 2:5] = may_be_spoiled[0, 15:, 6:] = True
    assert np.isfinite(got[~may_be_spoiled]).all()
    assert not np.isfinite(got[0, 6:9, 2:5]).any()
    assert np.isnan(got[0, 18:, 6:]).all()


@pytest.mark.sweep
@pytest.mark.parametrize("precision", BOUNDS)
def test_one_plan_convolves_images_of_any_size(precision, tmp_path):
    (tmp_path / "m.py").write_text("relu(conv2d(x, w, padding='SAME')) + x")
    w, declared = tensor((3, 3, 48, 48), "float32"), TensorType("float32", ("N", "H", "W", 48))
    model = Engine().load(
        tmp_path / "m.py", weights={"w": w}, inputs={"x": declared}, precision=precision
    )
    for shape in [(2, 9, 11), (3, 4, 4), (1, 2, 7), (2, 1, 1), (0, 5, 5), (2, 8, 1), (4, 16, 3)]:
        x = tensor((*shape, 48), "float32", 1)
        expected = np.maximum(convolution(x, w, [(1, 1)] * 2), 0) + x
        np.testing.assert_allclose(model(x), expected, atol={"high": 1e-3, "medium": 1}[precision])


@with_bfloat16
def test_precisions_do_not_mix_in_one_engine():
    engine, x, w = Engine(), blurred(small((64, 32), "float32")), tensor((32, 64), "float32")
    model = Model(engine, "x @ w", w=w)
    exact = x.astype(float) @ w
    narrow = np.matmul(*(y.astype(ml_dtypes.bfloat16).astype(float) for y in (x, w)))
    for precision in ("medium", "highest", "medium"):
        for rows in (64, 70, 65):  # From the second shape on, plans come from a template.
            taken, expected = np.arange(rows) % 64, narrow if precision == "medium" else exact
            unpacked = engine.evaluate("x @ w", {"x": x[taken], "w": w}, precision=precision)
            for got in (model(x=x[taken], precision=precision), unpacked):
                np.testing.assert_allclose(got, expected[taken], atol=2e-5)
    assert engine.weights["cpu"].nbytes == w.nbytes * 3 // 2


@with_bfloat16
def test_special_values_at_medium_precision():
    nan_with_a_low_bit = np.uint32(0x7F800001).view(np.float32)
    x = np.zeros((6, 32), np.float32)
    x[:, 5] = np.inf, -np.inf, nan_with_a_low_bit, 3.38e38, 3.4e38, 1e-39
    got = Model(Engine(), "x @ w", w=np.ones((32, 16), np.float32))(x=x, precision="medium")
    np.testing.assert_allclose(got[:, 0], [np.inf, -np.inf, np.nan, 3.38e38, np.inf, 0], 2**-8)


@pytest.mark.parametrize(
    ("text", "dtype"),
    [
        ("np.fft.rfft2(x), np.linalg.solve(x, x), np.linalg.cholesky(x)", "float32"),
        ("x @ x", "float64"),
        ("x @ x", "float16"),
        ("x @ x", "complex64"),
        ("x.astype(float32) @ x.astype(float32).T", "float16"),
        ("x.astype(float32) @ x.astype(float32).T", "int8"),
        ("exp(x).sum(axis=0)", "float32"),
    ],
)
def test_other_work_has_the_same_kernels_at_every_precision(text, dtype):
    engine, x = Engine(), np.empty((256, 256), dtype)
    assert kernels(engine, text, "medium", x=x) == kernels(engine, text, "highest", x=x)


@pytest.mark.parametrize(
    "features",
    ["", ",+avx512f,+avx512bw,+avx512dq,+avx512vl,+avx512bf16"],
    ids=["AVX2", "slow bfloat16"],
)
def test_a_processor_that_gains_nothing_ignores_it(monkeypatch, features):
    description = "x86_64-unknown-linux-gnu", "x86-64-v3", "+avx2,+fma,+f16c,+bmi2" + features
    use_backend(monkeypatch, CpuBackend(Processor.of(*description)))
    engine, x = Engine(), np.empty((256, 256), np.float32)
    assert kernels(engine, "x @ x", "medium", x=x) == kernels(engine, "x @ x", "highest", x=x)


@pytest.mark.parametrize("word", ["low", "", "HIGH", 1])
def test_a_wrong_word_is_refused_with_the_right_ones(word):
    engine, x = Engine(), np.ones(2, np.float32)
    for call in (
        lambda: engine.run("Exp", x, precision=word),
        lambda: engine.jit(np.exp, precision=word),
        lambda: engine.export("Exp", [x], precision=word),
    ):
        with pytest.raises(ProgramError, match='"highest", "high" or "medium"'):
            call()
