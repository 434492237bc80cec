"""Errors as RFC 9457 problems or, under /v2, in the Open Inference Protocol's form."""

import errno
import json
import logging
from collections.abc import Mapping
from http import HTTPStatus
from typing import NamedTuple

from starlette.exceptions import HTTPException
from starlette.responses import Response

from compiler.errors import CompilerError, ProgramError, ValuesNeeded
from service.errors import BusyError, NotFoundError, StoreFullError, TooLargeError, UnavailableError
from service.system.deadline import DeadlineError
from service.system.logs import request_id

MEDIA_TYPE = "application/problem+json"

log = logging.getLogger(__name__)

_TRY_AGAIN = {"Retry-After": "1"}


class _Problem(NamedTuple):
    status: int
    detail: str
    headers: Mapping[str, str] | None = None
    position: Mapping[str, int | None] = {}


def problem_for(error: Exception, path: str = "") -> Response:
    """The answer to any exception, in the form of the protocol that the path belongs to."""
    status, detail, headers, position = _classified(error)
    if is_open_inference(path):
        return Response(
            json.dumps({"error": detail}),
            400 if status == 422 else status,
            headers,
            "application/json",
        )
    problem = {
        "type": "about:blank",
        "title": HTTPStatus(status).phrase,
        "status": status,
        "detail": detail,
        **position,
        "request_id": request_id.get(),
    }
    return Response(json.dumps(problem), status, headers, MEDIA_TYPE)


def is_open_inference(path: str) -> bool:
    return f"{path}/".startswith("/v2/")


def _classified(error: Exception) -> _Problem:
    """An error's status and message. Only messages written for users are repeated to them."""
    match error:
        case HTTPException():
            return _Problem(error.status_code, error.detail, error.headers)
        case ValuesNeeded():
            place = {"line": error.line, "column": error.column} if error.line else {}
            return _Problem(422, str(error), position={**place, "input": error.position})
        case ProgramError(line=None):
            return _Problem(422, str(error))
        case ProgramError():
            return _Problem(422, str(error), position={"line": error.line, "column": error.column})
        case NotFoundError():
            return _Problem(404, str(error))
        case StoreFullError():
            return _Problem(507, str(error))
        case TooLargeError():
            return _Problem(413, str(error))
        case BusyError():
            return _Problem(429, str(error), _TRY_AGAIN)
        case UnavailableError():
            return _Problem(503, str(error))
        case MemoryError() | OSError(errno=errno.ENOMEM):
            return _Problem(503, "the service ran out of memory; send smaller tensors")
        case DeadlineError():
            return _Problem(504, str(error))
    log.error("the request failed", exc_info=error)
    cause = str(error) if isinstance(error, CompilerError) else "the service failed"
    return _Problem(500, f"{cause}; this is a fault in Kernelmill, and its log has the details")
