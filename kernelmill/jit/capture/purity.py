"""What a function's bytecode shows of the things that its result may depend on."""

import dis
import functools
import itertools
import sys
import types
from collections.abc import Iterator
from typing import NamedTuple

# What these give depends on their arguments alone, unless one of the names below is used.
_PURE_MODULES = frozenset(
    "numpy scipy math cmath operator _operator functools _functools itertools collections typing "
    "builtins dataclasses copy ml_dtypes kernelmill abc enum".split()
)
IMPURE_NAMES = frozenset(
    "random rvs load loadtxt genfromtxt fromfile memmap loadmat io open input globals vars eval "
    "exec getattr __import__ datetime64".split()
)


class Usage(NamedTuple):
    """What some code does, together with the functions that are defined in it."""

    globals_read: frozenset[str]
    # Every global and attribute that it names.
    names: frozenset[str]
    assigns_outside: bool
    # Whether it keeps away from files, random numbers and all else that no guard could check.
    is_pure: bool


def _codes(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        yield from _codes(constant) if isinstance(constant, types.CodeType) else ()


@functools.lru_cache(maxsize=1024)
def usage_of(code: types.CodeType) -> Usage:
    steps = [step for inner in _codes(code) for step in dis.get_instructions(inner)]
    names = frozenset(name for inner in _codes(code) for name in inner.co_names)
    loaded = [x.argval for x in steps if x.opname in ("LOAD_GLOBAL", "LOAD_NAME")]
    # A test runner's assertions read globals that no source could name, and only to report.
    read = frozenset(filter(str.isidentifier, loaded))
    assigns = any(
        x.opname == "STORE_GLOBAL" or (x.opname == "STORE_DEREF" and x.argval in code.co_freevars)
        for x in steps
    )
    imports = [x.argval for x in steps if x.opname == "IMPORT_NAME"]
    is_pure = names.isdisjoint(IMPURE_NAMES) and all(map(is_pure_module, imports))
    return Usage(read, names, assigns, is_pure)


@functools.lru_cache(maxsize=1024)
def compares_identities(code: types.CodeType) -> bool:
    """Whether the code may ask if two arrays are one object, which `x is None` does not."""
    return not usage_of(code).names.isdisjoint(("id", "is_", "is_not")) or any(
        step.opname == "IS_OP" and before.opname != "LOAD_CONST"
        for inner in _codes(code)
        for before, step in itertools.pairwise(dis.get_instructions(inner))
    )


def is_pure_module(module: str) -> bool:
    parts = module.split(".")
    return parts[0] in _PURE_MODULES and IMPURE_NAMES.isdisjoint(parts)


def is_foreign(module: str) -> bool:
    """Whether it is a standard or a known library, and so is not looked into."""
    first = module.partition(".")[0]
    return first in _PURE_MODULES or (first in sys.stdlib_module_names and first != "__main__")
