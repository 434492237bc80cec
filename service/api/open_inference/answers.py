"""The Open Inference Protocol's answers. As under /v1, the classes only serve the OpenAPI spec."""

from typing import Any, Literal

from pydantic import BaseModel, Field

from service.api.open_inference.requests import DATATYPES, InputParameters
from service.engine.answers import Json


def tensor_metadata(spec: Json) -> Json:
    shape = [size if isinstance(size, int) else -1 for size in spec["shape"]]
    return {"name": spec["name"], "datatype": DATATYPES[spec["dtype"]], "shape": shape}


def tensor_config(spec: Json) -> Json:
    name, datatype, shape = tensor_metadata(spec).values()
    return {"name": name, "data_type": f"TYPE_{datatype}", "dims": shape}


class InferenceError(BaseModel):
    error: str


class ServerLive(BaseModel):
    live: bool


class ServerReady(BaseModel):
    ready: bool


class ModelReady(ServerReady):
    name: str


class ServerMetadata(BaseModel):
    name: str
    version: str
    extensions: list[str]


class TensorMetadata(BaseModel):
    name: str
    datatype: str
    shape: list[int]


class ModelMetadata(BaseModel):
    name: str
    versions: list[str]
    platform: str
    inputs: list[TensorMetadata]
    outputs: list[TensorMetadata]


class TensorConfig(BaseModel):
    name: str
    data_type: str
    dims: list[int]


class ModelConfig(BaseModel):
    name: str
    platform: str
    backend: str
    max_batch_size: Literal[0]
    input: list[TensorConfig]
    output: list[TensorConfig]


class InferOutput(TensorMetadata):
    parameters: InputParameters | None = None
    data: list[Any] | None = Field(
        default=None, description="Flat, unless the bytes follow the JSON."
    )


class InferAnswer(BaseModel):
    model_name: str
    model_version: str
    id: str | None = None
    outputs: list[InferOutput]


class IndexEntry(BaseModel):
    name: str
    version: str
    state: Literal["READY", "UNAVAILABLE"]
    reason: str


class Duration(BaseModel):
    count: int
    ns: int


class InferenceDurations(BaseModel):
    success: Duration
    fail: Duration
    compute_input: Duration = Field(description="Reading and planning.")
    queue: Duration = Field(description="Waiting, compiling, and the way to a worker and back.")
    compute_infer: Duration
    compute_output: Duration
    cache_hit: Duration
    cache_miss: Duration


class BatchStatistics(BaseModel):
    batch_size: int = Field(description="How many requests ran together.")
    compute_input: Duration
    compute_infer: Duration
    compute_output: Duration


class VersionStatistics(BaseModel):
    name: str
    version: str
    last_inference: int = Field(description="In milliseconds since 1970, or 0.")
    inference_count: int
    execution_count: int
    inference_stats: InferenceDurations
    batch_stats: list[BatchStatistics]


class StatisticsAnswer(BaseModel):
    model_stats: list[VersionStatistics]
