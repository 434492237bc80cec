"""Results as plain data, in the form that the API gives them."""

from collections.abc import Mapping, Sequence
from typing import Any

from compiler.dtypes import in_order
from compiler.ops.table import REQUIRED, Attribute, Op
from compiler.plan import ALIGNMENT, Plan, Tensor
from compiler.steps import (
    Buffer,
    If,
    Launch,
    Repeat,
    Scalar,
    Steps,
    While,
    each_launch,
    folded,
    launch_count,
    written_out,
)
from kernel_cache.entry import Entry
from kernelmill import launches
from service.executor.compilation import Compiled

Json = dict[str, Any]

_MOST_WRITTEN_OUT = 100_000


def is_flat(plan: Plan) -> bool:
    """Whether the plan is described by a list of launches, and not by its steps."""
    count = launch_count(plan.steps)
    most = max(_MOST_WRITTEN_OUT, len(plan.steps or ()))
    return plan.steps is not None and count is not None and count <= most


def listed_launches(plan: Plan) -> int:
    """How many launches the plan's description lists."""
    return (is_flat(plan) and launch_count(plan.steps)) or len(each_launch(plan.steps))


def describe_compiled(
    compiled: Compiled, root_path: str = "", output_names: Sequence[str] = ()
) -> Json:
    plan = compiled.plan
    steps, is_listed = plan.steps, is_flat(plan)
    return {
        "id": plan.id,
        "cached": compiled.cached,
        "target": plan.target,
        "inputs": [{"name": tensor.name, **describe_tensor(tensor)} for tensor in plan.inputs],
        "outputs": describe_outputs(plan.outputs, output_names),
        "artifacts": _artifacts(plan.id, root_path),
        "alignment": ALIGNMENT,
        "scratch_bytes": plan.scratch_bytes,
        "status": plan.status,
        "faults": _faults(plan),
        "launches": written_out(steps or (), _launch) if is_listed else None,
        "steps": None if is_listed or steps is None else _steps(steps),
        "abi": plan.abi and plan.abi._asdict(),
        "timings_ms": rounded(compiled.timings_ms),
    }


def describe_entry(entry: Entry, root_path: str) -> Json:
    return {
        "id": entry.id,
        **entry.metadata,
        "artifacts": _artifacts(entry.id, root_path),
        "bytes": {"ptx": len(entry.ptx.encode()), "cubin": len(entry.binary)},
    }


def describe_op(op: Op) -> Json:
    return {
        "name": op.name,
        "summary": op.summary,
        "inputs": list(op.inputs),
        "attrs": [_attribute(attr) for attr in op.attrs],
        "dtypes": [dtype.name for dtype in in_order(op.dtypes)],
        "max_ulps": op.max_ulps,
        "aliases": list(op.aliases),
        "family": op.family,
        "elementwise": op.elementwise,
    }


def describe_outputs(outputs: Sequence[Tensor], names: Sequence[str]) -> list[Json]:
    """Only a model's outputs have names."""
    if not names:
        return [describe_tensor(tensor) for tensor in outputs]
    return [{"name": name, **describe_tensor(x)} for name, x in zip(names, outputs, strict=True)]


def describe_tensor(tensor: Tensor) -> Json:
    bound = {"bound": tensor.shape} if tensor.varying else {}
    return {"dtype": tensor.dtype.name, "shape": tensor.known_shape, **bound}


def rounded(timings_ms: Mapping[str, float]) -> dict[str, float]:
    return {stage: round(milliseconds, 3) for stage, milliseconds in timings_ms.items()}


def _artifacts(kernel_id: str, root_path: str) -> Json:
    path = f"{root_path}/v1/kernels/{kernel_id}"
    return {"ptx": f"{path}/ptx", "cubin": f"{path}/cubin"}


def _faults(plan: Plan) -> list[launches.Fault]:
    """The plan's faults, less the checks with no cause, which only keep other work alive."""
    errors = {word: fault.error() for word, fault in enumerate(plan.faults, 1) if fault.cause}
    return [
        {"word": word, "detail": str(error), "line": error.line, "column": error.column}
        for word, error in errors.items()
    ]


def _steps(steps: Steps) -> list[launches.Step]:
    def launch(step: Launch) -> list[launches.Step]:
        return [{"kind": "launch", **_launch(step)}]

    def repeat(step: Repeat, body: list[launches.Step]) -> list[launches.Step]:
        return [{"kind": "repeat", "times": step.times, "steps": body}]

    def loop(step: While, body: list[launches.Step]) -> list[launches.Step]:
        return [{"kind": "while", "flag": _buffer(step.flag), "steps": body}]

    def branch(
        step: If, then: list[launches.Step], other: list[launches.Step]
    ) -> list[launches.Step]:
        return [{"kind": "if", "flag": _buffer(step.flag), "steps": then, "otherwise": other}]

    return folded(steps, launch, repeat, loop, branch)


def _buffer(buffer: Buffer) -> launches.BufferArgument:
    return {"kind": buffer.kind, "index": buffer.position}


def _launch(launch: Launch) -> launches.Launch:
    return {
        "entry": launch.entry,
        "grid": list(launch.grid),
        "block": list(launch.block),
        "shared_bytes": launch.shared_bytes,
        "args": [_argument(argument) for argument in launch.args],
    }


def _argument(argument: Buffer | Scalar) -> launches.BufferArgument | launches.ScalarArgument:
    if isinstance(argument, Buffer):
        return _buffer(argument)
    return {"kind": "scalar", "dtype": argument.dtype.name, "value": argument.value}


def _attribute(attr: Attribute) -> Json:
    required = attr.default is REQUIRED
    return {
        "name": attr.name,
        "description": attr.description,
        "required": required,
        "default": None if required else attr.default,
    }
