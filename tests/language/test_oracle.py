import numpy as np
import pytest

from tests.language.oracle import assert_agrees


@pytest.mark.parametrize("scale", [1e-30, 1e-6, 1.0, 1e6])
def test_the_tolerance_is_relative_to_the_values(scale):
    expected = np.float32([1, 2, 5]) * np.float32(scale)
    assert_agrees(np.nextafter(expected, np.inf), expected)
    for wrong in (expected * 0, expected * np.float32(1.001)):
        with pytest.raises(AssertionError):
            assert_agrees(wrong, expected)
