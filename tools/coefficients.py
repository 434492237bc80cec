"""Write compiler/math/coefficients/: `python -m tools.coefficients [FAMILY ...]`."""

import importlib
import math
import pkgutil
import sys
import textwrap
from pathlib import Path
from types import ModuleType

from mpmath import mp

from compiler.dtypes import FLOAT32, FLOAT64, DType
from tools import families
from tools.fitting import WORKING_BITS, Constant, Fit

FOLDER = Path(__file__).parent.parent / "compiler" / "math" / "coefficients"
_INDENT = "    "


def all_families() -> dict[str, ModuleType]:
    names = [module.name for module in pkgutil.iter_modules(families.__path__)]
    return {name: importlib.import_module(f"{families.__name__}.{name}") for name in names}


def render(family: ModuleType) -> str:
    """The text of a family's generated module."""
    with mp.workprec(WORKING_BITS):
        by_type: dict[DType, dict[str, Constant]] = {
            dtype: family.constants(dtype) for dtype in (FLOAT32, FLOAT64)
        }
    lines = [
        f'"""Generated from {family.__name__} by `python -m tools.coefficients`. Do not edit."""',
        "",
        "from compiler.dtypes import FLOAT32, FLOAT64, DType",
        "",
        "# fmt: off",
    ]
    for name, example in (by_type[FLOAT32] | by_type[FLOAT64]).items():
        lines.append(f"{name}: dict[DType, {_annotation(example)}] = {{")
        for dtype, constants in by_type.items():
            if name in constants:
                lines += _entry(constants[name], _INDENT, f"{dtype.name.upper()}: ")
        lines += ["}", ""]
    return "\n".join(lines)


def _annotation(constant: Constant) -> str:
    if isinstance(constant, Fit):
        return _annotation(constant.coefficients)
    if isinstance(constant, tuple):
        return f"tuple[{_annotation(constant[0])}, ...]"
    return type(constant).__name__


def _entry(constant: Constant, indent: str, key: str = "") -> list[str]:
    note = ""
    if isinstance(constant, Fit):
        note = f"  # error 2^{math.log2(constant.error):.1f}"
        constant = constant.coefficients
    if not isinstance(constant, tuple):
        return [f"{indent}{key}{constant!r},"]
    inner = indent + _INDENT
    if isinstance(constant[0], tuple):
        body = [line for row in constant for line in _entry(row, inner)]
    else:
        numbers = " ".join(f"{number!r}," for number in constant)
        body = textwrap.wrap(numbers, 100, initial_indent=inner, subsequent_indent=inner)
    return [f"{indent}{key}({note}", *body, f"{indent}),"]


def main(names: list[str]) -> None:
    known = all_families()
    if unknown := set(names) - set(known):
        sys.exit(f"no family {', '.join(sorted(unknown))}; the families are {', '.join(known)}")
    for name in names or known:
        (FOLDER / f"{name}.py").write_text(render(known[name]))


if __name__ == "__main__":
    main(sys.argv[1:])
