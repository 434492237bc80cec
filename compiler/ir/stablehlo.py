"""The `hlo` stage as a StableHLO module, with CHLO for the special functions."""

from collections.abc import Callable, Sequence

from compiler.dtypes import BOOLEAN, FLOAT64, DType
from compiler.ir import tensor
from compiler.ir.control import Branch
from compiler.ir.machine import bitcast, convert, imag, make_complex, ne, real, select
from compiler.ir.primitive import PRIMITIVES
from compiler.ir.printing import tensor_type
from compiler.ir.rewrite import rewrite, walk
from compiler.ir.tensor import Combiner, Pooling
from compiler.ir.value import Value, broadcast, combine, const, node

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
    outputs = rewrite(outputs, _in_stablehlo_terms)
    names = {value: f"%arg{position}" for position, value in enumerate(inputs)}
    lines = []
    for number, value in enumerate(walk(outputs, names)):
        names[value] = f"%{number}"
        op, extras = _operation(value)
        operands = ", ".join(names[arg] for arg in value.args)
        signature = f"({_types(value.args)}) -> {_types([value])}"
        lines.append(f'    {names[value]} = "{op}"({operands}){extras} : {signature}')
    parameters = ", ".join(f"{names[value]}: {_types([value])}" for value in inputs)
    return "\n".join(
        [
            "module @kernelmill {",
            f"  func.func public @main({parameters}) -> ({_types(outputs)}) {{",
            *lines,
            f"    return {', '.join(names[output] for output in outputs)} : {_types(outputs)}",
            "  }",
            "}",
            "",
        ]
    )


def _types(values: Sequence[Value]) -> str:
    return ", ".join(tensor_type(value.dtype, value.shape) for value in values)


def _in_stablehlo_terms(value: Value) -> Value | None:
    """Restate what StableHLO lacks, or defines otherwise, and add the operands that it wants."""
    match value:
        case Value(op, args) if op in PRIMITIVES and not isinstance(PRIMITIVES[op].hlo, str):
            formula = PRIMITIVES[op].hlo or PRIMITIVES[op].body
            return formula(*args)  # type: ignore[operator]
        case Value("count"):
            return const(value.attr, value.dtype)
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
        case Value("reduce", (x,)):
            return value.with_args((x, tensor.identity(value.attr.combiner, x.dtype)))
        case Value("max_pool", (x,)):
            return value.with_args((x, tensor.identity("max", x.dtype)))
        case Value("max_pool_grad", (x, grad)):
            return value.with_args((x, grad, const(0, x.dtype)))
        case Value("dot", operands):
            whole = tuple(broadcast(x, value.shape[:-2] + x.shape[-2:]) for x in operands)
            return node("dot", value.dtype, whole, value.attr, value.shape)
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
        case "reduce":
            region = _combining(value.attr.combiner, value.dtype)
            return "stablehlo.reduce", f" ({region}) {{dimensions = {_array(value.attr.axes)}}}"
        case "dot":
            return "stablehlo.dot_general", _dot_attributes(value.attr, rank)
        case "max_pool":
            return (
                "stablehlo.reduce_window",
                f" ({_combining('max', value.dtype)}) {_window(value.attr)}",
            )
        case "max_pool_grad":
            regions = f"{_keeping_first_maximum(value.dtype)}, {_combining('add', value.dtype)}"
            return "stablehlo.select_and_scatter", f" ({regions}) {_window(value.attr)}"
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


def _region(dtype: DType, result: DType, lines: Callable[[str], list[str]]) -> str:
    scalar = tensor_type(dtype, ())
    body = [f"^bb0(%a: {scalar}, %b: {scalar}):", *lines(scalar)]
    body.append(f"stablehlo.return %result : {tensor_type(result, ())}")
    return "{" + "".join(f"\n      {line}" for line in body) + "\n    }"


def _combining(combiner: Combiner, dtype: DType) -> str:
    op = _RENAMED.get(combiner, combiner)
    return _region(dtype, dtype, lambda scalar: [f"%result = stablehlo.{op} %a, %b : {scalar}"])


def _keeping_first_maximum(dtype: DType) -> str:
    return _region(
        dtype,
        BOOLEAN,
        lambda scalar: [
            f"%larger = stablehlo.compare GE, %a, %b : ({scalar}, {scalar}) -> tensor<i1>",
            f"%nan = stablehlo.compare NE, %a, %a : ({scalar}, {scalar}) -> tensor<i1>",
            "%result = stablehlo.or %larger, %nan : tensor<i1>",
        ],
    )


def _window(pooling: Pooling) -> str:
    def per_axis(other: object, pick: Callable[[tensor.PoolAxis], object]) -> str:
        plane = [pick(pooling.height), pick(pooling.width)]
        axes = [other, *plane, other] if pooling.channels_last else [other, other, *plane]
        return ", ".join(map(str, axes))

    return (
        f"{{window_dimensions = array<i64: {per_axis(1, lambda axis: axis.window)}>, "
        f"window_strides = array<i64: {per_axis(1, lambda axis: axis.stride)}>, "
        f"padding = dense<[{per_axis([0, 0], lambda axis: [axis.before, axis.after])}]> "
        ": tensor<4x2xi64>}"
    )


def _dot_attributes(transposes: tensor.Transposes, rank: int) -> str:
    batch = list(range(rank - 2))
    numbers = [f"{side}_batching_dimensions = {batch}" for side in ("lhs", "rhs") if batch]
    numbers.append(f"lhs_contracting_dimensions = [{rank - 1 - transposes.a}]")
    numbers.append(f"rhs_contracting_dimensions = [{rank - 2 + transposes.b}]")
    return f" {{dot_dimension_numbers = #stablehlo.dot<{', '.join(numbers)}>}}"
