"""Stored models."""

import asyncio
import contextlib
from typing import Annotated, get_args

from fastapi import APIRouter, Path, Request, Response

from compiler.request import Precision
from service.api import spec
from service.api.answering import schemas
from service.api.answering.responses import json_response
from service.api.exchange import Exchange
from service.api.reading.upload import FormReader
from service.model_store.store import explaining_disk_errors
from service.models.names import Reference, checked_name
from service.system.deadline import DeadlineError

router = APIRouter(tags=["Models"], responses=spec.failures(429, 503, 504))

Name = Annotated[str, Path(description="A model's name.", examples=["my-model"])]
NameAndVersion = Annotated[
    str, Path(description="`NAME`, or `NAME:VERSION`.", examples=["my-model"])
]

_FILE = {"type": "string", "format": "binary"}
_FORM = {
    "type": "object",
    "required": ["program"],
    "additionalProperties": False,
    "properties": {
        "program": {**_FILE, "description": "Its file name's ending gives its format."},
        "weights": {"type": "array", "items": _FILE},
        "inputs": {
            "type": "string",
            "description": 'JSON, such as [{"name": "x", "dtype": "float32", "shape": ["N", 512]}]',
        },
        "warm": {
            "type": "string",
            "description": 'JSON: example shapes to compile at once, such as [{"x": [1, 512]}]',
        },
        "batching": {
            "type": "boolean",
            "description": "True lets batching change last bits, and false turns it off. "
            "By default requests are batched only where every bit is kept.",
        },
        "precision": {
            "type": "string",
            "enum": list(get_args(Precision)),
            "description": "For each request that gives none. By default it is `highest`.",
        },
    },
}


@router.get("/v1/models", response_model=schemas.Models)
async def models(request: Request) -> Response:
    """The latest version of each model, or the latest sound one if its record is damaged."""
    exchange = Exchange.of(request)
    repository = exchange.runtime.models
    described = await exchange.run(repository.surveys, lambda _: repository.store.describe_all())
    return json_response({"models": list(map(exchange.runtime.batcher.describe, described))})


@router.get("/v1/models/{name}", response_model=schemas.Model, responses=spec.failures(404, 422))
async def model(request: Request, name: NameAndVersion) -> Response:
    """The inputs and outputs of a model's latest version, or of the one named."""
    exchange = Exchange.of(request)
    described = await exchange.describe_model(Reference.parse(name))
    return json_response(exchange.runtime.batcher.describe(described))


@router.put(
    "/v1/models/{name}",
    response_model=schemas.Model,
    responses=spec.failures(*spec.POST_FAILURES, 507),
    openapi_extra={
        "requestBody": {"required": True, "content": {"multipart/form-data": {"schema": _FORM}}}
    },
)
async def upload_model(request: Request, name: Name) -> Response:
    """Check a program and its weights, and store them as the model's next version."""
    exchange = Exchange.of(request)
    exchange.caller.check_may("upload")
    exchange.count_as_long()
    repository = exchange.runtime.models
    exchange.limit_seconds = exchange.runtime.settings.import_seconds
    checked_name(name)
    form = FormReader(exchange)
    scratch = contextlib.ExitStack()
    try:
        with explaining_disk_errors():
            folder = await asyncio.to_thread(
                scratch.enter_context, repository.store.scratch.folder()
            )
            upload = await form.read_into(folder)
        async with exchange.with_deadline() as deadline:
            added = await repository.add(name, upload, folder, deadline)
    finally:
        await asyncio.to_thread(scratch.close)  # Removing gigabytes takes a while.
    # The version is stored, so the answer says so even if its warming fails or takes too long.
    with contextlib.suppress(DeadlineError):
        async with exchange.with_deadline():
            await exchange.runtime.warmer.warm(added)
    return json_response(added.describe())


@router.delete("/v1/models/{name}", status_code=204, responses=spec.failures(404, 422))
async def delete_model(request: Request, name: NameAndVersion) -> Response:
    """Remove every version of a model, or the one named. Requests in flight finish."""
    exchange = Exchange.of(request)
    exchange.caller.check_may("delete")
    exchange.limit_seconds = exchange.runtime.settings.import_seconds
    async with exchange.with_deadline():
        await exchange.runtime.models.delete(Reference.parse(name))
    return Response(status_code=204)
