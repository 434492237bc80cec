"""Plans that differ only in their sizes replay one graph, with its changed nodes set anew."""

import math

import numpy as np
import pytest

from benchmarks.gpu.decoder import Decoder, step
from compiler import pipeline
from compiler.plan import Placeholder
from compiler.request import Operand, Program, Request
from service.devices.cuda import executable
from service.engine import Engine
from tests.gpu.engines import gpu_engine  # noqa: F401 (a fixture)
from tests.ptx import interpreted_gpu

TINY = Decoder("float32", layers=1, heads=2, head=4, words=11, positions=32)


def scores_by_numpy(weights, token, cache):
    def norm(h, suffix):
        n = h - h.mean()
        return n / np.sqrt((n * n).mean() + 1e-5) * weights["g" + suffix] + weights["s" + suffix]

    def dense(x, name):
        return x @ weights[f"w_{name}0"] + weights[f"b_{name}0"]

    h = (weights["words"][token] + weights["places"][cache[0].shape[1]]).astype(np.float64)
    q, *new = dense(norm(h, "a0"), "qkv").reshape(3, TINY.heads, 1, TINY.head)
    k, v = cache[:] = [np.concatenate(pair, axis=1) for pair in zip(cache, new, strict=True)]
    e = np.exp(q @ k.swapaxes(1, 2) / TINY.head**0.5)
    h = h + dense((e / e.sum(-1, keepdims=True) @ v).ravel(), "out")
    up = dense(norm(h, "b0"), "up")
    h = h + dense(up * (1 + np.vectorize(math.erf)(up / 2**0.5)) / 2, "down")
    return norm(h, "")[None] @ weights["words"].T


def test_a_decoder_with_a_growing_cache_replays_one_graph(gpu_engine):  # noqa: F811
    model, expected_cache = TINY.load(gpu_engine), TINY.first_cache(3)
    cache = [gpu_engine.put(x) for x in expected_cache]
    standin = getattr(gpu_engine.gpu, "cuda", None)
    for token in range(9):
        if standin and token == 4:
            before = standin.calls.copy()
        scores, cache = step(model, token, cache, "gpu")
        expected = scores_by_numpy(TINY.weights(), token, expected_cache)
        np.testing.assert_allclose(scores, expected, atol=1e-5)
    if standin:
        made = standin.calls - before
        assert (made["graph"], made["launch"], made["instantiate"]) == (5, 0, 0)
    np.testing.assert_allclose(cache[0].numpy(), expected_cache[0], atol=1e-5)


@pytest.mark.parametrize("roomy_bytes", [1, 2**16])
def test_sizes_that_rise_and_fall(gpu_engine, roomy_bytes, monkeypatch):  # noqa: F811
    monkeypatch.setattr(executable, "_ROOMY_BYTES", roomy_bytes)
    w = np.arange(16).reshape(4, 4) % 3
    for rows in (5, 7, 9, 6, 6, 11, 5, 9, 9, 2, 1, 10):
        x = np.arange(4 * rows).reshape(rows, 4)
        got = gpu_engine.evaluate("Cumsum(x @ w)[::-1] @ w", {"x": x, "w": w})
        np.testing.assert_array_equal(got, np.cumsum(x @ w, 0)[::-1] @ w)


def test_only_the_nodes_that_change_are_set_and_graphs_go_with_their_plans(monkeypatch):
    monkeypatch.setattr("service.executor.plans._PLAN_CACHE_BYTES", 1)
    engine, w = Engine(gpu=interpreted_gpu()), np.eye(4, dtype=np.int32)
    cuda = engine.gpu.cuda
    for _ in range(6):
        x, before = engine.put(w), cuda.calls["update"]
        assert engine.evaluate("x @ w @ w @ w @ w", {"x": x, "w": w}).trace() == 4
    assert cuda.calls["update"] - before == 1
    assert cuda.driver_api.graphs
    for _ in range(2):
        engine.run("Neg", w)
    assert not cuda.driver_api.graphs


@pytest.mark.parametrize(
    ("expr", "is_shared"),
    [
        ("softmax(x @ x.T)[1:], sum(x)", True),
        ("while sum(x) > 1:\n    x = x @ x.T @ x\nx", True),
        ("for i in range(len(x)):\n    x = x @ x.T @ x\nx", False),
    ],
)
def test_a_form_with_a_plans_numbers_gives_its_steps(expr, is_shared):
    def filled(value, numbers):
        if isinstance(value, Placeholder):
            return numbers[value.position]
        return tuple(filled(x, numbers) for x in value) if isinstance(value, tuple) else value

    operands = [Operand("x", "float32", (n, 640), size_names=("n", None)) for n in (702, 706)]
    plans = [pipeline.plan(Request(Program.of(expr=expr), (x,)), "sm_90") for x in operands]
    assert (plans[0].form is plans[1].form) == is_shared
    for plan in plans:
        assert filled(plan.form.steps, plan.numbers) == plan.steps
