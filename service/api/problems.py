"""Errors as RFC 9457 problems."""

import errno
import json
import logging
from collections.abc import Mapping
from http import HTTPStatus

from starlette.exceptions import HTTPException
from starlette.responses import Response

from compiler.errors import CompilerError, ProgramError
from service.errors import BusyError, NotFoundError, TooLargeError, UnavailableError
from service.system.deadline import DeadlineError
from service.system.logs import request_id

MEDIA_TYPE = "application/problem+json"

log = logging.getLogger(__name__)

_TRY_AGAIN = {"Retry-After": "1"}


def problem_for(error: Exception) -> Response:
    """The answer to any exception. Only messages written for users are repeated to them."""
    match error:
        case HTTPException():
            return _problem(error.status_code, error.detail, error.headers)
        case ProgramError(line=None):
            return _problem(422, str(error))
        case ProgramError():
            return _problem(422, str(error), line=error.line, column=error.column)
        case NotFoundError():
            return _problem(404, str(error))
        case TooLargeError():
            return _problem(413, str(error))
        case BusyError():
            return _problem(429, str(error), _TRY_AGAIN)
        case UnavailableError():
            return _problem(503, str(error))
        case MemoryError() | OSError(errno=errno.ENOMEM):
            return _problem(503, "the service ran out of memory; send smaller tensors")
        case DeadlineError():
            return _problem(504, str(error))
    log.error("the request failed", exc_info=error)
    cause = str(error) if isinstance(error, CompilerError) else "the service failed"
    return _problem(500, f"{cause}; this is a fault in Kernelmill, and its log has the details")


def _problem(
    status: int, detail: str, headers: Mapping[str, str] | None = None, **position: int | None
) -> Response:
    problem = {
        "type": "about:blank",
        "title": HTTPStatus(status).phrase,
        "status": status,
        "detail": detail,
        **position,
        "request_id": request_id.get(),
    }
    return Response(json.dumps(problem), status, headers, MEDIA_TYPE)
