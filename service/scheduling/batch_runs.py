"""Running a batch in the process that has the device, and refusing one that could change an answer.

Only this process knows its own plans, so it checks the proofs. Whatever has to be traced, planned
or compiled for that is done in the background, and meanwhile batches are refused for the moment.
"""

import contextlib
import logging
import threading
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from compiler.batching.proof import OTHER_MEANING, Proof, add_alike, prove
from compiler.errors import ProgramError
from compiler.ir.hlo.rows import with_rows
from compiler.plan import Plan
from compiler.request import Limits, Request
from compiler.templates.families import family_of, plan_if_traced
from kernel_cache.lru import Lru
from kernelmill.arrays import Array
from service.devices.base import DeviceKind
from service.engine import Engine, Execution
from service.errors import BusyError, NotBatchedError, UnavailableError
from service.scheduling.jobs import Batch, Job, split_outputs
from service.system.deadline import Deadline
from service.system.planning import planning

log = logging.getLogger(__name__)

_REMEMBERED = 4096
_MOST_MODELS = 256
_PROOFS_PER_MODEL = 32
_PREPARING_SECONDS = 600
_OTHER_BITS = (
    "a batch would add some of its sums in another order, and so change their last bits; "
    "upload it with batching=true to allow that"
)


class _BatchSpec(NamedTuple):
    """All that decides whether a batch may run."""

    request: Request
    limits: Limits
    device: DeviceKind
    positions: tuple[int, ...]
    # The distinct row counts of the batch's requests, followed by the row count of the batch.
    rows: tuple[int, ...]
    is_exact: bool


# The ids of the plans for each of a spec's `rows`, or else the arguments of a NotBatchedError.
_Verdict = list[str] | tuple[str, str]


class _Unprepared(Exception):
    """Judging the batch needs slow work, which must be done in the background."""


class BatchRunner:
    """Runs joined jobs, or raises NotBatchedError. It is thread-safe."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._proofs = Lru[Hashable, tuple[Proof, ...]](_MOST_MODELS)
        self._compiled = Lru[str, bool](_REMEMBERED)  # The keys are the ids of plans.
        # Whether a request's plan and a batch's plan, by their ids, have given the same bits.
        self._spot_checks = Lru[tuple[str, str], bool](_REMEMBERED)
        self._verdicts = Lru[_BatchSpec, _Verdict](_REMEMBERED // 16)
        self._preparing = threading.Lock()

    def run(self, job: Job, inputs: Sequence[Any]) -> Execution:
        plan, batch = job.plan, job.batch
        assert plan and batch
        rows = (*sorted(set(batch.rows)), sum(batch.rows))
        request = with_rows(plan.request, batch.positions, rows[-1])
        spec = _BatchSpec(request, plan.limits, job.device, batch.positions, rows, batch.is_exact)
        *alone, together = self._plan_ids(spec)
        checks = [self._spot_checks.get((x, together)) for x in alone] if batch.is_exact else []
        if False in checks:
            raise NotBatchedError(_OTHER_BITS, "size")
        execution = self._engine.execute(request, inputs, job.device, job.deadline, (), plan.limits)
        for count, plan_id, check in zip(rows, alone, checks, strict=False):
            if check is None:
                is_same = self._spot_check(job, batch, inputs, count, execution)
                if not self._spot_checks.put((plan_id, together), is_same):
                    log.warning("%s and %s gave other bits, so are not batched", plan_id, together)
                    raise NotBatchedError(_OTHER_BITS, "size")
        return execution

    def _spot_check(
        self, job: Job, batch: Batch, inputs: Sequence[Any], rows: int, together: Execution
    ) -> bool:
        """Run the last request that has this many rows alone too, and compare the bits."""
        assert job.plan
        member = max(at for at, count in enumerate(batch.rows) if count == rows)
        start, own = sum(batch.rows[:member]), list(inputs)
        for at in batch.positions:
            own[at] = inputs[at][start : start + rows]
        request = with_rows(job.plan.request, batch.positions, rows)
        alone = self._engine.execute(request, own, job.device, job.deadline, (), job.plan.limits)
        shares = split_outputs(together.outputs, job.plan.outputs, batch.rows)
        return all(map(_has_same_bits, alone.outputs, shares[member]))

    def _plan_ids(self, spec: _BatchSpec) -> list[str]:
        try:
            verdict = self._verdicts.get(spec) or self._judge(spec, None)
        except _Unprepared:
            if self._preparing.acquire(blocking=False):
                threading.Thread(target=self._prepare, args=[spec], daemon=True).start()
            raise NotBatchedError("its batches are being compiled", "moment") from None
        if isinstance(verdict, tuple):
            raise NotBatchedError(*verdict)
        return verdict

    def _prepare(self, spec: _BatchSpec) -> None:
        deadline = Deadline(_PREPARING_SECONDS)
        try:
            with planning(deadline):
                self._judge(spec, deadline)
        except (UnavailableError, BusyError) as error:  # A later batch tries again.
            log.warning("a batch could not be compiled: %s", error)
        except Exception:
            log.exception("a batch could not be compiled")
            self._verdicts.put(spec, ("its batches could not be compiled", "model"))
        finally:
            self._preparing.release()

    def _judge(self, spec: _BatchSpec, deadline: Deadline | None) -> _Verdict:
        """Decide on a batch. With no deadline, it raises _Unprepared in place of slow work."""
        verdict: _Verdict
        try:
            verdict = self._checked_plan_ids(spec, deadline)
        except NotBatchedError as refusal:
            verdict = refusal.args
        except ProgramError as error:
            verdict = str(error), "size"
        return self._verdicts.put(spec, verdict)

    def _checked_plan_ids(self, spec: _BatchSpec, deadline: Deadline | None) -> list[str]:
        requests = [with_rows(spec.request, spec.positions, count) for count in spec.rows]
        proofs = [self._proof(x, spec, deadline) for x in requests]
        if obstacle := proofs[-1].obstacle:
            raise NotBatchedError(obstacle, "size" if proofs[-1].is_by_size else "model")
        if any(x.meaning != proofs[-1].meaning for x in proofs):
            raise NotBatchedError(OTHER_MEANING, "size")
        plans = [self._plan(x, spec, deadline) for x in requests]
        if spec.is_exact and not all(add_alike(x, plans[-1]) for x in plans[:-1]):
            raise NotBatchedError(_OTHER_BITS, "size")
        for plan in plans:
            if not self._compiled.get(plan.id):
                if deadline is None:
                    raise _Unprepared
                self._engine.prepare(plan.request, spec.device, deadline, spec.limits)
                self._compiled.put(plan.id, True)
        return [plan.id for plan in plans]

    def _proof(self, request: Request, spec: _BatchSpec, deadline: Deadline | None) -> Proof:
        key = family_of(request, "", spec.limits), spec.positions
        known = self._proofs.get(key) or ()
        with contextlib.suppress(StopIteration):
            return next(x for x in known if x.covers(request))
        if deadline is None:
            raise _Unprepared
        proof = prove(request, spec.positions, spec.limits)
        self._proofs.put(key, (proof, *known)[:_PROOFS_PER_MODEL])
        return proof

    def _plan(self, request: Request, spec: _BatchSpec, deadline: Deadline | None) -> Plan:
        target = self._engine.device(spec.device).target
        if deadline is None and plan_if_traced(request, target, spec.limits) is None:
            raise _Unprepared
        return self._engine.plan(request, target, spec.limits)


def _has_same_bits(x: Array, y: Array) -> bool:
    """Compare bits, but take all NaNs as equal: which one a sum keeps is not defined."""
    if x.shape != y.shape:
        return False
    is_number = (x == x) | (y == y)
    return np.asarray(x[is_number]).tobytes() == np.asarray(y[is_number]).tobytes()
