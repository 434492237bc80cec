"""ONNX's node tests: each gives the right values, or is refused by name."""

import collections
import random
import re

import pytest

from compiler.frontend.onnx.ops import ONNX_OPS
from tests.onnx.node_cases import RECOMPUTED, node_cases, refusal_of
from tools import onnx_coverage


def one_of_each_op(seed):
    names = collections.defaultdict(list)
    for name in sorted(node_cases()):
        names[onnx_coverage.subject_of(name)].append(name)
    choose = random.Random(seed).choice
    return [choose(each) for each in names.values()]


def run(engine, names, device):
    refusals = {}
    for name in names:
        try:
            refusals[name] = refusal = refusal_of(engine, node_cases()[name], device)
            assert refusal is None or re.search("(is|are) not supported", refusal)
        except Exception as error:
            error.add_note(f"in the node test {name}")
            raise
    return refusals


def assert_refused_as_documented(refusals):
    page = onnx_coverage.PAGE.read_text()
    for name in (name for name, refusal in refusals.items() if refusal):
        op = onnx_coverage.subject_of(name)[1]
        assert re.search(rf"\b{op} \| [a-z ]+ \| \d+ \| [1-9]", page), (name, refusals[name])


def test_a_case_of_each_op_on_the_cpu(engine):
    assert_refused_as_documented(run(engine, one_of_each_op(0), "cpu"))


def test_a_sample_in_the_interpreter(engine):
    names = random.Random(1).sample(one_of_each_op(1), 40)
    assert_refused_as_documented(run(engine, names, "gpu"))


def test_the_coverage_page_has_every_mapped_op():
    mapped = re.findall(r"^\| (\w+) \| mapped", onnx_coverage.PAGE.read_text(), re.M)
    assert set(mapped) == {*ONNX_OPS, "Constant"}


@pytest.mark.sweep
@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_every_case(engine, device):
    refusals = run(engine, node_cases(), device)
    assert list(refusals.values()).count(None) - len(RECOMPUTED) >= 1800
    assert onnx_coverage.page(refusals) == onnx_coverage.PAGE.read_text()
