"""The client's calls, answered by an engine in this process."""

import contextlib
import functools
import time
from typing import Any

from compiler.frontend.names import all_ops
from compiler.request import Operand, Program, Request, as_shape, parse_precision
from kernelmill.arrays import Array, Number, as_operand
from kernelmill.bodies import Attrs, Inputs, Json, compile_body, named, program_fields
from kernelmill.models import Model
from kernelmill.results import Execution, Kernel
from service.devices.cuda.process import open_gpu
from service.engine import Engine
from service.engine.answers import describe_compiled, describe_op
from service.errors import UsageError
from service.factory import make_engine
from service.numbers import kind_of
from service.settings import Settings


class LocalMill:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._resources = contextlib.ExitStack()

    def close(self) -> None:
        self._resources.close()

    def execute(
        self,
        program: str | Model,
        inputs: Inputs,
        *,
        dtype: str | None,
        attrs: Attrs,
        device: str,
        precision: str | None,
        seed: int | None,
        profile: bool,
    ) -> Execution:
        engine = self._engine(wants_gpu=device != "cpu")
        values = [(name, as_operand(value)) for name, value in named(inputs)]
        operands = tuple(_operand(name, value) for name, value in values)
        arrays: list[Any] = [value for _, value in values]
        if isinstance(program, str):
            request = Request(Program.of(**program_fields(program, inputs, attrs)), operands, dtype)
            request = request._replace(precision=parse_precision(precision))
        else:
            model = self._loader.loaded_models.find(program.reference)
            request = model.request(operands, precision=precision)
            arrays += model.own_values(seed)
        done = engine.execute(request, arrays, device, profile=profile)
        return Execution(**done._asdict())

    def compile(self, program: str | Model, inputs: Inputs, **options: Any) -> Kernel:
        request, target = self._request(compile_body(program, inputs, **options))
        engine = self._engine(wants_gpu=target is None)
        started = time.perf_counter()
        compiled = engine.compile(request, target)
        compiled.timings_ms["total"] = (time.perf_counter() - started) * 1e3
        names = [] if isinstance(program, str) else list(program.outputs)
        return Kernel.of(
            describe_compiled(compiled, output_names=names),
            compiled.entry.ptx,
            compiled.entry.binary,
        )

    def explain(self, program: str | Model, inputs: Inputs, **options: Any) -> dict[str, str]:
        request, target = self._request(compile_body(program, inputs, **options))
        return self._engine(wants_gpu=target is None).explain(request, target)

    def export(self, program: str | Model, inputs: Inputs, **options: Any) -> bytes:
        return self._loader.export(program, inputs, **options)

    def load(self, program: str, **options: Any) -> Model:
        return self._loader.load(program, **options)

    def model(self, name: str) -> Model:
        raise UsageError("stored models are a service's: name it with --url")

    @functools.cached_property
    def _loader(self) -> Engine:
        return self._engine(wants_gpu=False)

    def ops(self) -> list[Json]:
        return [describe_op(op) for op in all_ops()]

    def _request(self, body: Json) -> tuple[Request, str | None]:
        """A compile body's request and target. None is this machine's GPU, as for a service."""
        target = body.get("target", self._settings.target)
        operands = tuple(
            Operand(one.get("name"), one.get("dtype"), as_shape(one.get("shape")))
            for one in body["inputs"]
        )
        shape, precision = as_shape(body.get("shape")), body.get("precision")
        if "model" in body:
            model = self._loader.loaded_models.find(body["model"])
            return model.request(operands, shape, precision).without_constants(), target
        program = Program.of(body.get("op"), body.get("expr"), body.get("attrs"))
        allowed = parse_precision(precision)
        return Request(program, operands, body.get("dtype"), shape, precision=allowed), target

    def _engine(self, *, wants_gpu: bool) -> Engine:
        """A new engine. Opening a GPU takes seconds, so a command that needs none does without."""
        gpu = open_gpu() if wants_gpu else None
        if gpu:
            self._resources.callback(gpu.close)
        return make_engine(self._settings, gpu=gpu)


def _operand(name: str | None, value: Array | Number) -> Operand:
    if isinstance(value, Number):
        return Operand(name, None, (), kind_of(value))
    return Operand(name, value.dtype.name, value.shape)
