"""`kernelmill worker`."""

import functools
from typing import TYPE_CHECKING, Annotated

from service.cli.mill import check_linux
from service.cli.options import Redis, option
from service.errors import UnavailableError, UsageError

if TYPE_CHECKING:
    from service.settings import Settings


def worker(
    redis: Redis = None,
    device: Annotated[
        str, option("device", "Default: gpu, which starts a worker for each one.", "gpu|cpu")
    ] = "gpu",
    check: Annotated[
        bool, option("check", "Start nothing, and fail unless this host has a live worker.")
    ] = False,
) -> None:
    """Run jobs for the services that share a Redis."""
    check_linux("worker")
    from service.settings import Settings
    from service.system.logs import configure_logging

    if device.lower() not in ("cpu", "gpu"):
        raise UsageError(f"the device must be gpu or cpu, not {device!r}")
    settings = Settings.load(redis=redis)
    configure_logging(settings.log_level)
    if check:
        return _check(settings, device.lower())
    from service.factory import pooled_engine
    from service.fleet.command import run_workers

    open_engine = functools.partial(pooled_engine, takes_helpers=True)
    run_workers(settings, "cpu" if device.lower() == "cpu" else "gpu", open_engine)


def _check(settings: "Settings", device: str) -> None:
    import socket

    from redis import RedisError

    from service.fleet.connections import open_redis
    from service.fleet.registry import WorkerRegistry

    registry = WorkerRegistry(open_redis(settings))
    try:
        registry.refresh()
    except RedisError as error:
        raise UnavailableError(f"Redis has failed: {error}") from None
    host = socket.gethostname()
    names = [x.name for x in registry.live if x.device == device and x.name.startswith(f"{host}:")]
    if not names:
        raise UnavailableError(f"no {device.upper()} worker of {host} is live")
    print(*names, sep="\n")
