"""What the service answers."""

from dataclasses import dataclass, field
from typing import Any, TypedDict

from kernelmill.bodies import Json, TensorType
from kernelmill.launches import Abi, Fault, Launch, Step
from kernelmill.profiles import Profile


class OpInfo(TypedDict):
    name: str
    summary: str
    inputs: list[str]
    attrs: list[dict[str, Any]]
    dtypes: list[str]
    max_ulps: int | None
    aliases: list[str]
    family: str
    elementwise: bool


@dataclass(frozen=True)
class Kernel:
    """A GPU kernel and its plan. It has one of `launches`, `steps` and, if unranked, `abi`."""

    id: str
    target: str
    cached: bool
    inputs: list[TensorType]
    outputs: list[TensorType]
    alignment: int
    scratch_bytes: list[int]
    status: int | None  # The scratch buffer of the status word, which is 0 or one of the `faults`.
    faults: list[Fault]
    launches: list[Launch] | None
    steps: list[Step] | None
    abi: Abi | None
    timings_ms: dict[str, float]
    ptx: str = field(repr=False)
    cubin: bytes = field(repr=False)
    plan: Json = field(repr=False)  # The answer as the API gives it.

    @classmethod
    def of(cls, plan: Json, ptx: str, cubin: bytes) -> "Kernel":
        return cls(
            id=plan["id"],
            target=plan["target"],
            cached=plan["cached"],
            inputs=[_tensor_type(tensor) for tensor in plan["inputs"]],
            outputs=[_tensor_type(tensor) for tensor in plan["outputs"]],
            alignment=plan["alignment"],
            scratch_bytes=plan["scratch_bytes"],
            status=plan["status"],
            faults=plan["faults"],
            launches=plan["launches"],
            steps=plan["steps"],
            abi=plan["abi"],
            timings_ms=plan["timings_ms"],
            ptx=ptx,
            cubin=cubin,
            plan=plan,
        )


@dataclass(frozen=True)
class Execution:
    """A program's outputs, and where they were computed."""

    outputs: list[Any]  # Arrays, and `KeptTensor`s where they were kept.
    device: str
    worker: str
    kernel: str | None
    cached: bool
    timings_ms: dict[str, float]
    profile: Profile | None = None
    batch_size: int = 1  # How many requests ran as one.

    @classmethod
    def of(cls, answer: Json, outputs: list[Any]) -> "Execution":
        return cls(
            outputs=outputs,
            device=answer["device"],
            worker=answer["worker"],
            kernel=answer["kernel"],
            cached=answer["cached"],
            timings_ms=answer["timings_ms"],
            profile=Profile.of(answer["profile"]) if "profile" in answer else None,
            batch_size=answer.get("batch_size", 1),
        )


def _tensor_type(tensor: Json) -> TensorType:
    return TensorType(tensor["dtype"], None if tensor["shape"] is None else tuple(tensor["shape"]))
