"""Results as plain data, in the form that the API gives them."""

from collections.abc import Mapping, Sequence
from typing import Any

from compiler.dtypes import in_order
from compiler.errors import LimitError
from compiler.ops.table import REQUIRED, Attribute, Op
from compiler.plan import ALIGNMENT, Plan, Tensor
from compiler.steps import Buffer, Launch, Scalar, launch_count
from kernel_cache.entry import Entry
from kernelmill import launches
from service.engine import Compiled

Json = dict[str, Any]

_MOST_LISTED = 10_000


def listed_launches(plan: Plan) -> int:
    """How many launches the plan's description would list. Too many are refused."""
    if (count := launch_count(plan.steps) or 0) > max(_MOST_LISTED, len(plan.steps or ())):
        raise LimitError(
            f"the loops make {count:,} launches, and a compile answer lists at most "
            f"{_MOST_LISTED:,}: compile fewer steps, and repeat them"
        )
    return count


def describe_compiled(
    compiled: Compiled, root_path: str = "", output_names: Sequence[str] = ()
) -> Json:
    plan = compiled.plan
    listed_launches(plan)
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
        "launches": None if plan.launches is None else [_launch(one) for one in plan.launches],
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
        return {"kind": argument.kind, "index": argument.position}
    return {"kind": "scalar", "dtype": argument.dtype.name, "value": argument.value}


def _attribute(attr: Attribute) -> Json:
    required = attr.default is REQUIRED
    return {
        "name": attr.name,
        "description": attr.description,
        "required": required,
        "default": None if required else attr.default,
    }
