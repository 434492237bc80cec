from compiler import pipeline
from compiler.request import Operand, Program, Request


def request_for(expr, **inputs):
    """Each input is (dtype, shape), or a Python number for a bare one."""
    operands = tuple(
        Operand(name, *spec)
        if isinstance(spec, tuple)
        else Operand(name, None, (), type(spec).__name__)
        for name, spec in inputs.items()
    )
    return Request(Program.of(expr=expr), operands)


def plan_for(expr, target="sm_90", **inputs):
    return pipeline.plan(request_for(expr, **inputs), target)
