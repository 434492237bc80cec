"""The `hlo` stage as a StableHLO module, with CHLO for the special functions."""

import itertools
import textwrap
from collections.abc import Iterator, Sequence

from compiler.dtypes import BOOLEAN, FLOAT64, INT64, UINT64
from compiler.ir.control import Branch
from compiler.ir.hlo import tensor
from compiler.ir.hlo.flow import LOOPS, TRIP, parameter
from compiler.ir.machine import bitcast, convert, imag, make_complex, ne, real, select
from compiler.ir.primitive import PRIMITIVES
from compiler.ir.printing.stablehlo_movement import restated_gather, restated_slice, restated_view
from compiler.ir.printing.stablehlo_ordering import combining, ordering_operation
from compiler.ir.printing.stages import tensor_type
from compiler.ir.rewrite import rewrite, walk
from compiler.ir.value import Value, combine, const, node

_RENAMED = {
    "sub": "subtract",
    "mul": "multiply",
    "div": "divide",
    "rem": "remainder",
    "neg": "negate",
    "max": "maximum",
    "min": "minimum",
    "rint": "round_nearest_even",
    "popcount": "popcnt",
    "shl": "shift_left",
    "cast": "convert",
    "bitcast": "bitcast_convert",
}
_COMPARISONS = {"eq": "EQ", "ne": "NE", "lt": "LT", "le": "LE"}


def print_stablehlo(outputs: Sequence[Value], inputs: Sequence[Value]) -> str:
    names = {value: f"%arg{position}" for position, value in enumerate(inputs)}
    parameters = ", ".join(f"{names[value]}: {_types([value])}" for value in inputs)
    lines, results = _block(outputs, names, itertools.count())
    body = textwrap.indent("\n".join([*lines, f"return {results} : {_types(outputs)}"]), "    ")
    signature = f"func.func public @main({parameters}) -> ({_types(outputs)})"
    return f"module @kernelmill {{\n  {signature} {{\n{body}\n  }}\n}}\n"


def _block(
    outputs: Sequence[Value], names: dict[Value, str], numbers: Iterator[int]
) -> tuple[list[str], str]:
    """The lines that compute the outputs from the named values, and the outputs' names."""
    # Slices come first, while their fixed starts and lengths are still sizes and not constants.
    outputs = rewrite(rewrite(outputs, restated_slice), _in_stablehlo_terms)
    lines = []
    for value in walk(outputs, names):
        operands = [names[arg] for arg in value.args]
        if value.op == "result":
            names[value] = f"{operands[0]}#{value.attr + (value.args[0].op in LOOPS)}"
            continue
        names[value] = name = f"%{next(numbers)}"
        if value.op in LOOPS:
            lines += _while(value, name, operands, numbers)
        elif value.op == "if":
            lines.append(_if(value, name, operands, numbers))
        else:
            op, extras = _operation(value)
            signature = f"({_types(value.args)}) -> {_types([value])}"
            lines.append(f'{name} = "{op}"({", ".join(operands)}){extras} : {signature}')
    return lines, ", ".join(names[output] for output in outputs)


def _while(loop: Value, name: str, operands: list[str], numbers: Iterator[int]) -> list[str]:
    """The lines of a loop as `stablehlo.while`, whose first result counts the trips."""
    following, trips, _ = loop.attr
    inputs = [parameter(at, x) for at, x in enumerate(loop.args)]
    state = [TRIP, *inputs[: len(following)]]
    own = {x: f"%loop{name[1:]}_{at}" for at, x in enumerate(state)}
    names = dict(zip(inputs, operands, strict=True)) | own
    header = f"^bb0({', '.join(f'{own[x]}: {_types([x])}' for x in state)}):"
    count = inputs[-1] if trips is None else const(int(trips), INT64)
    going = inputs[0] if loop.op == "while" else count > TRIP
    start, zero = _block([const(0, INT64)], {}, numbers)
    regions = ", ".join(
        _region(x, names, numbers, header) for x in ([going], [TRIP + 1, *following])
    )
    initial, types = ", ".join([zero, *operands[: len(following)]]), _types(state)
    return [
        *start,
        f'{name}:{len(state)} = "stablehlo.while"({initial}) ({regions}) : ({types}) -> ({types})',
    ]


def _if(branch: Value, name: str, operands: list[str], numbers: Iterator[int]) -> str:
    names = {parameter(at, x): operands[at] for at, x in enumerate(branch.args)}
    regions = ", ".join(_region(arm, names, numbers) for arm in branch.attr)
    signature = f"({_types(branch.args[:1])}) -> ({_types(branch.attr.then)})"
    results = f"{name}:{len(branch.attr.then)}"
    return f'{results} = "stablehlo.if"({operands[0]}) ({regions}) : {signature}'


def _region(
    results: Sequence[Value], names: dict[Value, str], numbers: Iterator[int], *header: str
) -> str:
    lines, returned = _block(results, dict(names), numbers)
    body = "\n".join([*header, *lines, f"stablehlo.return {returned} : {_types(results)}"])
    return f"{{\n{textwrap.indent(body, '  ')}\n}}"


def _types(values: Sequence[Value]) -> str:
    return ", ".join(tensor_type(value.dtype, value.shape) for value in values)


def _in_stablehlo_terms(value: Value) -> Value | None:
    """Restate what StableHLO lacks, or defines otherwise, and add the operands that it wants."""
    match value:
        case Value(op, args) if op in PRIMITIVES and not isinstance(PRIMITIVES[op].hlo, str):
            formula = PRIMITIVES[op].hlo or PRIMITIVES[op].body
            return formula(*args)  # type: ignore[operator]
        case Value("count"):
            return const(int(value.attr), value.dtype)
        case Value("cast", (x,)) if value.dtype is BOOLEAN:
            return ne(x, 0)
        case Value("cast", (x,)) if x.dtype.kind == "complex" != value.dtype.kind:
            return tensor.cast(real(x), value.dtype)
        case Value("real" | "imag", (Value("complex") as z,)):
            return real(z) if value.op == "real" else imag(z)
        case Value("trunc", (x,)):
            return select(x < 0, combine("ceil", x.dtype, (x,)), combine("floor", x.dtype, (x,)))
        case Value("copysign", (x, sign)):
            return select(bitcast(sign, sign.dtype.signed) < 0, -abs(x), abs(x))
        case Value("fma", (x, y, z)):
            return convert(convert(x, FLOAT64) * convert(y, FLOAT64) + convert(z, FLOAT64), x.dtype)
        case Value("result", (Value("cond") as group,)):
            condition, rare, usual = Branch.of(group)
            return select(condition, rare[value.attr], usual[value.attr])
        case Value("reduce", (x, Value("broadcast", (count,)))):
            total = tensor.reduce(x, "add", value.attr.axes)
            if x.dtype.kind == "complex":
                return make_complex(real(total) / count, imag(total) / count)
            return total / count
        case Value("reduce" | "scan", (x,)):
            return value.with_args((x, tensor.identity(value.attr.combiner, x.dtype)))
        case Value("scatter", (x, *_)) if value.shape != x.shape:
            rows = node("scatter", value.dtype, value.args, value.attr, x.shape)
            return tensor.reshape(rows, value.shape)
        case Value("copy" | "check", (x, *_)):
            return x
        case Value("pad", operands):
            return select(*operands)
        case Value("mulhi", (x, y)) if x.dtype.bits < 64:
            return convert(convert(x, UINT64) * convert(y, UINT64) >> x.dtype.bits, x.dtype)
        case Value("view"):
            return restated_view(value)
        case Value("gather"):
            return restated_gather(value)
    return None


def _operation(value: Value) -> tuple[str, str]:
    """The op's name, and its regions and attributes."""
    rank = len(value.shape)
    match value.op:
        case "const":
            return (
                "stablehlo.constant",
                f" {{value = dense<{_literal(value)}> : {_types([value])}}}",
            )
        case "broadcast":
            axes = _array(range(rank - len(value.args[0].shape), rank))
            return "stablehlo.broadcast_in_dim", f" {{broadcast_dimensions = {axes}}}"
        case op if op in _COMPARISONS:
            direction = f"#stablehlo<comparison_direction {_COMPARISONS[op]}>"
            return "stablehlo.compare", f" {{comparison_direction = {direction}}}"
        case "shr":
            kind = "arithmetic" if value.dtype.kind == "signed" else "logical"
            return f"stablehlo.shift_right_{kind}", ""
        case "table":
            numbers = "".join(x.to_bytes(value.dtype.itemsize, "little").hex() for x in value.attr)
            dense = (
                f'"0x{numbers}"' if value.dtype is not BOOLEAN else _nested(value.attr, value.shape)
            )
            return "stablehlo.constant", f" {{value = dense<{dense}> : {_types([value])}}}"
        case "iota":
            return "stablehlo.iota", " {iota_dimension = 0 : i64}"
        case op if op.startswith("stablehlo."):
            attributes = ", ".join(_attribute(*pair) for pair in value.attr)
            return op, attributes and f" {{{attributes}}}"
        case "reduce":
            region = combining(value.attr.combiner, value.dtype)
            return "stablehlo.reduce", f" ({region}) {{dimensions = {_array(value.attr.axes)}}}"
        case "scan" | "sort" | "scatter":
            return ordering_operation(value)
        case "dot":
            return "stablehlo.dot_general", _dot_attributes(rank)
        case op if op in PRIMITIVES:
            return str(PRIMITIVES[op].hlo), ""
    return f"stablehlo.{_RENAMED.get(value.op, value.op)}", ""


def _literal(value: Value) -> str:
    number = value.number
    if value.dtype is BOOLEAN:
        return "true" if number else "false"
    if value.dtype.is_integer:
        return str(number)
    digits = 8 if value.dtype.bits == 32 else 16
    return f"{number:.{digits}e}" if abs(number) < float("inf") else f"0x{value.attr:X}"


def _array(numbers: Sequence[int]) -> str:
    return f"array<i64: {', '.join(map(str, numbers))}>" if numbers else "array<i64>"


def _attribute(name: str, value: str | Sequence[int]) -> str:
    return f"{name} = {value if isinstance(value, str) else _array(value)}"


def _nested(truths: Sequence[int], shape: Sequence[int]) -> str:
    if not shape:
        return "true" if truths[0] else "false"
    step = len(truths) // shape[0]
    rows = (_nested(truths[at : at + step], shape[1:]) for at in range(0, len(truths), step))
    return f"[{', '.join(rows)}]"


def _dot_attributes(rank: int) -> str:
    batch = list(range(rank - 2))
    numbers = [f"{side}_batching_dimensions = {batch}" for side in ("lhs", "rhs") if batch]
    numbers.append(f"lhs_contracting_dimensions = [{rank - 1}]")
    numbers.append(f"rhs_contracting_dimensions = [{rank - 2}]")
    return f" {{dot_dimension_numbers = #stablehlo.dot<{', '.join(numbers)}>}}"
