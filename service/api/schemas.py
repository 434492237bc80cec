"""The answers, described for the OpenAPI spec. Routes build them as plain data, which is faster."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

Dimensions = Annotated[list[int], Field(min_length=3, max_length=3)]
Timings = Annotated[dict[str, float], Field(description="Milliseconds in each stage that ran.")]


class _Closed(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Problem(_Closed):
    """An error, as RFC 9457 has it."""

    type: str
    title: str
    status: int
    detail: str = Field(description="The cause and the fix.")
    line: int | None = Field(None, description="In an expression, counted from 1.")
    column: int | None = Field(None, description="In that line, counted from 1.")
    request_id: str = Field(description="As in the service's log.")


class TensorType(_Closed):
    dtype: str
    shape: list[int] | None = Field(description="Null where the kernel is unranked.")


class InputType(TensorType):
    name: str | None


class Output(_Closed):
    dtype: str
    shape: list[int]
    data: Any = Field(description="Nested lists. In a binary answer the bytes follow the JSON.")


class Artifacts(_Closed):
    ptx: str
    cubin: str


class BufferArgument(_Closed):
    """The device address of a buffer."""

    kind: Literal["input", "output", "scratch"]
    index: int


class ScalarArgument(_Closed):
    """An integer, passed by value."""

    kind: Literal["scalar"]
    dtype: str
    value: int


class Launch(_Closed):
    """The arguments of one call to cuLaunchKernel."""

    entry: str
    grid: Dimensions
    block: Dimensions
    shared_bytes: int
    args: list[BufferArgument | ScalarArgument]


class Abi(_Closed):
    """Pass the inputs, the outputs and a uint64 n; the grid is ceil(n / elements_per_block)."""

    entry: str
    block: Dimensions
    elements_per_block: int


class CompileAnswer(_Closed):
    id: str
    cached: bool = Field(description="False only for the request that did the compiling.")
    target: str
    inputs: list[InputType]
    outputs: list[TensorType]
    artifacts: Artifacts
    alignment: int = Field(description="Every buffer's address must be a multiple of this.")
    scratch_bytes: list[int]
    launches: list[Launch] | None = Field(description="In order. Null for an unranked kernel.")
    abi: Abi | None = Field(description="Only for an unranked kernel.")
    timings_ms: Timings


class ExecuteAnswer(_Closed):
    outputs: list[Output]
    device: Literal["cpu", "gpu"]
    worker: str
    kernel: str | None = Field(description="The GPU kernel's id.")
    cached: bool
    timings_ms: Timings


class Stages(_Closed):
    tf: str
    hlo: str
    lhlo: str
    scalar: str
    llvm: str
    ptx: str


class ExplainAnswer(_Closed):
    stages: Stages


class Kernel(_Closed):
    id: str
    target: str
    entries: list[str]
    alignment: int
    artifacts: Artifacts
    bytes: dict[str, int] = Field(description="The size of each artifact.")


class Attribute(_Closed):
    name: str
    description: str
    required: bool
    default: Any


class Op(_Closed):
    name: str
    summary: str
    inputs: list[str]
    attrs: list[Attribute]
    dtypes: list[str]
    max_ulps: int | None = Field(description="Null where an op carries the error of its steps.")
    aliases: list[str]
    family: str
    elementwise: bool


class Ops(_Closed):
    ops: list[Op]


class Targets(_Closed):
    targets: list[str]
    default: str


class Worker(_Closed):
    name: str
    device: Literal["cpu", "gpu"]
    target: str


class Workers(_Closed):
    workers: list[Worker]


class Health(_Closed):
    status: Literal["ok"]
