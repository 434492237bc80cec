"""The answers, described for the OpenAPI spec. Routes build them as plain data, which is faster."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from compiler.request import Precision
from kernelmill.launches import Abi, Fault, Launch, Step

OutputName = Annotated[str | None, Field(description="Only a model's outputs have names.")]
ModelVersion = Annotated[str | None, Field(description="For a model, the `NAME:VERSION` used.")]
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
    input: int | None = Field(None, description="The position of an input whose values are needed.")
    request_id: str = Field(description="As in the service's log.")


class TensorType(_Closed):
    dtype: str
    shape: list[int] | None = Field(description="Null where the kernel is unranked.")


class InputType(TensorType):
    name: str | None


class OutputType(_Closed):
    name: OutputName = None
    dtype: str
    shape: list[int | None] | None = Field(
        description="Null where the kernel is unranked. A size that data decides is null."
    )
    bound: list[int] | None = Field(
        None,
        description="Only if a size is null: the shape of the output's buffer. The launches then "
        "write one more output, an int64 for each null size of each output, in order.",
    )


class Output(_Closed):
    name: OutputName = None
    dtype: str
    shape: list[int]
    data: Any = Field(description="Nested lists. In a binary answer the bytes follow the JSON.")


class KeptOutput(_Closed):
    name: OutputName = None
    dtype: str
    shape: list[int]
    tensor: str = Field(description="The id that later requests name it by.")


class KeptTensor(KeptOutput):
    device: Literal["cpu", "gpu"]
    worker: str


class TensorsAnswer(_Closed):
    tensors: list[KeptTensor]


class Artifacts(_Closed):
    ptx: str
    cubin: str


class CompileAnswer(_Closed):
    model: ModelVersion = None
    id: str
    cached: bool = Field(description="False only for the request that did the compiling.")
    target: str
    inputs: list[InputType]
    outputs: list[OutputType]
    artifacts: Artifacts
    alignment: int = Field(description="Every buffer's address must be a multiple of this.")
    scratch_bytes: list[int]
    status: int | None = Field(
        description="The scratch buffer that holds the status word, if a kernel can fail or be "
        "stopped: an int32 to set to 0 before the launches. A run that fails sets it."
    )
    faults: list[Fault] = Field(description="What each value of the status word means.")
    launches: list[Launch] | None = Field(
        description="In order. Null for an unranked kernel, and where there are `steps`."
    )
    steps: list[Step] | None = Field(
        description="Only where data decides which launches are made, or they are too many to "
        "write out: the launches within repeats, loops and branches."
    )
    abi: Abi | None = Field(description="Only for an unranked kernel.")
    timings_ms: Timings


class Source(_Closed):
    """A line and a column of an expression, or a model's node, or the op of an op's request."""

    line: int | None = None
    column: int | None = None
    node: str | None = None


class KernelTime(_Closed):
    entry: str
    calls: int
    ms: float = Field(description="Of all its calls together.")
    sources: list[Source]


class ExecuteAnswer(_Closed):
    model: ModelVersion = None
    outputs: list[Output | KeptOutput]
    device: Literal["cpu", "gpu"]
    worker: str
    kernel: str | None = Field(description="The GPU kernel's id.")
    cached: bool
    timings_ms: Timings
    profile: list[KernelTime] | None = Field(
        default=None, description="If the request asks: the kernels that ran, the slowest first."
    )
    batch_size: int = Field(
        default=1, description="How many requests ran as one, and share its times. Left out if 1."
    )


class Stages(_Closed):
    tf: str
    hlo: str
    lhlo: str
    scalar: str
    llvm: str
    ptx: str


class ExplainAnswer(_Closed):
    stages: Stages


class InputNames(BaseModel):
    inputs: list[str]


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


class TensorSpec(_Closed):
    name: str
    dtype: str
    shape: list[int | str | None] = Field(description="A size that varies is a name, or null.")


class Model(_Closed):
    name: str
    version: int
    inputs: list[TensorSpec]
    outputs: list[TensorSpec]
    precision: Precision = Field(default="highest", description="Left out if it is `highest`.")
    warm: list[dict[str, list[int]]] = Field(
        default=[], description="The inputs' shapes in each example. Left out if there is none."
    )
    batching: bool | None = Field(default=None, description="As the upload gave it, if it did.")
    batched: bool | None = Field(
        default=None,
        description="Whether requests that wait together run as one. Left out until that is known.",
    )
    unbatched_reason: str | None = Field(default=None, description="Only if `batched` is false.")


class Models(_Closed):
    models: list[Model]


class Health(_Closed):
    status: Literal["ok"]
