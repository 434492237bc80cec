"""Programs to C libraries."""

import contextlib
import errno
import io
import math
import tempfile
from collections.abc import Iterator
from typing import IO

from fastapi import APIRouter, Request, Response
from fastapi.responses import StreamingResponse

from kernelmill import wire
from service.api import spec
from service.api.exchange import Exchange
from service.api.reading.body import Body
from service.api.reading.requests import ExportRequest
from service.errors import StoreFullError
from service.models.exporting import write_export

router = APIRouter(tags=["Compile"], responses=spec.failures(*spec.POST_FAILURES, 507))

_MEDIA_TYPE = "application/zip"
# OpenAPI client generators take only application/octet-stream for bytes, so it is offered too.
_CONTENT = spec.content(_MEDIA_TYPE) | spec.content(wire.MEDIA_TYPE)
_CHUNK_BYTES = 2**20


@router.post(
    "/v1/export",
    response_class=Response,
    responses={200: {"content": _CONTENT, "description": "The library's folder, as a zip file."}},
    openapi_extra=spec.request_body(ExportRequest),
)
async def export(request: Request) -> Response:
    """Give a program as a C library that serves every value of its named sizes."""
    exchange = Exchange.of(request)
    runtime = exchange.runtime
    exchange.limit_seconds = 2 * runtime.settings.compile_seconds
    exchange.count_as_long()
    asked = await Body(exchange).parse_alone(ExportRequest)
    model = await exchange.open_model(reference) if (reference := asked.reference) else None
    fields, engine = asked.model_dump(exclude_none=True, exclude={"attrs"}), runtime.engine
    # Reading `program` refuses a malformed one here, before it waits in the queue.
    fields["attrs"] = asked.attrs if model is None and asked.program else None
    # A model's weights may be too large for memory. The file goes when it is closed or collected.
    weights = model.weights if model else ()
    is_large = sum(math.prod(x.shape) * x.dtype.itemsize for x in weights) > _CHUNK_BYTES
    with _explaining_a_full_disk():
        file: IO[bytes] = tempfile.TemporaryFile() if is_large else io.BytesIO()  # noqa: SIM115
        try:
            async with exchange.with_deadline() as deadline:
                arguments = fields, model, file, engine.compiler, engine.limits, deadline
                await runtime.local.compiles.run(write_export, *arguments)
        except OSError:
            file.close()  # Closing it frees its disk space at once.
            raise
    headers = {
        "Content-Length": str(file.tell()),
        # The exporter has refused any name but a C identifier.
        "Content-Disposition": f'attachment; filename="{asked.name}.zip"',
    }
    media_type = (
        wire.MEDIA_TYPE if request.headers.get("accept") == wire.MEDIA_TYPE else _MEDIA_TYPE
    )
    return StreamingResponse(_chunks(file), headers=headers, media_type=media_type)


@contextlib.contextmanager
def _explaining_a_full_disk() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        # Python reports ENOENT when it cannot write even a small file to any temporary folder.
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.ENOENT):
            raise
        raise StoreFullError(
            "the service's temporary folder has no room for this library; make room there, or "
            "start the service with TMPDIR set to a larger one"
        ) from None


def _chunks(file: IO[bytes]) -> Iterator[bytes]:
    with file:
        file.seek(0)
        yield from iter(lambda: file.read(_CHUNK_BYTES), b"")
