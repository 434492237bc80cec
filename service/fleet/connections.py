"""The two ways into the fleet's Redis: directly, and through Celery. Nothing waits for ever."""

import os
from typing import Any
from urllib.parse import quote

import redis
from celery import Celery
from kombu import Exchange, Queue
from redis.connection import PythonRespSerializer, parse_url

from kernel_cache.redis_store import connect
from service.errors import UsageError
from service.settings import Settings

TASK = "kernelmill.execute"

_UNCOPIED_BYTES = 2**14


def queue_name(address: str) -> str:
    """The Celery queue of an address, which is a kind of device or a holder id.

    A worker reads its device's queue, and its own for jobs on the tensors that it keeps.
    """
    return f"kernelmill:queue:{address}"


def celery_queue(name: str) -> Any:
    """A Redis list needs no declaring, and so Kombu touches no key outside `kernelmill:`."""
    return Queue(name, Exchange(""), routing_key=name, no_declare=True)


def open_redis(settings: Settings) -> Any:
    return connect(
        _url(settings),
        _timeout_seconds(settings),
        socket_read_size=2**20,
        # Unlike hiredis's packer, this one sends a tensor from where it lies.
        command_packer=PythonRespSerializer(_UNCOPIED_BYTES, redis.Redis().get_encoder().encode),
    )


def make_celery(settings: Settings) -> Any:
    """Celery only wakes a worker for each job. Order, results, retries and limits are our own."""
    timeout = _timeout_seconds(settings)
    url, tls = _broker_address(_url(settings))
    # Such variables are meant for some other program, and would override what is set here.
    for name in [name for name in os.environ if name.startswith("CELERY_")]:
        del os.environ[name]
    app = Celery("kernelmill", fixups=[])
    app.conf.update(
        broker_url=url,
        broker_use_ssl=tls,
        broker_transport_options={
            "socket_timeout": timeout,
            "socket_connect_timeout": timeout,
            "health_check_interval": timeout,
            "max_retries": 0,
            "priority_steps": [0],
            # Kombu's own redelivery takes an hour, and would give a bad job more than two tries.
            "ack_emulation": False,
        },
        broker_connection_retry_on_startup=True,
        broker_channel_error_retry=True,
        # One retry gets a new connection, as the old one may lead to what is now a replica.
        task_publish_retry_policy={"max_retries": 1, "interval_start": 0},
        task_ignore_result=True,
        task_serializer="json",
        accept_content=["json"],
        worker_prefetch_multiplier=1,
        worker_enable_remote_control=False,
        worker_disable_rate_limits=True,
    )
    return app


def _url(settings: Settings) -> str:
    if settings.redis is None:
        raise UsageError("a worker needs the Redis that the service uses: give --redis URL")
    return settings.redis.get_secret_value()


def _timeout_seconds(settings: Settings) -> float:
    return settings.lease_seconds / 2


def _broker_address(url: str) -> tuple[str, dict[str, Any] | None]:
    """Translate a URL of redis-py's into Kombu's URL and TLS options.

    By default Kombu would check no certificate.
    """
    parts = parse_url(url)  # type: ignore[no-untyped-call]
    login = ":".join(quote(parts.get(name, ""), safe="") for name in ("username", "password"))
    database = parts.get("db", 0)
    if "path" in parts:
        return f"redis+socket://{login}@{quote(parts['path'])}?virtual_host={database}", None
    host = parts.get("host", "localhost")
    address = f"{f'[{host}]' if ':' in host else host}:{parts.get('port', 6379)}"
    tls = {name: value for name, value in parts.items() if name.startswith("ssl_")}
    checks = {"ssl_cert_reqs": "required", "ssl_check_hostname": True}
    is_tls = url.startswith("rediss:")
    return f"redis://{login}@{address}/{database}", checks | tls if is_tls else None
