"""`kernelmill serve`."""

import logging
import os
import signal
import sys
import threading
from typing import Annotated

from service.cli.mill import check_linux
from service.cli.options import CacheDir, Redis, option
from service.errors import UsageError

_LAST_SECONDS = 5


def serve(
    host: Annotated[
        str | None, option("host", "Default: 127.0.0.1. Beyond loopback needs --api-keys.", "HOST")
    ] = None,
    port: Annotated[
        int | None, option("port", "Default: 8000. 0 takes any free one.", "PORT")
    ] = None,
    redis: Redis = None,
    cache_dir: CacheDir = None,
    store: Annotated[
        str | None,
        option("store", "A folder or s3:// URL for models. Default: the user's data.", "PLACE"),
    ] = None,
    api_keys: Annotated[
        str | None, option("api-keys", "Bearer keys, one of which the API then needs.", "K1,K2")
    ] = None,
    run_keys: Annotated[
        str | None, option("run-keys", "More keys, which cannot change the models.", "K1,K2")
    ] = None,
    root_path: Annotated[
        str | None, option("root-path", "The prefix that a proxy strips from each path.", "PATH")
    ] = None,
    target: Annotated[
        str | None, option("target", "What to compile for when a request does not say.", "SM")
    ] = None,
    require_gpu: Annotated[
        bool, option("require-gpu", "Answer 503, not from the CPU, when no GPU is live.")
    ] = False,
) -> None:
    """Serve the HTTP API."""
    check_linux("serve")
    from service.factory import open_runtime
    from service.settings import Settings
    from service.system.logs import configure_logging

    settings = Settings.load(
        host=host,
        port=port,
        redis=redis,
        cache_dir=cache_dir,
        store=store,
        api_keys=_keys_in_environment() if api_keys is None else api_keys,
        run_keys=os.environ.get("KERNELMILL_RUN_KEYS") if run_keys is None else run_keys,
        root_path=root_path,
        target=target,
        require_gpu=require_gpu,
    )
    configure_logging(settings.log_level)
    # uvicorn drains first and then repeats the signal, which by default would skip the clean-up.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    with open_runtime(settings) as runtime:
        from service.api import server  # Imported while the compile processes warm up.

        try:
            server.serve(runtime)
        finally:
            _exit_soon()


def _exit_soon() -> None:
    """End the process soon, as Python would wait for a thread that is stuck in a kernel."""

    def abandon() -> None:
        logging.getLogger(__name__).error("exiting without the work that has not stopped")
        os._exit(1)

    timer = threading.Timer(_LAST_SECONDS, abandon)
    timer.daemon = True
    timer.start()


def _keys_in_environment() -> str | None:
    """The keys in either variable. Whoever sets one, even the client's, wants a closed service."""
    for name in ("KERNELMILL_API_KEYS", "KERNELMILL_API_KEY"):
        if name in os.environ:
            if not os.environ[name].strip():
                raise UsageError(f"{name} is empty; give it a key, or unset it to serve with none")
            return os.environ[name]
    return None
