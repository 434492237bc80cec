"""Rewrites of scalar code that change no bit of any result.

So `x / 4` becomes `x * 0.25`, but `x / 3` stays, and for floats so does `x + 0`, which changes -0.
"""

import math

from compiler.dtypes import BOOLEAN, HALF
from compiler.ir.control import Branch
from compiler.ir.machine import bitcast
from compiler.ir.value import Value, const
from compiler.passes.scalar.constants import fold_constants


def simplify(value: Value) -> Value | None:
    args = value.args
    if any(arg.op == "const" for arg in args):
        # Kernels hold no constants of a half type.
        is_foldable = value.dtype not in HALF and all(arg.op == "const" for arg in args)
        if is_foldable and (folded := fold_constants(value)) is not None:
            return folded
        if (shorter := _with_a_constant(value)) is not None:
            return shorter
    match value:
        case Value("neg", (Value("neg", (x,)),)) | Value("not", (Value("not", (x,)),)):
            return x
        case Value("abs", (Value("abs" | "neg", (x,)),)):
            return abs(x)
        case Value("bitcast", (Value("bitcast", (x,)),)):
            return bitcast(x, value.dtype)
        case Value("select", (_, x, y)) if x is y:
            return x
        case Value("result", (Value("cond", (Value("const"), *_)) as group,)):
            branch = Branch.of(group)
            return (branch.rare if branch.condition.attr else branch.usual)[int(value.attr)]
    return None


def _with_a_constant(value: Value) -> Value | None:
    is_float = value.dtype.kind == "float"
    match value:
        case Value("select", (Value("const") as condition, x, y)):
            return x if condition.attr else y
        case Value("check", (x, Value("const", attr=0))):
            return x
        case Value("add" | "mul" | "and" | "or" | "xor", (Value("const") as x, y)) if (
            y.op != "const"
        ):
            return value.with_args((y, x))
        case Value("mul" | "div", (x, Value("const") as y)) if y.number == 1:
            return x
        case Value("div", (x, Value("const") as y)) if is_float and _has_exact_reciprocal(y):
            return x * (1 / float(y.number))
        case _ if is_float:
            return None
        case Value("add" | "sub" | "or" | "xor" | "shl" | "shr", (x, Value("const", attr=0))):
            return x
        case Value("mul" | "and", (_, Value("const", attr=0) as zero)):
            return zero
        case Value("and", (x, Value("const"))) if value.dtype is BOOLEAN:
            return x
        case Value("or", (_, Value("const"))) if value.dtype is BOOLEAN:
            return const(True, BOOLEAN)
    return None


def _has_exact_reciprocal(constant: Value) -> bool:
    magnitude = abs(constant.number)
    smallest = constant.dtype.smallest_normal
    return bool(math.frexp(magnitude)[0] == 0.5 and smallest <= magnitude <= 1 / smallest)
