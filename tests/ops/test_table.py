"""The op table against the references, which state each op's dtypes and bound independently."""

import pytest

from compiler.frontend.names import all_ops
from tests.reference import REFERENCES, STRUCTURED
from tests.reference.registry import Approximate
from tools import op_reference


@pytest.mark.parametrize("op", all_ops(), ids=lambda op: op.name)
def test_every_op_has_a_reference_for_exactly_its_dtypes(op):
    references = REFERENCES if op.elementwise else STRUCTURED
    assert op.name in references, f"add a reference for {op.name} under tests/reference"
    covered = REFERENCES[op.name] if op.elementwise else STRUCTURED[op.name].dtypes
    assert {dtype.name for dtype in op.dtypes} == set(covered)


@pytest.mark.parametrize(
    "op",
    [op for op in all_ops() if op.elementwise and op.max_ulps is not None],
    ids=lambda op: op.name,
)
def test_the_published_bound_is_the_tested_one(op):
    references = REFERENCES[op.name]
    reference = references.get("float32") or next(iter(references.values()))
    assert op.max_ulps == (reference.ulps if isinstance(reference, Approximate) else 0)


def test_the_op_reference_is_up_to_date():
    page = op_reference.PAGE.read_text()
    assert page == op_reference.page_text(), "run `python -m tools.op_reference`"
