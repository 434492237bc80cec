import numpy as np
import pytest

from service.engine import Engine
from tests.both_devices import as_tuple
from tests.programs.random_programs import LARGE, random_program


@pytest.mark.parametrize(
    "seed", [*range(80), *(pytest.param(s, marks=pytest.mark.sweep) for s in range(80, 1000))]
)
def test_a_random_program_gives_the_references_values(devices, seed):
    text, inputs, expected = random_program(seed)
    for outputs in devices.evaluate_each(text, inputs):
        for got, value in zip(outputs, expected, strict=True):
            np.testing.assert_array_equal(got, value, strict=True)


@pytest.mark.parametrize(
    "seed", [*range(20), *(pytest.param(s, marks=pytest.mark.sweep) for s in range(20, 400))]
)
def test_a_large_random_program_on_the_cpu(seed):
    text, inputs, expected = random_program(seed, LARGE)
    for got, value in zip(as_tuple(Engine().evaluate(text, inputs)), expected, strict=True):
        np.testing.assert_array_equal(got, value, strict=True)
