"""Under `jit`, what follows from Python's numbers alone is what Python gives, on every call."""

import functools
import math
import random

import numpy as np
import pytest

from tests.language.oracle import assert_agrees
from tests.language.test_jit import CountingEngine, check, traces

__all__ = ["traces"]

X = np.array([1.0, -2.0])
NUMBERS = [0, 1, 2, -1, -3, 7, 63, 64, 2**40, 2**62, -(2**70), 0.0, -0.0, 2.0, -1.0, 2.675, 1e308]
NUMBERS += [math.inf, math.nan, 1j]
FORMS = [f"({{}} {symbol} {{}})" for symbol in "+ - * / // % & | ^ < == >=".split()]
FORMS += ["(-{})", "abs({})", "(~{})", "round({})", "round({}, 2)", "{}.real", "divmod({}, {})[1]"]
FORMS += ["({} ** 0.5)", "({} ** -1)", "(2 ** ({} % 99 - 9))", "(1 << {} % 99)", "pow({}, 5, 7)"]
FORMS += [f"math.{name}({{}})" for name in "sqrt log exp floor isnan".split()]
FORMS += ["math.gcd({}, {})", "math.prod([{}, {}])", "math.frexp({})[1]", "max({}, {})"]


def formula(rng, depth):
    if not depth:
        return rng.choice(["a", "a", "b", "b", "(7)", "(0.5)"])
    return rng.choice(FORMS).format(*[formula(rng, rng.randrange(depth)) for _ in range(2)])


def outcome(function, *args):
    try:
        with np.errstate(all="ignore"):
            return function(*args)
    except (ArithmeticError, ValueError, TypeError) as error:
        return type(error)


@pytest.mark.parametrize("seed", range(4))
def test_any_formula_over_any_sequence_of_calls(engine, seed):
    rng = random.Random(seed)
    for _ in range(40):
        text = formula(rng, 3)
        plain = eval(f"lambda a, b: {text}", {"math": math})
        jitted = engine.jit(plain)
        for _ in range(12):
            args = rng.choices(NUMBERS, k=2)
            assert repr(outcome(jitted, *args)) == repr(outcome(plain, *args)), (text, args)


@pytest.mark.parametrize("mill", ["engine", "client"])
@pytest.mark.parametrize(
    ("function", "numbers"),
    [
        (lambda x, a: x / (1 << a), [3, 63, 64, 200, -1, 5]),
        (lambda x, a: x * (7 // a) + 7 % a, [2, 0, -2]),
        (lambda x, a: x * a**0.5, [2.0, -1.0, 4.0]),
        (lambda x, a: x * 10**a, [2, -3, 20]),
        (lambda x, a: x * (a * a), [2.0, 1e200]),
        (lambda x, a: x * math.log(a) * ((a > 1) + (a > 2)), [3.0, 0.0, 0.5]),
        (lambda x, a: x * (a > 1), [3.0, 0.0]),
        (lambda x, a: x * math.sqrt(a) * (1 // a.item()), np.float32([1, -1, 0])),
        (lambda x, a: [1 / a, x][1], [2, 0]),
    ],
)
def test_beside_an_array(request, mill, function, numbers):
    jitted = request.getfixturevalue(mill).jit(function)
    for a in numbers:
        got, expected = outcome(jitted, X, a), outcome(function, X, a)
        if isinstance(expected, type):
            assert got is expected
        else:
            assert got.dtype == expected.dtype
            np.testing.assert_allclose(got, expected, rtol=1e-15)


def test_an_exception_that_the_function_catches(engine, traces):
    @engine.jit
    def share(x, n):
        try:
            return x * (1 / n)
        except ZeroDivisionError:
            return x

    for n in (0, 2, 0, 3, 0, 4):
        check(share, X, n)
    assert len(traces) == 2


def clocked(x, dt, first):
    t = 0.0
    for step in range(60):
        t += dt
        x = np.cos(x + math.sin(t)) * (first + 2 * step) / 100 + x[(first * step**2) % 2]
    return x


def every_trip_kept(x, dt, first):
    return np.stack([x * (dt * step) + first % (step + 1) for step in range(20)])


def nested(x, dt, first):
    for outer in range(5):
        for inner in range(40):
            x = x / 2 + dt * (outer - inner)
        x = x - x.mean() / first
    return x


@pytest.mark.parametrize("function", [clocked, every_trip_kept, nested])
def test_numbers_in_loops_need_no_new_trace(function, traces):
    mill = CountingEngine()
    jitted = mill.jit(function)
    for dt, first in [(0.25, 3), (0.5, 5), (0.125, 8)]:
        check(jitted, X, dt, first)
    # Planning reads a whole number that is part of an index.
    assert (len(traces), len(set(mill.texts))) == (3 if function is clocked else 1, 1)
    assert function is not clocked or len(mill.texts[0]) < 400


def test_whole_numbers_in_loops_beside_narrow_integers_and_in_slices(engine):
    @engine.jit
    def mixed(x, a):
        for step in range(30):
            x = x + (a * step) % 7 + step**2
        for step in range(30):
            x = x - (a + step)
        for step in range(30):
            x = np.where(x % 2 == 0, a * step % 5, x + 1)
        return x

    @engine.jit
    def windows(x, a):
        total = x[:2]
        for step in range(12):
            total = total * 2 + x[a + step : a + step + 2]
        return total

    for a in (3, 4):
        check(mixed, np.int32([1, 2]), a)
        check(windows, np.arange(20.0), a)


def test_a_number_as_a_key(engine, traces):
    @functools.lru_cache
    def weights(n):
        return np.linspace(0, 1, 2) ** n

    pick = engine.jit(lambda x, n: x * {2: 7, 3: 9}[n] * weights(n))
    for n in (2, 3, 2, 3):
        check(pick, X, n)
    assert len(traces) == 2 and type(weights(2)) is np.ndarray
    with pytest.raises(KeyError):
        pick(X, 4)


def test_a_number_that_a_cached_method_keeps(engine):
    class Scale:
        @functools.cache  # noqa: B019
        def by(self, n):
            return n * n

        def __call__(self, x, n):
            return self.by(n) * x * self.by(n)

    jitted = engine.jit(scale := Scale())
    for n in (2, 3, 2):
        assert_agrees(jitted(X, n), X * n**4)
        assert_agrees(scale(X, n), X * n**4)


def test_type_gives_what_it_gives_in_python(engine):
    def types(x, a):
        found = [type(a) is float, type(x) is np.ndarray, type(x[0]) is np.float64]
        return [*found, type(a > 0) is bool, isinstance(int, type), type(int) is type]

    assert engine.jit(types)(X, 1.0) == [True] * 6
    assert engine.jit(types)(X, 1) == types(X, 1)


@pytest.mark.filterwarnings("ignore:Bitwise inversion:DeprecationWarning")
def test_inverting_a_python_bool_that_comes_from_data_gives_an_int(engine):
    def inverted(x):
        found = False
        for value in x:
            if value > 0:
                found = True
        return x + ~found, x + ~bool(x[0] > 0), x + ~(float(x[1]) > 0), x + ~(x[0] > 0)

    jitted = engine.jit(inverted)
    for x in (X, -X, -abs(X)):
        assert_agrees(jitted(x), inverted(x))
