"""One ONNX file in Kernelmill, ONNX Runtime and OpenVINO, with as many threads in each."""

import functools
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnxruntime

from benchmarks.models.cases import Inputs, Run
from service.devices.cpu import CpuDevice
from service.engine import Engine


def in_kernelmill(path: Path, threads: int, precision: str = "highest") -> Run:
    weights = list(path.parent.glob("*.data"))
    model = Engine(cpu=CpuDevice(threads)).load(path, weights=weights, precision=precision)

    def run(inputs: Inputs) -> Sequence[np.ndarray]:
        outputs = model(inputs)
        return outputs if isinstance(outputs, tuple) else [outputs]

    return run


def onnxruntime_session(path: Path, threads: int) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    # Its threads spin within a run, as by default, but not on through the next turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def in_onnxruntime(path: Path, threads: int) -> Run:
    return functools.partial(onnxruntime_session(path, threads).run, None)


@functools.cache
def _openvino_core():
    # Importing OpenVINO reports to Intel if this package can be imported. `make` leaves it out.
    sys.modules["openvino_telemetry"] = None
    import openvino

    return openvino.Core()


def in_openvino(
    path: Path, threads: int, shapes: Mapping[str, tuple[int, ...]] | None, precision: str = "f32"
) -> Run:
    """OpenVINO compiles for the given shapes alone, if there are any, as that is fastest."""
    model = _openvino_core().read_model(path)
    if shapes:
        model.reshape({name: list(shape) for name, shape in shapes.items()})
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
        # By default it computes in bfloat16 where the processor can.
        "INFERENCE_PRECISION_HINT": precision,
    }
    request = _openvino_core().compile_model(model, "CPU", settings).create_infer_request()
    return lambda inputs: request.infer(inputs, share_inputs=True).to_tuple()
