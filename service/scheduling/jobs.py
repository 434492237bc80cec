"""Jobs, and the interface of the workers that run them in other processes."""

import itertools
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from compiler.dtypes import DTYPES
from compiler.plan import Plan, Tensor
from compiler.steps import work_bound
from kernelmill.arrays import Array
from service.devices.base import DeviceKind
from service.engine import Execution
from service.numbers import NUMPY_DTYPES
from service.scheduling.admission import WorkQueue
from service.system.deadline import Deadline

_DTYPES = {NUMPY_DTYPES[dtype]: dtype for dtype in DTYPES}
# This many instructions take one core about a tenth of a second at most.
_SHORT_INSTRUCTIONS = 2**28

_work_bounds = weakref.WeakKeyDictionary[Plan, float]()


class Worker(NamedTuple):
    name: str
    device: DeviceKind
    target: str


class Batch(NamedTuple):
    """Several requests for one model, whose inputs have been joined along their first axis."""

    rows: tuple[int, ...]  # Each request's row count.
    # The positions of the inputs that are joined. The others are the same for every request.
    positions: tuple[int, ...]
    # Whether each answer must have the bits that it has alone.
    is_exact: bool


class Job(NamedTuple):
    """A request that has passed every check. The id of its HTTP request is `logs.request_id`.

    With no plan it only moves tensors: its outputs are its inputs, unless it `only_frees`.
    """

    # The plan is for the host, but its request and its tensors' types hold for any target.
    plan: Plan | None
    # The inputs are arrays, weights and references to kept tensors, in the plan's order.
    inputs: Sequence[Any]
    device: DeviceKind
    deadline: Deadline
    keep: frozenset[int] = frozenset()  # The positions of the outputs that stay on the device.
    # The ids of tensors and the digests of weights to drop before it runs. They need not exist.
    free: Sequence[str] = ()
    # The ids of inputs that the caller will free once it has the outputs. The job only counts on
    # their room: if it freed them, a failure or a lost reply would leave neither them nor outputs.
    spent: Sequence[str] = ()
    only_frees: bool = False
    profile: bool = False
    # If it is set, the plan is that of the batch's first request alone.
    batch: Batch | None = None
    # The worker that should run it, if none of its inputs is kept and that one is alive.
    preferred_holder: str | None = None

    @property
    def is_plain(self) -> bool:
        """Whether it asks for nothing but its outputs' values."""
        return not (self.keep or self.free or self.spent or self.profile)

    @property
    def output_types(self) -> Sequence[Tensor]:
        """Empty for a probe, which only computes the sizes that the outputs depend on."""
        if self.plan:
            return () if self.plan.is_probe else self.plan.outputs
        return () if self.only_frees else list(map(type_of, self.inputs))

    @property
    def sent(self) -> list[Any]:
        """The inputs whose bytes go with the job."""
        return [value for value in self.inputs if isinstance(value, np.ndarray)]

    @property
    def returned_types(self) -> list[Tensor]:
        return [one for position, one in enumerate(self.output_types) if position not in self.keep]

    @property
    def travelling_bytes(self) -> int:
        """The larger of what goes with the job and what is sure to come back."""
        returned = sum(x.least.nbytes for x in self.returned_types)
        if self.batch:
            returned = returned * sum(self.batch.rows) // self.batch.rows[0]
        return max(sum(x.nbytes for x in self.sent), returned)


def split_outputs(
    outputs: Sequence[Array], first: Sequence[Tensor], rows: Sequence[int]
) -> list[list[Array]]:
    """Each request's share of a batch's outputs, given the types of the first request's.

    An output's rows lie along the one axis that has grown. If none has, the requests share it.
    """
    ends, shares = list(itertools.accumulate(rows)), []
    for output, own in zip(outputs, first, strict=True):
        grown = [axis for axis, size in enumerate(own.shape or ()) if size != output.shape[axis]]
        if grown:
            step = output.shape[grown[0]] // ends[-1]
            parts = np.split(output, [end * step for end in ends[:-1]], grown[0])
        shares.append(list(map(np.ascontiguousarray, parts)) if grown else [output] * len(rows))
    return list(map(list, zip(*shares, strict=True)))


def type_of(value: Any) -> Tensor:
    return Tensor(_DTYPES[value.dtype], value.shape)


def work_of(plan: Plan) -> float:
    """An upper bound on the instructions that the plan runs."""
    if (work := _work_bounds.get(plan)) is None:
        work = _work_bounds[plan] = work_bound(plan.steps)
    return work


def may_be_long(plan: Plan, times: int = 1) -> bool:
    return plan.is_probe or times * work_of(plan) > _SHORT_INSTRUCTIONS


class Fleet(Protocol):
    """Workers in other processes, and the other services that share them."""

    queues: list[WorkQueue]

    async def start(self) -> None:
        """Start on the event loop, before the first request. It succeeds even if Redis is down."""

    async def close(self) -> None: ...

    @property
    def workers(self) -> Sequence[Worker]:
        """The live workers. It does no I/O."""

    @property
    def holders(self) -> Sequence[str]:
        """The holder ids of the live workers and services."""

    def worker_holders(self, device: DeviceKind) -> list[str]:
        """The holder ids of the live workers that have this device."""

    def check_size(self, travelling_bytes: int) -> None:
        """Raise TooLargeError if a job's tensors could never travel to a worker or back."""

    async def execute(self, job: Job, holder: str | None = None) -> Execution:
        """Run the job at that holder, or else on any worker that has the job's device.

        Cancelling the call stops the job.
        """
