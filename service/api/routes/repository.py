"""Triton's extensions to the Open Inference Protocol: the model repository, and statistics."""

from fastapi import APIRouter, Request, Response

from service.api import spec
from service.api.answering.responses import json_response
from service.api.exchange import Exchange
from service.api.open_inference import answers
from service.api.open_inference.requests import ControlRequest, IndexRequest
from service.api.reading.body import Body
from service.api.routes.inference import TAG, model_route, open_checked, reference_of
from service.engine.answers import Json

router = APIRouter(tags=[TAG], responses=spec.failures(429, 503, 504))

_BODY_FAILURES = (400, 408, 413, 415)
_CONTROL: Json = {
    "responses": {
        200: {"description": "Done. The answer is empty."},
        **spec.failures(404, *_BODY_FAILURES),
    },
    "response_class": Response,
    "openapi_extra": {
        **spec.request_body(ControlRequest, required=False),
        "parameters": [spec.in_path("name")],
    },
}


@router.post(
    "/v2/repository/index",
    response_model=list[answers.IndexEntry],
    responses=spec.failures(*_BODY_FAILURES),
    openapi_extra=spec.request_body(IndexRequest, required=False),
)
async def repository_index(request: Request) -> Response:
    """Every version of every model. Each is ready unless it is damaged or has been unloaded."""
    exchange = Exchange.of(request)
    repository = exchange.runtime.models
    asked = await Body(exchange).parse(IndexRequest, if_empty=b"{}")
    states = await exchange.run(repository.surveys, lambda _: repository.store.states())
    entries = []
    for name, version, damage in states:
        reason = damage or ("unloaded" if name in repository.unloaded else "")
        if not (reason and asked.ready):
            state = "UNAVAILABLE" if reason else "READY"
            entries.append(
                {"name": name, "version": str(version), "state": state, "reason": reason}
            )
    return json_response(entries)


@router.post("/v2/repository/models/{name}/load", **_CONTROL)
async def load_model(request: Request) -> Response:
    """Open a model's latest version and check its blobs now, ahead of its first call."""
    exchange = Exchange.of(request)
    exchange.caller.check_may("load")
    exchange.limit_seconds = exchange.runtime.settings.import_seconds
    (await Body(exchange).parse(ControlRequest, if_empty=b"{}")).check()
    await open_checked(request)
    return Response()


@router.post("/v2/repository/models/{name}/unload", **_CONTROL)
async def unload_model(request: Request) -> Response:
    """Close a model and drop its weights from the devices. It stays stored, and a call loads it."""
    exchange = Exchange.of(request)
    exchange.caller.check_may("unload")
    await Body(exchange).parse(ControlRequest, if_empty=b"{}")
    async with exchange.with_deadline():
        await exchange.runtime.models.unload(reference_of(request).name)
    return Response()


@router.get("/v2/models/stats", response_model=answers.StatisticsAnswer)
async def all_statistics(request: Request) -> Response:
    """This service's counts and times for every version of every model."""
    exchange = Exchange.of(request)
    repository = exchange.runtime.models
    found = await exchange.run(repository.surveys, lambda _: repository.store.all_versions())
    return _statistics(exchange, found)


@model_route(router, "GET", "/stats", response_model=answers.StatisticsAnswer)
async def model_statistics(request: Request) -> Response:
    """This service's counts and times for each of a model's versions, or for the one named."""
    exchange, reference = Exchange.of(request), reference_of(request)
    return _statistics(exchange, {reference.name: await exchange.model_versions(reference)})


def _statistics(exchange: Exchange, versions: dict[str, list[int]]) -> Response:
    describe = exchange.runtime.statistics.describe
    return json_response({"model_stats": [describe(x, n) for x in versions for n in versions[x]]})
