"""The client's calls, answered by an engine in this process."""

import contextlib
import time
from typing import Any

from compiler.frontend.names import all_ops
from compiler.request import Operand, Program, Request, as_shape
from kernelmill.arrays import Array, Number, as_operand
from kernelmill.bodies import Attrs, Inputs, Json, compile_body, named, program_fields
from kernelmill.results import Execution, Kernel
from service.answers import describe_compiled, describe_op
from service.assembly import make_engine
from service.devices.cuda_process import open_gpu
from service.numbers import kind_of
from service.settings import Settings


class InProcess:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._engine = make_engine(settings)
        self._resources = contextlib.ExitStack()

    def close(self) -> None:
        self._resources.close()

    def execute(
        self, program: str, inputs: Inputs, *, dtype: str | None, attrs: Attrs, device: str
    ) -> Execution:
        if device != "cpu":
            self._open_gpu()
        values = [(name, as_operand(value)) for name, value in named(inputs)]
        operands = tuple(_operand(name, value) for name, value in values)
        request = Request(Program.of(**program_fields(program, inputs, attrs)), operands, dtype)
        done = self._engine.execute(request, [value for _, value in values], device)
        return Execution(**done._asdict())

    def compile(self, program: str, inputs: Inputs, **options: Any) -> Kernel:
        request, target = self._request(compile_body(program, inputs, **options))
        started = time.perf_counter()
        compiled = self._engine.compile(request, target)
        compiled.timings_ms["total"] = (time.perf_counter() - started) * 1e3
        return Kernel.of(describe_compiled(compiled), compiled.entry.ptx, compiled.entry.binary)

    def explain(self, program: str, inputs: Inputs, **options: Any) -> dict[str, str]:
        return self._engine.explain(*self._request(compile_body(program, inputs, **options)))

    def ops(self) -> list[Json]:
        return [describe_op(op) for op in all_ops()]

    def _request(self, body: Json) -> tuple[Request, str | None]:
        """With no target, it is this machine's GPU, as it would be for a service here."""
        target = body.get("target", self._settings.target)
        if target is None:
            self._open_gpu()
        operands = tuple(
            Operand(one.get("name"), one.get("dtype"), as_shape(one.get("shape")))
            for one in body["inputs"]
        )
        program = Program.of(body.get("op"), body.get("expr"), body.get("attrs"))
        return Request(program, operands, body.get("dtype"), as_shape(body.get("shape"))), target

    def _open_gpu(self) -> None:
        if gpu := open_gpu():
            self._engine.gpu = self._resources.enter_context(contextlib.closing(gpu))


def _operand(name: str | None, value: Array | Number) -> Operand:
    if isinstance(value, Number):
        return Operand(name, None, (), kind_of(value))
    return Operand(name, value.dtype.name, value.shape)
