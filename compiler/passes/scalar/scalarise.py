"""`lhlo` to `scalar`: casts, complex numbers and math become machine ops on real values.

One rule, `expand`, is applied until nothing changes, and constants are folded on the way:

    rsqrt(x)              ->    1 / sqrt(x)
    z + w, for complex    ->    real(z) + real(w), and imag(z) + imag(w)
"""

import importlib
import pkgutil

import compiler.math
from compiler.dtypes import BOOLEAN, HALF, UINT8
from compiler.errors import CompilerError
from compiler.ir.control import Branch, cond_each
from compiler.ir.kinds import ANCHORS
from compiler.ir.loops import Nest, Part, Store
from compiler.ir.machine import convert, imag, make_complex, ne, parts_of, real, select
from compiler.ir.primitive import COMPLEX_RULES, PRIMITIVES
from compiler.ir.rewrite import rewrite
from compiler.ir.serial import SerialNest, mapped
from compiler.ir.value import Value, node
from compiler.math.conversion import expand_cast
from compiler.passes.scalar.rescale import rescale
from compiler.passes.scalar.simplify import simplify

# Nothing names the complex rules; importing them registers them.
for _module in pkgutil.walk_packages(compiler.math.__path__, "compiler.math."):
    importlib.import_module(_module.name)


def scalarise(nest: Nest) -> Nest:
    stored = [_as_stored(store.values[0]) for store in nest.stores]
    anchors = [part for anchor in nest.find(*ANCHORS) for part in parts_of(anchor)]
    roots = [*(part for parts in stored for part in parts), *anchors]
    expanded = iter(rewrite(rewrite(roots, rescale), expand))
    stores = tuple(
        Store(store.access, tuple(next(expanded) for _ in parts))
        for store, parts in zip(nest.stores, stored, strict=True)
    )
    return nest._replace(stores=stores, anchors=tuple(expanded))


def scalarise_serial(nest: SerialNest) -> SerialNest:
    expanded = dict(zip(nest.results, rewrite(nest.results, expand), strict=True))
    return nest._replace(statements=mapped(nest.statements, lambda x: parts_of(expanded[x])))


def _as_stored(value: Value) -> tuple[Value, ...]:
    return (convert(value, UINT8),) if value.dtype is BOOLEAN else parts_of(value)


def expand(value: Value) -> Value | None:
    """A rewrite rule that takes one step towards machine ops."""
    match value:
        case Value("cast", (Value("convert", (x,)),)) if x.dtype is value.dtype and x.dtype in HALF:
            return x  # A half that was only moved.
        case Value("cast", (x,)):
            return expand_cast(x, value.dtype)
        case Value("load") if value.dtype is BOOLEAN:
            return ne(node("load", UINT8, value.args, value.attr), 0)
        case Value("complex"):
            return None
        case _ if value.dtype.kind == "complex" or any(x.op == "complex" for x in value.args):
            return _expand_complex(value)
        case Value(op, args) if op in PRIMITIVES:
            return PRIMITIVES[op].body(*args)
    return simplify(value)


def _expand_complex(value: Value) -> Value | None:
    """`expand` for an op on complex values, each of which is already `complex(re, im)`."""
    match value:
        case Value("real" | "imag" as part, (z,)):
            return real(z) if part == "real" else imag(z)
        case Value("select", (condition, x, y)):
            pairs = zip(parts_of(x), parts_of(y), strict=True)
            return make_complex(*(select(condition, *pair) for pair in pairs))
        case Value("check", (x, is_wrong)):
            parts = (node("check", y.dtype, (y, is_wrong), value.attr) for y in parts_of(x))
            return make_complex(*parts)
        case Value("cond"):
            return None  # Its results take it apart.
        case Value("result", (Value("cond") as group,)):
            condition, rare, usual = Branch.of(group)
            return make_complex(
                *cond_each(condition, parts_of(rare[value.attr]), parts_of(usual[value.attr]))
            )
        case Value(op, args) if op in ("load", "variable") or op in ANCHORS:
            operands = tuple(part for arg in args for part in parts_of(arg))
            re, im = (
                node(op, value.dtype.part, operands, Part(value.attr.of, i, 2)) for i in (0, 1)
            )
            return make_complex(re, im) if value.dtype.kind == "complex" else re
        case Value(op, args) if op in COMPLEX_RULES:
            return COMPLEX_RULES[op](*args)
    raise CompilerError(f"{value.op} has no rule for complex operands")
