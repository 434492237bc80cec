"""What the compiler proves of a model's rows, held against what its batches really give."""

import random

import numpy as np
import pytest

from compiler.batching.proof import add_alike, obstacle_for, prove
from compiler.errors import ProgramError
from compiler.ir.hlo.rows import batched_inputs, with_rows
from compiler.request import Operand
from kernelmill import TensorType
from service.engine import Engine
from service.scheduling.jobs import split_outputs
from tests.gpu.engines import gpu_engine  # noqa: F401
from tests.onnx.graphs import LIMITS, model_of, normal


class Subject:
    """A model, whose inputs all have rows."""

    def __init__(self, engine, program, device="cpu", **options):
        handle = engine.load(program, name="subject", **options)
        self.engine, self.device = engine, device
        self.model = engine.loaded_models.find(handle.reference)

    @classmethod
    def of_text(cls, engine, folder, text, shape, device="cpu", **weights):
        (path := folder / "subject.py").write_text(text)
        inputs = {"x": TensorType("float32", ("N", *shape))}
        return cls(engine, path, device, inputs=inputs, weights=weights or None)

    def request(self, *inputs):
        return self.model.request([Operand(shape=x.shape) for x in inputs])

    def run(self, *inputs):
        values = [*inputs, *self.model.own_values()]
        return self.engine.execute(self.request(*inputs), values, self.device).outputs

    def check(self, rows, *inputs):
        """Whether requests of these rows are proved to keep their bits. If so, they must."""
        whole = self.request(*inputs)
        positions, target = batched_inputs(whole), self.engine.device(self.device).target
        requests = [with_rows(whole, positions, n) for n in (*rows, sum(rows))]
        meanings = {prove(x, positions, LIMITS).meaning for x in dict.fromkeys(requests)}
        if len(meanings) > 1 or None in meanings:
            return False
        *plans, together = (self.engine.plan(x, target) for x in requests)
        is_exact = all(add_alike(x, together) for x in plans)
        shares = split_outputs(self.run(*inputs), plans[0].outputs, rows)
        parts = zip(*(np.split(x, np.cumsum(rows[:-1])) for x in inputs), strict=True)
        for share, part in zip(shares, parts, strict=True):
            for found, alone in zip(share, self.run(*part), strict=True):
                assert found.shape == alone.shape
                np.testing.assert_allclose(found, alone, rtol=1e-3, atol=1e-3)
                assert found.tobytes() == alone.tobytes() or not is_exact
        return is_exact


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("x - mean(x, axis=0)", "size of the batch"),
        ("x - sum(x, axis=0)", "combines"),
        ("x / max(abs(x))", "combines"),
        ("softmax(x, axis=0)", "combines"),
        ("cumsum(x, axis=0)", "combines"),
        ("sort(x, axis=0)", "combines"),
        ("x.T @ x", "combines"),
        ("x @ x.T", "moves"),
        ("x[::-1]", "moves"),
        ("x - x[0]", "moves"),
        ("roll(x, 1, axis=0)", "moves|place"),
        ("x.T.reshape(-1, 4)", "moves"),
        ("concatenate([x, x])", "moves|place"),
        ("x[argmax(x, axis=1) % 2]", "size of the batch"),
        ("x + arange(x.shape[0])[:, None]", "place in the batch"),
        ("x / x.shape[0]", "size of the batch"),
        ("x[x > 0]", "data decides"),
        ("while sum(x) < 9:\n    x = x + 1\nx", "combines"),
        ("for i in range(x.shape[0]):\n    x = sin(x)\nx", "size of the batch"),
        # A batch of 1 is traced apart, and these programs can tell.
        ("x.squeeze()", "each size of batch"),
        ("x if x.shape[0] == 1 else x[:, ::-1]", "each size of batch"),
        ("x * 2 if x.shape[0] > 1 else x * 3", "each size of batch"),
    ],
)
def test_a_program_that_mixes_its_rows_is_refused(cpu_engine, tmp_path, text, words):
    subject = Subject.of_text(cpu_engine, tmp_path, text, (4,))
    with pytest.raises(ProgramError, match=words):
        raise ProgramError(obstacle_for(subject.request(normal(1, 4)), LIMITS))


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("q, s, z = DynamicQuantizeLinear(x) y = DequantizeLinear(q, s, z)", "combines"),
        ("r = RandomUniformLike(x) y = Add(x, r)", "random"),
        ("r = RandomUniformLike<seed = 1.0>(x) y = Add(x, r)", "random|place"),
    ],
)
def test_dynamic_quantisation_and_random_numbers_are_refused(cpu_engine, body, words):
    model = Subject(cpu_engine, model_of(f"(float[N, 4] x) => (float[N, 4] y) {{ {body} }}")).model
    with pytest.raises(ProgramError, match=words):
        raise ProgramError(obstacle_for(model.request([Operand(shape=(1, 4))]), LIMITS))


def test_a_batch_whose_size_names_another_axis_is_refused(cpu_engine, tmp_path):
    subject = Subject.of_text(cpu_engine, tmp_path, "x.sum(axis=1)", ("N",))
    assert "axis which is not the first" in obstacle_for(subject.request(normal(2, 2)), LIMITS)


def test_a_proof_holds_only_on_its_own_side_of_a_test_of_the_size(cpu_engine, tmp_path):
    subject = Subject.of_text(cpu_engine, tmp_path, "x + 1 if x.shape[0] < 6 else x + 2", (4,))
    few, many = (subject.request(normal(n, 4)) for n in (3, 6))
    proof = prove(few, [0], LIMITS)
    assert [proof.covers(with_rows(few, [0], n)) for n in (1, 2, 5, 6)] == [
        False,
        True,
        True,
        False,
    ]
    assert prove(many, [0], LIMITS).meaning not in (None, proof.meaning)


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("text", "shape"),
    [
        ("softmax(maximum(x @ w, 0) @ w[:40, :10], axis=1)", (200,)),
        ("sum(x, axis=1), sum(x[:, :3] * x[:, 3:6], axis=1), x.T, w[0]", (37,)),
        ("mean(x, axis=1)", (3000, 40)),
        ("x.reshape(-1)[arange(x.shape[0])[:, None] * 4 + arange(3)]", (4,)),
        ("softmax(x @ swapaxes(x, 1, 2), axis=-1) @ x", (20, 32)),
        ("cumsum(x, axis=1), sort(x, axis=1), argmax(x, axis=1)", (50,)),
    ],
)
def test_the_usual_layers_keep_their_bits_on_the_cpu(cpu_engine, tmp_path, text, shape):
    weights = {"w": normal(200, 40, scale=0.1)} if "w[" in text else {}
    subject = Subject.of_text(cpu_engine, tmp_path, text, shape, **weights)
    assert subject.check((1, 3, 1, 14), normal(19, *shape))


def test_a_mask_that_is_looked_up_by_row_and_position_is_followed(cpu_engine):
    """PyTorch's exporter writes `mask[arange(N)[:, None], arange(L)]` so."""
    text = """(float[N, L] x) => (float[N, L] y) <int64 zero = {0}, int64 one = {1}> {
        s = Shape(x)  n = Gather(s, zero)  l = Gather(s, one)
        rows = Range(zero, n, one)  columns = Range(zero, l, one)
        down = Unsqueeze(rows, second)  i = Expand(down, s)  j = Expand(columns, s)
        i3 = Unsqueeze(i, third)  j3 = Unsqueeze(j, third)
        at = Concat<axis = 2>(ORDER)  y = GatherND(x, at)
    }"""
    axes, x = {"second": np.array([1]), "third": np.array([2])}, normal(5, 5)
    own, crossed = (
        Subject(cpu_engine, model_of(text.replace("ORDER", order), **axes))
        for order in ("i3, j3", "j3, i3")
    )
    assert own.check((1, 3, 1), x)
    assert obstacle_for(crossed.request(x), LIMITS)
    np.testing.assert_array_equal([own.run(x)[0], crossed.run(x)[0]], [x, x.T])


def test_on_a_gpu_one_row_has_a_product_of_its_own_and_a_text_does_not(gpu_engine, tmp_path):  # noqa: F811
    weights = {"w": normal(128, 32)}
    lone = Subject.of_text(gpu_engine, tmp_path, "x @ w", (128,), "gpu", **weights)
    request, target = lone.request(normal(1, 128)), gpu_engine.gpu.target
    assert not add_alike(*(gpu_engine.plan(with_rows(request, [0], n), target) for n in (1, 3)))
    text = Subject.of_text(gpu_engine, tmp_path, "x @ w", ("L", 128), "gpu", **weights)
    assert text.check((1, 1), normal(2, 3, 128))


_STEPS = [
    *("tanh({x})", "{x} * {y}", "{x}[..., ::-1]", "{x}[..., 1:]", "{x}[:, None]", "{x}.squeeze()"),
    *("softmax({x}, axis={a})", "sum({x}, axis={a})", "{x} - mean({x}, axis={a}, keepdims=True)"),
    *("cumsum({x}, axis={a})", "sort({x}, axis={a})", "flip({x}, axis={a})", "max({x}, axis={a})"),
    *("swapaxes({x}, {a}, -1)", "{x}.reshape(-1, {x}.shape[-1])", "{x}.reshape(x.shape[0], -1)"),
    *("concatenate([{x}, {x} * 2], axis={a})", "{x} @ swapaxes({y}, -1, -2)"),
    *("{x} @ w[:{x}.shape[-1]]", "{x} + arange({x}.shape[-1])", "repeat({x}, 2, axis={a})"),
    *("take_along_axis({x}, argsort({x}, axis={a}), axis={a})", "roll({x}, 1, axis={a})"),
]


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(x, marks=pytest.mark.sweep) for x in range(1, 300))]
)
def test_whatever_is_proved_of_a_random_program_is_true(gpu_engine, tmp_path, seed):  # noqa: F811
    rng = random.Random(seed)
    device, sizes = ("gpu", [2, 5, 16]) if seed % 5 == 4 else ("cpu", [2, 3, 8, 17, 100, 150])
    shape = rng.choices(sizes, k=rng.randint(1, 2))
    declared = [rng.choice([n, n, f"size{at}"]) for at, n in enumerate(shape)]
    names, lines, rows = ["x"], [], rng.choice([(1, 1), (1, 1, 1), (2, 1, 5), (3, 3), (1, 16)])
    x, weights, subject = normal(sum(rows), *shape), {"w": normal(300, 24, scale=0.1)}, None
    for _ in range(5):
        step = rng.choice(_STEPS).format(
            x=names[-1], y=rng.choice(names), a=rng.choice([0, 1, -1, -1])
        )
        line = f"v{len(names)} = {step}"
        text = "\n".join([*lines, line, f"v{len(names)}, w[0, 0]"])
        try:
            longer = Subject.of_text(gpu_engine, tmp_path, text, declared, device, **weights)
            is_apart = obstacle_for(longer.request(x), LIMITS) is None
        except ProgramError:
            continue
        if is_apart:
            subject, names, lines = longer, [*names, f"v{len(names)}"], [*lines, line]
    if subject:
        subject.check(rows, x)


@pytest.mark.sweep
def test_a_recurrent_layer_keeps_its_bits():
    text = """(float[N, L, 48] x) => (float[L, 1, N, 64] y) {
        t = Transpose<perm = [1, 0, 2]>(x)
        y = LSTM<hidden_size = 64>(t, w, r)
    }"""
    model = model_of(text, w=normal(1, 256, 48, scale=0.1), r=normal(1, 256, 64, scale=0.1))
    assert Subject(Engine(), model).check((1, 2, 1), normal(4, 9, 48))


@pytest.mark.sweep
@pytest.mark.parametrize("length", [3, 21])
@pytest.mark.parametrize("dtype", ["int8", "uint16", "int64", "float16", "float64", "complex64"])
def test_a_lone_short_row_is_reduced_as_numpy_does(cpu_engine, tmp_path, dtype, length):
    ordered = "" if dtype == "complex64" else ", max(x, axis=1), argmin(x, axis=1)"
    text = f"sum(x, axis=1), any(x == 2, axis=1), x - mean(x, axis=1, keepdims=True){ordered}"
    (path := tmp_path / "short.py").write_text(text)
    model = cpu_engine.load(path, inputs={"x": TensorType(dtype, ("N", length))})
    x = np.random.default_rng(length).integers(5, size=(1, length)).astype(dtype)
    for found, expected in zip(model(x), eval(text, {**vars(np), "x": x}), strict=True):
        np.testing.assert_allclose(found, expected, atol=2e-3)


@pytest.mark.sweep
@pytest.mark.parametrize("length", [5, 40])
def test_a_sum_that_overflows_on_the_way_keeps_its_bits_too(cpu_engine, tmp_path, length):
    subject = Subject.of_text(cpu_engine, tmp_path, "mean(x, axis=1)", (length,))
    x = normal(19, length)
    x[::2] = np.abs(x[::2]) * 1e37 + 2e38
    assert subject.check((1, 1, 17), x)
