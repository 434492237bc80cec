"""The CPU and a GPU round alike, even where one of them has an instruction that the other lacks."""

import numpy as np
import pytest

from tests.ptx import interpreted_engine


@pytest.mark.parametrize(
    "dtype", ["complex64", pytest.param("complex128", marks=pytest.mark.sweep)]
)
@pytest.mark.parametrize("op", ["Exp", "Tanh", "Sigmoid"])
def test_a_part_that_ends_up_subnormal(op, dtype):
    rng = np.random.default_rng(0)
    tiny = np.finfo(dtype).smallest_normal * rng.uniform(0.5, 8, 256)
    z = (rng.uniform(-6, 6, 256) + 1j * tiny).astype(dtype)
    engine = interpreted_engine()
    gpu, cpu = (engine.evaluate(f"{op}(z)", {"z": z}, device) for device in ("gpu", "cpu"))
    np.testing.assert_array_equal(gpu, cpu)
