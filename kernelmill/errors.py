"""What the client raises."""


class KernelmillError(Exception):
    """`detail` names the cause and the fix. The rest is None where it does not apply."""

    def __init__(
        self,
        detail: str,
        status: int | None = None,
        request_id: str | None = None,
        line: int | None = None,
        column: int | None = None,
    ) -> None:
        super().__init__(detail)
        self.detail = detail
        self.status = status
        self.request_id = request_id
        self.line = line
        self.column = column


class RequestError(KernelmillError, ValueError):
    """The request is wrong or over a limit, so sending it again cannot help."""


class AccessError(KernelmillError):
    """401 or 403: the API key is missing or wrong, or the service refuses this address."""


class BusyError(KernelmillError):
    """429: the service was still full when the client stopped retrying."""


class UnavailableError(KernelmillError):
    """502, 503 or 507: a device or the model store is missing, has failed or is full."""


class DeadlineError(KernelmillError):
    """408 or 504, or the client's own timeout."""


class ServiceError(KernelmillError):
    """A fault in the service, or an answer that did not come from one."""


class TransportError(KernelmillError):
    """The service could not be reached, or the connection broke."""


_BY_STATUS = {
    401: AccessError,
    403: AccessError,
    408: DeadlineError,
    429: BusyError,
    502: UnavailableError,
    503: UnavailableError,
    504: DeadlineError,
    507: UnavailableError,
}


def error_type(status: int) -> type[KernelmillError]:
    return _BY_STATUS.get(status, RequestError if 400 <= status < 500 else ServiceError)


class JitError(RequestError):
    """A function under `jit` does something that cannot be traced. `line` is where."""
