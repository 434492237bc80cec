"""Write the tables of docs/ops.md from the op table: `python -m tools.op_reference`."""

import json
from pathlib import Path

from compiler import dtypes
from compiler.frontend.names import all_ops
from compiler.ops.table import REQUIRED, Attribute, Op

PAGE = Path(__file__).parents[1] / "docs" / "ops.md"
MARKER = "<!-- Everything below is written by `python -m tools.op_reference`. -->\n"

_GROUPS = {"B": dtypes.BOOL, "I": dtypes.INTEGER, "F": dtypes.FLOAT, "C": dtypes.COMPLEX}


def _dtypes(op: Op) -> str:
    whole = {letter: group for letter, group in _GROUPS.items() if group <= op.dtypes}
    others = dtypes.in_order(op.dtypes.difference(*whole.values()))
    return " ".join([*whole, *(dtype.name for dtype in others)])


def _attribute(attr: Attribute) -> str:
    default = "required" if attr.default is REQUIRED else f"default `{json.dumps(attr.default)}`"
    return f"`{attr.name}`: {attr.description}; {default}."


def _row(op: Op) -> str:
    notes = [op.summary.replace("*", r"\*").replace("|", r"\|"), *map(_attribute, op.attrs)]
    cells = [
        f"`{op.name}({', '.join(op.inputs)})`",
        _dtypes(op),
        "steps" if op.max_ulps is None else str(op.max_ulps),
        "<br>".join(notes),
        ", ".join(f"`{alias}`" for alias in op.aliases),
    ]
    return f"| {' | '.join(cells)} |\n"


def page_text() -> str:
    families: dict[str, list[Op]] = {}
    for op in sorted(all_ops(), key=lambda op: (not op.elementwise, op.family, op.name)):
        families.setdefault(op.family, []).append(op)
    sections = [
        f"\n## {family.replace('_', ' ').capitalize()}\n\n"
        "| Op | Dtypes | Error | Result | Other names |\n| --- | --- | --- | --- | --- |\n"
        + "".join(map(_row, ops))
        for family, ops in families.items()
    ]
    return PAGE.read_text().partition(MARKER)[0] + MARKER + "".join(sections)


if __name__ == "__main__":
    PAGE.write_text(page_text())
