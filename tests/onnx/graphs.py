"""Models written in ONNX's text form, and ONNX Runtime's answers as their reference."""

import numpy as np
import onnx
import onnxruntime

from compiler.frontend.model import WeightFiles
from compiler.frontend.onnx.importer import import_onnx
from compiler.request import Limits, Operand
from service.models.output_types import checked_outputs
from tests.both_devices import as_tuple

LIMITS = Limits().for_models()


def read(file, limits=LIMITS, **others):
    """Import and check a model, as an upload does."""
    file = file if isinstance(file, bytes) else file.SerializeToString()
    files = WeightFiles({}, {name: memoryview(data) for name, data in others.items()})
    definition = import_onnx(memoryview(file), files, None, limits)
    weights = [Operand(name, x.dtype.name, x.shape) for name, x in definition.weights.items()]
    checked_outputs(definition, weights, limits, {})
    return definition


def model_of(text, opset=21, functions="", **weights):
    header = f'<ir_version: 10, opset_import: ["" : {opset}, "local" : 1, "com.microsoft" : 1]>'
    model = onnx.parser.parse_model(f"{header} main {text} {functions}")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, k) for k, x in weights.items())
    return model


def normal(*shape, scale=1.0):
    return (scale * np.random.default_rng(shape).standard_normal(shape)).astype(np.float32)


def random_inputs(model, sizes):
    """Floats for each input, whose named sizes are given."""
    return {
        x.name: normal(*(d.dim_value or sizes[d.dim_param] for d in x.type.tensor_type.shape.dim))
        + np.float32(at / 8)
        for at, x in enumerate(model.graph.input)
        if x.type.tensor_type.elem_type == onnx.TensorProto.FLOAT
    }


def reference(model, inputs):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, inputs)


def assert_close(results, expected, tolerance=1e-5):
    """Within a share of each output's largest value."""
    for got, wanted in zip(as_tuple(results), expected, strict=True):
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
        if wanted.dtype.kind == "f":
            largest = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
            np.testing.assert_allclose(got, wanted, 0, tolerance * largest)
        else:
            np.testing.assert_array_equal(got, wanted)
