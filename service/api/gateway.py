"""What happens around every request: its id, access, its share of memory, errors and records."""

import logging
import os
import re
import time

from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from service.api.access import Access
from service.api.exchange import Exchange
from service.api.problems import problem_for
from service.scheduling.runtime import Runtime
from service.system import logs

log = logging.getLogger(__name__)

CLIENT_GONE = 499  # This is nginx's status for it, and appears only in logs and metrics.

_USABLE_ID = re.compile(rb"[\w.:-]{1,64}")
_POLLED_ROUTES = frozenset({"/healthz", "/readyz", "/metrics"})


class Gateway:
    """Plain ASGI middleware: Starlette's class-based kind would double the cost of a request."""

    def __init__(self, app: ASGIApp, runtime: Runtime) -> None:
        self._app = app
        self._runtime = runtime
        self._access = Access(runtime.settings.keys, runtime.settings.keys_that_only_run)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        exchange = scope["exchange"] = Exchange(self._runtime, scope, receive)
        scope["access"] = self._access
        request_id = exchange.headers.get(b"x-request-id", b"")
        if not _USABLE_ID.fullmatch(request_id):
            request_id = os.urandom(8).hex().encode()
        logs.request_id.set(request_id.decode())
        status = CLIENT_GONE

        async def send_marked(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                marks = (b"x-request-id", request_id), (b"x-content-type-options", b"nosniff")
                message["headers"] = [*message.get("headers", ()), *marks]
            await send(message)

        try:
            exchange.begin(self._access.check(scope, exchange.headers))
            await self._app(scope, receive, send_marked)
        except ClientDisconnect:
            pass
        except Exception as error:
            if status != CLIENT_GONE:  # Part of an answer has gone out.
                raise
            await problem_for(error, scope["path"])(scope, receive, send_marked)
        finally:
            exchange.end()
            del scope["exchange"]  # This breaks a cycle that only the collector would free.
            self._record(scope, status, time.perf_counter() - exchange.started)

    def _record(self, scope: Scope, status: int, seconds: float) -> None:
        # Only the route's pattern is recorded. The URL is the caller's text, and may hold a secret.
        route = scope["route"].path if "route" in scope else "other"
        self._runtime.metrics.observe_request(route, status, seconds)
        level = logging.DEBUG if status == 200 and route in _POLLED_ROUTES else logging.INFO
        log.log(level, "%s %s %d %.1f ms", scope["method"], route, status, seconds * 1e3)
