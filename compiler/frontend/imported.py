"""Tracing a program that an importer has read from a model's file."""

import pkgutil
from collections.abc import Callable, Sequence

from compiler.frontend.inputs import Input
from compiler.ir.value import Value
from compiler.request import Limits, Program

# It takes a program's `source` and its operands, the inputs before the weights, and returns the
# outputs.
TraceFunction = Callable[[str, Sequence[Input], Limits], Sequence[Value]]

# The functions are given by name, so that only the format in use is imported.
_TRACE_FUNCTIONS: dict[str, str] = {
    "stablehlo": "compiler.frontend.stablehlo.tracing:trace",
    "onnx": "compiler.frontend.onnx.tracing:trace",
}


def trace_imported(program: Program, inputs: Sequence[Input], limits: Limits) -> Sequence[Value]:
    tracer: TraceFunction = pkgutil.resolve_name(_TRACE_FUNCTIONS[program.format or ""])
    return tracer(program.source, inputs, limits)
