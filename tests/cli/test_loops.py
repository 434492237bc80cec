"""Programs with loops and branches, on the command line."""

import json
from pathlib import Path

from tests.programs.faulty import FAULTY, INDEX


def test_a_fault_names_its_line(cli, either_cli):
    text, line, _ = FAULTY["a write"]
    message = cli.fails(f"run '{text}' x=[1,2,3] k=[1,3] --dtype int64")
    assert f"line {line}, column 5: {INDEX}" in message


def test_a_plan_has_a_line_for_each_step(cli):
    text, line, _ = FAULTY["a read among steps"]
    cli(f"compile '{text}' x=float32:4096 k=int32:4 -o out")
    printed = Path("out/plan.json").read_text()
    plan = json.loads(printed)
    assert plan["launches"] is None and "while" in [step["kind"] for step in plan["steps"]]
    assert max(one.count('"entry"') for one in printed.splitlines()) == 1
    assert line in [fault["line"] for fault in plan["faults"] if INDEX in fault["detail"]]
