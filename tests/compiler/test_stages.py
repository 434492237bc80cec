"""Golden files pin our own stages. After a deliberate change, run with UPDATE_GOLDEN=1."""

import os
import re
from pathlib import Path

import pytest

from compiler import pipeline
from compiler.dtypes import COMPLEX64, FLOAT16, FLOAT32, INT32
from compiler.errors import CompilerError
from compiler.ir.kinds import Stage
from compiler.ir.value import node
from compiler.ir.verify import verify
from tests.compiler.plans import plan_for

GOLDEN = Path(__file__).parent / "golden"
PROGRAMS = {
    "maximum": ("maximum(x, y)", {"x": ("uint32", (1024, 512)), "y": ("uint32", (512,))}),
    "centre": ("(x - mean(x, axis=1, keepdims=True)) * s", {"x": ("float16", (8, 64)), "s": 0.5}),
    "dense": (
        "relu(x @ w + b)",
        {"x": ("float32", (8, 16)), "w": ("float32", (16, 20)), "b": ("float32", (20,))},
    ),
    "complex": ("conj(z) + z", {"z": ("complex64", (5,))}),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_stages_match_their_golden_file(name):
    expr, inputs = PROGRAMS[name]
    stages = pipeline.explain(plan_for(expr, **inputs))
    assert list(stages) == ["tf", "hlo", "lhlo", "scalar", "llvm", "ptx"]
    # Comments name the schedule, which tuning may change. Names end in a digest of the source.
    lines = [
        line
        for stage in ("tf", "hlo", "lhlo", "scalar")
        for line in [f"=== {stage}", *stages[stage].splitlines()]
        if not line.startswith("//")
    ]
    text, path = re.sub(r"_[0-9a-f]{12}\(", "(", "\n".join([*lines, ""])), GOLDEN / f"{name}.txt"
    if os.environ.get("UPDATE_GOLDEN"):
        path.write_text(text)
    assert text == path.read_text()


def leaf(dtype, shape=(), op="load"):
    return node(op, dtype, (), None, shape)


@pytest.mark.parametrize(
    ("value", "stage", "words"),
    [
        (node("add", FLOAT32, (leaf(FLOAT32), leaf(INT32))), "scalar", "mixes types"),
        (node("exp", FLOAT32, (leaf(FLOAT32),)), "scalar", "does not belong"),
        (leaf(FLOAT16) + leaf(FLOAT16), "scalar", "computes in a half"),
        (leaf(COMPLEX64), "scalar", "is complex"),
        (leaf(FLOAT32, (2,)), "lhlo", "has a shape"),
        (node("neg", FLOAT32, (leaf(FLOAT32, op="input"),), None, (2,)), "hlo", "implicitly"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_the_verifier_refuses(value, stage, words):
    with pytest.raises(CompilerError, match=words):
        verify([value], Stage[stage.upper()])
