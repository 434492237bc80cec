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
from compiler.steps import each_launch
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


FLOW = """\
while x.max() > 1:
    if x[0] > 2:
        x = x / x.sum()
    else:
        for i in range(int(x[1])):
            x[i] -= x[i - 1]
x"""


@pytest.mark.parametrize("target", ["sm_90", "host"])
def test_each_stage_shows_loops_and_branches(target):
    stages = pipeline.explain(plan_for(FLOW, target, x=("float32", (2**20,))))
    defined = re.findall(r"(%\d+) [=<]|counting (%\d+)", stages["tf"])
    assert sorted(map("".join, defined)) == sorted(set(re.findall(r"%\d+", stages["tf"])))
    assert re.search(r"= while %.*\n(.*\n)*  %\d+ = if %.*\n(.*\n)*    %\d+ = for %", stages["tf"])
    assert re.search(r"check.* // line 6, column \d+: an index is out of range", stages["tf"])
    for op in ("while", "if", "dynamic_slice", "dynamic_update_slice"):
        assert f'"stablehlo.{op}"' in stages["hlo"]
    assert re.match(r"steps:\n(.*\n)*  while \w+\d:\n(.*\n)*    if \w+\d:\n", stages["lhlo"])
    assert all(re.search(r"serial @(.*\n)*  +for v", stages[x]) for x in ("lhlo", "scalar"))


@pytest.mark.parametrize("head", ["while x.sum() > {}", "for _ in range({} + 3)", "if x[{}] > 0"])
def test_steps_grow_in_proportion_to_their_depth(head):
    def launches(depth):
        levels = [
            f"{' ' * at}{head.format(at)}:\n{' ' * at} x = x[::-1] / x.sum()" for at in range(depth)
        ]
        plan = plan_for("\n".join([*levels, "x"]), x=("float32", (2**20,)))
        return len(each_launch(plan.steps))

    assert launches(8) <= 2.5 * launches(4)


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
