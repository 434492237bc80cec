"""What must hold of each stage. A failure is a fault of ours, caught before it reaches LLVM."""

from collections.abc import Sequence
from typing import Literal

from compiler.dtypes import BOOLEAN, FLOAT32, HALF
from compiler.errors import CompilerError
from compiler.ir.control import Loop
from compiler.ir.loops import ANCHORS
from compiler.ir.primitive import PRIMITIVES
from compiler.ir.rewrite import walk
from compiler.ir.value import Value

Stage = Literal["hlo", "lhlo", "scalar"]

_COMPARISONS = {"eq", "ne", "lt", "le"}
_SAME_TYPE = {
    *("add", "sub", "mul", "div", "rem", "neg", "max", "min", "and", "or", "xor", "not"),
    *("sqrt", "floor", "ceil", "trunc", "rint", "copysign", "popcount"),
    *("fma", "shl", "shr", "mulhi"),
}
_EVERYWHERE = {"const", "count", "select", "abs", "convert", "bitcast", *_COMPARISONS, *_SAME_TYPE}
_UNEXPANDED = {"cast", "complex", "real", "imag"}
_SHAPED = {"input", "broadcast", "reshape", "reduce", "dot", "max_pool", "max_pool_grad"}
_OPS = {
    "hlo": _EVERYWHERE | _UNEXPANDED | _SHAPED,
    "lhlo": _EVERYWHERE | _UNEXPANDED | {"load", *ANCHORS},
    "scalar": _EVERYWHERE | {"load", "lookup", "cond", "loop", "carried", "result", *ANCHORS},
}


def verify(roots: Sequence[Value], stage: Stage) -> None:
    for value in walk(roots):
        if fault := _fault(value, stage):
            raise CompilerError(f"invalid {stage}: {value} of {list(value.args)} {fault}")


def _fault(value: Value, stage: Stage) -> str | None:
    op, types = value.op, {arg.dtype for arg in value.args}
    if op not in _OPS[stage] and (stage == "scalar" or op not in PRIMITIVES):
        return "does not belong in this stage"
    if stage != "hlo" and value.shape:
        return "has a shape"
    if op not in _SHAPED and any(arg.shape != value.shape for arg in value.args):
        return "broadcasts implicitly"
    if (op in _SAME_TYPE or op in PRIMITIVES) and types != {value.dtype}:
        return "mixes types"
    if op in _COMPARISONS and (len(types) > 1 or value.dtype is not BOOLEAN):
        return "mixes types"
    if op in ("select", "cond") and value.args[0].dtype is not BOOLEAN:
        return "has a condition that is not bool"
    if op == "bitcast" and value.args[0].dtype.bits != value.dtype.bits:
        return "changes the width"
    if op == "loop":
        loop = Loop.of(value)
        if [x.dtype for x in loop.initial] != [x.dtype for x in loop.following]:
            return "changes the type of its state"
    if stage == "scalar" and value.dtype.kind == "complex":
        return "is complex"
    if stage == "scalar" and HALF & {value.dtype, *types}:
        converts = op == "convert" and FLOAT32 in (value.dtype, *types)
        if not converts and op not in ("load", "bitcast"):
            return "computes in a half"
    return None
