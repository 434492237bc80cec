"""The OpenAPI spec."""

from collections.abc import Sequence

from fastapi.openapi.utils import get_openapi
from fastapi.routing import APIRoute
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema
from starlette.routing import BaseRoute

from kernelmill import wire
from service.api import problems
from service.api.access import is_open
from service.api.answering import schemas
from service.api.open_inference.answers import InferenceError
from service.engine.answers import Json

_REFERENCE = "#/components/schemas/{model}"
_MEANINGS = {
    400: "The body or its framing is malformed",
    401: "The service has API keys, and the request has none of them",
    403: "The key may only run; or with no keys, the request is foreign or came through a proxy",
    404: "What the request names does not exist, or no longer does",
    408: "The body arrived too slowly",
    413: "The body is over a limit",
    415: "The body is compressed, or of another type",
    422: "The program or its inputs are wrong, or over a limit",
    429: "The service is full; try again after Retry-After seconds",
    500: "A fault in Kernelmill",
    503: "No suitable device is live, it is full or ran out of memory, or the model store failed",
    504: "The work ran past its time limit and was stopped",
    507: "The model store's disk, or the temporary folder, is full",
}
POST_FAILURES = (400, 404, 408, 413, 415, 422, 429, 500, 503, 504)

# The models that `content` has referred to, each of which the spec must then define.
_referred_to: dict[type[BaseModel], None] = {}


def in_path(name: str) -> Json:
    return {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}


def content(media_type: str, model: type[BaseModel] | None = None) -> Json:
    if model:
        _referred_to[model] = None
        return {media_type: {"schema": {"$ref": _REFERENCE.format(model=model.__name__)}}}
    binary = {} if media_type.startswith("text/") else {"format": "binary"}
    return {media_type: {"schema": {"type": "string", **binary}}}


def failures(*statuses: int) -> dict[int | str, Json]:
    problem = content(problems.MEDIA_TYPE, schemas.Problem)
    return {status: {"description": _MEANINGS[status], "content": problem} for status in statuses}


def request_body(model: type[BaseModel], required: bool = True, **other_content: Json) -> Json:
    """Describe a JSON body. FastAPI cannot infer it, as routes stream their own bodies."""
    accepted = {**content("application/json", model), **other_content}
    return {"requestBody": {"required": required, "content": accepted}}


_FRAMING = {"description": "In a binary body, its JSON's size.", "schema": {"type": "integer"}}
BINARY_ANSWER: dict[int | str, Json] = {
    200: {"content": content(wire.MEDIA_TYPE), "headers": {wire.HEADER_LENGTH: _FRAMING}}
}


def binary_request_body(model: type[BaseModel]) -> Json:
    """Describe a body of JSON that tensors' bytes may follow."""
    framing = {"name": wire.HEADER_LENGTH, "in": "header", **_FRAMING}
    return {**request_body(model, **content(wire.MEDIA_TYPE)), "parameters": [framing]}


def describe(routes: Sequence[BaseRoute], root_path: str) -> Json:
    """The whole spec: FastAPI's, with the security scheme and the errors of every route."""
    for route in routes:
        if isinstance(route, APIRoute):
            route.operation_id = route.unique_id = route.name
    spec = get_openapi(
        title="Kernelmill",
        version="1",
        description="Compiles tensor ops and expressions to GPU kernels, and runs them.",
        routes=routes,
        servers=[{"url": root_path}] if root_path else None,
    )
    spec["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    for path, operations in spec["paths"].items():
        for operation in operations.values():
            if not is_open(path):
                operation["security"] = [{"key": []}, {}]
            refusals = failures(403) if is_open(path) else failures(401, 403)
            answers = operation["responses"] | {str(code): one for code, one in refusals.items()}
            if problems.is_open_inference(path):
                error = {"content": content("application/json", InferenceError)}
                answers |= {code: one | error for code, one in answers.items() if code >= "400"}
            operation["responses"] = dict(sorted(answers.items()))
    _, extra = models_json_schema(
        [(x, "validation") for x in _referred_to], ref_template=_REFERENCE
    )
    spec["components"]["schemas"] |= extra["$defs"]
    return spec
