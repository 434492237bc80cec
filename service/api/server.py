"""The application on a socket."""

import functools
import gc
import logging
import socket

import uvicorn

from compiler.request import Program, Request
from service.api.access import is_loopback
from service.api.app import create_app
from service.api.http_protocol import HttpProtocol
from service.errors import UsageError
from service.scheduling.runtime import Runtime
from service.settings import Settings

log = logging.getLogger(__name__)

# Clients and proxies drop an idle connection sooner than this, so none reuses one as it closes.
_KEEP_ALIVE_SECONDS = 75


def serve(runtime: Runtime) -> None:
    """Serve until SIGINT or SIGTERM. Requests in flight are then given time to finish."""
    config = uvicorn.Config(
        create_app(runtime),
        http=functools.partial(HttpProtocol, runtime.settings),  # type: ignore[arg-type]
        ws="none",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=round(runtime.settings.execute_seconds) + 1,
    )
    # The first plan imports the GPU back end, which would hold up the event loop.
    runtime.engine.plan(Request(Program.of("Exp"), dtype="float32"), runtime.default_target)
    with _listen(runtime.settings) as listener:
        host, port = listener.getsockname()[:2]
        log.info("serving on http://%s:%d", f"[{host}]" if ":" in host else host, port)
        if not runtime.settings.keys:
            log.info("there are no API keys, so any program on this machine may call")
        gc.freeze()  # Collections during requests then skip what the imports made.
        uvicorn.Server(config).run([listener])


def _listen(settings: Settings) -> socket.socket:
    try:
        # IPv4 is preferred, as that is what "localhost" is to most clients.
        family, *_, address = min(
            socket.getaddrinfo(settings.host, settings.port, type=socket.SOCK_STREAM)
        )
        if not settings.keys and not is_loopback(str(address[0])):
            raise UsageError(
                f"refusing to listen on {settings.host} with no API keys, as anyone who reaches "
                "it could use this machine; set --api-keys, or use --host 127.0.0.1"
            )
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        raise UsageError(
            f"cannot listen on {settings.host} port {settings.port}: {error}"
        ) from None
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        # Only the kernel can tell a client that has stopped reading from one that is slow.
        milliseconds = round(settings.stall_seconds * 1000)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)
    return listener
