"""Seeded products of every shape class, with and without packing, on registers of each width."""

import functools

import numpy as np
import pytest

from compiler.backends.cpu.backend import CpuBackend
from compiler.backends.cpu.processor import detect
from service.devices.buffers import pool
from service.engine import Engine
from tests.compiler.plans import use_backend
from tests.programs.fences import fenced
from tests.programs.test_packing import Model, small
from tests.reference import STRUCTURED
from tests.reference.structured import assert_matches

SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.sweep) for seed in range(1, 60))]
SIZES = (1, 2, 3, 5, 8, 17, 19, 33, 48, 65, 97, 193, 270, 530, 1600)
DTYPES = ("float32", "float32", "float64", "float16", "int16", "complex64")
# Each operand as it may be stored, and the text that gives it back.
LAYOUTS = (
    ("{}", lambda x: x),
    ("{}", lambda x: x),
    ("{}.mT", lambda x: x.mT),
    ("{}[..., ::-1, 1::2]", lambda x: x[..., ::-1, :].repeat(2, -1)),
)


@pytest.fixture
def pick(monkeypatch, seed):
    """Also chooses the processor."""
    rng, processor = np.random.default_rng(seed), detect()
    if seed % 3:
        processor = processor._replace(
            vector_bytes=16 * (seed % 3), vector_registers=32 // (seed % 3), has_avx512=False
        )
    use_backend(monkeypatch, CpuBackend(processor))
    monkeypatch.setattr(pool, "allocate", functools.partial(fenced, at_end=True))
    return lambda choices: choices[rng.integers(len(choices))]


def stored(array):
    copy = fenced(array.shape, array.dtype, at_end=True)
    copy[...] = array
    return copy


@pytest.mark.parametrize("seed", SEEDS)
def test_matrix_products(pick):
    rows, depth, columns, dtype = pick(SIZES[:-1]), pick(SIZES), pick(SIZES), pick(DTYPES)
    a = small((*pick([(), (), (3,)]), rows, depth), dtype, 1)
    b = small((*pick([(), (), (3,)]), depth, columns), dtype, 2)
    (left, store_a), (right, store_b) = pick(LAYOUTS), pick(LAYOUTS)
    text = f"{left.format('a')} @ {right.format('b')}"
    expected = (a.real.astype(float) @ b.real.astype(float)).astype(dtype)
    engine, a, b = Engine(), stored(store_a(a)), stored(store_b(b))
    np.testing.assert_array_equal(engine.evaluate(text, {"a": a, "b": b}), expected)
    np.testing.assert_array_equal(Model(engine, text, b=b)(a=a), expected)


@pytest.mark.parametrize("seed", SEEDS)
def test_convolutions(pick):
    rank, groups, dtype = pick([1, 2, 2, 3]), pick([1, 1, 1, 2]), pick(DTYPES)
    window, sizes = ([pick(choices) for _ in range(rank)] for choices in [(1, 2, 3), (5, 8, 11)])
    channels, results, batch = pick([1, 3, 16, 70]), pick([2, 9, 48, 65]), pick([1, 2])
    attrs = {name: [pick([1, 1, 2]) for _ in sizes] for name in ("strides", "dilations")}
    attrs |= {"padding": pick(["SAME", "VALID"]), "data_format": pick(["NCHW", "NHWC"])}
    shape = [batch, *sizes]
    shape.insert(1 if attrs["data_format"] == "NCHW" else rank + 1, groups * channels)
    x, w = small(shape, dtype, 1), small((*window, channels, groups * results), dtype, 2)
    expected, engine = STRUCTURED["Conv2D"].compute(x, w, **attrs), Engine()
    text = f"Conv2D(x, w, {', '.join(f'{name}={value!r}' for name, value in attrs.items())})"
    assert_matches(engine.evaluate(text, {"x": x, "w": w}), expected)
    assert_matches(Model(engine, text, w=w)(x=x), expected)


@pytest.mark.parametrize("seed", SEEDS)
def test_attention(pick):
    (queries, keys), dtype = (pick(SIZES[:-2]) for _ in range(2)), pick(DTYPES[:4])
    depth, columns = (pick(SIZES[:-3]) for _ in range(2))
    shapes = [(queries, depth), (keys, depth), (keys, columns)]
    shapes.append((pick([1, queries]), pick([1, keys])))
    arrays = [small((*pick([(), (2,)]), *x), dtype, at) for at, x in enumerate(shapes)]
    layouts, causal = [pick(LAYOUTS) for _ in arrays], pick([False, True])
    inputs = {name: stored(x[1](y)) for name, x, y in zip("qkvb", layouts, arrays, strict=True)}
    operands = ", ".join(text.format(name) for name, (text, _) in zip(inputs, layouts, strict=True))
    got = Engine().evaluate(f"MaskedAttention({operands}, causal={causal})", inputs)
    assert_matches(got, STRUCTURED["Attention"].compute(*arrays, causal=causal))
