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

_REMEMBERED, _MODELS, _PROOFS_OF_A_MODEL = 4096, 256, 32
_PREPARING_SECONDS = 600
_OTHER_BITS = (
    "a batch would add some of its sums in another order, and so change their last bits; "
    "upload it with batching=true to allow that"
)


class _Case(NamedTuple):
    """All that decides whether a batch may run."""

    request: Request
    limits: Limits
    device: DeviceKind
    positions: tuple[int, ...]
    # Each number of rows that one of its requests has, and last their total.
    rows: tuple[int, ...]
    is_exact: bool


class _Unprepared(Exception):
    pass


class BatchRunner:
    """Thread-safe."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._proofs = Lru[Hashable, tuple[Proof, ...]](_MODELS)
        # By the ids of plans: those that are compiled, and whether a pair has given the same bits.
        self._compiled = Lru[str, bool](_REMEMBERED)
        self._trials = Lru[tuple[str, str], bool](_REMEMBERED)
        # The ids of a case's plans, or else why it is refused, and for how much that holds.
        self._verdicts = Lru[_Case, list[str] | tuple[str, str]](_REMEMBERED // 16)
        self._preparing = threading.Lock()

    def run(self, job: Job, inputs: Sequence[Any]) -> Execution:
        plan, batch = job.plan, job.batch
        assert plan and batch
        rows = (*sorted(set(batch.rows)), sum(batch.rows))
        request = with_rows(plan.request, batch.positions, rows[-1])
        case = _Case(request, plan.limits, job.device, batch.positions, rows, batch.is_exact)
        *alone, together = self._plan_ids(case)
        trials = [self._trials.get((x, together)) for x in alone] if batch.is_exact else []
        if False in trials:
            raise NotBatchedError(_OTHER_BITS, "size")
        execution = self._engine.execute(request, inputs, job.device, job.deadline, (), plan.limits)
        for count, plan_id, trial in zip(rows, alone, trials, strict=False):
            if trial is None:
                is_same = self._try(job, batch, inputs, count, execution)
                if not self._trials.put((plan_id, together), is_same):
                    log.warning("%s and %s gave other bits, so are not batched", plan_id, together)
                    raise NotBatchedError(_OTHER_BITS, "size")
        return execution

    def _try(
        self, job: Job, batch: Batch, inputs: Sequence[Any], rows: int, together: Execution
    ) -> bool:
        """Run the last request that has these rows alone too, as a check on the compiler's word."""
        assert job.plan
        member = max(at for at, count in enumerate(batch.rows) if count == rows)
        start, own = sum(batch.rows[:member]), list(inputs)
        for at in batch.positions:
            own[at] = inputs[at][start : start + rows]
        request = with_rows(job.plan.request, batch.positions, rows)
        alone = self._engine.execute(request, own, job.device, job.deadline, (), job.plan.limits)
        shares = split_outputs(together.outputs, job.plan.outputs, batch.rows)
        return all(map(_has_same_bits, alone.outputs, shares[member]))

    def _plan_ids(self, case: _Case) -> list[str]:
        try:
            verdict = self._verdicts.get(case) or self._judge(case, None)
        except _Unprepared:
            if self._preparing.acquire(blocking=False):
                threading.Thread(target=self._prepare, args=[case], daemon=True).start()
            raise NotBatchedError("its batches are being compiled", "moment") from None
        if isinstance(verdict, tuple):
            raise NotBatchedError(*verdict)
        return verdict

    def _prepare(self, case: _Case) -> None:
        deadline = Deadline(_PREPARING_SECONDS)
        try:
            with planning(deadline):
                self._judge(case, deadline)
        except (UnavailableError, BusyError) as error:  # A later batch tries again.
            log.warning("a batch could not be compiled: %s", error)
        except Exception:
            log.exception("a batch could not be compiled")
            self._verdicts.put(case, ("its batches could not be compiled", "model"))
        finally:
            self._preparing.release()

    def _judge(self, case: _Case, deadline: Deadline | None) -> list[str] | tuple[str, str]:
        """With no deadline it does nothing slow, and raises _Unprepared instead."""
        verdict: list[str] | tuple[str, str]
        try:
            verdict = self._checked(case, deadline)
        except NotBatchedError as refusal:
            verdict = refusal.args
        except ProgramError as error:
            verdict = str(error), "size"
        return self._verdicts.put(case, verdict)

    def _checked(self, case: _Case, deadline: Deadline | None) -> list[str]:
        requests = [with_rows(case.request, case.positions, count) for count in case.rows]
        proofs = [self._proof(x, case, deadline) for x in requests]
        if obstacle := proofs[-1].obstacle:
            raise NotBatchedError(obstacle, "size" if proofs[-1].is_by_size else "model")
        if any(x.meaning != proofs[-1].meaning for x in proofs):
            raise NotBatchedError(OTHER_MEANING, "size")
        plans = [self._plan(x, case, deadline) for x in requests]
        if case.is_exact and not all(add_alike(x, plans[-1]) for x in plans[:-1]):
            raise NotBatchedError(_OTHER_BITS, "size")
        for plan in plans:
            if not self._compiled.get(plan.id):
                if deadline is None:
                    raise _Unprepared
                self._engine.prepare(plan.request, case.device, deadline, case.limits)
                self._compiled.put(plan.id, True)
        return [plan.id for plan in plans]

    def _proof(self, request: Request, case: _Case, deadline: Deadline | None) -> Proof:
        key = family_of(request, "", case.limits), case.positions
        known = self._proofs.get(key) or ()
        with contextlib.suppress(StopIteration):
            return next(x for x in known if x.covers(request))
        if deadline is None:
            raise _Unprepared
        proof = prove(request, case.positions, case.limits)
        self._proofs.put(key, (proof, *known)[:_PROOFS_OF_A_MODEL])
        return proof

    def _plan(self, request: Request, case: _Case, deadline: Deadline | None) -> Plan:
        target = self._engine.device(case.device).target
        if deadline is None and plan_if_traced(request, target, case.limits) is None:
            raise _Unprepared
        return self._engine.plan(request, target, case.limits)


def _has_same_bits(x: Array, y: Array) -> bool:
    """Any NaN stands for any other, as which one a sum keeps is not defined."""
    is_number = (x == x) | (y == y) if x.shape == y.shape else None
    return is_number is not None and np.asarray(x[is_number]).tobytes() == y[is_number].tobytes()
