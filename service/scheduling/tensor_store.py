"""A process's kept tensors, and the running of jobs beside them. Each process has one."""

import threading
import time
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

from kernel_cache.lru import Lru
from service.devices.buffers import pool
from service.devices.cuda.device import GpuDevice
from service.engine import Engine, Execution
from service.errors import DeviceFullError, NotBatchedError
from service.executor.tensors import DeviceTensor
from service.scheduling.batch_runs import BatchRunner
from service.scheduling.jobs import Job
from service.scheduling.references import TensorRef, new_prefix
from service.scheduling.second_context import SecondContext

_REMEMBERED_DROPS = 4096
# This is counted for each tensor besides its data, so that tiny ones cannot be kept without end.
_OVERHEAD_BYTES = 1024


class TensorStore:
    """Finds the tensors that a job names, and keeps its outputs if asked. It is thread-safe."""

    def __init__(self, engine: Engine, holder: str, idle_seconds: float) -> None:
        self.engine = engine
        self.holder = holder
        self._batches = BatchRunner(engine)
        self._prefix = new_prefix(holder)
        self._idle_seconds = idle_seconds
        # Each tensor by its id, with the time of its last use. The least recently used is first.
        self._tensors: OrderedDict[str, tuple[DeviceTensor, float]] = OrderedDict()
        # Why each of the latest tensors to be dropped is gone, for the error that names it.
        self._drop_reasons = Lru[str, str](_REMEMBERED_DROPS)
        self._lock = threading.Lock()
        self._sweeper: threading.Thread | None = None
        gpu = engine.gpu
        self._second = SecondContext(engine, gpu) if isinstance(gpu, GpuDevice) else None

    def run(self, job: Job) -> Execution:
        """Run a job. The outputs that it keeps come back as references."""
        inputs = [self._find(x) if type(x) is TensorRef else x for x in job.inputs]
        if job.free:
            self.free(job.free)
        if not job.keep:
            return self._execute(job, inputs)
        types = [x for position, x in enumerate(job.output_types) if position in job.keep]
        nbytes = sum(x.least.nbytes + _OVERHEAD_BYTES for x in types)
        self._reserve(job.device, nbytes, job.spent)
        try:
            execution = self._execute(job, inputs)
            # Data may have decided that the outputs take more than the least.
            kept = [at for at, x in enumerate(execution.outputs) if type(x) is DeviceTensor]
            if more := sum(execution.outputs[at].nbytes + _OVERHEAD_BYTES for at in kept) - nbytes:
                self._reserve(job.device, more, job.spent)
                nbytes += more
            job.deadline.check()  # After the deadline, nobody would learn the ids.
        except BaseException:
            with self._lock:
                self.engine.weights[job.device].kept_bytes -= nbytes
            raise
        for position in kept:
            execution.outputs[position] = self._add(execution.outputs[position])
        return execution

    def free(self, names: Sequence[str], why: str = "was deleted") -> None:
        """Drop tensors by id and weights by digest. A job that is using one still has it."""
        with self._lock:
            others = [name for name in names if not self._drop(name, why)]
        for weights in self.engine.weights.values() if others else ():
            weights.forget(others)
        if others and self._second:
            self._second.forget(others)

    def _execute(self, job: Job, inputs: list[Any]) -> Execution:
        if job.batch and self._second and job.device == "gpu":
            return self._second.execute(lambda x: self._run_batch(x, job, inputs), job.deadline)
        if job.batch:
            return self._batches.run(job, inputs)
        if job.plan:
            request, limits = job.plan.request, job.plan.limits
            arguments = request, inputs, job.device, job.deadline, job.keep, limits, job.profile
            if self._second and job.device == "gpu" and not (job.keep or _any_on_gpu(inputs)):
                return self._second.execute(lambda x: x.execute(*arguments), job.deadline)
            return self.engine.execute(*arguments)
        outputs: list[Any] = []
        if job.keep:
            outputs += self.engine.adopt(inputs, job.device, job.deadline)
        elif not job.only_frees:
            outputs += [tensor.read(job.deadline) for tensor in inputs]
        inputs.clear()
        self._collect()
        return Execution(outputs, job.device, None, True, {})

    def _run_batch(self, engine: Engine, job: Job, inputs: list[Any]) -> Execution:
        if engine is not self.engine:  # The batch's requests then go there one by one.
            raise NotBatchedError("another lane's long job has the GPU", "moment")
        return self._batches.run(job, inputs)

    def _find(self, reference: TensorRef) -> DeviceTensor:
        with self._lock:
            if found := self._tensors.get(reference.id):
                if not found[0].is_lost:
                    self._tensors[reference.id] = found[0], time.monotonic()
                    self._tensors.move_to_end(reference.id)
                    return found[0]
                self._drop_lost()
        if not reference.id.startswith(self._prefix):
            raise reference.orphaned()
        raise reference.missing(
            self._drop_reasons.get(reference.id) or "was deleted, or has expired"
        )

    def _reserve(self, device: str, nbytes: int, spent: Sequence[str]) -> None:
        """Take room for new tensors. The `spent` ones are about to go, so their room is counted."""
        weights = self.engine.weights[self.engine.device(device).kind]
        with self._lock:
            leaving = [self._tensors[x][0] for x in spent if x in self._tensors]
            leaving_bytes = sum(x.nbytes + _OVERHEAD_BYTES for x in leaving if x.device == device)
            if weights.kept_bytes + nbytes - leaving_bytes > weights.limit_bytes:
                self._drop_lost()
            if weights.kept_bytes + nbytes - leaving_bytes > weights.limit_bytes:
                raise DeviceFullError(
                    f"the {device.upper()} is full: it keeps {weights.kept_bytes:,} bytes of "
                    f"tensors, these need {nbytes:,} more, and the limit is "
                    f"{weights.limit_bytes:,}; delete some, or raise MAX_KEPT_BYTES",
                    self.holder,
                )
            weights.kept_bytes += nbytes
        weights.make_room(-leaving_bytes)

    def _add(self, tensor: DeviceTensor) -> TensorRef:
        reference = TensorRef.new(self._prefix, tensor.device, tensor.dtype, tensor.shape)
        with self._lock:
            self._tensors[reference.id] = tensor, time.monotonic()
            if self._sweeper is None:
                self._sweeper = threading.Thread(target=self._sweep, name="expiry", daemon=True)
                self._sweeper.start()
        return reference

    def _drop(self, tensor_id: str, why: str) -> bool:
        if found := self._tensors.pop(tensor_id, None):
            tensor, _ = found
            self.engine.weights[tensor.home.kind].kept_bytes -= tensor.nbytes + _OVERHEAD_BYTES
            self._drop_reasons.put(tensor_id, why)
        return found is not None

    def _drop_lost(self) -> None:
        for tensor_id in [key for key, (tensor, _) in self._tensors.items() if tensor.is_lost]:
            self._drop(tensor_id, "was lost when its GPU failed; upload or compute it again")

    def _sweep(self) -> None:
        while True:
            time.sleep(min(1, self._idle_seconds / 4))
            pool.release(self._expire(time.monotonic() - self._idle_seconds))
            self._collect()

    def _expire(self, before: float) -> int:
        """Drop the tensors that were last used before that time. Returns their bytes."""
        nbytes = 0
        with self._lock:
            while self._tensors:
                tensor_id, (tensor, last_use) = next(iter(self._tensors.items()))
                if last_use >= before:
                    break
                nbytes += tensor.nbytes
                self._drop(tensor_id, f"expired, as it was not used for {self._idle_seconds:g} s")
        return nbytes

    def _collect(self) -> None:
        if self.engine.gpu:
            self.engine.gpu.collect()


def _any_on_gpu(inputs: Sequence[Any]) -> bool:
    return any(type(x) is DeviceTensor and x.device == "gpu" for x in inputs)
