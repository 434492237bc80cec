"""Tensors for the ops that combine many elements."""

import numpy as np

from tests.both_devices import as_tuple
from tests.reference import STRUCTURED
from tests.reference.formats import group_of, join, numpy_dtype
from tests.reference.inputs import any_bits
from tests.reference.structured import assert_matches


def tensor(shape, dtype, seed=0):
    """Floats of moderate size, and integers of any size, whose sums and products wrap."""
    rng, dtype = np.random.default_rng(seed), numpy_dtype(dtype)
    match group_of(dtype):
        case "B":
            return np.asarray(rng.random(shape) < 0.5)
        case "I":
            return any_bits(rng, dtype, int(np.prod(shape))).reshape(shape)
        case "F":
            return rng.normal(0, 1, shape).astype(dtype)
    return join(*rng.normal(0, 1, (2, *shape))).astype(dtype)


def few_values(values, shape, dtype, seed=0):
    """A tensor full of ties."""
    return np.random.default_rng(seed).choice(values, shape).astype(numpy_dtype(dtype))


def check(devices, op, *arrays, **attrs):
    """Hold an op to its reference on each device, and give the results."""
    with np.errstate(all="ignore"):
        expected = STRUCTURED[op].compute(*arrays, **attrs)
    results = devices.run_each(op, *arrays, **attrs)
    for device, got in zip(("CPU", "GPU"), results, strict=True):
        try:
            several = type(expected) is tuple
            for pair in zip(as_tuple(got), expected if several else [expected], strict=True):
                assert_matches(*pair)
        except AssertionError as error:
            error.add_note(f"{op} {attrs} of {[(x.dtype.name, x.shape) for x in arrays]}, {device}")
            raise
    return results
