"""The `tf`, `lhlo` and `scalar` stages as text. Equal programs print alike in every process."""

import textwrap
from collections.abc import Callable, Sequence

from compiler.dtypes import DType
from compiler.ir.loops import Nest, Part
from compiler.ir.rewrite import walk
from compiler.ir.value import Value, node
from compiler.request import Shape


def tensor_type(dtype: DType, shape: Shape) -> str:
    return f"tensor<{''.join(f'{size}x' for size in shape)}{dtype.mlir}>"


def print_tf(outputs: Sequence[Value], input_names: Sequence[str]) -> str:
    lines, names = [], {}
    order = walk(outputs)
    groups = {value.args[0] for value in order if value.op == "result"}
    for number, value in enumerate(order):
        names[value] = f"%{number}"
        operands = ", ".join(names[arg] for arg in value.args)
        match value.op:
            case "input":
                text = f"input {input_names[value.attr]!r}"
            case "literal":
                parts = [part.number for part in value.attr.args or [value.attr]]
                text = f"literal {complex(*parts) if len(parts) == 2 else parts[0]}"
            case "count":
                text = f"size {value.attr}"
            case "table":
                text = f"literal {[node('const', value.dtype, (), x).number for x in value.attr]}"
            case "carry":
                text = f"carry({operands})"
            case "result":
                text = f"{operands}[{value.attr}]"
            case "for":
                body = print_tf(value.attr.following, [names[arg] for arg in value.args])
                body = textwrap.indent(body, "  ")
                text = f"repeat {value.attr.trips} times ({operands}) {{\n{body}}}"
            case op:
                attrs = ", ".join(f"{name} = {attr}" for name, attr in value.attr)
                text = f"tf.{op}({operands})" + (f" {{{attrs}}}" if attrs else "")
        typed = "" if value in groups else f" : {tensor_type(value.dtype, value.shape)}"
        lines.append(f"{names[value]} = {text}{typed}")
    return "\n".join([*lines, f"return {', '.join(names[output] for output in outputs)}", ""])


def print_nest(nest: Nest, name: str, mnemonic: Callable[[Value], str] = lambda x: x.op) -> str:
    buffers = ", ".join(f"buffer{slot}: {dtype}" for slot, dtype in enumerate(nest.buffers))
    loops = ", ".join(f"{'reduce ' * flag}i{loop}" for loop, flag in enumerate(nest.reduced))
    lines, names = [f"{nest.kind} @{name}({buffers})", f"  for {loops}:"], {}
    for value in walk(nest.results):
        if value.op == "const":
            names[value] = _constant(value)
            continue
        names[value] = f"%{len(lines) - 2}"
        words = [mnemonic(value), _attribute(value), ", ".join(names[arg] for arg in value.args)]
        lines.append(f"    {names[value]} = {' '.join(filter(None, words))} : {value.dtype}")
    for access, values in nest.stores:
        lines.append(f"    {access} = {', '.join(names[value] for value in values)}")
    return "\n".join([*lines, ""])


def _constant(value: Value) -> str:
    number = value.number
    return f"{value.dtype}({number if number == number else f'nan {value.attr:#x}'})"


def _attribute(value: Value) -> str:
    match value.attr:
        case Part(of, part):
            return ("" if of is None else str(of)) + ".imag" * part
        case (label, index) if value.op == "carried":
            # Only a counted loop's label is the same in every process.
            return f"{label}." * isinstance(label, str) + ("trip" if index < 0 else str(index))
        case loop if value.op == "coordinate":
            return f"i{loop}"
        case name if value.op == "count":
            return str(name)
        case table if value.op == "lookup":
            return f"[{', '.join(map(hex, table))}]"
    return "" if value.attr is None else f"#{value.attr}"
