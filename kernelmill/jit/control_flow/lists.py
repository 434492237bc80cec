"""Python's lists that a compiled loop or branch appends to. A tracer then stands for the list."""

import ast
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from compiler.frontend.expression.free_names import parameters, stored_names
from compiler.frontend.expression.growth import changed_lists
from kernelmill.arrays import Number
from kernelmill.jit.control_flow.definitions import Definition
from kernelmill.jit.tracing.tracer import Tracer

# A list that is not shared has these references: its variable, the argument of `getrefcount` and,
# before Python 3.13, the frame's `f_locals`.
_OWN_REFERENCES = 2 + (sys.version_info < (3, 13))


def rebound_lists(definition: Definition, tree: ast.AST) -> set[str]:
    """The function's own variables whose lists a statement may change."""
    own = {*stored_names(definition.body), *parameters(definition.tree.args)}
    return changed_lists(tree) & own - definition.declared


def unshared(names: set[str], variables: Mapping[str, Any]) -> list[str]:
    """The variables whose lists nothing else refers to, so that tracers can take their place."""
    return [
        name
        for name in sorted(names)
        if type(variables.get(name)) is list
        and sys.getrefcount(variables[name]) == _OWN_REFERENCES
        and all(type(x) is Tracer or isinstance(x, Number | np.generic) for x in variables[name])
    ]
