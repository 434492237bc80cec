"""What the service and a worker tell each other: a line of JSON, then any small tensors' bytes."""

import json
from collections.abc import Iterable
from typing import Any, NamedTuple

from compiler.errors import CompilerError, LimitError, ProgramError
from compiler.request import Limits, Operand, Program, Request, as_shape
from service.errors import UnavailableError
from service.system.deadline import DeadlineError


class JobLostError(UnavailableError):
    """A job's worker or its data is gone. Kernels are pure, so the job can be sent again."""


# Those that keep their kind on the way back, each before its base class.
_FAILURES = (LimitError, ProgramError, JobLostError, UnavailableError, DeadlineError, CompilerError)


class JobMessage(NamedTuple):
    request: Request
    # The service's, so that what it accepts is never refused for a worker's own settings.
    limits: Limits
    request_id: str
    reply_to: str

    def encode(self, inline: Iterable[memoryview]) -> bytes:
        program, operands, dtype, shape = self.request
        attrs = {name: value for name, value, _ in program.attrs}
        request = [program.op, program.expr, attrs], operands, dtype, shape
        return _pack([request, *self[1:]], inline)

    @classmethod
    def decode(cls, data: bytes) -> tuple["JobMessage", memoryview]:
        ((program, operands, dtype, shape), limits, *rest), inline = _unpack(data)
        operands = tuple(Operand(*_as_tuples(one)) for one in operands)
        request = Request(Program.of(*program), operands, dtype, as_shape(shape))
        return cls(request, Limits(*limits), *rest), inline


class Reply(NamedTuple):
    job_id: str
    # The fields of an Execution but its outputs or, for a failure, its kind and arguments.
    summary: dict[str, Any] | None = None
    failure: tuple[str, list[Any]] | None = None

    @classmethod
    def of_failure(cls, job_id: str, error: Exception) -> "Reply":
        """Only messages written for users leave the worker."""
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


def _as_tuples(value: Any) -> Any:
    """JSON turns tuples into lists, which cannot be part of a key."""
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value


def _pack(header: object, inline: Iterable[memoryview]) -> bytes:
    return b"".join([json.dumps(header).encode(), b"\n", *inline])


def _unpack(data: bytes) -> tuple[Any, memoryview]:
    end = data.index(b"\n")
    return json.loads(data[:end]), memoryview(data)[end + 1 :]
