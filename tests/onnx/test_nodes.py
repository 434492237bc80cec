"""ONNX's node tests: each gives the right values, or is refused by name."""

import collections
import random
import re

import pytest

from compiler.errors import ProgramError
from compiler.frontend.onnx.ops import ONNX_OPS
from tests.onnx.node_cases import DRAWN, RECOMPUTED, node_cases, refusal_of
from tests.onnx.unsupported import unsupported_in
from tools import onnx_coverage


def one_of_each_op(seed):
    names = collections.defaultdict(list)
    for name in sorted(node_cases()):
        names[onnx_coverage.subject_of(name)].append(name)
    choose = random.Random(seed).choice
    return [choose(each) for each in names.values()]


def run(engine, names, device):
    """A case is refused if and only if it has something that is unsupported, which is named."""
    refusals, failures = {}, {}
    for name in names:
        try:
            refusals[name] = refusal = refusal_of(engine, node_cases()[name], device)
            causes = unsupported_in(name)
            if refusal is None:
                assert not causes
            else:
                assert re.search("(is|are) not supported", refusal)
                assert any(cause in refusal for cause in causes), refusal
        except Exception as error:
            error.add_note(f"in the node test {name}")
            failures[name] = error
    if failures:  # One failure must not hide those of the cases after it.
        raise ExceptionGroup(f"these node tests fail: {', '.join(failures)}", [*failures.values()])
    return refusals


def test_a_case_of_each_op_on_the_cpu(engine):
    run(engine, one_of_each_op(0), "cpu")


def test_a_sample_in_the_interpreter(engine):
    run(engine, random.Random(1).sample(one_of_each_op(1), 40), "gpu")


def test_attention_in_halves_on_tensor_cores(engine):
    run(engine, ["attention_4d_fp16", "attention_4d_causal_fp16"], "gpu")


@pytest.mark.parametrize("name", ["cast_FLOAT_to_DOUBLE", "cast_FLOAT_to_INT4"])
def test_a_refusal_for_the_wrong_cause_fails(name):
    class Refusing:
        def load(self, model):
            raise ProgramError("these ONNX ops are not supported: Cast")

    with pytest.RaisesGroup(AssertionError):
        run(Refusing(), [name], "cpu")


def test_the_coverage_page_has_every_mapped_op():
    mapped = re.findall(r"^\| (\w+) \| mapped", onnx_coverage.PAGE.read_text(), re.M)
    assert set(mapped) == {*ONNX_OPS, "Constant"}


@pytest.mark.sweep
@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_every_case(engine, device):
    refusals = run(engine, node_cases(), device)
    assert list(refusals.values()).count(None) - len(RECOMPUTED) - len(DRAWN) >= 1800
    assert onnx_coverage.page(refusals) == onnx_coverage.PAGE.read_text()
