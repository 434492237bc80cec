"""The ASGI application."""

import functools

from fastapi import APIRouter, FastAPI, Request, Response
from starlette.exceptions import HTTPException

from service.api import spec
from service.api.gateway import Gateway
from service.api.problems import problem_for
from service.api.routes import (
    catalog,
    compile,
    execute,
    export,
    health,
    inference,
    inputs,
    kernels,
    models,
    pages,
    repository,
    tensors,
)
from service.scheduling.runtime import Runtime

ROUTERS: list[APIRouter] = [
    execute.router,
    compile.router,
    export.router,
    tensors.router,
    inference.infer_router,
    repository.router,  # It comes first, as /v2/models/{name} would match /v2/models/stats.
    inference.router,
    models.router,
    inputs.router,
    kernels.router,
    catalog.router,
    health.router,
    pages.router,
]

_ROUTING_FAILURES = {
    "Not Found": "there is no such route; /openapi.json lists them",
    "Method Not Allowed": "this route takes another method; the Allow header names it",
}


def create_app(runtime: Runtime) -> FastAPI:
    app = FastAPI(
        lifespan=lambda _: runtime.running(),
        docs_url=None,  # FastAPI's own pages load their scripts from the internet.
        redoc_url=None,
        redirect_slashes=False,  # A redirect would leave out a proxy's scheme and prefix.
        exception_handlers={HTTPException: _answer_http_error},
    )
    for router in ROUTERS:
        app.router.routes += router.routes  # `include_router` would add a level to every match.
    app.add_middleware(Gateway, runtime=runtime)
    describe = functools.partial(spec.describe, app.routes, runtime.settings.root_path)
    app.openapi = functools.cache(describe)  # type: ignore[method-assign]
    return app


async def _answer_http_error(request: Request, error: HTTPException) -> Response:
    error.detail = _ROUTING_FAILURES.get(error.detail, error.detail)
    return problem_for(error, request.scope["path"])
