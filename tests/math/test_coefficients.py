import pytest
from mpmath import mp

from compiler.dtypes import FLOAT32, FLOAT64
from tools.coefficients import FOLDER, all_families, render
from tools.fitting import WORKING_BITS, fit, split

FAMILIES = all_families()


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.sweep] if getattr(family, "SLOW", False) else [])
        for name, family in FAMILIES.items()
    ],
)
def test_generated_module_is_current(name):
    assert (FOLDER / f"{name}.py").read_text() == render(FAMILIES[name])


def test_every_generated_module_has_a_family():
    assert {path.stem for path in FOLDER.glob("*.py")} == {"__init__", *FAMILIES}


def test_fit_finds_a_known_minimax_polynomial():
    # The best cubic for x^4 on [-1, 1] leaves the Chebyshev polynomial T4 / 8.
    with mp.workprec(WORKING_BITS):
        cubic = fit(lambda x: x**4, (-1, 1), 4, FLOAT64, weight=lambda x: 1)
    assert cubic.coefficients == pytest.approx([-1 / 8, 0, 1, 0], abs=2e-3)
    assert cubic.error == pytest.approx(1 / 8, rel=0.02)


def test_split_keeps_the_precision_of_all_its_parts():
    with mp.workprec(WORKING_BITS):
        assert abs(mp.fsum(split(mp.pi, FLOAT32, 3)) - mp.pi) < 2**-71
