"""Attention: the ops, and the graphs that spell it out."""

import numpy as np
import pytest

from compiler import pipeline
from compiler.errors import ProgramError
from compiler.request import Operand, Program, Request
from tests.both_devices import request_for
from tests.programs.tensors import check, tensor
from tests.reference import STRUCTURED
from tests.reference.structured import assert_matches


def operands(batch, queries, keys, depth, columns, dtype="float32"):
    shapes = [(queries, depth), (keys, depth), (keys, columns)]
    return [tensor((*batch, *shape), dtype, seed) for seed, shape in enumerate(shapes)]


def reference(*arrays, **attrs):
    with np.errstate(all="ignore"):
        return STRUCTURED["Attention"].compute(*arrays, **attrs)


def host_plan(text, inputs):
    return pipeline.plan(request_for(Program.of(expr=text), inputs), "host")


@pytest.mark.parametrize("dtype", STRUCTURED["Attention"].dtypes)
def test_every_dtype(devices, dtype):
    q, k, v = operands((2,), 7, 19, 5, 9, dtype)
    check(devices, "MaskedAttention", q, k, v, tensor((7, 19), dtype, 3), causal=True, scale=0.3)


@pytest.mark.parametrize(
    "sizes", [(1, 9, 4, 3), (5, 1, 4, 3), (3, 4, 1, 1), (0, 3, 2, 2), (3, 0, 2, 2), (3, 3, 0, 2)]
)
def test_sizes_of_one_and_none(devices, sizes):
    check(devices, "Attention", *operands((2,), *sizes))


@pytest.mark.parametrize(
    "sizes", [(2, 2, 2, 2), (33, 97, 17, 35), (64, 192, 32, 32), (9, 300, 131, 256), (5, 7, 257, 3)]
)
def test_sizes_past_the_blocks(cpu_engine, sizes):
    arrays = operands((2, 3), *sizes)
    assert_matches(cpu_engine.run("Attention", *arrays), reference(*arrays))


@pytest.mark.parametrize(
    "batches",
    [
        ((2, 3), (), (), ()),
        ((), (3,), (2, 1), ()),
        ((2, 3), (2, 1), (2, 1), (3,)),
        ((), (), (), (2,)),
    ],
)
def test_batches_broadcast(devices, batches):
    shapes = [(5, 4), (7, 4), (7, 3), (1, 7)]
    arrays = [tensor(x + y, "float32", len(x)) for x, y in zip(batches, shapes, strict=True)]
    check(devices, "MaskedAttention", *arrays)


def special_rows():
    """Masked wholly, masked in the first blocks, NaN, infinite, and masked by the lowest float."""
    bias = np.zeros((7, 200), np.float32)
    bias[0], bias[1, :197], bias[2, 100], bias[3, 3] = -np.inf, -np.inf, np.nan, np.inf
    bias[4], bias[5, 1:] = np.finfo(np.float32).min, np.finfo(np.float32).min
    return bias


def test_special_values_spoil_only_their_own_rows(devices):
    q, k, v = operands((), 7, 200, 3, 4)
    v[5, 2] = np.nan
    for got in check(devices, "MaskedAttention", q, k, v, special_rows()):
        assert np.isfinite(got).any(-1).tolist() == [0, 1, 0, 0, 1, 1, 1]
        np.testing.assert_allclose(got[4], v.mean(0), atol=1e-6)


def test_weights_that_are_nan_may_be_made_zero(devices):
    q, k, v = operands((), 7, 200, 3, 4)
    v[5, 2] = np.nan
    inputs = {"q": q, "k": k.T, "v": v, "b": special_rows()}
    text = "p = softmax(q @ k + b)\nwhere(isnan(p), 0, p) @ v"
    expected = reference(q, k, v, inputs["b"], scale=1)
    expected.value[[0, 2, 3]], expected.allowance[[0, 2, 3]] = [0, 0, np.nan, 0], 0
    for (got,) in devices.evaluate_each(text, inputs):
        assert_matches(got, expected)
    assert len(host_plan(text, inputs).launches) == 1


def test_values_near_the_largest_do_not_overflow(devices):
    q, k, v = operands((), 3, 100, 2, 2)
    check(devices, "Attention", q, k, np.full_like(v, 3e38))


def test_a_million_keys_stay_within_the_bound(cpu_engine):
    q, k = np.zeros((2, 2), np.float32), np.zeros((2**20, 2), np.float32)
    got = cpu_engine.run("Attention", q, k, k + np.float32(0.1))
    np.testing.assert_allclose(got, np.float32(0.1), rtol=64 * 2.0**-23)


SCORES = "MatMul(q, k, transpose_b=True)"
SPELLINGS = [
    f"softmax({SCORES} * 0.25 + bias) @ v",
    f"softmax(where(keep, {SCORES} / 4, -inf)) @ v",
    f"s = bias + 0.25 * {SCORES}\ne = exp(s - max(s, axis=-1, keepdims=True))\n"
    "e / sum(e, axis=-1, keepdims=True) @ v",
    'p = softmax(Einsum(q, k, equation="bhqd,bhkd->bhqk") / 4 + bias)\n'
    'Einsum(p, v, equation="bhqk,bhkd->bhqd")',
    f"p = Transpose(softmax({SCORES} / 4 + bias), perm=[0, 1, 3, 2])\n"
    "Transpose(Transpose(v, perm=[0, 1, 3, 2]) @ p, perm=[0, 1, 3, 2])",
]


@pytest.mark.parametrize("text", SPELLINGS, ids=range(len(SPELLINGS)))
def test_it_is_found_however_it_is_spelled(cpu_engine, text):
    q, k, v = operands((2, 3), 37, 110, 16, 6)
    keep = tensor((2, 1, 37, 110), "bool")
    inputs = {"q": q, "k": k, "v": v}
    bias = np.where(keep, 0, -np.inf).astype(np.float32)
    inputs |= {"keep": keep} if "where" in text else {"bias": bias}
    assert_matches(cpu_engine.evaluate(text, inputs), reference(q, k, v, bias))
    assert sum(host_plan(text, inputs).scratch_bytes) <= q.nbytes


def test_weights_that_are_wanted_too_are_computed_once(cpu_engine):
    q, k, v = operands((), 5, 7, 4, 3)
    text, inputs = f"p = softmax({SCORES} / 2)\np @ v, p", {"q": q, "k": k, "v": v}
    assert_matches(cpu_engine.evaluate(text, inputs)[0], reference(q, k, v))
    assert not any("attention" in entry for entry in host_plan(text, inputs).entries)


def test_splitting_heads_copies_nothing(cpu_engine):
    inputs = {name: tensor((2, 35, 3, 8), "float32", seed) for seed, name in enumerate("qkv")}
    heads = [f"Transpose({name}, perm=[0, 2, 1, 3])" for name in inputs]
    text = f"relu(Attention({', '.join(heads)}, causal=True))"
    expected = reference(*(x.transpose(0, 2, 1, 3) for x in inputs.values()), causal=True)
    expected.value[...] = np.maximum(expected.value, 0)
    assert_matches(cpu_engine.evaluate(text, inputs), expected)
    assert len(host_plan(text, inputs).launches) == 1


@pytest.mark.parametrize(
    "shapes", [[(3,), (4, 3), (4, 2)], [(2, 3), (4, 2), (4, 2)], [(2, 3), (4, 3), (5, 2)]]
)
def test_shapes_that_do_not_fit_are_refused(cpu_engine, shapes):
    with pytest.raises(ProgramError, match="attention needs"):
        cpu_engine.run("Attention", *(tensor(shape, "float32") for shape in shapes))


BERT_LAYER = """
q = Transpose(Reshape(x @ wq + b, shape=[1, -1, 12, 32]), perm=[0, 2, 1, 3])
k = Transpose(Reshape(x @ wk + b, shape=[1, -1, 12, 32]), perm=[0, 2, 3, 1])
v = Transpose(Reshape(x @ wv + b, shape=[1, -1, 12, 32]), perm=[0, 2, 1, 3])
heads = softmax(q @ k / sqrt(32) + mask) @ v
h = Reshape(Transpose(heads, perm=[0, 2, 1, 3]), shape=[1, -1, 384]) @ wo + b + x
h = h - mean(h, axis=-1, keepdims=True)
h = h * rsqrt(mean(h * h, axis=-1, keepdims=True) + 1e-12) * gain + b
y = gelu(h @ w1 + b1) @ w2 + b + h
y = y - mean(y, axis=-1, keepdims=True)
y * rsqrt(mean(y * y, axis=-1, keepdims=True) + 1e-12) * gain + b
"""


def bert_layer(length, name):
    shapes = dict.fromkeys(["wq", "wk", "wv", "wo"], (384, 384))
    shapes |= {"w1": (384, 1536), "w2": (1536, 384), "b1": (1536,), "b": (384,), "gain": (384,)}
    operands = (
        Operand("x", None, (1, length, 384), size_names=(None, name, None)),
        Operand("mask", None, (length,), size_names=(name,)),
        *(Operand(weight, None, shape) for weight, shape in shapes.items()),
    )
    return Request(Program.of(expr=BERT_LAYER), operands, "float32")


@pytest.mark.parametrize(
    ("target", "name"),
    [("host", None), ("sm_90", "n"), pytest.param("host", "n", marks=pytest.mark.sweep)],
)
def test_a_bert_layer_needs_two_sets_of_kernels_for_all_lengths(target, name):
    plans = [pipeline.plan(bert_layer(length, name), target) for length in range(1, 513)]
    assert len({plan.id for plan in plans}) <= 2
    assert target != "host" or len(plans[-1].launches) <= (10 if name else 9)


@pytest.mark.sampled
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    "scores", ["np.where(s >= 1, s, -np.inf)", "np.floor(s) * 9", "np.where(s == 1, 5, s)"]
)
def test_scores_are_divided_exactly(devices, dtype, scores):
    """For these divisors, d * (1 / d) is not 1."""
    divisor = {"float32": 41, "float64": 49}[dtype]
    q, k = np.eye(2, dtype=dtype), np.array([[divisor, 0, divisor - 1]] * 2, dtype)
    v = tensor((3, 2), dtype)
    text, inputs = f"s = q @ k / {divisor}\nsoftmax({scores}) @ v", {"q": q, "k": k, "v": v}
    assert "attention" in host_plan(text, inputs).entries[0]
    s = eval(scores, {"np": np, "s": q @ k / divisor})
    for (got,) in devices.evaluate_each(text, inputs):
        np.testing.assert_allclose(got, np.exp(s) / np.exp(s).sum(1, keepdims=True) @ v, 1e-5)


@pytest.mark.parametrize("scale", [1e-6, 1e9])
def test_a_scale_that_brings_keys_into_float16s_range_stays_before_their_cast(devices, scale):
    q, k, v = operands((2,), 1, 24, 16, 16, "float16")
    inputs = {"q": q, "k": k.astype("float32") / np.float32(scale), "v": v}
    text = f"softmax(q @ np.swapaxes((k * {scale}).astype(np.float16), 1, 2)) @ v"
    assert any("attention" in x for x in host_plan(text, inputs).entries)
    q, k, v = (x.astype("float64") for x in (q, k, v))
    weights = np.exp(q @ k.swapaxes(1, 2))
    for (got,) in devices.evaluate_each(text, inputs):
        np.testing.assert_allclose(got, weights / weights.sum(-1, keepdims=True) @ v, atol=4e-3)
