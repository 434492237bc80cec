"""NumPy as the oracle: one text is run by Python, as an expression, and as a function under jit."""

import ast
import linecache
import math
import warnings

import numpy as np
import scipy
import scipy.fft
import scipy.linalg
import scipy.special
import scipy.stats

# A result may miss NumPy's by this many epsilons of the largest value, as sums and functions do.
EPSILONS = 64


def inputs_for(seed=0, n=7, rows=4, columns=5):
    """The names that the lines use. Other sizes give a line its second shape."""
    rng = np.random.default_rng(seed)

    def floats(*shape, dtype=np.float32):
        return rng.normal(size=shape).astype(dtype)

    holed = floats(rows, columns)
    holed[0, 1] = holed[2, 3] = np.nan
    return {
        "x": floats(n),
        "y": floats(n),
        "p": rng.uniform(0.1, 0.9, n).astype(np.float32),
        "d": floats(n, dtype=np.float64),
        "t": np.sort(floats(n, dtype=np.float64)),
        "h": floats(n, dtype=np.float16),
        "z": (floats(n) + 1j * floats(n)).astype(np.complex64),
        "odd": np.resize(np.float32([np.nan, np.inf, -np.inf, 0, -0.0, 1.5, -2.5]), n),
        "i": rng.integers(-9, 10, n).astype(np.int32),
        "j": rng.integers(1, 6, n).astype(np.int32),
        "big": rng.integers(-(2**62), 2**62, n),
        "huge": rng.integers(0, 2**64, n, np.uint64),
        "u": rng.integers(100, 256, n).astype(np.uint8),
        "s8": rng.integers(-128, 128, n).astype(np.int8),
        "m": np.resize([True, False, True], n),
        "idx": rng.integers(-3, 4, 6),
        "labels": np.resize([2, 0, 1, 0], rows),
        "A": floats(rows, columns),
        "B": floats(rows, columns),
        "W": floats(columns, 3),
        "S": floats(rows, rows, dtype=np.float64),
        "N": holed,
        "I": rng.integers(-9, 10, (rows, columns)).astype(np.int32),
        "img": rng.integers(0, 256, (rows, columns, 3)).astype(np.uint8),
        "T": floats(3, rows, columns),
        "v": floats(columns),
        "c": floats(rows),
        "dt": 0.25,
        "k": 3,
        "flag": True,
    }


def used_by(text, inputs):
    names = {x.id for x in ast.walk(ast.parse(text)) if isinstance(x, ast.Name)}
    return {name: value for name, value in inputs.items() if name in names}


def as_function(text, names):
    """The text as a Python function, with NumPy's names in reach with no prefix too."""
    *body, last = ast.parse(text).body
    result = last.value if isinstance(last, ast.Expr) else None
    if result is None:
        target = last.targets[0] if isinstance(last, ast.Assign) else last.target
        while isinstance(target, ast.Subscript):
            target = target.value
        body, result = [*body, last], ast.Name(target.id, ast.Load())
    tree = ast.parse(f"def line({', '.join(names)}): pass")
    tree.body[0].body = [*body, ast.Return(result)]
    hidden = {"sum", "bool", "max", "min", "round", "abs", "pow", "divmod"}
    scope = {name: getattr(np, name) for name in np.__all__ if name not in hidden}
    scope |= {"np": np, "numpy": np, "jnp": np, "math": math, "scipy": scipy}
    # As in a notebook, whose cells' source only `linecache` has.
    source = ast.unparse(ast.fix_missing_locations(tree))
    file = f"<line {hash(source)}>"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    exec(compile(source, file, "exec"), scope)
    return scope["line"]


def by_numpy(text, inputs):
    copies = {name: x.copy() if isinstance(x, np.ndarray) else x for name, x in inputs.items()}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return as_function(text, copies)(**copies)


def by_jit(mill, text, inputs):
    copies = {name: x.copy() if isinstance(x, np.ndarray) else x for name, x in inputs.items()}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return mill.jit(as_function(text, inputs))(**copies)


def assert_agrees(got, expected, epsilon=0.0):
    """`epsilon` is that of the narrowest float on the way, if it is not the result's."""
    if isinstance(expected, tuple | list):
        assert len(got) == len(expected)
        for one, other in zip(got, expected, strict=True):
            assert_agrees(one, other, epsilon)
        return
    got, expected = np.asarray(got), np.asarray(expected)
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    if expected.dtype.kind in "biu":
        np.testing.assert_array_equal(got, expected)
        return
    epsilon = max(epsilon, float(np.finfo(expected.dtype).eps))
    scale = float(np.abs(expected[np.isfinite(expected)]).max(initial=0))
    # NumPy rounds a half at each step, and 64 of its epsilons would hide a real fault.
    allowed = scale * epsilon * (EPSILONS if epsilon < 1e-4 else 4)
    np.testing.assert_allclose(got.astype(complex), expected.astype(complex), 0, allowed)


def narrowest_epsilon(inputs):
    floats = [x.dtype for x in inputs.values() if getattr(x, "dtype", np.dtype(int)).kind in "fc"]
    return max((float(np.finfo(dtype).eps) for dtype in floats), default=0.0)
