"""Solvers, determinants and factorisations, against LAPACK through NumPy and SciPy."""

import itertools

import numpy as np
import pytest
import scipy.linalg

from compiler.errors import ProgramError
from compiler.request import Operand, Program, Request
from compiler.steps import each_step
from service.engine import Engine
from tests.onnx.graphs import model_of
from tests.ptx import interpreted_engine
from tests.reference import STRUCTURED
from tests.reference.formats import numpy_dtype
from tests.reference.structured import assert_matches

pytestmark = pytest.mark.sampled

TEXTS = {
    "solve": "np.linalg.solve(a, b), np.linalg.solve(a, v)",
    "inv": "np.linalg.inv(a)",
    "det": "np.linalg.det(a), np.linalg.slogdet(a)[0], np.linalg.slogdet(a)[1]",
    "cholesky": "np.linalg.cholesky(p), np.linalg.cholesky(p, upper=True)",
}


@pytest.fixture(scope="module")
def engine():
    return Engine()


def normal(shape, dtype):
    re, im = np.random.default_rng(shape).standard_normal((2, *shape))
    return (re + 1j * im if np.dtype(dtype).kind == "c" else re).astype(dtype)


def matrices(batch, size, dtype):
    """Well conditioned, with a determinant near 1, and in need of pivoting."""
    wide = np.result_type(dtype, np.float64) if np.dtype(dtype).kind == "c" else np.float64
    x = normal((*batch, size, size), wide)
    a = np.linalg.qr(x)[0] + x / (8 * size**0.5 + 1)
    p = a @ a.conj().mT
    shapes = {"b": (*batch, size, size // 2 + 1), "v": (size,)}
    return {"a": a.astype(dtype), "p": p.astype(dtype)} | {
        name: normal(shape, dtype) for name, shape in shapes.items()
    }


def compare(engine, text, arrays, device="cpu"):
    names = compile(text, "", "eval").co_names
    got = engine.evaluate(text, {x: arrays[x] for x in arrays if x in names}, device)
    expected = eval(text, {"np": np, "scipy": scipy}, arrays)
    if not isinstance(expected, tuple):
        got, expected = [got], [expected]
    for ours, theirs in zip(got, map(np.asarray, expected), strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        rows = max(x.shape[-1] for x in arrays.values())
        scale = max(1, abs(theirs[np.isfinite(theirs)]).max(initial=0))
        np.testing.assert_allclose(
            ours, theirs, 0, (8 + 4 * rows) * np.finfo(ours.dtype).eps * scale
        )


def _cases(sample, *axes):
    return [
        pytest.param(*case, marks=() if case in sample else pytest.mark.sweep)
        for case in itertools.product(*axes)
    ]


SHAPES = [(0,), (1,), (2,), (9,), (100,), (257,), (401,), (0, 3), (5, 1), (3, 2, 4), (2, 260)]
SAMPLE = [
    ("solve", (3, 2, 4), "complex64"),
    ("inv", (257,), "float64"),
    ("det", (9,), "complex128"),
    ("cholesky", (257,), "complex128"),
    *((name, (0,), "float32") for name in TEXTS),
    ("solve", (1,), "float32"),
]


@pytest.mark.parametrize(
    ("name", "shape", "dtype"),
    _cases(SAMPLE, TEXTS, SHAPES, ["float32", "float64", "complex64", "complex128"]),
)
def test_numpys_functions(engine, name, shape, dtype):
    compare(engine, TEXTS[name], matrices(shape[:-1], shape[-1], dtype))


@pytest.mark.parametrize(
    ("name", "shape", "dtype"),
    _cases([("solve", (3, 4), "float64")], TEXTS, [(1,), (3, 4), (20,)], ["float64", "complex64"]),
)
def test_on_a_gpu(name, shape, dtype):
    compare(interpreted_engine(), TEXTS[name], matrices(shape[:-1], shape[-1], dtype), "gpu")


@pytest.mark.sweep
@pytest.mark.parametrize("name", TEXTS)
def test_tiles_on_a_gpu(monkeypatch, name):
    monkeypatch.setattr("compiler.math.linear_algebra.tiles._MOST_UNTILED", 8)
    monkeypatch.setattr("compiler.math.linear_algebra.triangular._MOST_UNTILED", 8)
    monkeypatch.setattr("compiler.math.linear_algebra.tiles._WIDEST_TILE", 8)
    compare(interpreted_engine(), f"({TEXTS[name]})", matrices((), 19, "float64"), "gpu")


@pytest.mark.parametrize(
    ("size", "trans", "lower", "unit", "dtype"),
    _cases(
        [(9, "C", False, False, "complex64"), (150, 1, True, True, "float64")],
        [0, 1, 9, 150, 300],
        [0, 1, "C"],
        [False, True],
        [False, True],
        ["float64", "complex64"],
    ),
)
def test_solve_triangular(engine, size, trans, lower, unit, dtype):
    arrays = matrices((), size, dtype)
    arrays["a"] = arrays["a"] / 4 + 2 * np.eye(size, dtype=dtype)
    call = f"scipy.linalg.solve_triangular(a, %s, {trans!r}, {lower}, unit_diagonal={unit})"
    compare(engine, f"{call % 'b'}, {call % 'v'}", arrays)


def test_a_short_system_with_many_columns(engine):
    arrays = {"a": matrices((), 5, "float64")["a"], "b": normal((5, 700), "float64")}
    compare(engine, "np.linalg.solve(a, b)", arrays)


def test_the_other_triangle_is_not_read(engine):
    arrays = matrices((), 6, "float64")
    arrays["p"][np.triu_indices(6, 1)] = np.nan
    solve = "scipy.linalg.solve_triangular(p, b, lower=True, check_finite=False)"
    compare(engine, f"np.linalg.cholesky(p), {solve}", arrays)


def test_dtypes_and_batches_mix_as_in_numpy(engine):
    arrays = {"a": np.int8([[2, 1], [1, 3]]), "b": normal((3, 2, 2), "float32")}
    solve = "scipy.linalg.solve_triangular(a, b[0])"
    compare(engine, f"np.linalg.solve(a, b), np.linalg.solve(b, b[0]), {solve}", arrays)


@pytest.mark.parametrize(
    ("op", "dtype"),
    _cases(
        [("LuFactor", "float32"), ("MatrixDeterminant", "float16")],
        "Cholesky LuFactor MatrixTriangularSolve MatrixDeterminant LogMatrixDeterminant".split(),
        STRUCTURED["Cholesky"].dtypes,
    ),
)
def test_the_ops(engine, op, dtype):
    arrays = matrices((), 7, numpy_dtype(dtype))
    names = {"Cholesky": "p", "MatrixTriangularSolve": "pb"}.get(op, "a")
    operands = [arrays[name] for name in names]
    got, expected = engine.run(op, *operands), STRUCTURED[op].compute(*operands)
    for pair in zip(got, expected, strict=True) if type(got) is tuple else [(got, expected)]:
        assert_matches(*pair)


@pytest.mark.parametrize(
    "shape",
    [(3, 7), (7, 3), *(pytest.param(x, marks=pytest.mark.sweep) for x in [(300, 517), (700, 270)])],
)
def test_lu_of_a_matrix_that_is_not_square(engine, shape):
    x = normal(shape, "float64")
    for pair in zip(engine.run("LuFactor", x), STRUCTURED["LuFactor"].compute(x), strict=True):
        assert_matches(*pair)


@pytest.mark.parametrize("size", [4, pytest.param(300, marks=pytest.mark.sweep)])
def test_a_singular_matrix(engine, size):
    a = normal((2, size, size), "float64")
    a[1, :, 2] = 0
    for text in ["np.linalg.inv(a)", "x = np.linalg.solve(a, a)\na[0]"]:
        with pytest.raises(ProgramError, match=r"line 1, .*singular"):
            engine.evaluate(text, {"a": a})
    with pytest.raises(ProgramError, match="not positive definite"):
        engine.evaluate("np.linalg.cholesky(a)", {"a": a})
    with pytest.raises(ProgramError, match="singular"):
        engine.evaluate("scipy.linalg.solve_triangular(a, a)", {"a": a[1]})
    compare(engine, TEXTS["det"], {"a": a[1]})


def test_equal_rows_are_found_to_be_singular(engine):
    a = normal((9, 9), "float64")
    a[7] = a[2]
    assert engine.evaluate("np.linalg.det(a)", {"a": a}) == 0


def test_a_determinant_whose_partial_products_overflow(engine):
    a = np.diag([1e200, -1e200, 1e-200, 3e-200])
    assert engine.evaluate("np.linalg.det(a)", {"a": a}) == pytest.approx(-3, 1e-12)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("np.linalg.inv(a[:2])", "must be square"),
        ("np.linalg.det(a[0])", "must be square"),
        ("np.linalg.solve(a, a[:2])", "does not fit"),
        ("np.linalg.inv(a.astype(np.float16))", "does not take float16"),
        ("scipy.linalg.solve_triangular(a, a, trans=3)", "trans"),
        ("scipy.linalg.solve_triangular(a, a / 0)", "check_finite"),
    ],
)
def test_refusals(engine, text, message):
    with pytest.raises(ProgramError, match=message):
        engine.evaluate(text, {"a": np.eye(3)})


@pytest.mark.parametrize("size", [5, pytest.param(270, marks=pytest.mark.sweep)])
def test_under_jit_in_a_loop(engine, size):
    def contour(a, b, points):
        total = np.zeros_like(b)
        for z in points:
            shifted = a + z * np.eye(len(a))
            total += np.linalg.solve(shifted, b) if abs(z) < 4 else np.linalg.inv(shifted) @ b
        sign, logarithm = np.linalg.slogdet(a)
        return scipy.linalg.solve_triangular(a, total, unit_diagonal=True) * sign + logarithm

    arrays = matrices((), size, "complex128")
    operands = arrays["a"], arrays["b"], np.array([3j, 5, -3, 2 + 2j, 7j, 3])
    np.testing.assert_allclose(engine.jit(contour)(*operands), contour(*operands), 1e-10)


@pytest.mark.sweep
def test_a_named_size_serves_small_and_large_matrices(engine):
    model = engine.load(model_of("(double[B, N, N] x) => (y) { y = Det(x) }"))
    for size in (3, 130, 1):
        a = matrices((2,), size, "float64")["a"]
        np.testing.assert_allclose(model(a), np.linalg.det(a), 1e-12)


def test_the_plan_does_not_grow_with_the_size(engine):
    def steps(size):
        operands = (Operand("a", "float64", (size, size)), Operand("v", "float64", (size,)))
        plan = engine.plan(Request(Program.of(expr="np.linalg.solve(a, v)"), operands), "host")
        return len(list(each_step(plan.steps)))

    # The substitutions stay in serial nests, although they read a view of the tiles.
    assert steps(30_000) <= steps(1000) + 4 < 50
