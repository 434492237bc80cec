"""`lhlo` to `scalar`: casts, complex numbers and math become machine ops on real values."""

import functools
import importlib
import pkgutil
from collections.abc import Sequence

import compiler.math
from compiler.dtypes import BOOLEAN, UINT8, DType
from compiler.errors import CompilerError, LimitError
from compiler.ir.control import Branch, cond_each
from compiler.ir.loops import ANCHORS, Nest, Part, Store
from compiler.ir.machine import convert, imag, make_complex, ne, real, select
from compiler.ir.primitive import COMPLEX_RULES, PRIMITIVES
from compiler.ir.rewrite import rewrite, walk
from compiler.ir.value import Value, node
from compiler.math.conversion import expand_cast
from compiler.passes.rescale import rescale
from compiler.passes.simplify import simplify

# Nothing names the complex rules; importing them registers them.
for _module in pkgutil.walk_packages(compiler.math.__path__, "compiler.math."):
    importlib.import_module(_module.name)


_MOVEMENTS = ("broadcast", "reshape")


def scalarise(nest: Nest) -> Nest:
    stored = [_as_stored(store.values[0]) for store in nest.stores]
    anchors = [part for anchor in nest.find(*ANCHORS) for part in _parts(anchor)]
    roots = [*(part for parts in stored for part in parts), *anchors]
    expanded = iter(rewrite(rewrite(roots, rescale), expand))
    stores = tuple(
        Store(store.access, tuple(next(expanded) for _ in parts))
        for store, parts in zip(nest.stores, stored, strict=True)
    )
    return nest._replace(stores=stores, anchors=tuple(expanded))


def _as_stored(value: Value) -> tuple[Value, ...]:
    return (convert(value, UINT8),) if value.dtype is BOOLEAN else _parts(value)


def _parts(value: Value) -> tuple[Value, ...]:
    return (real(value), imag(value)) if value.dtype.kind == "complex" else (value,)


def expand(value: Value) -> Value | None:
    match value:
        case Value("cast", (x,)):
            return expand_cast(x, value.dtype)
        case Value("load") if value.dtype is BOOLEAN:
            return ne(node("load", UINT8, (), value.attr), 0)
        case Value("complex"):
            return None
        case _ if value.dtype.kind == "complex" or any(x.op == "complex" for x in value.args):
            return _expand_complex(value)
        case Value(op, args) if op in PRIMITIVES:
            return PRIMITIVES[op].body(*args)
    return simplify(value)


def _expand_complex(value: Value) -> Value | None:
    """Operands are already `complex(re, im)`, and so is what this makes of a complex result."""
    match value:
        case Value("real" | "imag" as part, (z,)):
            return real(z) if part == "real" else imag(z)
        case Value("select", (condition, x, y)):
            pairs = zip(_parts(x), _parts(y), strict=True)
            return make_complex(*(select(condition, *pair) for pair in pairs))
        case Value("cond"):
            return None  # Its results take it apart.
        case Value("result", (Value("cond") as group,)):
            condition, rare, usual = Branch.of(group)
            return make_complex(
                *cond_each(condition, _parts(rare[value.attr]), _parts(usual[value.attr]))
            )
        case Value(op, args) if op == "load" or op in ANCHORS:
            operands = tuple(part for arg in args for part in _parts(arg))
            re, im = (
                node(op, value.dtype.part, operands, Part(value.attr.of, i, 2)) for i in (0, 1)
            )
            return make_complex(re, im) if value.dtype.kind == "complex" else re
        case Value(op, args) if op in COMPLEX_RULES:
            return COMPLEX_RULES[op](*args)
    raise CompilerError(f"{value.op} has no rule for complex operands")


@functools.cache
def _expansion(op: str, dtype: DType, operands: tuple[DType, ...]) -> tuple[int, int]:
    """How many instructions one op expands to, and about how many of them run at most."""
    args = tuple(node("load", x, (), Part(index)) for index, x in enumerate(operands))
    order = walk(rewrite([node(op, dtype, args)], expand))
    size = sum(1 for value in order if value.args and value.op not in ("complex", "result"))
    return size, size * max((value.attr for value in order if value.op == "loop"), default=1)


def _costs(values: Sequence[Value]) -> list[tuple[int, int]]:
    return [
        _expansion(value.op, value.dtype, tuple(arg.dtype for arg in value.args))
        if value.op in PRIMITIVES or value.op == "cast" or _is_complex_arithmetic(value)
        else (1, 1)
        for value in values
        if value.op != "const"
    ]


def _is_complex_arithmetic(value: Value) -> bool:
    return value.op in COMPLEX_RULES and value.args[0].dtype.kind == "complex"


def work_per_element(nest: Nest) -> int:
    """An upper estimate of the instructions that one trip of an `lhlo` nest runs."""
    return sum(run for _, run in _costs(walk(nest.results))) + len(nest.stores)


def work_per_term(outputs: Sequence[Value], terms: int) -> int:
    """The same before fusion, for any nest over this many terms: all that could join it counts."""
    alike = [value for value in walk(outputs) if value.size == terms]
    joining = walk(alike, children=lambda x: () if x.op in ANCHORS else x.args)
    return 1 + sum(run for _, run in _costs([x for x in joining if x.op not in _MOVEMENTS]))


def check_size(nests: Sequence[Nest], most: int) -> None:
    """Refuse `lhlo` that would expand past the limit, without expanding it."""
    size = sum(size for nest in nests for size, _ in _costs(walk(nest.results)))
    if size > most:
        raise LimitError(
            f"the program expands to {size} scalar instructions, over the limit of {most}: "
            "send it in parts"
        )
