"""What the service and a worker tell each other: a line of JSON, then any small tensors' bytes."""

import hashlib
import json
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from compiler.dtypes import parse_dtype
from compiler.errors import CompilerError, LimitError, ProgramError
from compiler.plan import Plan, Tensor
from compiler.request import Limits, Operand, Program, Request, Shape
from kernelmill.arrays import Array
from service.devices.base import DeviceKind
from service.engine import Weight
from service.errors import DeviceFullError, NotBatchedError, NotFoundError, UnavailableError
from service.scheduling.jobs import Batch, Job, type_of
from service.scheduling.references import TensorRef
from service.system.deadline import DeadlineError

# A reply whose `wanted` is this, and not a weight's position, asks for the request's text.
REQUEST_TEXT = -1

_INLINE_REQUEST_BYTES = 2048


class JobLostError(UnavailableError):
    """A job's worker or its data is gone. Kernels are pure, so the job can be sent again."""


# These errors keep their class on the way back. Each comes before its base class.
_FAILURES = (
    NotBatchedError,
    NotFoundError,
    LimitError,
    ProgramError,
    JobLostError,
    DeviceFullError,
    UnavailableError,
    DeadlineError,
    CompilerError,
)

_request_fields_by_plan = weakref.WeakKeyDictionary[Plan, tuple[str, int]]()


def request_text(request: Request, limits: Limits) -> bytes:
    """A request as JSON, with the service's limits, so that a worker's own never refuse it."""
    return json.dumps([request, limits], separators=(",", ":"), default=_complex_as_json).encode()


def _complex_as_json(number: complex) -> dict[str, float]:
    """The value of an input that decides a plan may be complex, which JSON lacks."""
    return {"real": number.real, "imag": number.imag}


def read_request(text: bytes) -> tuple[Request, Limits]:
    parsed = json.loads(text, object_hook=lambda parts: complex(**parts))
    (program, operands, *rest), limits = _as_tuples(parsed)
    request = Request(Program(*program), tuple(Operand(*one) for one in operands), *rest)
    return request, Limits(*limits)


class JobMessage(NamedTuple):
    # The request's text. A long one is given by its digest, and is asked for if it is not known.
    request: str | None
    long_request_bytes: int
    # For each input: a kept tensor's id, a weight's digest in a list, or None if it is sent.
    sources: Sequence[str | Sequence[str] | None]
    sent_types: Sequence[tuple[str, Sequence[int]]]
    device: DeviceKind
    keep: Sequence[int]
    free: Sequence[str]
    spent: Sequence[str]
    only_frees: bool
    profile: bool
    batch: Sequence[Any] | None
    request_id: str
    reply_to: str

    @classmethod
    def of(cls, job: Job, request_id: str, reply_to: str) -> "JobMessage":
        request, long_bytes = _request_fields(job.plan) if job.plan else (None, 0)
        sources = [
            [x.digest] if type(x) is Weight else x.id if type(x) is TensorRef else None
            for x in job.inputs
        ]
        return cls(
            request,
            long_bytes,
            sources,
            list(map(as_pair, job.sent)),
            job.device,
            sorted(job.keep),
            list(job.free),
            list(job.spent),
            job.only_frees,
            job.profile,
            job.batch,
            request_id,
            reply_to,
        )

    @property
    def as_batch(self) -> Batch | None:
        return Batch(*_as_tuples(self.batch)) if self.batch else None

    def encode(self, inline: Iterable[memoryview]) -> bytes:
        return _pack(self, inline)

    @classmethod
    def decode(cls, data: bytes) -> tuple["JobMessage", memoryview]:
        fields, inline = _unpack(data)
        return cls(*fields), inline


def _request_fields(plan: Plan) -> tuple[str, int]:
    """A message's `request` and `long_request_bytes`."""
    if (fields := _request_fields_by_plan.get(plan)) is None:
        text = request_text(plan.request, plan.limits)
        is_long = len(text) > _INLINE_REQUEST_BYTES
        fields = (hashlib.sha256(text).hexdigest(), len(text)) if is_long else (text.decode(), 0)
        _request_fields_by_plan[plan] = fields
    return fields


class Reply(NamedTuple):
    """A job's result, or its failure, or on the way there a request for something that it lacks."""

    job_id: str
    # The fields of an Execution. Each output is a kept tensor's id, or a dtype's name and a shape.
    summary: dict[str, Any] | None = None
    failure: tuple[str, list[Any]] | None = None  # The error's kind and arguments.
    wanted: int | None = None  # The position of an input that the worker needs to be sent.

    @classmethod
    def of_failure(cls, job_id: str, error: Exception) -> "Reply":
        """An error as a reply. Only messages that were written for users leave the worker."""
        for kind in _FAILURES:
            if isinstance(error, kind):
                return cls(job_id, failure=(kind.__name__, list(error.args)))
        return cls.of_failure(job_id, CompilerError("a worker failed"))

    def result(self) -> dict[str, Any]:
        if self.failure:
            name, arguments = self.failure
            raise next(kind for kind in _FAILURES if kind.__name__ == name)(*arguments)
        return self.summary or {}

    def encode(self, inline: Iterable[memoryview]) -> bytes:
        return _pack(self, inline)

    @classmethod
    def decode(cls, data: bytes) -> tuple["Reply", memoryview]:
        fields, inline = _unpack(data)
        return cls(*fields), inline


def as_pair(array: Array) -> tuple[str, Shape]:
    """An array's type, as a message gives it."""
    return type_of(array).dtype.name, array.shape


def from_pairs(pairs: Iterable[tuple[str, Sequence[int]]]) -> list[Tensor]:
    return [Tensor(parse_dtype(name), tuple(shape)) for name, shape in pairs]


def _as_tuples(value: Any) -> Any:
    """Restore the tuples that JSON has made lists, so that the value can be hashed."""
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value


def _pack(header: object, inline: Iterable[memoryview]) -> bytes:
    return b"".join([json.dumps(header).encode(), b"\n", *inline])


def _unpack(data: bytes) -> tuple[Any, memoryview]:
    end = data.index(b"\n")
    return json.loads(data[:end]), memoryview(data)[end + 1 :]
