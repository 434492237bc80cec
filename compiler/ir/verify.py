"""What must hold of each stage. A failure is a bug in the compiler, caught before LLVM sees it."""

from collections.abc import Sequence

from compiler.dtypes import BOOLEAN, FLOAT32, HALF
from compiler.errors import CompilerError
from compiler.ir.control import Loop
from compiler.ir.kinds import KINDS, Family, Kind, Stage, ops_of
from compiler.ir.primitive import PRIMITIVES
from compiler.ir.rewrite import walk
from compiler.ir.value import Value

# The operands of these ops may differ in shape from their results.
_SHAPED = ops_of(Family.MOVEMENT, Family.ANCHOR, Family.SLICING, Family.CONTROL)
_PRIMITIVE = Kind(Family.ARITHMETIC, Stage.HLO | Stage.LHLO)


def verify(roots: Sequence[Value], stage: Stage) -> None:
    for value in walk(roots):
        if fault := _fault(value, stage):
            raise CompilerError(f"invalid {stage.name}: {value} of {list(value.args)} {fault}")


def _fault(value: Value, stage: Stage) -> str | None:
    op, types = value.op, {arg.dtype for arg in value.args}
    kind = _PRIMITIVE if op in PRIMITIVES else KINDS.get(op)
    if kind is None or stage not in kind.stages:
        return "does not belong in this stage"
    if stage is not Stage.HLO and value.shape:
        return "has a shape"
    if op not in _SHAPED and any(arg.shape != value.shape for arg in value.args):
        return "broadcasts implicitly"
    if kind.family is Family.ARITHMETIC and types != {value.dtype}:
        return "mixes types"
    if kind.family is Family.COMPARISON and (len(types) > 1 or value.dtype is not BOOLEAN):
        return "mixes types"
    if op in ("select", "pad", "cond") and value.args[0].dtype is not BOOLEAN:
        return "has a condition that is not bool"
    if op == "bitcast" and value.args[0].dtype.bits != value.dtype.bits:
        return "changes the width"
    if op == "loop":
        loop = Loop.of(value)
        if [x.dtype for x in loop.initial] != [x.dtype for x in loop.following]:
            return "changes the type of its state"
    if stage is Stage.SCALAR and value.dtype.kind == "complex":
        return "is complex"
    if stage is Stage.SCALAR and HALF & {value.dtype, *types}:
        converts = op == "convert" and FLOAT32 in (value.dtype, *types)
        if not converts and op not in ("load", "variable", "bitcast", "check", "scatter", "fold"):
            return "computes in a half"
    return None
