"""Scans, sorts and scatters as StableHLO's ops with a region."""

from compiler.dtypes import BOOLEAN, DType
from compiler.ir.printing.stages import tensor_type
from compiler.ir.value import Value

_OPS = {"add": "add", "mul": "multiply", "max": "maximum", "min": "minimum"}


def combining(combiner: str, dtype: DType) -> str:
    """A region that combines two scalars."""
    scalar = tensor_type(dtype, ())
    if combiner == "replace":
        return _region(scalar, f"stablehlo.return %b : {scalar}")
    operation = f"%result = stablehlo.{_OPS[combiner]} %a, %b : {scalar}"
    return _region(scalar, operation, f"stablehlo.return %result : {scalar}")


def _region(scalar: str, *lines: str) -> str:
    header = f"^bb0(%a: {scalar}, %b: {scalar}):"
    return "{" + "".join(f"\n  {line}" for line in (header, *lines)) + "\n}"


def ordering_operation(value: Value) -> tuple[str, str]:
    """The op's name, and its region and attributes. A scan has been given its first value."""
    rank = len(value.shape)
    if value.op == "scan":
        window = [size if at == value.attr.axis else 1 for at, size in enumerate(value.shape)]
        padding = f"dense<{[[size - 1, 0] for size in window]}> : tensor<{rank}x2xi64>"
        sizes = f"array<i64: {', '.join(map(str, window))}>"
        region = combining(value.attr.combiner, value.dtype)
        attributes = f"window_dimensions = {sizes}, padding = {padding}"
        return "stablehlo.reduce_window", f" ({region}) {{{attributes}}}"
    if value.op == "sort":
        scalar, truth = tensor_type(value.dtype, ()), tensor_type(BOOLEAN, ())
        less = f"%less = stablehlo.compare LT, %a, %b : ({scalar}, {scalar}) -> {truth}"
        region = _region(scalar, less, f"stablehlo.return %less : {truth}")
        return "stablehlo.sort", f" ({region}) {{dimension = {rank - 1} : i64}}"
    numbers = (
        "update_window_dims = [1], inserted_window_dims = [0], "
        "scatter_dims_to_operand_dims = [0], index_vector_dim = 1"
    )
    region = combining(value.attr.update, value.dtype)
    return (
        "stablehlo.scatter",
        f" ({region}) {{scatter_dimension_numbers = #stablehlo.scatter<{numbers}>}}",
    )
