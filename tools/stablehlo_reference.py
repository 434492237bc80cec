"""Write the coverage table of docs/stablehlo.md, from the importer's table and jaxlib's ops."""

from pathlib import Path

from jaxlib import __version__
from jaxlib.mlir.dialects import chlo, stablehlo

import compiler.frontend.stablehlo.ops  # noqa: F401  (fills the table)
from compiler.frontend.stablehlo.ops.table import RULES

PAGE = Path(__file__).parents[1] / "docs" / "stablehlo.md"
HEADING = f"Ops, of those in jaxlib {__version__}"
MARKER = "<!-- Everything below is written by `python -m tools.stablehlo_reference`. -->\n"


def _listed(names: set[str], prefix: str = "") -> str:
    return ", ".join(f"`{name.removeprefix(prefix)}`" for name in sorted(names))


def page_text() -> str:
    rows, others = [], set(RULES)
    for title, dialect in (("StableHLO", stablehlo), ("CHLO", chlo)):
        prefix = f"{title.lower()}."
        defined = {x.OPERATION_NAME for x in vars(dialect).values() if hasattr(x, "OPERATION_NAME")}
        defined -= {"stablehlo.return", "stablehlo.custom_call"}
        taken, refused = defined & others, defined - others
        others -= defined
        rows.append((f"{title}: {len(taken)} of {len(defined)}", _listed(taken, prefix)))
        rows.append((f"{title}, refused", _listed(refused, prefix)))
    targets = {name for name in others if name.startswith("@")}
    rows += [("Custom calls", _listed(targets, "@")), ("Other dialects", _listed(others - targets))]
    table = "".join(f"| {kind} | {names} |\n" for kind, names in rows)
    guide = PAGE.read_text().partition(MARKER)[0]
    return f"{guide}{MARKER}\n| | {HEADING} |\n| --- | --- |\n{table}"


if __name__ == "__main__":
    PAGE.write_text(page_text())
