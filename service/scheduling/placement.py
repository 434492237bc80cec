"""Where a job runs: beside its kept tensors, or else on a worker, or else in this process."""

import asyncio
import collections
import contextlib
import random
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TypeVar, get_args

from compiler.plan import Plan
from service.devices.base import DeviceKind
from service.engine import Execution, Weight
from service.errors import (
    BusyError,
    DeviceFullError,
    NotTakenError,
    TooLargeError,
    UnavailableError,
)
from service.scheduling.admission import Allowance, Reservation
from service.scheduling.jobs import Fleet, Job
from service.scheduling.local import LocalExecutor
from service.scheduling.references import TensorRef
from service.scheduling.tensor_store import TensorStore
from service.system.deadline import Deadline, DeadlineError
from service.system.lanes import FREEING, current_lane

Key = TypeVar("Key")

_FREEING_SECONDS = 60
# An idle worker frees tensors well within this time. A busy one has the job in its queue by then.
_FREEING_WAIT_SECONDS = 0.1


class Placement:
    """Chooses a job's device and process, and runs it there. Use it on the event loop."""

    def __init__(
        self,
        tensors: TensorStore,
        local: LocalExecutor,
        fleet: Fleet | None,
        budget: Allowance,
        require_gpu: bool,
    ) -> None:
        self._tensors = tensors
        self._local = local
        self._fleet = fleet
        self._budget = budget
        self._require_gpu = require_gpu
        self._unfreed: dict[str, list[str]] = {}
        self._freeing: dict[str, asyncio.Task[None]] = {}

    def choose_device(self, asked: str, inputs: Iterable[object] = ()) -> DeviceKind:
        """With kept tensors among the inputs, "auto" is the device that has most of their bytes."""
        kept = [x for x in inputs if type(x) is TensorRef and asked in ("auto", x.device)]
        if kept:
            return _largest_total((x.device, x.nbytes) for x in kept)
        if asked == "cpu":
            return "cpu"
        if self._has_own("gpu") or self._fleet_has("gpu"):
            return "gpu"
        if asked == "gpu" or self._require_gpu:
            because = "the request asks for one" if asked == "gpu" else "the service requires one"
            raise UnavailableError(
                f"no GPU is live, and {because}; start `kernelmill worker` on a machine that "
                'has a GPU, or ask for the device "cpu"'
            )
        return "cpu"

    def live_devices(self) -> list[tuple[DeviceKind, str]]:
        """Each device that new jobs may go to, with the holder id of its process."""
        found = []
        for device in get_args(DeviceKind):
            holders = self._fleet.worker_holders(device) if self._fleet else []
            own = [self._tensors.holder] * self._has_own(device)
            found += [(device, holder) for holder in holders or own]
        return found

    def jobs_to_fill(self, device: DeviceKind) -> int:
        """How many jobs keep a device busy. Each worker needs one running and one on its way."""
        workers = self._fleet.workers if self._fleet else ()
        return max(1, 2 * sum(x.device == device for x in workers))

    def check_size(
        self, plan: Plan, device: DeviceKind, known: Mapping[int, object], keep: Collection[int]
    ) -> None:
        """Refuse, before its other inputs are read, a job that could reach no device."""
        staying = {i for i, x in known.items() if type(x) is TensorRef or type(x) is Weight}
        sent = sum(x.nbytes for i, x in enumerate(plan.inputs) if i not in staying)
        returned = sum(x.least.nbytes for i, x in enumerate(plan.outputs) if i not in keep)
        self.fleet_for(device, max(sent, returned))

    def fleet_for(self, device: DeviceKind, travelling_bytes: int) -> Fleet | None:
        """The fleet if it can take such a job, or None if this process can. Otherwise raises."""
        if self._fleet is None or not self._fleet_has(device):
            return None
        try:
            self._fleet.check_size(travelling_bytes)
        except TooLargeError:
            if self._has_own(device):
                return None
            raise
        return self._fleet

    async def execute(self, job: Job) -> Execution:
        try:
            return await self._execute_beside_inputs(job)
        except DeviceFullError as full:
            if execution := await self._execute_elsewhere(job, full.holder):
                return execution
            raise

    async def _execute_beside_inputs(self, job: Job) -> Execution:
        kept = [x for x in job.inputs if type(x) is TensorRef]
        if not (kept or job.free or job.preferred_holder):
            return await self._execute_anywhere(job)
        usable = [(x.holder, x.nbytes) for x in kept if x.device == job.device]
        holder = _largest_total(usable) if usable else self._preferred_holder(job)
        reservation = Reservation(self._budget)
        try:
            job = await self._with_fetched(
                job, {x for x in kept if x.holder != holder}, reservation
            )
            # The job's own holder frees its part of `job.free` itself, before the job runs.
            self.free_tensors(x for x in job.free if not (holder and x.startswith(holder)))
            return await (self.execute_at(job, holder) if holder else self._execute_anywhere(job))
        finally:
            reservation.release()

    def _preferred_holder(self, job: Job) -> str | None:
        fleet = job.preferred_holder and self.fleet_for(job.device, job.travelling_bytes)
        is_alive = fleet and job.preferred_holder in fleet.worker_holders(job.device)
        return job.preferred_holder if is_alive else None

    async def _execute_elsewhere(self, job: Job, full_holder: str) -> Execution | None:
        """Try the job's device in each other process. Returns None if none can keep the outputs."""
        holders = self._fleet.worker_holders(job.device) if self._fleet else []
        random.shuffle(holders)
        if job.device == "gpu" and self._has_own("gpu"):
            holders.append(self._tensors.holder)
        kept = {x for x in job.inputs if type(x) is TensorRef}
        reservation = Reservation(self._budget)
        try:
            for holder in (x for x in holders if x != full_holder):
                with contextlib.suppress(DeviceFullError, NotTakenError, TooLargeError):
                    moved = {x for x in kept if (x.holder, x.device) != (holder, job.device)}
                    job = await self._with_fetched(job, moved, reservation)
                    kept -= moved
                    return await self.execute_at(job, holder)
        finally:
            reservation.release()
        return None

    async def free_spent(self, ids: Sequence[str]) -> None:
        """As `free_tensors`, but wait briefly, so that the client's next request finds the room."""
        self.free_tensors(ids)
        holders = {TensorRef.parse(tensor_id).holder for tensor_id in ids}
        if tasks := [task for holder, task in self._freeing.items() if holder in holders]:
            await asyncio.wait(tasks, timeout=_FREEING_WAIT_SECONDS)

    def free_tensors(self, ids: Iterable[str]) -> None:
        """Free tensors in the background. One that cannot be reached is left to expire."""
        for tensor_id in ids:
            self._free_at(TensorRef.parse(tensor_id).holder, [tensor_id])

    def free_weights(self, digests: Sequence[str]) -> None:
        """Free weights in the background, on every device of the fleet."""
        for holder in {self._tensors.holder, *(self._fleet.holders if self._fleet else ())}:
            self._free_at(holder, digests)

    async def _with_fetched(
        self, job: Job, tensors: Iterable[TensorRef], reservation: Reservation
    ) -> Job:
        """The job with these of its tensors fetched from where they are."""
        values = {}
        for tensor in tensors:
            reservation.add(tensor.nbytes)
            fetch = Job(None, [tensor], tensor.device, job.deadline)
            (values[tensor],) = (await self.execute_at(fetch, tensor.holder)).outputs
        if not values:
            return job
        inputs = [values.get(x, x) if type(x) is TensorRef else x for x in job.inputs]
        return job._replace(inputs=inputs)

    async def execute_at(self, job: Job, holder: str) -> Execution:
        if holder == self._tensors.holder:
            if not self._has_own(job.device):  # Only a made-up id can name a device that we lack.
                raise next(x for x in job.inputs if type(x) is TensorRef).orphaned()
            return await self._local.execute(job)
        if self._fleet is None:
            raise next(x for x in job.inputs if type(x) is TensorRef).orphaned()
        return await self._fleet.execute(job, holder)

    async def _execute_anywhere(self, job: Job) -> Execution:
        if self._fleet and (fleet := self.fleet_for(job.device, job.travelling_bytes)):
            try:
                return await fleet.execute(job)
            except NotTakenError:
                if not self._has_own(job.device):
                    raise
        return await self._local.execute(job)

    def _free_at(self, holder: str, names: Sequence[str]) -> None:
        """Free tensors or weights. A holder gets one such job at a time, and the rest gather."""
        if holder == self._tensors.holder:
            self._tensors.free(names)
        elif self._fleet and holder in self._fleet.holders:
            if holder not in self._unfreed:
                self._freeing[holder] = asyncio.create_task(self._keep_freeing(self._fleet, holder))
            self._unfreed.setdefault(holder, []).extend(names)

    async def _keep_freeing(self, fleet: Fleet, holder: str) -> None:
        current_lane.set(FREEING)
        try:
            with contextlib.suppress(UnavailableError, BusyError, DeadlineError):
                while names := self._unfreed[holder]:
                    self._unfreed[holder] = []
                    job = Job(
                        None, [], "cpu", Deadline(_FREEING_SECONDS), free=names, only_frees=True
                    )
                    await fleet.execute(job, holder)
        finally:
            del self._unfreed[holder], self._freeing[holder]

    def _has_own(self, device: DeviceKind) -> bool:
        return device == "cpu" or self._tensors.engine.gpu is not None

    def _fleet_has(self, device: DeviceKind) -> bool:
        return self._fleet is not None and any(x.device == device for x in self._fleet.workers)


def _largest_total(sizes: Iterable[tuple[Key, int]]) -> Key:
    """The key whose sizes add up to the most."""
    totals: dict[Key, int] = collections.defaultdict(int)
    for key, nbytes in sizes:
        totals[key] += nbytes
    return max(totals, key=totals.__getitem__)
