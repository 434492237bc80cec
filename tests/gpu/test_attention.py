"""Attention on the GPU as one kernel: its tiles, its layouts and its resources."""

import numpy as np
import pytest

from compiler import pipeline
from compiler.backends.nvptx.attention import tensor_attention
from compiler.request import Program
from tests.both_devices import devices, request_for
from tests.compiler.plans import built, plan_for
from tests.gpu.engines import gpu_engine
from tests.gpu.spills import spilled_bytes
from tests.gpu.test_tensor_cores import devices_for, ptx_of, sweep
from tests.programs.tensors import check, tensor
from tests.programs.test_attention import bert_layer, operands, reference, special_rows
from tests.reference.structured import assert_matches

__all__ = ["devices", "gpu_engine"]

SIZES = [(70, 150, 64, 64), (9, 70, 136, 200), (33, 97, 24, 40), (20, 40, 128, 128), (5, 7, 256, 8)]


@pytest.mark.sampled(every=2)
@pytest.mark.parametrize(
    ("dtype", "sizes"),
    [("float16", SIZES[0]), ("bfloat16", SIZES[1]), ("float32", SIZES[1]), ("float32", SIZES[2])],
)
def test_sizes_past_the_tiles(devices, dtype, sizes):
    q, k, v = operands((2,), *sizes, dtype)
    check(devices, "MaskedAttention", q, k, v, tensor(sizes[:2], dtype, 3), causal=True)


@pytest.mark.parametrize(
    ("target", "dtype", "sizes"),
    [
        ("sm_75", "float16", SIZES[2]),
        *(
            sweep(target, dtype, sizes)
            for target in ("sm_75", "sm_80")
            for dtype in ("float16", "bfloat16", "float32", "float64")
            for sizes in SIZES
        ),
    ],
)
def test_every_tile_on_each_instruction_set(target, dtype, sizes):
    check(devices_for(target), "Attention", *operands((2,), *sizes, dtype))


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_turned_operands_in_many_batches(devices, dtype):
    arrays = operands((132,), 8, 40, 16, 8, dtype)
    inputs = {name: np.ascontiguousarray(x.mT) for name, x in zip("qkv", arrays, strict=True)}
    text = "Attention(q.swapaxes(1, 2), k.swapaxes(1, 2), v.swapaxes(1, 2))"
    assert_matches(devices.engine.evaluate(text, inputs, "gpu"), reference(*arrays))
    assert devices.launch_counts(text, inputs)[1] == 1
    assert ("mma.sync" in ptx_of(devices, text, inputs)) == (dtype == "float16")


def test_special_values_spoil_only_their_own_rows_on_tensor_cores(devices):
    q, k, v = operands((), 7, 200, 8, 8, "bfloat16")
    v[5, 2], v[:, 3] = np.nan, 3e38
    bias = np.maximum(special_rows(), -3e38, where=np.isfinite(special_rows()), out=special_rows())
    for got in check(devices, "MaskedAttention", q, k, v, bias.astype(q.dtype)):
        assert np.isfinite(got).any(-1).tolist() == [0, 1, 0, 0, 1, 1, 1]


def test_weights_far_below_float16s_range_still_count(devices):
    q, k, v = operands((), 2, 8, 8, 8, "float16")
    bias = np.array([0, *[-18] * 7], np.float16)
    v[0], v[1:] = 0, 60_000
    check(devices, "MaskedAttention", q * 0, k, v, bias)


def test_float32_attention_of_widened_halves_keeps_its_weights_whole(devices):
    inputs = dict(zip("qkv", operands((), 9, 40, 16, 16, "float16"), strict=True))
    text = f"Attention({', '.join(f'cast({name}, to=float32)' for name in inputs)})"
    expected = reference(*(x.astype(np.float32) for x in inputs.values()))
    assert_matches(devices.engine.evaluate(text, inputs, "gpu"), expected)


@pytest.mark.parametrize(
    ("dtype", "head"), [sweep("float16", 64), sweep("float16", 128), sweep("bfloat16", 24)]
)
def test_the_tiles_for_many_queries(monkeypatch, dtype, head):
    monkeypatch.setattr(tensor_attention, "MULTIPROCESSORS", 1)
    arrays, devices = operands((), 520, 150, head, head, dtype), devices_for("sm_90")
    inputs, text = dict(zip("qkv", arrays, strict=True)), "Attention(q, k, v, causal=True)"
    assert_matches(devices.engine.evaluate(text, inputs, "gpu"), reference(*arrays, causal=True))
    plan = devices.engine.plan(request_for(Program.of(expr=text), inputs), "sm_90")
    assert plan.launches[0].grid[0] == 5


@pytest.mark.parametrize("step", [0.01, sweep(0.03), sweep(5), sweep(-5), sweep(1e9)])
def test_scores_that_keep_rising(devices, step):
    """A peak moves only when a score is well past it, and float16 weights have no room to spare."""
    dtype = "float16" if step < 1e9 else "bfloat16"
    q, k, v = operands((), 20, 256, 8, 8, dtype)
    q[:, 0], k[:, 0], k[:, 1:] = 1, np.arange(256) * step, k[:, 1:] / 64
    check(devices, "Attention", q, k, v, scale=1.0)


@pytest.mark.parametrize(
    ("sizes", "turned"),
    [
        ((40, 100, 24, 40), ""),
        *(sweep(x, y) for x in [(70, 90, 128, 128), (3, 300, 64, 33)] for y in ("", "k", "qv")),
    ],
)
def test_float32_takes_the_tensor_cores_only_if_it_may(devices, sizes, turned):
    arrays = operands((2,), *sizes)
    inputs = {x: y.mT.copy() if x in turned else y for x, y in zip("qkv", arrays, strict=True)}
    names = ", ".join(x + ".swapaxes(1, 2)" * (x in turned) for x in "qkv")
    text = f"Attention({names}, causal={sizes[0] > 3})"
    expected = reference(*arrays, causal=sizes[0] > 3)
    # The reference allows each product 2^-17, and this precision allows 2^-10 + 2^-16.
    expected.allowance[...] *= 130
    assert_matches(devices.engine.evaluate(text, inputs, "gpu", precision="high"), expected)
    request = request_for(Program.of(expr=text), inputs)
    for precision, uses_them in (("highest", False), ("high", True)):
        compiled = devices.engine.compile(request._replace(precision=precision))
        assert ("tf32" in compiled.entry.ptx) == uses_them


@pytest.mark.sweep
def test_large_attention_is_in_bfloat16_at_medium_precision(devices):
    inputs = dict(zip("qkv", operands((), 520, 70, 32, 32), strict=True))
    expected, text = reference(*inputs.values()), "Attention(q, k, v)"
    expected.allowance[...] *= 1032
    assert_matches(devices.engine.evaluate(text, inputs, "gpu", precision="medium"), expected)
    request = request_for(Program.of(expr=text), inputs)._replace(precision="medium")
    assert "bf16.bf16" in devices.engine.compile(request).entry.ptx


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_few_queries_split_their_keys_between_blocks(dtype):
    cache = (dtype, (8, 16384, 128))
    plan = plan_for("Attention(q, k, v)", "sm_90", q=(dtype, (8, 4, 128)), k=cache, v=cache)
    assert len(plan.launches) == 2 and plan.launches[0].grid[0] >= 4 * 132


@pytest.mark.sweep
def test_many_keys_stay_within_the_bound(devices):
    q, k = np.zeros((2, 2), np.float32), np.zeros((20_000, 2), np.float32)
    got = devices.engine.run("Attention", q, k, k + np.float32(0.1), device="gpu")
    np.testing.assert_allclose(got, np.float32(0.1), rtol=16 * 2.0**-23)


@pytest.mark.sweep
@pytest.mark.parametrize("target", ["sm_75", "sm_90", "sm_120"])
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("head", [32, 64, 128, 256])
def test_it_needs_no_scratch_and_does_not_spill(target, dtype, head):
    shape = (dtype, (16, 12, 4096, head))
    plan = plan_for("Attention(q, k, v, causal=True)", target, q=shape, k=shape, v=shape)
    assert plan.scratch_bytes == () and spilled_bytes(built(plan).ptx, target) == [0]


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_a_bert_layer_of_plain_shapes_needs_two_sets_of_kernels(dtype):
    lengths = [*range(1, 20), 31, 32, 33, 63, 64, 65, 127, 128, 129, 256, 257, 511, 512]
    requests = [bert_layer(length, None)._replace(dtype=dtype) for length in lengths]
    plans = [pipeline.plan(request, "sm_90") for request in requests]
    assert len({plan.id for plan in plans}) == 2
    assert sum(entry.startswith("attention") for entry in plans[-1].entries) == 1


@pytest.mark.sampled
@pytest.mark.parametrize("target", ["sm_80", "sm_89", "sm_90"])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("head", [64, 32])
def test_many_queries_do_not_spill(target, causal, head):
    shape = ("float16", (8, 32, 2048, head))
    plan = plan_for(f"Attention(q, k, v, causal={causal})", target, q=shape, k=shape, v=shape)
    assert spilled_bytes(built(plan).ptx, target) == [0]
