"""Attention skips the keys that a mask hides, and takes few queries in kernels of their own."""

import ml_dtypes
import numpy as np
import pytest

from tests.export.libraries import OK, exported
from tests.export.test_cpu import against_guard_pages
from tests.programs.tensors import tensor
from tests.programs.test_attention import host_plan, operands, reference
from tests.programs.test_convolutions import host_engine
from tests.reference.structured import assert_matches

LOWEST = np.finfo(np.float32).min
SCORES = "s = q @ k.swapaxes(-1, -2) / 4\n"
POSITIONS = "i = np.arange(q.shape[-2])[:, None] + 70\nj = np.arange(k.shape[-2])\n"
QUERIES, KEYS = 70, 400
DISTANCES = np.arange(QUERIES)[:, None] + 70 - np.arange(KEYS)
CAUSAL, WINDOW = DISTANCES >= 0, (DISTANCES >= 0) & (DISTANCES < 40)


def bias_of(kept, fill=-np.inf, dtype=np.float32):
    return np.where(kept, 0, fill).astype(dtype)


# Each has its scores, its own inputs, the keys that it leaves, and whether it needs a survey.
MASKS = {
    "positions": ("where(j <= i, s, -inf)", {}, CAUSAL, False),
    "negated": ("where((j > i) | (j <= i - 40), -inf, s)", {}, WINDOW, False),
    "positions from data": (
        "where(j < n, s, -inf)",
        {"n": np.int64([130])},
        np.arange(KEYS) < 130,
        False,
    ),
    "distances": ("where((i - j >= 0) & (i - j < 40), s, -inf)", {}, WINDOW, True),
    "tril": ("where(np.tril(np.ones((70, 400)), 70) > 0, s, -inf)", {}, CAUSAL, True),
    "a slice of a buffer": (
        "where(buffer[70:140, :400], s, -3.4e38)",
        {"buffer": np.tri(512, dtype=bool)},
        CAUSAL,
        True,
    ),
    "added": ("s + bias", {"bias": bias_of(WINDOW)}, WINDOW, True),
    "added, -1e9": ("s - bias", {"bias": bias_of(CAUSAL, 1e9)}, CAUSAL, True),
    "with holes": ("s + bias", {"bias": bias_of(DISTANCES % 900 < 99, LOWEST)}, None, True),
    "with padding": (
        "where(j <= i, s, -inf) + bias",
        {"bias": bias_of(np.arange(KEYS) > 20, LOWEST)},
        CAUSAL & (np.arange(KEYS) > 20),
        False,
    ),
}


@pytest.mark.parametrize(
    "name",
    [pytest.param(x, marks=() if x == "added" else pytest.mark.sweep) for x in MASKS],
)
def test_hidden_values_are_never_read(devices, name):
    scores, inputs, kept, is_surveyed = MASKS[name]
    q, k, v = operands((2,), QUERIES, KEYS, 16, 8)
    expected = reference(q, k, v, inputs["bias"] if kept is None else bias_of(kept))
    v[:, 256:] = np.nan
    text = f"{SCORES}{POSITIONS}softmax({scores}) @ v"
    inputs = inputs | {"q": q, "k": k, "v": v}
    for (got,) in devices.evaluate_each(text, inputs):
        assert_matches(got, expected)
    assert any(x.startswith("reduce") for x in host_plan(text, inputs).entries) == is_surveyed


def test_a_row_that_is_wholly_masked_gives_what_the_formula_gives(devices):
    """Padding at the front leaves the first rows with ties, which reach past the causal mask."""
    q, k, v = operands((2,), QUERIES, KEYS, 16, 8)
    padding = bias_of(np.arange(KEYS) >= np.array([100, 0])[:, None, None], LOWEST)
    with np.errstate(over="ignore"):
        bias = bias_of(CAUSAL, LOWEST) + padding
    bias[1, 40] = -np.inf
    inputs = {"q": q, "k": k, "v": v, "bias": bias.max(0), "more": bias.min(0)}
    for name in ("bias", "more"):
        text = f"{SCORES}softmax(s + mask) @ v"
        given = {"q": q, "k": k, "v": v, "mask": inputs[name]}
        for (got,) in devices.evaluate_each(text, given):
            assert_matches(got, reference(q, k, v, inputs[name]))
    assert np.isnan(got[:, 40]).all()
    np.testing.assert_allclose(got[0, 0], v[0, np.r_[:71, 100:KEYS]].mean(0), atol=1e-6)


@pytest.mark.sweep
def test_a_mild_mask_hides_nothing(devices):
    q, k, v = operands((2,), QUERIES, KEYS, 16, 8)
    q[..., 0], k[:, -1, 0], bias = 1, 80_000, bias_of(CAUSAL, -10_000)
    inputs = {"q": q, "k": k, "v": v, "mask": bias}
    for (got,) in devices.evaluate_each(f"{SCORES}softmax(s + mask) @ v", inputs):
        np.testing.assert_allclose(got, np.broadcast_to(v[:, -1:], got.shape), 1e-6)


GROUPED = (
    "def repeated(x):\n"
    "    x = np.broadcast_to(x[:, :, None], (*x.shape[:2], 3, *x.shape[2:]))\n"
    "    return x.reshape(x.shape[0], -1, *x.shape[3:])\n"
    "MaskedAttention(q, repeated(k), repeated(v), bias)"
)


@pytest.mark.parametrize(
    ("dtype", "queries", "keys", "size"),
    [
        ("float32", 1, 300, 24),
        ("float16", 1, 700, 64),
        *(
            pytest.param(dtype, *sizes, marks=pytest.mark.sweep)
            for dtype in ("float32", "float64", "bfloat16")
            for sizes in [(1, 2, 16), (1, 97, 256), (2, 1000, 40), (7, 333, 128), (40, 600, 32)]
        ),
        pytest.param("float32", 1, 9, 16, marks=pytest.mark.sweep),
    ],
)
def test_grouped_heads_with_few_queries(devices, dtype, queries, keys, size):
    q = tensor((2, 6, queries, size), dtype)
    k, v = (tensor((2, 2, keys, size), dtype, seed) for seed in (1, 2))
    bias = bias_of(np.arange(keys) >= np.array([0, keys // 2])[:, None, None, None], dtype=q.dtype)
    inputs = {"q": q, "k": k, "v": v, "bias": bias}
    for (got,) in devices.evaluate_each(GROUPED, inputs):
        assert_matches(got, reference(q, k.repeat(3, 1), v.repeat(3, 1), bias))
    plan = host_plan(GROUPED, inputs)
    assert any(x.startswith("attention") for x in plan.entries) == (keys > 8)
    assert keys < 100 or max(plan.scratch_bytes, default=0) <= 4 * k.size


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.sweep
def test_special_values_across_splits(devices, dtype):
    q, k, v = operands((), 7, 600, 16, 16, dtype)
    bias = np.zeros((7, 600), q.dtype)
    bias[0], bias[1, :597], bias[2, 300], bias[3, 3] = -np.inf, -np.inf, np.nan, np.inf
    bias[4], bias[5, 1:], v[:, 3] = -3e38, -3e38, 3e38
    expected, inputs = reference(q, k, v, bias), {"q": q, "k": k, "v": v, "bias": bias}
    for (got,) in devices.evaluate_each("MaskedAttention(q, k, v, bias)", inputs):
        assert_matches(got, expected)
    expected.value[[0, 2, 3]] = expected.allowance[[0, 2, 3]] = 0
    text = f"{SCORES}p = softmax(s + bias)\nwhere(isnan(p), 0, p) @ v"
    for (got,) in devices.evaluate_each(text, inputs):
        assert_matches(got, expected)


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(x, marks=pytest.mark.sweep) for x in range(1, 60))]
)
def test_random_masks_and_sizes(devices, seed):
    random = np.random.default_rng(seed)
    dtype = random.choice(["float32", "float32", "float16", "bfloat16", "float64"])
    queries, keys = (int(random.choice(x)) for x in ([1, 2, 5, 13, 33, 140], [3, 70, 260, 530]))
    q, k, v = operands((2, 2), queries, keys, *map(int, random.choice([8, 17, 32, 72], 2)), dtype)
    first, reach = random.integers(-3, keys, (2, 1, 1, 1)), int(random.integers(1, 2 * keys))
    distances = np.arange(queries)[:, None] + first - np.arange(keys)
    inside = (distances >= 0) & (distances < reach)
    fill = random.choice([-np.inf, float(ml_dtypes.finfo(q.dtype).min), -50])
    shape = [(2, 1, 1, keys), (queries, keys), (2, 2, queries, keys)][random.integers(3)]
    bias = bias_of(random.random(shape) < random.choice([0.5, 0.99, 1]), fill, q.dtype)
    inputs = {"q": q, "k": k, "v": v}
    if random.random() < 0.5:
        inputs |= {"first": first, "bias": bias}
        i = "np.arange(q.shape[2])[:, None] + first"
        scores = f"where((j <= {i}) & (j > {i} - {reach}), s + bias, -inf)"
        whole = np.where(inside, bias.astype(float), -np.inf)
    else:
        inputs["bias"] = whole = np.where(inside, bias, np.array(fill, q.dtype))
        scores = "s + bias"
    text = f"{SCORES}j = np.arange(k.shape[2])\nsoftmax({scores}) @ v"
    for (got,) in devices.evaluate_each(text, inputs):
        assert_matches(got, reference(q, k, v, whole, scale=0.25))


@pytest.mark.sweep
@pytest.mark.parametrize("vector_bytes", [None, 32, 16])
@pytest.mark.parametrize("dtype", ["float32", "float64", "float16"])
@pytest.mark.parametrize("sizes", [(1, 37, 19, 21), (6, 301, 64, 75), (45, 131, 9, 9)])
def test_no_width_of_register_reads_past_a_buffer(monkeypatch, vector_bytes, dtype, sizes):
    q, k, v = operands((2,), *sizes, dtype)
    bias = bias_of(np.tri(*sizes[:2], sizes[1] - sizes[0]), dtype=q.dtype)
    arrays = against_guard_pages(q, k, v, bias)
    got = host_engine(monkeypatch, vector_bytes).run("MaskedAttention", *arrays)
    assert_matches(got, reference(*arrays))


@pytest.mark.sweep
def test_an_exported_step_takes_a_cache_of_any_length(tmp_path):
    cache = ("float32", (1, 2, "T", 16))
    types = {"q": ("float32", (1, 6, 1, 16)), "k": cache, "v": cache, "bias": ("float32", ("T",))}
    with exported(tmp_path, "step", GROUPED, **types) as library:
        for keys in (1, 2, 17, 129, 700, 3000):
            q, (_, k, v) = tensor((1, 6, 1, 16), "float32"), operands((1, 2), 1, keys, 16, 16)
            bias = bias_of(np.arange(keys) >= keys // 3, LOWEST)
            arrays = against_guard_pages(q, k, v, bias, np.empty_like(q))
            assert library.run(library.handle, arrays, [keys]) == OK
            assert_matches(arrays[-1], reference(q, k.repeat(3, 1), v.repeat(3, 1), bias))
