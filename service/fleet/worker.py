"""The process that owns one device: a Celery worker that runs jobs in itself."""

import contextlib
import functools
import gc
import logging
import os
import signal
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import redis
from celery.worker import WorkController, state
from celery.worker.consumer import Consumer

from service.devices.base import Device
from service.devices.cuda.device import CudaDevice
from service.engine import Engine
from service.engine.self_check import check_gpu
from service.errors import UnavailableError
from service.executor.compile_pool import CompilePool
from service.fleet.absence import drop_given_up
from service.fleet.connections import TASK, celery_queue, make_celery, open_redis, queue_name
from service.fleet.heartbeat import Heartbeat
from service.fleet.intake import Intake
from service.fleet.leases import Claim, Leases
from service.fleet.registry import Listing
from service.fleet.rehearsal import rehearse
from service.fleet.runner import JobRunner
from service.scheduling.jobs import Worker
from service.scheduling.tensor_store import TensorStore
from service.settings import Settings
from service.system.lanes import FREEING, NO_KEY, lane_named

log = logging.getLogger(__name__)

CANNOT_START = 3  # An exit status.
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)

_RECONNECT_SECONDS = 0.25

# Takes the settings, and a function that opens the GPU, if there is to be one.
EngineOpener = Callable[
    [Settings, Callable[[], Device | None]], contextlib.AbstractContextManager[Engine]
]


class Slot(NamedTuple):
    """A worker's identity, which passes from each of its processes to the next."""

    worker: Worker
    ordinal: int | None
    holder: str

    def open_gpu(self) -> CudaDevice | None:
        return None if self.ordinal is None else CudaDevice(self.ordinal)


class _Consumer(Consumer):  # type: ignore[misc]
    """Tells the heartbeat whether it is consuming, and waits while Redis refuses the worker."""

    heartbeat: Heartbeat

    def ensure_connected(self, connection: Any) -> Any:
        """Reconnect at a steady pace. Celery would back off to 30 s, while jobs wait."""
        _wait_until_able(self.heartbeat)
        state.maybe_shutdown()
        return connection.ensure_connection(
            lambda error, _: self.heartbeat.note_failure(error),
            max_retries=None,
            interval_start=_RECONNECT_SECONDS,
            interval_step=0,
            interval_max=_RECONNECT_SECONDS,
            callback=state.maybe_shutdown,
        )

    def on_ready(self) -> None:
        self.heartbeat.note_consuming(True)
        super().on_ready()

    def on_connection_error_after_connected(self, error: Exception) -> None:
        self.heartbeat.note_consuming(False)
        self.heartbeat.note_failure(error)
        super().on_connection_error_after_connected(error)


def _wait_until_able(heartbeat: Heartbeat) -> None:
    """Take no message until Redis would let us answer it, and so leave it to other workers."""
    while not (heartbeat.can_work or heartbeat.is_draining):
        time.sleep(0.02)


def work(settings: Settings, slot: Slot, open_engine: EngineOpener) -> int:
    """Take jobs until told to stop or the device is lost. Returns the exit status."""
    client = open_redis(settings)
    leases = Leases(client, settings.lease_seconds)
    listing = Listing(client, slot.worker, slot.holder)
    rehearsal = functools.partial(rehearse, client, leases, slot.worker.device)
    heartbeat = Heartbeat(listing, leases, rehearsal)

    def drain(*_: object) -> None:
        heartbeat.is_draining = True
        state.should_stop = 0  # This is the status with which Celery is to exit.

    for number in STOP_SIGNALS:
        signal.signal(number, drain)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    # One compile process will do, as a lane's jobs come one at a time. The service has already
    # checked the size of their outputs.
    own = settings.model_copy(update={"compile_processes": 1, "max_output_bytes": sys.maxsize})
    with contextlib.ExitStack() as stack:
        stack.callback(heartbeat.stop, is_replaced=False)
        try:
            engine = stack.enter_context(open_engine(own, slot.open_gpu))
            _try_a_kernel(engine, slot.worker)
            if engine.gpu and settings.gpu_self_check:
                check_gpu(engine)
        except UnavailableError as error:
            log.error("%s cannot start: %s", slot.worker.name, error)
            listing.report_failure(f"it cannot start: {error}")
            return CANNOT_START
        tensors = TensorStore(engine, slot.holder, settings.tensor_idle_seconds)
        runner = JobRunner(slot.worker.name, tensors, client, leases)

        key_tags = set[str]()

        def run(claim: Claim) -> None:
            tag = lane_named(claim.lane).key_tag
            if tag not in key_tags and tag not in (NO_KEY, FREEING.key_tag):
                key_tags.add(tag)
                # With two API keys, one's compiles could hold up the other's.
                if len(key_tags) == 2 and isinstance(engine.compiler, CompilePool):
                    engine.compiler.start_spare()
            error = runner.run(claim)
            if error and not isinstance(error, redis.OutOfMemoryError):
                heartbeat.note_failure(error)
            if isinstance(engine.gpu, CudaDevice) and engine.gpu.is_lost:
                log.warning("%s ends its process, as CUDA cannot recover", slot.worker.name)
                heartbeat.stop(is_replaced=not heartbeat.is_draining)
                os._exit(1)  # CUDA's own clean-up would wait for a kernel that never ends.

        addresses = slot.worker.device, slot.holder
        intake = Intake(
            leases, addresses, run, lambda: heartbeat.can_work and not heartbeat.is_draining
        )

        def execute(address: str) -> None:
            try:
                intake.serve(address)
            except redis.RedisError as error:
                heartbeat.note_failure(error)
            _wait_until_able(heartbeat)

        app = make_celery(settings)
        app.conf.task_queues = [celery_queue(queue_name(x)) for x in addresses]
        app.task(execute, name=TASK)
        controller = WorkController(
            app=app,
            hostname=slot.worker.name,
            # A busy worker then fetches nothing ahead, and a job makes no hop to another process.
            pool_cls="solo",
            concurrency=1,
            consumer_cls=type("Consumer", (_Consumer,), {"heartbeat": heartbeat}),
            without_gossip=True,
            without_mingle=True,
            without_heartbeat=True,
        )
        gc.freeze()
        heartbeat.start(functools.partial(drop_given_up, client, tensors))
        controller.start()
        return int(controller.exitcode or 0)


def _try_a_kernel(engine: Engine, worker: Worker) -> None:
    """Test the device. A broken one fails quickly, and so would take most of the fleet's jobs."""
    result = engine.run("Abs", np.array([-7, 9], np.int16), device=worker.device)
    if result.tolist() != [7, 9]:
        raise UnavailableError(f"its test kernel gave {result.tolist()} for Abs of [-7, 9]")
