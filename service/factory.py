"""The cache, the engine and the runtime that a set of settings describes, wired together."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from kernel_cache.cache import KernelCache
from service.devices.base import Device
from service.devices.cpu import CpuDevice
from service.devices.cuda.process import CudaProcess, open_gpu
from service.engine import Compiler, Engine
from service.engine.self_check import check_gpu
from service.errors import UnavailableError, UsageError
from service.executor.compile_pool import CompilePool
from service.settings import Settings

if TYPE_CHECKING:
    from service.scheduling.runtime import Runtime

_SPARE_COMPILERS = 3


def open_cache(settings: Settings) -> KernelCache:
    if not settings.redis:
        return settings.open_cache()
    from kernel_cache.redis_store import RedisStore  # Slow to import, and often not needed.

    url, wait_seconds = settings.redis.get_secret_value(), settings.cache_wait_seconds
    try:
        store = RedisStore(url, ttl_seconds=settings.cache_ttl_seconds, wait_seconds=wait_seconds)
    except (TypeError, ValueError):
        raise UsageError("the Redis URL has an option that is unknown or malformed") from None
    return settings.open_cache(store)


def make_engine(
    settings: Settings, *, gpu: Device | None = None, compiler: Compiler | None = None
) -> Engine:
    """An engine on the shared cache. With no `compiler` it compiles in this process."""
    return Engine(
        gpu=gpu,
        cpu=CpuDevice(settings.cpu_threads),
        cache=open_cache(settings),
        compiler=compiler,
        limits=settings.limits,
        max_output_bytes=settings.max_output_bytes,
        max_kept_bytes=settings.max_kept_bytes,
    )


@contextlib.contextmanager
def pooled_engine(
    settings: Settings,
    open_gpu: Callable[[], Device | None] = lambda: None,
    *,
    takes_helpers: bool = False,
) -> Iterator[Engine]:
    """An engine that compiles in subprocesses, which warm up while the caller goes on."""
    pool = CompilePool(
        settings.compile_processes,
        time_limit_seconds=settings.compile_seconds,
        takes_helpers=takes_helpers,
        spares=_SPARE_COMPILERS,
    )
    with contextlib.closing(pool):
        if len(settings.keys) > 1:
            pool.start_spare()
        yield make_engine(settings, gpu=open_gpu(), compiler=pool)


@contextlib.contextmanager
def open_runtime(settings: Settings) -> Iterator["Runtime"]:
    """All that a service holds, with this machine's GPU if it has one."""
    with contextlib.ExitStack() as stack:

        def open_own_gpu() -> Device | None:
            gpu = open_gpu()
            return stack.enter_context(contextlib.closing(gpu)) if gpu else None

        engine = stack.enter_context(pooled_engine(settings, open_own_gpu))
        if isinstance(engine.gpu, CudaProcess) and settings.gpu_self_check:
            try:
                check_gpu(engine)
            except UnavailableError as error:
                logging.getLogger(__name__).error("running without a GPU: %s", error)
                engine.gpu.close()
                engine = make_engine(settings, compiler=engine.compiler)
        # These are slow to import, so that is done while the compile processes start.
        from service.scheduling.references import new_holder
        from service.scheduling.runtime import Runtime
        from service.scheduling.tensor_store import TensorStore
        from service.system.metrics import Metrics

        tensors = TensorStore(engine, new_holder(is_worker=False), settings.tensor_idle_seconds)
        metrics, fleet = Metrics(), None
        if settings.redis:
            from service.fleet.dispatcher import Dispatcher

            fleet = Dispatcher(settings, tensors, metrics)
        yield Runtime(settings, tensors, metrics, fleet)
