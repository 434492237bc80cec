"""Under `jit`, a function sees what it would see without it, or is refused."""

import collections.abc
import ctypes
import io
import math
import subprocess
import zipfile

import numpy as np
import pytest

from compiler.errors import ProgramError
from kernelmill import JitError, TensorType
from tests.language.oracle import assert_agrees

X = np.array([1.0, 5, 2])
TABLE = np.array([3.0, 1, 4])


class Series:
    """As pandas' is: an array in name, whose methods have other defaults."""

    def __array__(self, dtype=None, copy=None):
        return X

    def std(self):
        return X.std(ddof=1)


class Quantity(np.ndarray):
    def __array_ufunc__(self, *args, **keywords):
        raise NotImplementedError


class Tagged(np.ndarray):
    unit = "m"


@pytest.mark.parametrize("other", [Series(), X.view(Quantity)], ids=["Series", "Quantity"])
def test_a_type_with_rules_of_its_own_is_refused(engine, other):
    for call in (
        lambda: engine.jit(lambda s: s.std())(other),
        lambda: engine.jit(lambda d: d["s"].std())({"s": other}),
        lambda: engine.jit(lambda x: (x + other).std())(X),
    ):
        with pytest.raises((TypeError, JitError), match=r"\.to_numpy\(\)"):
            call()


def test_a_subclass_that_changes_nothing_is_an_array(engine, tmp_path):
    np.save(tmp_path / "x.npy", X)
    for x in (np.load(tmp_path / "x.npy", mmap_mode="r"), X.view(Tagged)):
        assert_agrees(engine.jit(lambda s: s.std())(x), X.std())


def test_identity_follows_each_call(engine):
    def pair(a, b):
        return a * 2 if a is b else a - b

    def captured(a):
        return a * 2 if a is TABLE else a

    def converted(a):
        return a * 2 if np.asarray(a) is a else a

    same, others = (X, X), (X, X.copy())
    for function, calls in [
        (pair, [others, same, others, same]),
        (captured, [(X,), (TABLE,), (X,)]),
        (converted, [(X,)]),
        (lambda xs: pair(*xs), [([X[::-1]] * 2,), (others,)]),
    ]:
        jitted = engine.jit(function)
        for args in calls:
            assert_agrees(jitted(*args), function(*args))


def questions(x):
    names = "shape ndim size dtype T __len__ __iter__ __getitem__ __array__ value name".split()
    kinds = (collections.abc.Iterable, collections.abc.Sized, float, np.ndarray)
    return [
        *[hasattr(x, name) for name in names],
        *[isinstance(x, kind) for kind in kinds],
        *(type(x) is np.ndarray, getattr(x, "ndim", -1), np.ndim(x), np.isscalar(x)),
    ]


class Asking:
    def __call__(self, x):
        return [type(x) is np.ndarray, hasattr(x, "__len__"), *self.more(x)]

    def more(self, x):
        return questions(x)


@pytest.mark.parametrize("x", [0.5, 3, np.float32(2), np.array(2.0), X], ids=repr)
@pytest.mark.parametrize("function", [questions, Asking()], ids=["function", "method"])
def test_questions_about_a_type_have_their_usual_answers(engine, function, x):
    assert engine.jit(function)(x) == function(x)
    assert "type" not in globals()


@pytest.mark.parametrize("text", [lambda s: f"{s}", str, repr, lambda s: str([s])])
def test_a_traced_value_as_text_is_right_or_refused(engine, text):
    with pytest.raises(JitError, match="as text"):
        engine.jit(lambda x: text(x.sum()))(X)
    assert engine.jit(lambda k: text(k + 1))(2.5) == text(3.5)


def test_print_shows_a_stand_in(engine, capsys):
    assert_agrees(engine.jit(lambda x: print("got", x) or x + 1)(X), X + 1)
    assert capsys.readouterr().out == "got <traced x>\n"


@pytest.mark.parametrize(
    ("values", "options"),
    [([1, np.nan], {}), ([1, np.inf], {}), (X, {"range": (3, 1)}), (X, {"bins": [3.0, 1, 2]})],
)
def test_a_histogram_that_numpy_refuses_is_refused(engine, values, options):
    with pytest.raises(ValueError):
        np.histogram(values, **options)
    with pytest.raises(ProgramError):
        engine.jit(lambda x: np.histogram(x, **options)[0])(np.array(values))


def variance(x):
    return ((x - x.sum() / len(x)) ** 2).sum() / (x.shape[0] - 1) + np.ones(x.size)[1:].sum()


def branching(x):
    return (x * 2 if len(x) > 2 else x).sum()


def looping(x):
    return sum([x[at] for at in range(len(x))])


def iterating(x):
    return sum(item for item in x)


def run_exported(archive, folder, x):
    """The library's one float64 result, or None if it refuses the size."""
    zipfile.ZipFile(io.BytesIO(archive)).extractall(folder)
    subprocess.run(["make", "-s", "-C", folder, "CFLAGS=-O0"], check=True)
    library, handle = ctypes.CDLL(str(folder / "libf.so")), ctypes.c_void_p()
    assert library.f_create(ctypes.byref(handle), 1) == 0
    result = np.zeros(1)
    status = library.f_run(handle, x.ctypes, result.ctypes, ctypes.c_int64(len(x)))
    library.f_destroy(handle)
    return None if status else result[0]


ANY_LENGTH = {"x": TensorType("float64", ("N",))}


@pytest.mark.parametrize("function", [variance, branching, looping, iterating])
def test_the_text_is_right_or_refused_at_other_sizes(engine, function):
    text = engine.jit(function).expr(X)
    for x in (X, np.arange(2.0), np.arange(7.0)):
        try:
            assert_agrees(engine.evaluate(text, {"x": x}), function(x))
        except ProgramError as error:
            assert "traced" in str(error) and function is not variance and x is not X


def test_a_function_is_exported_for_any_size(engine, tmp_path):
    archive = engine.export(engine.jit(variance), ANY_LENGTH, name="f", targets="cpu")
    x = np.arange(7.0)
    assert_agrees(run_exported(archive, tmp_path, x), variance(x))


def test_a_function_that_fixes_a_named_size_is_not_exported(engine):
    with pytest.raises(JitError, match="give N as a number"):
        engine.export(engine.jit(looping), ANY_LENGTH, targets="cpu")


@pytest.mark.parametrize("kind", ["engine", "client"])
def test_a_function_is_loaded_as_a_model_with_what_it_captures(request, kind):
    mill, big = request.getfixturevalue(kind), np.arange(3000.0).reshape(3, 1000)

    def dense(e, steps, gain=0.5):
        for step in range(steps):
            e = e * gain + np.sqrt(step + 1.5)
        return (e + TABLE) @ big / len(e)

    inputs = {"e": TensorType("float64", ("N", 3)), "steps": 30}
    model = mill.load(mill.jit(dense), inputs=inputs)
    for x in (np.ones((2, 3)), np.arange(15.0).reshape(5, 3)):
        assert_agrees(model(x), dense(x, 30))
    with pytest.raises(JitError, match=r"export\(mill\.load"):
        mill.export(mill.jit(dense), inputs)


def _halved(x):
    done = False
    while done is False:
        x = x / 2
        done = bool(x.max() < 1)
    return x


def _flagged(x):
    found = False
    if x[0] > 0:
        found = True
    return x * 2 if found is True else x


@pytest.mark.parametrize(
    "function",
    [
        _halved,
        _flagged,
        lambda x: x * 2 if np.allclose(x, x) is not True else x,
        lambda x: x * 2 if (x[0] > 0) is True else x,
        lambda x: x * (np.allclose(x, x) + np.array_equal(x, x)),
        lambda x: x * (bool(x[0]) + bool(x[1])) * ((x[0] != 0) + (x[1] != 0)),
        lambda x: x * (int(x[1]) // int(x[2]) + int(x[1]) % int(x[2])),
    ],
)
def test_pythons_numbers_from_an_array_follow_pythons_rules(engine, function):
    assert_agrees(engine.jit(function)(X), function(X))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * math.sqrt(-x[0]),
        lambda x: x * int(x[0] * np.nan),
        lambda x: x[int(x[0] * np.nan)],
    ],
)
def test_what_python_refuses_is_an_error(engine, function):
    with pytest.raises(JitError, match="ValueError"):
        engine.jit(function)(X)
