"""Compiled kernels by id. An id fixes its content, so every answer may be kept for good."""

import re
from collections.abc import Callable
from typing import Annotated

from fastapi import APIRouter, HTTPException, Path, Request, Response

from compiler.request import HOST
from kernel_cache.entry import Entry
from kernelmill import wire
from service.api import spec
from service.api.answering import schemas
from service.api.answering.responses import json_response
from service.api.exchange import Exchange
from service.engine.answers import describe_entry

router = APIRouter(
    tags=["Kernels"],
    responses={304: {"description": "If-None-Match has the ETag"}, **spec.failures(404, 422, 429)},
)

KernelId = Annotated[str, Path(description="From a compile answer.")]

_ID = re.compile(r"[A-Za-z0-9_.-]{1,200}")


@router.get("/v1/kernels/{id}", response_model=schemas.Kernel)
async def kernel(request: Request, id: KernelId) -> Response:
    """What holds for a kernel whatever the shapes. Launch plans come from compiling."""
    root_path = Exchange.of(request).runtime.settings.root_path
    return await _cached_response(
        request, id, "json", lambda entry: json_response(describe_entry(entry, root_path))
    )


@router.get(
    "/v1/kernels/{id}/ptx",
    response_class=Response,
    responses={200: {"content": spec.content("text/plain")}},
)
async def ptx(request: Request, id: KernelId) -> Response:
    """The PTX, which a driver can compile for this architecture or any later one."""
    return await _cached_response(
        request, id, "ptx", lambda entry: Response(entry.ptx, media_type="text/plain")
    )


@router.get(
    "/v1/kernels/{id}/cubin",
    response_class=Response,
    responses={200: {"content": spec.content(wire.MEDIA_TYPE)}},
)
async def cubin(request: Request, id: KernelId) -> Response:
    """The cubin, for cuModuleLoadData."""
    return await _cached_response(
        request, id, "cubin", lambda entry: Response(entry.binary, media_type=wire.MEDIA_TYPE)
    )


async def _cached_response(
    request: Request, kernel_id: str, suffix: str, render: Callable[[Entry], Response]
) -> Response:
    runtime = Exchange.of(request).runtime
    cache = runtime.engine.cache
    entry = None
    if _ID.fullmatch(kernel_id):
        entry = cache.peek(kernel_id) or await runtime.local.compiles.run(cache.get, kernel_id)
    # A kernel that has only been part of a module has PTX, but no cubin of its own to serve.
    if entry is None or entry.metadata.get("target", HOST) == HOST or not entry.binary:
        raise HTTPException(
            404, "no such kernel is in the cache; it may have expired, so compile it again"
        )
    etag = f'"{entry.id}.{suffix}"'
    is_known = etag in request.headers.get("if-none-match", "")
    response = Response(status_code=304) if is_known else render(entry)
    response.headers["ETag"] = etag
    response.headers["Cache-Control"] = "max-age=31536000, immutable"
    response.headers["Content-Disposition"] = f'inline; filename="{entry.id}.{suffix}"'
    return response
