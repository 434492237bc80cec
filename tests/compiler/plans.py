from compiler import digests, pipeline
from compiler.planning import planner, scheduler
from compiler.request import Operand, Program, Request
from compiler.templates import families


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


def built(plan):
    """A GPU plan's module."""
    return pipeline.build_module(plan.kernels, plan.target)


def object_files(plan):
    return [pipeline.build(kernel).binary for kernel in plan.kernels]


def use_backend(monkeypatch, backend):
    """For every target, with no plans remembered from another."""
    for module in (pipeline, planner, scheduler, digests):
        monkeypatch.setattr(module, "backend_for", lambda _: backend)
    monkeypatch.setattr(families, "_families", {})
