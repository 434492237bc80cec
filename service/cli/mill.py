"""Where a command's work is done: by the service at --url, or in this process."""

import contextlib
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from service.cli.options import option
from service.errors import UsageError

if TYPE_CHECKING:
    from kernelmill import Client
    from service.cli.in_process import LocalMill

Url = Annotated[str | None, option("url", "A service to use. Default: this process.", "URL")]
ApiKey = Annotated[str | None, option("api-key", "That service's key, if it has keys.", "KEY")]


def check_linux(what: str) -> None:
    if sys.platform != "linux":
        raise UsageError(
            f"{what} needs Linux: run `kernelmill serve` there, and use it from here with --url"
        )


def open_mill(
    url: str | None, api_key: str | None, redis: str | None = None, cache_dir: Path | None = None
) -> "contextlib.closing[Client] | contextlib.closing[LocalMill]":
    if url is None:
        check_linux("running with no --url")
        from service.cli.in_process import LocalMill
        from service.settings import Settings

        return contextlib.closing(LocalMill(Settings.load(redis=redis, cache_dir=cache_dir)))
    return open_client(url, api_key)


def open_client(url: str, api_key: str | None) -> "contextlib.closing[Client]":
    # httpx can do without its own command line, whose imports would be a fifth of our time.
    sys.modules.setdefault("httpx._main", None)  # type: ignore[arg-type]
    from kernelmill import Client

    try:
        return contextlib.closing(Client(url, api_key))
    except ValueError as error:
        raise UsageError(str(error)) from None
