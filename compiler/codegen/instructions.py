"""The LLVM form of each machine op: signed, unsigned or float."""

import struct

from compiler.codegen.function import Function, llvm_type
from compiler.dtypes import BOOLEAN, DType
from compiler.ir.value import Value

_BITS = {"and": "and", "or": "or", "xor": "xor", "eq": "icmp eq", "ne": "icmp ne"}
_INTEGER = {
    **_BITS,
    "add": "add",
    "sub": "sub",
    "mul": "mul",
    "shl": "shl",
    "popcount": "llvm.ctpop",
}
_OPCODES = {
    "bool": _BITS,
    "signed": _INTEGER
    | {"div": "sdiv", "rem": "srem", "shr": "ashr", "lt": "icmp slt", "le": "icmp sle"}
    | {"max": "llvm.smax", "min": "llvm.smin", "abs": "llvm.abs"},
    "unsigned": _INTEGER
    | {"div": "udiv", "rem": "urem", "shr": "lshr", "lt": "icmp ult", "le": "icmp ule"}
    | {"max": "llvm.umax", "min": "llvm.umin"},
    "float": {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv", "neg": "fneg"}
    | {"eq": "fcmp oeq", "ne": "fcmp une", "lt": "fcmp olt", "le": "fcmp ole"}
    | {"max": "llvm.maximum", "min": "llvm.minimum", "abs": "llvm.fabs", "rint": "llvm.roundeven"}
    | {op: f"llvm.{op}" for op in ("fma", "sqrt", "floor", "ceil", "trunc", "copysign")},
}


def opcode(value: Value) -> str:
    if value.op == "convert":
        return _conversion(value.args[0].dtype, value.dtype)
    return _OPCODES[value.args[0].dtype.kind].get(value.op, value.op) if value.args else value.op


def _conversion(source: DType, result: DType) -> str:
    if source.kind == "float" and result.kind == "float":
        return "fpext" if source.bits < result.bits else "fptrunc"
    if source.kind == "float":
        return "fptosi" if result.kind == "signed" else "fptoui"
    if result.kind == "float":
        return "sitofp" if source.kind == "signed" else "uitofp"
    if source is BOOLEAN or source.bits < result.bits:
        return "sext" if source.kind == "signed" else "zext"
    return "trunc" if source.bits > result.bits else "bitcast"


def constant(dtype: DType, bits: int, width: int = 1) -> str:
    if dtype.kind == "float":
        # LLVM spells every float as the bits of the equal double.
        if dtype.bits == 32:
            bits = struct.unpack(
                "<Q", struct.pack("<d", *struct.unpack("<f", struct.pack("<I", bits)))
            )[0]
        text = f"0x{bits:016X}"
    else:
        text = str(bits)
    return text if width == 1 else f"splat ({llvm_type(dtype)} {text})"


def instruction(function: Function, value: Value, operands: list[str], width: int) -> str:
    """Write `value` for one register of each operand, and give the result's register."""
    code, result = opcode(value), llvm_type(value.dtype, width)
    typed = [
        f"{llvm_type(x.dtype, width)} {name}" for x, name in zip(value.args, operands, strict=True)
    ]
    match value.op:
        case "select":
            return function.assign(f"select {', '.join(typed)}")
        case "convert" | "bitcast":
            if llvm_type(value.args[0].dtype, width) == result:
                return operands[0]
            name = function.assign(f"{code} {typed[0]} to {result}")
            return _frozen(function, result, name) if code in ("fptosi", "fptoui") else name
        case "not":
            ones = constant(value.dtype, 1 if value.dtype is BOOLEAN else -1, width)
            return function.assign(f"xor {typed[0]}, {ones}")
        case "neg" if code != "fneg":
            return function.assign(f"sub {result} zeroinitializer, {operands[0]}")
        case "mulhi":
            return _high_product(function, value.dtype, typed, width)
    if code.startswith("llvm."):
        flags = ["i1 0"] if code == "llvm.abs" else []  # INT_MIN is not poison.
        return function.assign(f"call {result} @{code}({', '.join([*typed, *flags])})")
    name = function.assign(", ".join([f"{code} {typed[0]}", *operands[1:]]))
    may_be_poison = value.op in ("shl", "shr") and value.args[1].op != "const"
    return _frozen(function, result, name) if may_be_poison else name


def _frozen(function: Function, type_name: str, name: str) -> str:
    """Freeze a result that is poison out of range, which would spread even where it is not used."""
    return function.assign(f"freeze {type_name} {name}")


def _high_product(function: Function, dtype: DType, typed: list[str], width: int) -> str:
    scalar = f"i{2 * dtype.bits}"
    wide = scalar if width == 1 else f"<{width} x {scalar}>"
    x, y = (function.assign(f"zext {operand} to {wide}") for operand in typed)
    product = function.assign(f"mul {wide} {x}, {y}")
    shift = dtype.bits if width == 1 else f"splat ({scalar} {dtype.bits})"
    high = function.assign(f"lshr {wide} {product}, {shift}")
    return function.assign(f"trunc {wide} {high} to {llvm_type(dtype, width)}")
