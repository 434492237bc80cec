"""From an ONNX file to a model: its signature, its weights, and a program for `tracing`."""

import onnx

from compiler.errors import ProgramError, quoted
from compiler.float_mode import in_default_float_mode
from compiler.frontend.model import ModelDefinition, Size, TensorSpec, WeightFiles, holds_arrays
from compiler.frontend.onnx.graph import dtype_of, to_text
from compiler.frontend.onnx.reading.external_data import ExternalData
from compiler.frontend.onnx.reading.inlining import domain_of, inline
from compiler.frontend.onnx.reading.labels import callers_of
from compiler.frontend.onnx.reading.list_loops import replace_list_loops
from compiler.frontend.onnx.reading.protobuf import parse_model
from compiler.frontend.onnx.reading.reader import GraphReader
from compiler.frontend.onnx.reading.suppression_limits import limit_suppressions
from compiler.request import Limits, Program

# Exporters give these names to free sizes. Two sizes with such a name need not be equal.
_NAMELESS = ("", "?", "None", "-1")


@in_default_float_mode
def import_onnx(
    file: memoryview, files: WeightFiles, declared: tuple[TensorSpec, ...] | None, limits: Limits
) -> ModelDefinition:
    """Reads a model. An input in `declared` replaces the file's own declaration of it."""
    model, initializers = parse_model(file)
    external = ExternalData(files.others, [x.tensor for x in initializers])
    # A safetensors or NumPy file is allowed only as external data, which is read by offsets.
    strays = [x for x in files.others if holds_arrays(x) and not external.is_claimed(x)]
    if files.arrays or strays:
        raise ProgramError(
            "an ONNX model's weights are in its own file or its external data, not in "
            "safetensors or NumPy files"
        )
    opsets = {domain_of(x): x.version for x in model.opset_import}
    graph, initialised = model.graph, {x.tensor.name for x in initializers}
    inputs = [x for x in graph.input if x.name not in initialised]
    given = {spec.name: spec for spec in declared or ()}
    if unknown := given.keys() - {x.name for x in inputs}:
        raise ProgramError(
            f"the model has no input {quoted(min(unknown))}; its inputs are "
            f"{quoted([x.name for x in inputs], 200)}"
        )
    if not graph.output:
        raise ProgramError("the model has no outputs")

    inlined, failure = inline(model, initializers, limits.expression_ops)
    reader = GraphReader(opsets | {domain_of(x): x.version for x in inlined.opset_import}, external)
    specs, reader.inlining_failed = {}, failure is not None
    reader.callers = {} if inlined is model else callers_of(graph, inlined.graph)
    with reader.listing_refusals(""):
        if failure:
            raise failure
    for role, values in (("input", inputs), ("output", graph.output)):
        for value in values:
            with reader.listing_refusals(f"{role} {quoted(value.name)}: "):
                specs[role, value.name] = _spec(value)
    for value in inputs:
        if value.name not in given and ("input", value.name) in specs:
            with reader.listing_refusals(""):
                _check_complete(specs["input", value.name])
    program = reader.read_main(inlined.graph, [x.name for x in inputs], initializers)
    replace_list_loops(program)
    limit_suppressions(program)

    input_specs = tuple(given.get(x.name) or specs["input", x.name] for x in inputs)
    outputs = tuple(TensorSpec(x.name) if given else specs["output", x.name] for x in graph.output)
    imported = Program.imported("onnx", to_text(program), reader.takes_seed)
    return ModelDefinition(imported, input_specs, outputs, reader.weights)


def _spec(value: onnx.ValueInfoProto) -> TensorSpec:
    if not isinstance(value.name, str):
        raise ProgramError("its name is not UTF-8")
    kind, tensor = value.type.WhichOneof("value"), value.type.tensor_type
    if kind not in (None, "tensor_type"):
        raise ProgramError(f"the type {kind.removesuffix('_type')} is not supported")
    return TensorSpec(
        value.name,
        dtype_of(tensor.elem_type).name if tensor.elem_type else None,
        tuple(map(_size, tensor.shape.dim)) if tensor.HasField("shape") else None,
    )


def _size(dimension: onnx.TensorShapeProto.Dimension) -> Size:
    if dimension.HasField("dim_value"):
        return dimension.dim_value if dimension.dim_value >= 0 else None
    return None if dimension.dim_param in _NAMELESS else str(dimension.dim_param)


def _check_complete(spec: TensorSpec) -> None:
    if spec.dtype is None or spec.shape is None:
        raise ProgramError(
            f'the model gives input {quoted(spec.name)} no dtype or rank: declare it in "inputs"'
        )
