"""A quick, seeded part of `make accuracy`, and checks of the tool and of what it recorded."""

import numpy as np
import pytest

from service.engine import Engine
from tests.accuracy import report
from tests.accuracy.cases import Case, Worst, all_cases
from tests.accuracy.exhaustive import measure_every_float32
from tests.accuracy.sampled import measure_every_half, measure_samples
from tests.reference.formats import HALVES, stepped


@pytest.fixture(scope="module")
def engine():
    return Engine()


def _cases():
    """tests/ops/test_matrix.py holds every op and dtype to its bound too, on fewer inputs."""
    return [
        pytest.param(x, id=str(x), marks=[pytest.mark.sampled] * (x.dtype in (*HALVES, "float64")))
        for x in all_cases()
    ]


@pytest.mark.parametrize("case", _cases())
def test_within_the_bound(engine, case):
    worst, unary = Worst(), case.reference.arity == 1
    if unary and case.dtype in HALVES:
        measure_every_half(engine, case, worst)
    else:
        needs_mpmath = case.dtype == "float64" and not getattr(case.reference, "long_double", True)
        measure_samples(engine, case, worst, 600 if needs_mpmath else 20_000, False, seed=1)
    if unary and case.dtype == "float32":
        measure_every_float32(engine, case, worst, stride=8191)
    assert not worst.failures, "\n".join(line for _, line in worst.lanes)


class _OneWrongResult:
    def __init__(self, engine, at, steps):
        self.engine, self.at, self.steps = engine, at, steps

    def run(self, op, x, **options):
        got = self.engine.run(op, x, **options)
        lanes = x.view(np.uint32) == self.at
        got[lanes] = stepped(got[lanes], self.steps)
        return got


@pytest.mark.parametrize(
    ("op", "x", "steps"),
    [
        ("Exp", 1.7, 3),
        ("Exp", -95, 3),
        ("Exp", 1e30, -3),
        ("Exp", 1e-30, 3),
        ("Log", -2, -1),
        ("Sin", -1e-20, 3),
        ("Sin", -1e20, -3),
        ("Lgamma", -7.3, 99),
        ("Sqrt", 2, 1),
    ],
)
def test_the_sweep_finds_a_single_wrong_result(engine, op, x, steps):
    stride, pattern = 2047, int(np.float32(x).view(np.uint32))
    at = pattern - pattern % 2**31 % stride
    worst = Worst()
    measure_every_float32(
        _OneWrongResult(engine, at, steps), Case(op, "float32", {}), worst, stride
    )
    assert worst.failures
    assert repr(np.uint32(at).view(np.float32).item()) in worst.lanes[0][1]


def test_the_page_shows_the_recorded_results():
    assert report.PAGE.read_text() == report.page_text(), "run `make accuracy`"


def test_every_recorded_result_is_within_its_bound():
    assert [key for key, row in report.load().items() if row["distance"] > row["bound"]] == []


@pytest.mark.sweep
def test_the_recorded_results_are_of_the_present_code(engine):
    recorded = {key: row["digest"] for key, row in report.load().items()}
    stale = [str(case) for case in all_cases() if recorded.get(str(case)) != case.digest(engine)]
    assert not stale, "run `python -m tests.accuracy --full --write --changed`"
