"""Sizes that data decides: as results, and as inputs to more work."""

import re
from pathlib import Path

import numpy as np
import pytest

from compiler.errors import LimitError, ProgramError
from compiler.planning import planner
from compiler.request import Operand, Program, Request
from service.engine import Engine
from service.engine.answers import describe_compiled
from tests.both_devices import as_tuple, request_for
from tests.language.bounded_lines import FORMS, expressions_of, with_bounds
from tests.language.oracle import assert_agrees, by_jit, by_numpy, narrowest_epsilon, used_by
from tests.language.test_lines import LINES, flat, sample

pytestmark = pytest.mark.sampled

INPUTS = {
    "x": np.array([3.0, -1, 4, -1, 5, -9, 2]),
    "i": np.array([2, 0, 3, 3, 1]),
    "A": np.arange(20.0).reshape(4, 5) - 6,
}
RESULTS = [
    "x[x > 0], x.sum(), x[x > 9]",
    "A[A[:, 0] > 0], A[:, A[0] < -3], A[: i[0], : i[2]], np.nonzero(A > 7)[1]",
]


def test_an_empty_value_fits_only_a_mask_that_picks_nothing(cpu_engine):
    inputs = {"x": np.arange(5.0), "v": np.ones(0)}
    assert_agrees(cpu_engine.evaluate("x[x > 9] += v\nx", inputs), inputs["x"])
    with pytest.raises(ProgramError, match="does not fit"):
        cpu_engine.evaluate("x[x > 2] = v\nx", inputs)


def test_the_places_of_complex_numbers_are_wider_than_their_parts(cpu_engine):
    z = np.where(np.arange(100) % 3, 1j, 0).astype(np.complex64)
    assert_agrees(cpu_engine.evaluate("np.argwhere(z)", {"z": z}), np.argwhere(z))


@pytest.mark.parametrize("device", ["cpu", "gpu"])
@pytest.mark.parametrize("text", RESULTS)
def test_a_result_has_its_true_shape_whether_or_not_it_is_kept(gpu_engine, device, text):
    inputs = used_by(text, INPUTS)
    expected = by_numpy(text, inputs)
    assert_agrees(gpu_engine.evaluate(text, inputs, device), expected)
    kept = as_tuple(gpu_engine.evaluate(text, inputs, device, keep=True))
    assert_agrees(tuple(x.numpy() for x in kept), expected)


def test_a_result_holds_no_memory_of_its_bound(engine):
    found = engine.evaluate("x[x < 3]", {"x": np.arange(2.0**16)})
    assert found.tolist() == [0, 1, 2] and found.base is None


def test_a_compile_answer_gives_null_and_the_bound(engine):
    compiled = engine.compile(request_for(Program.of(expr="A[A[:, 0] > 0]"), {"A": INPUTS["A"]}))
    expected = {"dtype": "float64", "shape": (None, 5), "bound": (4, 5)}
    assert describe_compiled(compiled)["outputs"] == [expected]


def test_an_assertion_fails_even_if_the_result_is_empty(engine):
    with pytest.raises(ProgramError, match=r"line 1.*assertion fails"):
        engine.evaluate("assert x.sum() > 99\nx[x > 99]", {"x": INPUTS["x"]})


def test_export_refuses_such_a_result_by_name(engine):
    with pytest.raises(ProgramError, match="output 0 has a size that data decides"):
        engine.export("x[x > 0]", {"x": INPUTS["x"]})


def test_over_http(client, http):
    x = INPUTS["x"]
    assert_agrees(client.evaluate("x[x > 0]", {"x": x}), x[x > 0])
    kept = client.evaluate("x[x < 0]", {"x": x}, keep=True)
    assert kept.shape == (3,) and kept.numpy().tolist() == [-1, -1, -9]
    body = {"expr": "x[x > 3]", "dtype": "float32", "inputs": [{"name": "x", "data": x.tolist()}]}
    expected = {"dtype": "float32", "shape": [2], "data": [4, 5]}
    assert http.post("/v1/execute", json=body).json()["outputs"] == [expected]


def assert_as_numpy(engine, text, inputs, device="cpu"):
    """The same answer, or an error from both."""
    try:
        expected = by_numpy(text, inputs)
    except (ValueError, IndexError, ZeroDivisionError):
        with pytest.raises(ProgramError):
            engine.evaluate(text, inputs, device)
    else:
        got = engine.evaluate(text, inputs, device)
        assert_agrees(flat(got), flat(expected), narrowest_epsilon(inputs))


PROGRAMS = re.sub(r"(?m)^#.*\n|^\n", "", Path(__file__).with_name("data_sizes.txt").read_text())
PROGRAMS = [x.replace("\\n", "\n") for x in PROGRAMS.splitlines()]


@pytest.mark.parametrize("text", sample(PROGRAMS, 3))
def test_on_the_cpu(engine, text):
    assert_as_numpy(engine, text, used_by(text, INPUTS))


@pytest.mark.parametrize("text", sample(PROGRAMS, 20))
def test_on_a_gpu(gpu_engine, text):
    assert_as_numpy(gpu_engine, text, used_by(text, INPUTS), "gpu")


def test_under_jit(engine):
    text = "np.bincount(i), np.zeros(int(x.max())), np.repeat(i, i), np.arange(x.min(), 0, 0.7)"
    inputs = {"x": INPUTS["x"], "i": INPUTS["i"] * 999}
    assert_agrees(by_jit(engine, text, inputs), by_numpy(text, inputs))


@pytest.mark.parametrize("text", ["x[: i[0]] = i\nx", "for j in range(5): x[j : j + 5] = i\nx"])
def test_a_value_that_is_too_long_for_a_moving_slice_is_an_error(engine, text):
    with pytest.raises(ProgramError, match="different lengths"):
        engine.evaluate(text, used_by(text, INPUTS))


IN_A_LOOP = """
y.mean() + y.std() + y.var(ddof=1) + np.median(y) + np.percentile(y, 30) + np.linalg.norm(y)
np.sort(y)[0] + np.cumsum(y)[-1] + np.diff(y).sum() + np.flip(y)[0] + np.roll(y, 1)[0]
np.dot(y, y) + np.inner(y, y) + np.outer(y, y).sum() + np.polyval(y, 0.5) + np.polyval(x, y).sum()
np.concatenate([y, x]).sum() + y.max() + y.argmin() + np.clip(y, 0, 3).sum() + np.delete(y, 0)[0]
np.linspace(0, 1, len(y)).sum() + np.interp(3.5, np.sort(y), y) + np.searchsorted(np.sort(y), 3.5)
np.histogram(y, 3)[0][0] + np.unique(y, return_counts=True)[1][0] + np.isin(x, y).sum()
""".strip().splitlines()
LOOPS = [
    f"t = x[0]\nfor j in range(400):\n y = {part}\n t = t + {term}\nt"
    for term in IN_A_LOOP
    for part in ("x[x > j % 3]", "x[: j % 5 + 2]")
]


@pytest.mark.parametrize("text", sample(LOOPS, 7))
def test_a_bound_serves_common_functions_in_a_loop(engine, text):
    assert_as_numpy(engine, text, used_by(text, INPUTS))


# NumPy's answers to these depend on whether there are any elements, in their dtype or by raising.
NOT_FOR_EMPTY = (
    r"softmax|logsumexp|average|norm\(|bincount|\bacc\b|nanpercentile|histogram|fft|flat\[|> 0\]"
    r"|reshape\(\*?T\.shape.*-1"
)
# In a loop a slice of length 1 does not broadcast. These others need two edges, or two points.
NOT_FOR_ONE = r"\bzip\(|histogram|hfft"
# Strides in bytes hold only for the array that they were written for.
FOR_ONE_LAYOUT = "as_strided"
EXPRESSIONS = [x for line in LINES for x in expressions_of(line) if FOR_ONE_LAYOUT not in x]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("expression", sample(EXPRESSIONS, 150))
def test_every_function_takes_such_arguments(engine, expression, form):
    for length, left_out in [(None, "^$"), (1, NOT_FOR_ONE), (0, NOT_FOR_EMPTY)]:
        text, inputs = with_bounds(expression, form, length)
        if text and not re.search(left_out, expression):
            assert_as_numpy(engine, text, inputs)


@pytest.mark.parametrize("length", [17, 2**20 + 1, 2**20 + 2**15])
def test_each_range_of_a_long_mask_is_appended_in_its_place(engine, length):
    x = np.random.default_rng(length).integers(0, 100, length).astype(np.int16)
    x[length // 4 : length // 2] = 0
    assert_as_numpy(engine, "x[x > 30], np.flatnonzero(x > 98)", {"x": x})


@pytest.mark.parametrize("place", [0, 2047, 2048, 39_000, 40_000])
def test_the_first_extreme_of_a_long_row_wins(engine, place):
    x = np.zeros((2, 40_001), np.float32)
    x[:, place:] = [[1], [np.nan]]
    assert_as_numpy(engine, "x.argmax(1), (-x).argmin(1), x.argmax()", {"x": x})


@pytest.mark.parametrize("text", ["np.bincount(i, minlength=9)", "np.histogram(i, 9, (0, 9))[0]"])
def test_counting_takes_no_scratch_for_each_element(engine, text):
    request = Request(Program.of(expr=text), (Operand("i", "int64", (10**8,)),))
    assert sum(engine.plan(request, "host").scratch_bytes) < 2**20


def test_updates_that_take_several_launches_are_each_applied_once(engine):
    i = np.arange(2**23 + 77, dtype=np.int32) % 7
    assert_as_numpy(engine, "np.bincount(i // 2, i * 0.5, minlength=4)", {"i": i})


CUT = "y = A @ A.T\nn = (y[0] > s).sum()\nnp.tile(y, (n, 1))"


def test_other_values_of_a_cut_plan_and_compile_nothing(monkeypatch):
    engine, traces = Engine(), []
    assert_as_numpy(engine, CUT, {"A": INPUTS["A"], "s": -150.0})
    monkeypatch.setattr(planner, "build_graph", lambda *given: traces.append(given))
    monkeypatch.setattr(engine.compiler, "call", lambda *given: traces.append(given))
    for s in (-150.0, -999.0, -150.0):
        assert_as_numpy(engine, CUT, {"A": INPUTS["A"], "s": s})
    assert not traces


def test_a_later_part_is_handed_the_product(engine):
    request = request_for(Program.of(expr=CUT), {"A": INPUTS["A"], "s": np.array(0.0)})
    plan = engine.plan(request._replace(readings=((3,),)), "host")
    assert plan.inputs[-1].shape == (4, 4) and plan.entries[0].startswith("map")
    assert len(plan.launches) == 1


def test_the_last_calls_numbers_do_not_fail_the_next(engine):
    text = "np.eye(i[0]).reshape(i[1], -1), np.ones(int(np.eye(i[0]).sum()))"
    for numbers in ([4, 8], [3, 9], [0, 1], [3, 2], [6, 4], [-1, 1], [4, 8]):
        assert_as_numpy(engine, text, {"i": np.array(numbers)})


def test_limits_hold_after_a_cut():
    with pytest.raises(LimitError, match="the limit is"):
        Engine(max_output_bytes=2**20).evaluate("np.zeros(i.max() ** 12)", {"i": INPUTS["i"]})
    text = "for j in range(300):\n x = x + np.eye(int(x.max()) % 3 + 2).sum()\nx"
    with pytest.raises(LimitError, match="at most 16 times"):
        Engine().evaluate(text, {"x": INPUTS["x"]})


def test_a_program_that_is_cut_is_explained_but_not_compiled(engine):
    text, inputs = "y = i + 1\nnp.zeros(y.max())", {"i": INPUTS["i"]}
    request = request_for(Program.of(expr=text), inputs)
    assert "Only the first part" in engine.explain(request)["tf"]
    for refuse in (lambda: engine.compile(request), lambda: engine.export(text, inputs)):
        with pytest.raises(ProgramError, match=r"line 2.*zeros's shape depends on an array's"):
            refuse()


def test_a_cut_over_http(client):
    text, inputs = "np.bincount(i) * s, np.repeat(i, i)", {"i": INPUTS["i"], "s": 0.1}
    expected = by_numpy(text, inputs)
    assert_agrees(client.evaluate(text, inputs), expected)
    assert_agrees([x.numpy() for x in client.evaluate(text, inputs, keep=True)], expected)
    first, second = client.evaluate(text, inputs | {"i": client.put(INPUTS["i"])}, keep=[1])
    assert_agrees([first, second.numpy()], expected)
    with pytest.raises(Exception, match="keep names output 2"):
        client.evaluate(text, inputs, keep=[2])
