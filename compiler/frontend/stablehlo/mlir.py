"""Parsing a file, and reading its types and attributes, with jaxlib's MLIR bindings."""

import re
from typing import Any

import ml_dtypes  # noqa: F401  (gives NumPy bfloat16)
import numpy as np

from compiler.dtypes import BFLOAT16, BOOLEAN, DTYPES, INT64, DType
from compiler.errors import ProgramError, quoted
from compiler.frontend.model import Array
from compiler.frontend.stablehlo.module import Type

try:
    from jaxlib.mlir import ir
    from jaxlib.mlir._mlir_libs import _jax_mlir_ext
    from jaxlib.mlir.dialects import chlo, mhlo, sdy, stablehlo
except ImportError:
    raise ProgramError(
        "reading StableHLO needs jaxlib: install kernelmill[stablehlo] where models are loaded"
    ) from None

_BYTECODE = b"ML\xefR"
_DTYPES = {dtype.mlir: dtype for dtype in DTYPES} | {"index": INT64}
_DIMENSION_NUMBERS = (
    stablehlo.ConvDimensionNumbers,
    stablehlo.DotDimensionNumbers,
    stablehlo.GatherDimensionNumbers,
    stablehlo.ScatterDimensionNumbers,
)


class Unsupported(Exception):
    """Its message names an op or a type that we do not support."""


def parse(source: bytes) -> Any:
    """A verified module, from text, bytecode or a portable artifact."""
    registry, context = ir.DialectRegistry(), ir.Context()
    _jax_mlir_ext.register_dialects(registry)
    context.append_dialect_registry(registry)
    context.enable_multithreading(False)
    context.allow_unregistered_dialects = True  # Then a foreign op can be refused by its name.
    for register in (stablehlo, chlo, sdy):
        register.register_dialect(context)
    mhlo.register_mhlo_dialect(context)
    messages: list[str] = []

    def note(diagnostic: Any) -> bool:
        line = re.search(r'^loc\("-":(\d+):', str(diagnostic.location))
        messages.append(f"line {line[1]}: {diagnostic.message}" if line else diagnostic.message)
        return True

    is_bytecode = source.startswith(_BYTECODE)
    if not is_bytecode:
        source = _as_text(source).encode()
    handler = context.attach_diagnostic_handler(note)
    try:
        if is_bytecode:
            module = stablehlo.deserialize_portable_artifact(context, source)
            module.operation.verify()
            return module
        return ir.Module.parse(source, context)
    except (ir.MLIRError, ValueError) as error:
        for diagnostic in getattr(error, "error_diagnostics", ()):
            note(diagnostic)
        kind = "bytecode is truncated, damaged or too new" if is_bytecode else "text is not valid"
        cause = messages[0] if messages else str(error)
        raise ProgramError(f"the StableHLO {kind}: {quoted(cause, 400)}") from None
    finally:
        handler.detach()


def _as_text(source: bytes) -> str:
    try:
        text = source.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise ProgramError("the program is neither MLIR bytecode nor UTF-8 text") from None
    if text.lstrip().startswith("HloModule"):
        raise ProgramError('the program is XLA\'s HLO: ask for the stage or dialect "stablehlo"')
    return text


def type_of(value: Any) -> Type | None:
    """A value's tensor type, or None if it is a tuple."""
    given = value.type
    if isinstance(given, ir.TupleType):
        return None
    if not isinstance(given, ir.RankedTensorType):
        raise Unsupported(f"the type {str(given)[:60]}")
    if (element := str(given.element_type)) not in _DTYPES:
        raise Unsupported(f"the type {element.partition('<')[0][:60]}")
    if given.encoding is not None:
        raise Unsupported("sparse tensors and tensors with bounded sizes")
    return Type(_DTYPES[element].name, tuple(None if n < 0 else n for n in given.shape))


def name_of(value: Any) -> str | None:
    """What the source program called a parameter."""
    match = re.match(r'loc\("([^"]{1,200})"[()]', str(value.location))
    return match[1] if match else None


def is_dictionary(attribute: Any) -> bool:
    return isinstance(attribute, ir.DictAttr)


def plain(attribute: Any) -> Any:
    """An attribute as numbers, strings and lists. A struct of dimension numbers becomes a dict."""
    match attribute:
        case ir.BoolAttr() | ir.IntegerAttr() | ir.FloatAttr() | ir.FlatSymbolRefAttr():
            return attribute.value
        case ir.StringAttr():
            return attribute.value_bytes.decode(errors="replace")
        case ir.DenseI64ArrayAttr() | ir.DenseBoolArrayAttr():
            return list(attribute)
        case ir.DenseIntElementsAttr():
            return np.asarray(attribute).tolist()
        case ir.ArrayAttr():
            return [plain(item) for item in attribute]
    for kind in _DIMENSION_NUMBERS:
        if kind.isinstance(attribute):
            fields = [name for name, x in vars(kind).items() if isinstance(x, property)]
            return {name: getattr(kind(attribute), name) for name in fields}
    # An enum prints as #stablehlo<comparison_direction LT>.
    return str(attribute).rstrip(">").replace("<", " ").rpartition(" ")[2]


def elements_of(constant: Any, dtype: DType) -> Array:
    """A constant op's elements, flat. If all are equal there may be just one."""
    if dtype.kind == "complex":
        return _printed_elements(constant, dtype)
    attribute = constant.attributes["value"]
    if not isinstance(attribute, ir.DenseElementsAttr):
        raise Unsupported("constants that are elided, sparse or in a dense_resource")
    if dtype is BFLOAT16:
        return _printed_elements(constant, dtype)
    array = np.asarray(attribute)
    flat = array.flat[:1] if attribute.is_splat else array.reshape(-1)
    return flat.view(np.uint8) != 0 if dtype is BOOLEAN else flat.copy()


def _printed_elements(constant: Any, dtype: DType) -> Array:
    """Parses a constant's printed form, as the bindings give no buffer for its dtype."""
    alone = constant.clone(ip=False)  # Printing in place would number the whole function.
    text = alone.get_asm(print_generic_op_form=True, assume_verified=True)
    if not (match := re.search(r"\bvalue = dense<([^>]*)>", text)):
        raise Unsupported("constants that are elided, sparse or in a dense_resource")
    if match[1].startswith('"'):  # A long constant prints as its bytes in hexadecimal.
        return np.frombuffer(bytes.fromhex(match[1][3:-1]), dtype.name)
    part, bits = np.dtype(dtype.part.name), f"uint{dtype.part.bits}"
    numbers = [
        np.array(int(word, 16), bits).view(part) if "x" in word else np.array(float(word), part)
        for word in re.findall(r"[\w.+-]+", match[1])
    ]
    return np.array(numbers, part).view(dtype.name)
