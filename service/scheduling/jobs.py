"""What the service asks of anything that executes requests."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, Protocol

from compiler.plan import Plan
from kernelmill.arrays import Array
from service.engine import Execution
from service.scheduling.admission import WorkQueue
from service.system.deadline import Deadline

DeviceKind = Literal["cpu", "gpu"]


class Worker(NamedTuple):
    name: str
    device: DeviceKind
    target: str


class Job(NamedTuple):
    """A request that has passed every check. The id of its HTTP request is `logs.request_id`."""

    # The host's plan. Its request, and the dtypes and shapes of its tensors, hold for any target.
    plan: Plan
    # As `plan.inputs` describes them: a bare number is already an array.
    inputs: Sequence[Array]
    device: DeviceKind
    deadline: Deadline


class Fleet(Protocol):
    """Workers in other processes."""

    queues: list[WorkQueue]

    async def start(self) -> None:
        """Called on the event loop before the first request. Succeeds even if Redis is down."""

    async def close(self) -> None: ...

    @property
    def workers(self) -> Sequence[Worker]:
        """The live ones, with no I/O."""

    def check_size(self, plan: Plan) -> None:
        """Raise TooLargeError if the plan's tensors could never travel to a worker and back."""

    async def execute(self, job: Job) -> Execution:
        """Run on a worker of the job's kind. Cancelled if its time or its client goes."""
