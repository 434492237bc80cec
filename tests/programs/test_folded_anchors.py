"""Programs in which folding constants leaves nothing that needs a product, pool or reduction."""

import numpy as np
import pytest

POOL = 'max_pool(a, ksize=2, strides=2, padding="VALID")'
ANCHORS = [
    ("a @ a", (9, 9), (9, 9)),
    (POOL, (2, 6, 6, 3), (2, 3, 3, 3)),
    ("Sum(a, axis=0)", (20, 2100), (2100,)),
    ("max(a, axis=1)", (40, 20), (40,)),
]
FOLDS = [
    ("0 * ({})", "int32", 0),
    ("({}) ** 0", "float32", 1),
    ("where(True, 1, {})", "float16", 1),
]


@pytest.mark.parametrize(("anchor", "shape", "result"), ANCHORS)
@pytest.mark.parametrize(("formula", "dtype", "value"), FOLDS)
def test_the_constant_is_the_result(devices, anchor, shape, result, formula, dtype, value):
    (got,) = devices.evaluate(formula.format(anchor), {"a": np.full(shape, 3, dtype)})
    np.testing.assert_array_equal(got, np.full(result, value, dtype), strict=True)


def test_what_is_beside_a_folded_complex_product_survives(devices):
    a = np.arange(16, dtype=np.complex64).reshape(4, 4) * (1 + 2j)
    (got,) = devices.evaluate("where(False, a @ a, a)", {"a": a})
    np.testing.assert_array_equal(got, a, strict=True)
