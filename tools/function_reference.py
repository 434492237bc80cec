"""Write the lists of docs/functions.md from the table: `python -m tools.function_reference`."""

import collections
from pathlib import Path

from compiler.frontend.expression.members import METHODS
from compiler.frontend.functions.table import FUNCTIONS

PAGE = Path(__file__).parents[1] / "docs" / "functions.md"
MARKER = "<!-- Everything below is written by `python -m tools.function_reference`. -->\n"

_TITLES = {
    "ufuncs": "Universal functions",
    "elementwise": "Other elementwise functions",
    "special": "Special functions",
    "python_math": "Python's `math`",
    "reductions": "Reductions",
    "ordering": "Scans, sorts and searches",
    "moving": "Moving elements",
    "windows": "Padding and windows",
    "making": "Making arrays",
    "products": "Products",
    "fourier": "Fourier transforms",
    "linear_algebra": "Solvers, determinants and factorisations",
    "by_index": "By index",
    "selecting": "Selections, sets and repeats",
    "python": "Python's functions",
    "introspection": "Shapes and dtypes",
}


def page_text() -> str:
    families = collections.defaultdict(lambda: collections.defaultdict(list))
    for name, function in sorted(FUNCTIONS.items()):
        family = function.define.__module__.rpartition(".")[2]
        for spelling, one in [(name, function), *((x.name, x) for x in function.members.values())]:
            is_plain = spelling.startswith("np.") or family != "ufuncs"
            if not spelling.startswith(".") and not spelling.endswith(".outer"):
                names = families[family if is_plain or one is not function else "special"]
                names[one.parameters].append(f"`{spelling}`")
    if untitled := families.keys() - _TITLES.keys():
        raise SystemExit(f"these families need a title: {sorted(untitled)}")
    sections = [
        f"\n## {title}\n\n| Functions | Arguments |\n| --- | --- |\n"
        + "".join(
            f"| {', '.join(names)} | `{arguments}` |\n"
            for arguments, names in families[family].items()
        )
        for family, title in _TITLES.items()
    ]
    methods = ", ".join(f"`{name}`" for name in sorted(METHODS))
    closing = f"\n## Methods\n\nArrays have {methods}. Universal functions have `outer`.\n"
    return PAGE.read_text().partition(MARKER)[0] + MARKER + "".join(sections) + closing


if __name__ == "__main__":
    PAGE.write_text(page_text())
