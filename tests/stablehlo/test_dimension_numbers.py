"""Gathers, scatters, products and convolutions with their axes in random roles, against JAX."""

import jax
import numpy as np
import pytest
from jax import lax

from tests.stablehlo.modules import assert_close, exported, run

pytestmark = pytest.mark.xla


def numbers(random, shape):
    return random.integers(-4, 5, shape).astype(np.float32)


def some(random, count, total):
    return tuple(sorted(random.permutation(total)[:count].tolist()))


def gather_and_scatter(random):
    shape = random.integers(1, 5, random.integers(1, 5)).tolist()
    roles = random.choice(["batch", "collapsed", "window", "window"], len(shape))
    batching, collapsed, kept = (
        tuple(np.flatnonzero(roles == role).tolist()) for role in ("batch", "collapsed", "window")
    )
    window = [int(random.integers(1, n + 1)) if i in kept else 1 for i, n in enumerate(shape)]
    started = random.permutation([*collapsed, *kept]).astype(int)[: random.integers(1, 4)].tolist()
    batch = random.integers(1, 4, len(batching) + random.integers(3)).tolist()
    paired = tuple(random.permutation(len(batch))[: len(batching)].tolist())
    for theirs, ours in zip(paired, batching, strict=True):
        batch[theirs] = shape[ours]
    offsets = some(random, len(kept), len(kept) + len(batch))
    dims = offsets, collapsed, tuple(started), batching, paired

    def function(x, indices):
        rows = lax.gather(x, indices, lax.GatherDimensionNumbers(*dims), window, mode="clip")
        filled = lax.gather(x, indices, lax.GatherDimensionNumbers(*dims), window, mode="fill")
        numbers = lax.ScatterDimensionNumbers(*dims)
        sums = [lax.scatter_add(x, indices, rows, numbers, mode=mode) for mode in ("clip", "drop")]
        return rows, filled, *sums

    return (
        function,
        numbers(random, shape),
        random.integers(-1, 5, (*batch, len(started)), np.int32),
    )


def product(random):
    batch, depth, rows, columns = (
        random.integers(1, 5, n).tolist() for n in random.integers(3, size=4)
    )
    operands, axes = [], []
    for own in (rows, columns):
        sizes = [*batch, *depth, *own]
        order = random.permutation(len(sizes))
        operands.append(numbers(random, sizes).transpose(order))
        axes.append(np.argsort(order).tolist())
    paired = len(batch)
    dims = [x[paired : paired + len(depth)] for x in axes], [x[:paired] for x in axes]
    return lambda x, y: [lax.dot_general(x, y, dims)], *operands


def convolution(random):
    rank, groups = int(random.integers(4)), int(random.integers(1, 4))
    batch_groups, feature_groups = random.permutation([groups, 1]).tolist()
    shapes = (
        [2 * batch_groups, 2 * feature_groups, *random.integers(3, 6, rank)],
        [groups * random.integers(1, 3), 2, *random.integers(1, 4, rank)],
    )
    orders = [random.permutation(rank + 2) for _ in range(3)]
    dims = lax.ConvDimensionNumbers(*(tuple(np.argsort(order).tolist()) for order in orders))
    strides, spread, dilations = random.integers(1, 3, (3, rank)).tolist()
    padding = random.integers(-1, 3, (rank, 2)).tolist()
    options = strides, padding, spread, dilations, dims, feature_groups, batch_groups
    operands = [numbers(random, shape).transpose(order) for shape, order in zip(shapes, orders)]  # noqa: B905
    return lambda x, y: [lax.conv_general_dilated(x, y, *options)], *operands


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.sweep) for seed in range(1, 50))]
)
@pytest.mark.parametrize("case", [gather_and_scatter, product, convolution])
def test_any_dimension_numbers(case, seed):
    function, *operands = case(np.random.default_rng(seed))
    module = exported(function, *operands).mlir_module_serialized
    assert_close(run(module, *operands), jax.jit(function)(*operands), epsilons=0)


@pytest.mark.parametrize("dtype", ["int32", "uint8", "int8"])
def test_windows_that_are_out_of_range_are_as_in_xla(dtype):
    dims = lax.ScatterDimensionNumbers((0,), (), (0,))

    def function(x, start, update):
        scatters = [lax.scatter, lax.scatter_max]
        return (
            *(scatter(x, start[None], update, dims) for scatter in scatters),
            lax.scatter_apply(x, start[None], lambda old: old - 5, dims, update_shape=(2,)),
            lax.dynamic_slice(x, [start], [2], allow_negative_indices=False),
            lax.dynamic_update_slice(x, update, [start], allow_negative_indices=False),
        )

    x, update, limits = np.float32([0, 1, 2, 3]), np.float32([7, 8]), np.iinfo(dtype)
    module = exported(function, x, np.zeros((), dtype), update).mlir_module_serialized
    in_xla = jax.jit(function)
    for start in np.array([limits.min, max(limits.min, -1), 0, 2, 3, 4, limits.max], dtype):
        assert_close(run(module, x, start, update), in_xla(x, start, update), epsilons=0)
