"""The dtypes of results against NumPy's and SciPy's, and how numbers meet them."""

import itertools
import warnings

import ml_dtypes
import numpy as np
import pytest
import scipy.special

from compiler.dtypes import DTYPES
from compiler.errors import ProgramError
from compiler.frontend.functions.table import FUNCTIONS
from compiler.frontend.functions.ufuncs import UFUNCS
from compiler.frontend.graph import build_graph
from compiler.request import Limits
from tests.compiler.plans import request_for

NAMES = [dtype.name for dtype in DTYPES if dtype.name != "bfloat16"]
REDUCTIONS = (
    "sum prod mean var std max argmin all ptp count_nonzero nansum nanmean nanmax average round "
    "linalg.norm cumsum cumprod sort argsort median diff gradient trapezoid angle nan_to_num sinc"
).split()


def dtype_of(text, **operands):
    """Each operand is a dtype's name or a Python number."""
    specs = {name: (x, (3,)) if isinstance(x, str) else x for name, x in operands.items()}
    return build_graph(request_for(text, **specs), Limits()).outputs[0].dtype.name


def differences(text, choices):
    """Where we give another dtype than NumPy, or refuse real operands that it takes."""
    for operands in itertools.product(*choices):
        named = dict(zip("xy", operands, strict=False))
        arrays = {n: np.ones(3, x) if isinstance(x, str) else x for n, x in named.items()}
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                expected = eval(text, {"np": np, "scipy": scipy, **arrays}).dtype.name
        except (TypeError, ValueError):
            expected = None
        try:
            got = dtype_of(text, **named)
        except ProgramError:
            got = (
                expected
                if "complex" in str([type(x) if x == 1j else x for x in operands])
                else None
            )
        if got != expected and expected is not None:
            yield operands, got, expected


@pytest.mark.parametrize("name", sorted({ufunc.name for ufunc in UFUNCS.values()}))
def test_a_universal_function_has_numpys_dtypes(name):
    if UFUNCS[name].operand_count == 1:
        assert list(differences(f"np.{name}(x)", [NAMES])) == []
    else:
        assert list(differences(f"np.{name}(x, y)", [NAMES, [*NAMES, True, 1, 1.0, 1j]])) == []


@pytest.mark.parametrize("name", REDUCTIONS)
def test_a_reduction_has_numpys_dtypes(name):
    assert list(differences(f"np.{name}(x)", [NAMES])) == []


@pytest.mark.parametrize(
    "text",
    [
        *("x @ y", "np.where(x, x, y)", "np.concatenate([x, y])", "np.clip(x, 0, y)", "x ** y"),
        *("np.convolve(x, y)", "np.average(x, weights=y)", "np.isclose(x, y)", "np.cov(x, y)"),
        *("np.linspace(x, y, 3)", "np.polyval(x, y)", "np.interp(x, x, y)", "np.dot(x, y)"),
    ],
)
def test_two_arrays_promote_as_in_numpy(text):
    assert list(differences(text, [NAMES, NAMES])) == []


# SciPy's own norm gives a Python float for some dtypes, as the manual's differences say.
@pytest.mark.parametrize(
    "name", [x for x in FUNCTIONS if x.startswith("scipy.") and x != "scipy.linalg.norm"]
)
def test_a_special_function_has_scipys_dtypes(name):
    two = name.endswith(("zeta", "xlogy", "xlog1py"))
    assert list(differences(f"{name}({'x, x' if two else 'x'})", [NAMES])) == []


@pytest.mark.parametrize("other", NAMES)
def test_bfloat16_promotes_as_float16_does(other):
    like = np.result_type(np.float16, other).name
    expected = "float32" if other == "float16" else like.replace("float16", "bfloat16")
    assert dtype_of("x + y", x="bfloat16", y=other) == expected


@pytest.mark.parametrize(
    ("text", "operands", "expected"),
    [
        ("where(x > 0, 1, 0)", {"x": "float64"}, "int32"),
        ("where(x > 0, 0.1, 0.2)", {"x": "float32"}, "float32"),
        ("where(x > 0, 0.1, 0.2)", {"x": "float64"}, "float64"),
        ("where(x > 0, 0.1, 0.2) * 2 * x", {"x": "float16"}, "float16"),
        ("s / 2", {"s": 3}, "float32"),
        ("len(x)", {"x": "int8"}, "int32"),
        ("x * sqrt(2)", {"x": "float16"}, "float16"),
        ("Sum(x)", {"x": "uint8"}, "uint8"),
        ("tf.reduce_sum(x, 0)", {"x": "int8"}, "int8"),
        ("erf(x)", {"x": "float16"}, "float16"),
    ],
)
def test_the_dtypes_that_are_not_numpys(text, operands, expected):
    assert dtype_of(text, **operands) == expected


@pytest.mark.parametrize("half", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("number", ["0.1", "s"])
def test_a_number_is_rounded_to_the_half_where_the_result_jumps(engine, half, number):
    x = np.array([0.1, 0.2, 0.5, 0.7], half)
    text = "x == N, x > N, x % N, x // N, minimum(x, N) == N, where(x > 0.3, N, x) == N"
    got = engine.evaluate(text.replace("N", number), {"x": x, "s": 0.1})
    tenth = np.array(0.1, half)
    expected = [x == tenth, x > tenth, x % tenth, x // tenth, [True] * 4, [1, 0, 1, 1]]
    assert [one.tolist() for one in got] == [np.asarray(one).tolist() for one in expected]


@pytest.mark.parametrize("inputs", [{}, {"tiny": 1e-10, "vast": 1e6}], ids=["literal", "bare"])
def test_a_number_is_not_rounded_to_zero_or_infinity(engine, inputs):
    text = "x < tiny, x > vast" if inputs else "x < 1e-10, x > 1e6"
    below, above = engine.evaluate(text, {"x": np.float16([0, np.inf]), **inputs})
    assert (below.tolist(), above.tolist()) == ([True, False], [False, True])


def test_a_formula_of_bare_numbers_must_fit_as_one_of_literals_does(engine):
    x = np.uint8([1, 2])
    assert engine.evaluate("x + a * b", {"x": x, "a": 20, "b": 10}).tolist() == [201, 202]
    assert engine.evaluate("x + (a - b)", {"x": x, "a": 1000, "b": 999}).tolist() == [2, 3]
    for text, inputs in [("x + a * b", {"a": 200, "b": 100}), ("x + 200 * 100", {})]:
        with pytest.raises(ProgramError, match="20000 does not fit uint8"):
            engine.evaluate(text, {"x": x, **inputs})
    with pytest.raises(ProgramError, match=r"line 2.* does not fit uint8"):
        engine.evaluate("for i in range(300):\n  x = x + i\nx", {"x": x})
    with pytest.raises(ProgramError, match="does not fit int64"):
        engine.evaluate("x * (a * a % 7)", {"x": np.float32([1]), "a": 2**40})


def test_whole_bare_numbers_are_exact_beside_floats(engine):
    inputs = {"x": np.float32([1]), "a": 2**60 + 3, "b": 2**60}
    assert [y.item() for y in engine.evaluate("x * (a - b), x * (a % 2)", inputs)] == [3, 1]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_functions_that_are_exact_where_they_can_be(engine, dtype):
    info = np.finfo(dtype)
    exponents = np.arange(info.minexp - info.nmant, info.maxexp)
    twos, sides = np.ldexp(dtype(1), exponents), np.arange(1, 200, dtype=dtype)
    tens = np.arange(11 if dtype is np.float32 else 23)
    inputs = {"e": exponents.astype(dtype), "twos": twos, "n": sides}
    inputs["tens"] = np.array([10**power for power in tens.tolist()], dtype)
    text = "log2(twos), exp2(e), log10(tens), cbrt(-n**3), cbrt(twos), hypot(20 * n, 21 * n)"
    logs, powers, digits, roots, thirds, lengths = engine.evaluate(text, inputs)
    for got, expected in [(logs, exponents), (powers, twos), (digits, tens), (roots, -sides)]:
        np.testing.assert_array_equal(got, expected)
    whole = exponents % 3 == 0
    np.testing.assert_array_equal(thirds[whole], np.ldexp(dtype(1), exponents[whole] // 3))
    np.testing.assert_array_equal(lengths, 29 * sides)


@pytest.mark.parametrize(
    ("formula", "k"),
    [
        *(("1 << k", k) for k in (3, 62, 63, 64, 70)),
        ("(-3 << k) + 1", 80),
        ("k << 10", 2**60),
        ("k + k", 2**62 + 1),
        ("-k - k - k", 2**62),
        ("k * k", 2**40),
    ],
)
def test_a_formula_of_bare_integers_does_not_wrap(engine, formula, k):
    x = np.array([1.0, -3])
    expected = x * float(eval(formula, {"k": k}))
    np.testing.assert_array_equal(engine.evaluate(f"x * ({formula})", {"x": x, "k": k}), expected)
