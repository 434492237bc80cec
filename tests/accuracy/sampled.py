"""Errors on every input of a 16-bit format, or on special, hard and random inputs."""

import numpy as np

from tests.reference.errors import measure
from tests.reference.formats import numpy_dtype
from tests.reference.inputs import operands_for

_BATCH = 1 << 16


def measure_every_half(engine, case, worst):
    x = np.arange(1 << 16, dtype=np.uint16).view(numpy_dtype(case.dtype))
    got = case.run(engine, x)
    worst.add([x], got, measure(case.reference, [x], got, case.attrs))


def measure_samples(engine, case, worst, count, precise, seed=0):
    """With `precise`, mpmath judges every lane; otherwise a wider type does, and it the worst."""
    for start in range(0, count, _BATCH):
        size = min(_BATCH, count - start)
        operands = operands_for(case.op, case.reference, case.dtype, size, [seed, start, precise])
        got = case.run(engine, *operands)
        worst.add(operands, got, measure(case.reference, operands, got, case.attrs, precise))
