"""Stored models over the Open Inference Protocol."""

import importlib.metadata
from collections.abc import Callable, Sequence
from typing import Any

from fastapi import APIRouter, Request, Response

from compiler.plan import Tensor
from kernelmill import wire
from service.api import spec
from service.api.answering import json_output
from service.api.answering.responses import ChunksResponse, json_response, json_text_response
from service.api.exchange import Exchange
from service.api.execution import plan_execution, run_plan
from service.api.open_inference import answers
from service.api.open_inference.requests import DATATYPES, InferRequest
from service.api.reading.body import Body
from service.api.reading.operands import read_operands
from service.api.routes.health import readyz
from service.engine.answers import Json
from service.errors import UnavailableError
from service.models.model import Model
from service.models.names import Reference
from service.scheduling.jobs import type_of

TAG = "Open Inference Protocol"
# Routes are matched in order, so inference has a router of its own that can come early.
infer_router = APIRouter(tags=[TAG])
router = APIRouter(tags=[TAG])

_PLATFORM = "kernelmill"
_LOOKUP_FAILURES = (400, 404, 429, 503, 504)


def model_route(
    router: APIRouter, method: str, suffix: str, **options: Any
) -> Callable[[Any], Any]:
    """A decorator that adds a route at two paths: a model's latest version, and a named one."""
    responses = {**spec.failures(*_LOOKUP_FAILURES), **options.pop("responses", {})}
    extra = options.pop("openapi_extra", {})

    def add(endpoint: Any) -> Any:
        for middle, names in (("", ["name"]), ("/versions/{version}", ["name", "version"])):
            in_path = map(spec.in_path, names)
            router.add_api_route(
                f"/v2/models/{{name}}{middle}{suffix}",
                endpoint,
                methods=[method],
                name=endpoint.__name__ + "_by_version" * bool(middle),
                responses=responses,
                openapi_extra={**extra, "parameters": [*in_path, *extra.get("parameters", ())]},
                **options,
            )
        return endpoint

    return add


@model_route(
    infer_router,
    "POST",
    "/infer",
    response_model=answers.InferAnswer,
    responses={**spec.BINARY_ANSWER, **spec.failures(408, 413, 415, 500)},
    openapi_extra=spec.binary_request_body(InferRequest),
)
async def infer(request: Request) -> Response:
    """Run a model. Tensors go as JSON or, with the binary extension, as bytes after it."""
    exchange = Exchange.of(request)
    body = Body(exchange)
    asked = await body.parse(InferRequest)
    model = await exchange.open_model(reference_of(request))
    with exchange.counted_for(model):
        return await _infer(exchange, body, asked, model)


async def _infer(exchange: Exchange, body: Body, asked: InferRequest, model: Model) -> Response:
    runtime = exchange.runtime
    wanted = asked.wanted_outputs(model)
    operands = await exchange.offload_if(
        body.is_long,
        lambda deadline: read_operands(
            asked.as_execute_request(model), model, runtime.engine.limits, deadline
        ),
    )
    plan = await plan_execution(exchange, body, operands)
    limit_bytes = runtime.settings.max_json_bytes

    def checked_json_size(types: Sequence[Tensor]) -> int:
        as_json = [types[at] for at, is_binary in wanted.items() if not is_binary]
        return json_output.checked_size(as_json, limit_bytes, "the parameter binary_data_output")

    # A probe only computes sizes that data decides, so its outputs are not yet the model's.
    json_bytes = 0 if plan.is_probe else checked_json_size(plan.outputs)
    execution = await run_plan(
        exchange, body, plan, operands, asked.device, json_bytes, model=model
    )
    types = list(map(type_of, execution.outputs))
    json_bytes = checked_json_size(types)

    outputs, raw = [], []
    for at, is_binary in wanted.items():
        array, dtype = execution.outputs[at], types[at].dtype
        name, datatype = model.signature.outputs[at].name, DATATYPES[dtype.name]
        fields: Json = {"name": name, "datatype": datatype, "shape": array.shape}
        if is_binary:
            fields["parameters"] = {"binary_data_size": array.nbytes}
            raw.append(array)
        outputs.append((fields, None if is_binary else array.reshape(-1)))
    rest = {"model_name": model.name, "model_version": str(model.version)}
    rest |= {} if asked.id is None else {"id": asked.id}
    text = await exchange.offload_if(
        json_bytes > json_output.INLINE_BYTES,
        lambda deadline: json_output.encode_answer(outputs, rest, limit_bytes, deadline),
    )
    if not raw:
        return json_text_response(text)
    frame = wire.Frame(text, raw)
    return ChunksResponse(frame, frame.http_headers)


@router.get("/v2", response_model=answers.ServerMetadata)
async def server_metadata() -> Response:
    """The server's name, version and extensions."""
    extensions = ["binary_tensor_data", "model_configuration", "model_repository", "statistics"]
    version = importlib.metadata.version("kernelmill")
    return json_response({"name": _PLATFORM, "version": version, "extensions": extensions})


@router.get("/v2/health/live", response_model=answers.ServerLive)
async def server_live() -> Response:
    """As /healthz."""
    return json_response({"live": True})


@router.get("/v2/health/ready", response_model=answers.ServerReady, responses=spec.failures(503))
async def server_ready(request: Request) -> Response:
    """As /readyz, and the model store answers."""
    await readyz(request)
    await Exchange.of(request).runtime.models.probe()
    return json_response({"ready": True})


@model_route(router, "GET", "", response_model=answers.ModelMetadata)
async def model_metadata(request: Request) -> Response:
    """A model's versions, inputs and outputs. A size that varies is -1."""
    model = await _describe(request)
    versions = await Exchange.of(request).model_versions(reference_of(request))
    tensors = {key: [*map(answers.tensor_metadata, model[key])] for key in ("inputs", "outputs")}
    return json_response(
        {"name": model["name"], "versions": [*map(str, versions)], "platform": _PLATFORM, **tensors}
    )


@model_route(router, "GET", "/config", response_model=answers.ModelConfig)
async def model_config(request: Request) -> Response:
    """The same, as Triton's configuration has it."""
    model = await _describe(request)
    tensors = {key: [*map(answers.tensor_config, model[f"{key}s"])] for key in ("input", "output")}
    fixed = {"platform": _PLATFORM, "backend": _PLATFORM, "max_batch_size": 0}
    return json_response({"name": model["name"], **fixed, **tensors})


@model_route(router, "GET", "/ready", response_model=answers.ModelReady)
async def model_ready(request: Request) -> Response:
    """The model has been opened, its blobs are sound, and each device has run its examples."""
    exchange = Exchange.of(request)
    if (name := reference_of(request).name) in exchange.runtime.models.unloaded:
        raise UnavailableError(f"the model {name!r} has been unloaded; load it, or call it")
    model = await open_checked(request)
    exchange.runtime.placement.choose_device("auto")
    return json_response({"name": model.name, "ready": True})


async def open_checked(request: Request) -> Model:
    """Open the model that the path names, check its blobs, and wait until it is warm."""
    exchange = Exchange.of(request)
    model, repository = await exchange.open_model(reference_of(request)), exchange.runtime.models
    await exchange.run(repository.surveys, lambda _: repository.store.check(model))
    async with exchange.with_deadline():
        if not await exchange.runtime.warmer.warm(model):
            raise UnavailableError(f"{model.reference} could not be warmed; the log says why")
    return model


def reference_of(request: Request) -> Reference:
    return Reference.parse(":".join(request.path_params.values()))


async def _describe(request: Request) -> Json:
    return await Exchange.of(request).describe_model(reference_of(request))
