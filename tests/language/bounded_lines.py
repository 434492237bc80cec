"""The lines of `lines.txt`, with arguments whose sizes only a run can tell."""

import ast
import re

import numpy as np

from tests.language.oracle import inputs_for, used_by

# How an array is taken from a longer one: by a mask or a slice, on its first or its last axis.
FORMS = {
    "mask": "{name}_all[keep{size}]",
    "rows": "{name}_all[: count{size}[0]]",
    "columns": "{name}_all[..., : count{size}[0]]",
}


def expressions_of(line):
    """The parts of a tuple one by one, so that no part's cut gives another its sizes."""
    *body, last = ast.parse(line).body
    if body or not isinstance(getattr(last, "value", None), ast.Tuple):
        return [line]
    parts = last.value.elts if isinstance(last, ast.Expr) else []
    return [ast.unparse(x) + "," * isinstance(x, ast.Starred) for x in parts] or [line]


def with_bounds(text, form, length=None):
    """A text and its inputs. With a `length`, each array keeps only that many along the axis."""
    axis, lines, inputs = -(form == "columns"), [], {}
    for name, x in used_by(text, inputs_for()).items():
        if not isinstance(x, np.ndarray):
            inputs[name] = x
            continue
        size = x.shape[axis]
        kept = size if length is None else length
        # What is left out is of the same kind, so it changes a result that wrongly uses it.
        places = np.arange(size + 2) % size
        if form == "mask":
            inputs[f"keep{size}"] = (np.arange(size + 2) > 0) & (np.arange(size + 2) <= kept)
            places = np.roll(places, 1)
        else:
            inputs[f"count{size}"] = np.array([kept])
        inputs[f"{name}_all"] = np.take(x, places, axis)
        lines.append(f"{name} = {FORMS[form].format(name=name, size=size)}")
    return "\n".join([*lines, text]) if lines and not re.match(r"def ", text) else None, inputs
