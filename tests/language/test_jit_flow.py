"""Under `jit`, loops and branches are compiled from their source, and do what Python's do."""

import collections
import dataclasses
import enum
import functools
import importlib.util
import itertools
import math
import subprocess
import sys

import numpy as np
import pytest

from kernelmill import JitError, TensorType
from tests.language.oracle import assert_agrees
from tests.language.test_jit import CountingEngine, traces
from tests.servers import ROOT

pytestmark = pytest.mark.sampled

__all__ = ["traces"]

X = np.array([1.5, -0.25, 0.5, 2, -3, 0.75])
RATE = 0.5


def copies(args):
    return [x.copy() if isinstance(x, np.ndarray) else x for x in args]


def assert_same(got, expected):
    assert type(got) is type(expected)
    if isinstance(expected, tuple | list):
        for one, other in zip(got, expected, strict=True):
            assert_same(one, other)
    elif isinstance(expected, np.ndarray | np.generic | int | float | complex):
        assert_agrees(got, expected, 1e-13)


def agrees(jitted, *args):
    """In its results, and in what it does to its arguments."""
    ours, theirs = copies(args), copies(args)
    assert_same([jitted(*ours), *ours], [jitted.__wrapped__(*theirs), *theirs])


def first_above(x):
    for at, item in enumerate(x):
        if item > 1.75:
            return at, x[:2] * item
    return -1, x[:2]


def guarded(x):
    """It returns early, with nothing."""
    if x.sum() < 0 or not x[0] > 1:
        return
    x *= 2


def conditions(x):
    k = int(x[3] * 2)
    picked = x[k] if k < len(x) and x[k] < 0 else x[0]
    count = len(x[x > 0])
    if 0 < abs(picked) < 2 < count:
        picked = -picked
    elif not count % 2:
        picked = picked / count
    return picked, count, float(x[1]) / 2, round(x[0]), bool(x[2]), x[0] > 0 and x[1] > 0


def skipping(x):
    total, seen = 0.0, 0
    for item in x:
        if item < 0:
            continue
        if item > 2.5:
            break
        total += math.sqrt(item)
        seen += 1
    else:
        seen = -seen
    return total, seen, item


def numpys_types(x):
    y = x.astype(np.float32)
    for _ in range(len(x)):
        a, b, c = y * np.where(y > 0, 1, 0), y * np.sqrt(2), y * math.sqrt(2)
        d = sum(np.outer(y, y)) + max(y) + min(y[0], y[1]) + sum(np.int8([100, 20]))
        e = round(y[0]), divmod(7, 2), abs(-2), y * 2**-_
    return a, b, c, d, e


def own_functions(x):
    def pull(by=0.25):
        return y * by + RATE

    y, twice = x, lambda f, v: f(f(v))
    with np.errstate(all="ignore"):
        while np.abs(y).max() > 1:
            y = twice(np.tanh, pull()) + pull(by=0.125) / 4
    return y


def in_a_try(x):
    try:
        while x.sum() < 20:
            step = abs(x) + 1
            x = x + step
    finally:
        del step
    return x


def generators(x):
    A = np.outer(x, x) + 20 * np.eye(len(x))
    L = np.zeros_like(A)
    for i in range(len(x)):
        for j in range(i + 1):
            s = sum(L[i, k] * L[j, k] for k in range(j))
            L[i, j] = math.sqrt(A[i, i] - s) if i == j else (A[i, j] - s) / L[j, j]
    return L


def folds(x):
    total = sum(x[i] * x[j] for i in range(len(x)) for j in range(i) if x[j] > 0)
    return total, any(item > 2 for item in x), all(abs(item) < 2 for item in x)


LAYERS = [(np.tanh, 2.0), (lambda v: v - RATE, X)]


def layered(x):
    while abs(x).max() > 2.5:
        for layer, scale in LAYERS:
            x = layer(x * scale) / 2
    return x


def over_indices(x):
    A = np.outer(x, x)
    for i, j in np.ndindex(A.shape):
        A[i, j] += A[j, i] * (i > j)
    for i, j in itertools.product(range(3), range(1, len(x))):
        A[i, j] -= A[i, j - 1]
    for k in itertools.count(1):
        if (largest := abs(A / k).max()) < 1:
            break
    while not (x := x * 2).max() > 9:
        k += 1
    return A, k, largest, x


Outcome = collections.namedtuple("Outcome", "x steps")


def with_a_named_result(x):
    for step in range(3):
        x = x / 2
        if x.max() < 0.3:
            return Outcome(x, step)
    return Outcome(steps=-1, x=x)


def gnome_sort(x):
    at = 1
    while at < len(x):
        if at and x[at - 1] > x[at]:
            x[at - 1], x[at] = x[at], x[at - 1]
            at -= 2
        at += 1


FUNCTIONS = [first_above, guarded, conditions, skipping, numpys_types, own_functions, in_a_try]
FUNCTIONS += [
    generators,
    folds,
    layered,
    over_indices,
    with_a_named_result,
    gnome_sort,
    lambda x: x if x.sum() > 0 else -x,
]


@pytest.mark.parametrize("function", FUNCTIONS, ids=lambda x: x.__name__)
def test_one_trace_is_right_on_every_path(engine, function, traces):
    jitted = engine.jit(function)
    for x in (X, -X, X / 2):
        agrees(jitted, x)
    assert len(traces) == 1


class Scheme(enum.Enum):
    EULER = 1
    MIDPOINT = 2


def logged(function):
    @functools.wraps(function)
    def wrapper(*args, **keywords):
        return function(*args, **keywords)

    return wrapper


@dataclasses.dataclass
class Solver:
    rates: dict
    scheme: Scheme = Scheme.MIDPOINT
    report: object = None
    __scale = 2.0

    @property
    def rate(self):
        return self.rates["decay"] * self.__scale

    @logged
    def slope(self, u, *, source=0.0):
        return source - self.rate * u

    def __call__(self, u, dt):
        work = np.zeros(len(u))
        while abs(u).max() > 0.5:
            rates = self.rates
            work[:] = self.slope(u, source=rates.get("source", 0.0))
            if self.scheme is Scheme.MIDPOINT:
                work[:] = self.slope(u + dt / 2 * work)
            u = u + dt * work * rates["mask"]
            if self.report is not None:
                print(u)
        return u


def test_a_loop_reads_objects_and_is_never_stale(engine, traces):
    solver = Solver({"decay": 0.5, "mask": np.ones(6)})
    jitted = engine.jit(solver)
    for change in (
        lambda: solver.rates["mask"].__imul__(2),
        lambda: solver.rates.update(decay=0.25),
        lambda: setattr(solver, "scheme", Scheme.EULER),
        lambda: None,
    ):
        assert_same(jitted(X, 0.1), solver(X, 0.1))
        change()
    assert len(traces) == 3
    solver.report = True
    with pytest.raises(JitError, match="it calls print") as raised:
        jitted(X, 0.1)
    assert raised.value.line == Solver.__call__.__code__.co_firstlineno + 9


def test_the_text_does_not_depend_on_the_count():
    def series(n):
        total = 0.0
        for k in range(n):
            total += (-1) ** k / (2 * k + 1)
        return 4 * total

    def smooth(x, n):
        for _ in range(n):
            x = inner(x) / 2 + 1
        return x

    mill = CountingEngine()
    inner, pi, smoothed = mill.jit(lambda x: x), mill.jit(series), mill.jit(smooth)
    for n in (2000, 10**7):
        assert pi(n) == pytest.approx(math.pi, abs=1.1 / n)
        assert_agrees(smoothed(X, n), np.full(6, 2.0))
    assert len(set(mill.texts)) == 2


def test_a_short_loop_is_written_out_so_that_its_trips_fuse(engine):
    def shifted(x):
        for by in range(3):
            x = x + np.roll(x, by)
        return x

    agrees(jitted := engine.jit(shifted), X)
    assert "for" not in jitted.expr(X)


def test_python_runs_what_only_it_can(engine, capsys):
    def factorial(n):
        product = 1
        for k in range(1, n + 1):
            product *= k
        return product

    def needs_the_numbers(x):
        count, weights = 0, np.zeros(3)
        for k in range(3):
            x, count = x + 1, count + k
        for k in range(3):
            weights[k] = k + 1
        return [x] * count, np.polynomial.polynomial.polyfromroots(weights) * x[0]

    def effects(x):
        history = []
        for k in range(4):
            if x[k] > 0:
                x = x / 2
            history.append(x)
            print(k)
        return history

    assert engine.jit(factorial)(30) == math.factorial(30)
    agrees(engine.jit(needs_the_numbers), X)
    agrees(engine.jit(effects), X)
    assert capsys.readouterr().out == "0\n1\n2\n3\n" * 2


@pytest.mark.parametrize("mill", ["engine", "client"])
def test_a_long_loop_with_no_source_runs_in_parts(request, mill):
    scope = {"np": np}
    source = """def heat(u, dt):
        inner, total = u[1:-1], 0.0
        for _ in range(300):
            u[1:-1] += dt * (u[2:] + u[:-2] - 2 * u[1:-1])
            total = total + u.sum().item()
        return total, inner.sum()"""
    exec(source, scope)
    agrees(request.getfixturevalue(mill).jit(scope["heat"]), X, 0.25)


def hashed(x, a):
    state = 1
    for _ in range(len(x)):
        state = (state * 6364136223846793005 + 1) % (2**61 - 1)
        x = x + state % 7
    return x


def powers(x, a):
    for k in range(-5, 6):
        x = x * (a - 1) ** 0.5 + 2**k
    return x


def caught(x, a):
    try:
        for _ in x:
            x += 1 / a
    except ZeroDivisionError:
        x[0] = 0


@pytest.mark.parametrize("function", [hashed, powers, caught])
def test_a_loop_whose_numbers_only_python_has_is_run_by_python(engine, function):
    jitted = engine.jit(function)
    for a in (2.0, 0.0, 0.0, 2.0):
        agrees(jitted, X, a)


def test_a_second_trace_draws_the_same_random_numbers(engine):
    def noisy(a, b):
        a += rng.normal(size=5) + np.random.rand()
        return b.sum()

    totals = []
    for function in (engine.jit(noisy), noisy):
        rng, x = np.random.default_rng(0), X.copy()
        np.random.seed(0)
        totals.append(function(x[1:], x[:-1]))
    assert_agrees(*totals)


def out_of_range(x, n):
    for i in range(n):
        x[i] = 0


def after_a_loop(x, n):
    while x[0] < n:
        x = x + 1
    return x[x.astype(int)]


def divided(x, n):
    for i in range(n):
        x[0] += 1 / (i - 3)


def outside_the_domain(x, n):
    for i in range(len(x)):
        x[i] = math.log(x[i] * n)


def refuses(x, n):
    x[0] = 0
    if x.max() < n:
        raise KeyError(f"nothing reaches {n}")


def asserts(x, n):
    assert x.max() > n


@pytest.mark.parametrize("mill", ["engine", "client"])
@pytest.mark.parametrize(
    ("function", "below", "kind"),
    [
        (out_of_range, 2, IndexError),
        (after_a_loop, 3, IndexError),
        (divided, 2, ZeroDivisionError),
        (outside_the_domain, 2, ValueError),
        (refuses, 3, KeyError),
        (asserts, 1, AssertionError),
    ],
)
def test_a_run_fails_at_the_users_line_and_changes_nothing(request, mill, function, below, kind):
    with pytest.raises(kind):
        function(X.copy(), 9)
    x, line = X.copy(), function.__code__.co_firstlineno + below
    with pytest.raises(kind, match=f"test_jit_flow.py, line {line}: ") as raised:
        request.getfixturevalue(mill).jit(function)(x, 9)
    assert isinstance(raised.value, JitError)
    assert (raised.value.line, raised.value.status) == (line, 422)
    np.testing.assert_array_equal(x, X)


def appends(x):
    history = []
    while x.sum() < 10:
        history.append(x := x + 1)


def changes_a_list(x):
    counts = [0, 0]
    if x[0] > 0:
        first, _ = counts, 0
        first[0] = 1
    return counts


def breaks(x):
    for k in range(5):
        print(k)
        if x[k] < 0:
            break


def mismatched(x):
    while x.sum() < 10:
        x = x + np.ones(5)


@pytest.mark.parametrize(
    ("function", "below", "words"),
    [
        (appends, 3, "cannot compile that loop"),
        (changes_a_list, 2, "changes a list"),
        (breaks, 2, "it calls print"),
        (mismatched, 2, "do not broadcast"),
    ],
)
def test_a_refusal_names_the_statement_that_is_its_cause(engine, function, below, words):
    with pytest.raises(JitError, match=words) as raised:
        engine.jit(function)(X)
    assert raised.value.line == function.__code__.co_firstlineno + below


def test_source_that_has_changed_since_is_not_used(engine, tmp_path):
    source = "def f(x):\n\tfor _ in range(10):  # é\n\t\tx = x * 2\n\treturn x\n"
    for at, edited in enumerate([source, source.replace("* 2", "* 3"), source.replace("*", "+")]):
        (path := tmp_path / f"edited{at}.py").write_text(source, encoding="utf-8")
        spec = importlib.util.spec_from_file_location("edited", path)
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        path.write_text(edited, encoding="utf-8")
        assert_agrees(engine.jit(module.f)(X), X * 1024)
        assert ("for" in engine.jit(module.f).expr(X)) == (edited == source)


@pytest.mark.sweep
def test_python_dash_c_has_source():
    code = (
        "import numpy as np, service.engine as e\ndef f(x):\n  while x < 9: x = x * 2\n  return x"
    )
    code += "\nprint(e.Engine().jit(f)(np.ones(1)))"
    assert subprocess.check_output([sys.executable, "-c", code, "a"], cwd=ROOT) == b"[16.]\n"


def test_a_loop_over_a_named_size_is_a_model(engine):
    def running_maximum(x, y):
        for i in range(1, len(x)):
            y[i] = max(x[i], y[i - 1])
        return y.sum() / i

    vector = TensorType("float64", ("N",))
    model = engine.load(engine.jit(running_maximum), inputs={"x": vector, "y": vector})
    for x in (X, X[:3]):
        y = np.zeros_like(x)
        assert_agrees(model(x, y.copy()), (running_maximum(x, y), y))
