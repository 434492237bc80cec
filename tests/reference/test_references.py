"""The references check each other, and the measure catches what it is meant to."""

import mpmath as mp
import numpy as np
import pytest

from tests.reference import REFERENCES
from tests.reference.errors import measure, wide_operands
from tests.reference.formats import numpy_dtype, part_of, round_to, stepped
from tests.reference.inputs import operands_for
from tests.reference.registry import Approximate
from tests.reference.special import precise_zeta

APPROXIMATE = [
    (op, dtype)
    for op, by_dtype in REFERENCES.items()
    for dtype in ("float32", "complex64")
    if isinstance(by_dtype.get(dtype), Approximate)
]


@pytest.mark.sampled
@pytest.mark.parametrize(("op", "dtype"), APPROXIMATE)
def test_the_wide_reference_agrees_with_mpmath(op, dtype):
    reference = REFERENCES[op][dtype]
    operands = [x[-300:] for x in operands_for(op, reference, dtype, 300)]
    for attrs in reference.variants:
        with np.errstate(all="ignore"):
            truth = reference.wide(*wide_operands(reference, operands), **attrs)
        rounded = round_to(truth, dtype if truth.dtype.kind == "c" else part_of(dtype))
        errors = measure(reference, operands, rounded, attrs, precise=True)
        assert errors.error[errors.promised].max() < (0.8 if dtype == "complex64" else 0.52)


@pytest.mark.parametrize(("s", "q"), [(1.001, 0.3), (2, 1), (7.5, 3.25), (40, 2), (3, -4.25)])
def test_the_zeta_series_agrees_with_mpmaths(s, q):
    with mp.workprec(200):
        assert abs(precise_zeta(mp.mpf(s), mp.mpf(q)) / mp.zeta(s, q) - 1) < 1e-20


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_distance_counts_representable_values(dtype):
    x = np.array([0.3, 1, -9, 5], numpy_dtype(dtype))
    reference = REFERENCES["Exp"][dtype]
    right = measure(reference, [x], x).expected
    errors = measure(reference, [x], stepped(right, np.array([0, 1, -2, 3])))
    assert errors.distance.tolist() == [0, 1, 2, 3]
    assert errors.failing.tolist() == [False, False, True, True]


@pytest.mark.parametrize(
    ("op", "x", "wrong"),
    [
        ("Sin", np.float32(-0.0), 0.0),
        ("Log", np.float32(1), 1e-45),
        ("Log", np.float32(-1), -np.inf),
        ("Exp", np.float32(np.inf), 3.4028235e38),
        ("Exp", np.float32(1), np.nan),
        ("Lgamma", np.float64(-2), 1e308),
        ("Sqrt", np.complex64(complex(-4, -0.0)), 2j),
        ("Sqrt", np.complex64(complex(4, -0.0)), 2),
        ("Exp", np.complex64(complex(np.inf, 0)), complex(np.inf, np.nan)),
        ("Exp", np.complex64(200 + 1j), 3e38 + 3e38j),
        ("Reciprocal", np.complex64(0), complex(np.nan, np.nan)),
    ],
)
def test_a_wrong_special_value_fails(op, x, wrong):
    errors = measure(REFERENCES[op][x.dtype.name], [np.array([x])], np.array([wrong], x.dtype))
    assert errors.failing.all()
