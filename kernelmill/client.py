"""`Client`, which has a method for each of the service's routes."""

import functools
import json
import urllib.parse
from collections.abc import Sequence
from typing import Any, Self

from kernelmill import wire
from kernelmill.arrays import Array, as_array, as_attribute
from kernelmill.bodies import (
    Attrs,
    Inputs,
    Json,
    ProgramLike,
    ShapeLike,
    TensorType,
    compile_body,
    execute_body,
    export_body,
)
from kernelmill.connection import Connection
from kernelmill.mill import Jitting, Mill
from kernelmill.model_files import Examples, ModelFiles, model_files
from kernelmill.models import Model
from kernelmill.profiles import current_profile
from kernelmill.program_files import DeclaredInputs, Weights
from kernelmill.remote import RemoteTensors
from kernelmill.results import Execution, Kernel, OpInfo
from kernelmill.tensors import Keep, KeptTensor
from kernelmill.uploads import Progress, as_form

__all__ = ["Client", "Execution", "KeptTensor", "Kernel", "Mill", "Model", "TensorType"]

_REMEMBERED_KERNELS = 64


class Client(Jitting):
    """A Kernelmill service, as a `Mill`. Threads may share one client.

    A request fails after `timeout` seconds of silence. While the service is full, it is sent again
    as `Retry-After` asks, for up to `retry_seconds`.
    """

    def __init__(
        self,
        url: str = "http://127.0.0.1:8000",
        api_key: str | None = None,
        *,
        timeout: float | None = 120,
        retry_seconds: float = 60,
    ) -> None:
        self._connection = Connection(url, api_key, timeout, retry_seconds)
        self._tensors = RemoteTensors(self._connection)
        # A kernel's id fixes its code, and many shapes share one kernel.
        self._code = functools.lru_cache(_REMEMBERED_KERNELS)(self._fetch_code)

    def __repr__(self) -> str:
        return f"Client({self._connection.address!r})"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Free the tensors that this client has kept, and close its connections."""
        self._tensors.close()
        self._connection.close()

    def run(
        self,
        op: str,
        /,
        *arrays: object,
        device: str = "auto",
        keep: Keep = False,
        precision: str | None = None,
        **attrs: object,
    ) -> Any:
        """One op's value on arrays, kept tensors and numbers, with its attributes as keywords."""
        return _unpacked(
            self.execute(op, arrays, attrs=attrs, device=device, keep=keep, precision=precision)
        )

    def evaluate(
        self,
        expr: str,
        inputs: Inputs,
        device: str = "auto",
        keep: Keep = False,
        *,
        precision: str | None = None,
    ) -> Any:
        """An expression's value on named inputs: an array or a kept tensor, or a tuple of them."""
        return _unpacked(self.execute(expr, inputs, device=device, keep=keep, precision=precision))

    def execute(
        self,
        program: ProgramLike,
        inputs: Inputs,
        *,
        dtype: object = None,
        attrs: Attrs | None = None,
        device: str = "auto",
        keep: Keep = False,
        precision: str | None = None,
        seed: int | None = None,
        profile: bool = False,
    ) -> Execution:
        """As `run` or `evaluate`, but also says where it ran, how long it took and what compiled.

        `dtype` is for Python numbers that have no array beside them, and `seed` for a model.
        """
        body, arrays = execute_body(
            program, inputs, dtype=dtype, attrs=attrs, device=device, keep=keep, precision=precision
        )
        if seed is not None:
            body["seed"] = as_attribute(seed)
        if (collecting := current_profile()) is not None or profile:
            body["profile"] = True
        execution = self._execute(body, arrays)
        if collecting is not None:
            collecting.add(execution.profile or ())
        return execution

    def put(self, array: object, device: str = "auto") -> KeptTensor:
        """A copy of an array that stays on the device."""
        return self.put_all([array], device)[0]

    def put_all(
        self, arrays: Sequence[object], device: str = "auto", beside: KeptTensor | None = None
    ) -> list[KeptTensor]:
        """As `put`, in one request and to one worker: that of `beside`, if it is still there."""
        dense = list(map(as_array, arrays))
        body: Json = {"inputs": [{"dtype": x.dtype.name, "shape": x.shape} for x in dense]}
        body |= {"beside": beside.id} if beside is not None else {}
        with self._tensors.collected() as free:
            frame = wire.Frame(body | {"device": device, "free": free}, dense)
            answer = self._connection.json(
                "POST", "v1/tensors", content=frame, headers=frame.http_headers
            )
        return list(map(self._tensors.adopt, answer["tensors"]))

    def compile(
        self,
        program: ProgramLike,
        inputs: Inputs = (),
        *,
        dtype: object = None,
        shape: ShapeLike | None = None,
        attrs: Attrs | None = None,
        target: str | None = None,
        precision: str | None = None,
    ) -> Kernel:
        """The GPU kernel for an op or an expression. With no shapes, it is the unranked one.

        An input is a `TensorType`, or any array of the right dtype and shape. `dtype` and `shape`
        are the defaults for all of them.
        """
        body = compile_body(
            program,
            inputs,
            dtype=dtype,
            shape=shape,
            attrs=attrs,
            target=target,
            precision=precision,
        )
        plan = self._ask("v1/compile", body)
        return Kernel.of(plan, *self._code(plan["id"]))

    def explain(
        self,
        program: ProgramLike,
        inputs: Inputs = (),
        *,
        dtype: object = None,
        shape: ShapeLike | None = None,
        attrs: Attrs | None = None,
        target: str | None = None,
        precision: str | None = None,
    ) -> dict[str, str]:
        """For the arguments of `compile`, the text of each stage, from `tf` to `ptx`."""
        body = compile_body(
            program,
            inputs,
            dtype=dtype,
            shape=shape,
            attrs=attrs,
            target=target,
            precision=precision,
        )
        return dict(self._ask("v1/explain", body)["stages"])

    def export(self, program: ProgramLike, inputs: Inputs = (), **options: Any) -> bytes:
        """A C library's folder, as a zip. A size that varies is a name, as in ("N", 512).

        The options are `name`, `targets`, `dtype`, `shape`, `attrs` and `precision`.
        """
        request = {"json": export_body(program, inputs, **options)}
        no_read_limit = self._connection.timeout_with_no_read_limit
        return self._connection.read("POST", "v1/export", timeout=no_read_limit, **request).content

    def load(
        self,
        program: object,
        *,
        name: str | None = None,
        weights: Weights | None = None,
        inputs: DeclaredInputs | None = None,
        precision: str | None = None,
        warm: Examples | None = None,
        batching: bool | None = None,
    ) -> Model:
        """Upload a model's files, as the next version of `name`: by default, the file's name."""
        with model_files(program, name, weights, inputs, precision, warm, batching) as files:
            return self.upload(files)

    def upload(self, files: ModelFiles, progress: Progress | None = None) -> Model:
        """The second half of `load`, for a caller that shows its progress."""
        with as_form(files, progress) as form:
            # Checking a large model takes minutes, which the service itself limits.
            no_read_limit = self._connection.timeout_with_no_read_limit
            answer = self._connection.json(
                "PUT", _model_path(files.name), timeout=no_read_limit, **form
            )
        return self._model(answer)

    def model(self, name: str) -> Model:
        """A stored model: the version that is now the latest, or "name:version"."""
        return self._model(self._ask(_model_path(name)))

    def models(self) -> list[Model]:
        """The latest version of each stored model."""
        return [self._model(one) for one in self._ask("v1/models")["models"]]

    def delete_model(self, name: str) -> None:
        """Delete every version of a model, or only "name:version"."""
        self._connection.read("DELETE", _model_path(name))

    def ops(self) -> list[OpInfo]:
        """Every op, with its inputs, attributes, dtypes and error bound."""
        return list(self._ask("v1/ops")["ops"])

    def _execute(self, body: Json, arrays: list[Array]) -> Execution:
        with self._tensors.collected() as free:
            frame = wire.Frame(body | {"free": free} if free else body, arrays)
            answer, arrays = self._connection.tensors("POST", "v1/execute", frame)
        sent = iter(arrays)
        outputs = [
            self._tensors.adopt(answer | one) if "tensor" in one else next(sent)
            for one in answer["outputs"]
        ]
        return Execution.of(answer, outputs)

    def _ask(self, path: str, body: Json | None = None) -> Json:
        if body is None:
            return self._connection.json("GET", path)
        headers = {"Content-Type": "application/json"}
        return self._connection.json("POST", path, content=json.dumps(body), headers=headers)

    def _model(self, description: Json) -> Model:
        def run(model: Model, inputs: Inputs, **options: Any) -> list[Any]:
            return self.execute(model, inputs, **options).outputs

        return Model(description, run, self.delete_model)

    def _fetch_code(self, kernel_id: str) -> tuple[str, bytes]:
        ptx = self._connection.read("GET", f"v1/kernels/{kernel_id}/ptx")
        return ptx.text, self._connection.read("GET", f"v1/kernels/{kernel_id}/cubin").content


def _model_path(name: str) -> str:
    """A model's route. A slash or a name of dots is escaped, so that it reaches no other route.

    The service then refuses the name with its usual message.
    """
    escaped = urllib.parse.quote(name.replace("/", "%2F"), safe=":")
    return "v1/models/" + (escaped if name.strip(".") else f"%22{escaped}%22")


def _unpacked(execution: Execution) -> Any:
    outputs = execution.outputs
    return outputs[0] if len(outputs) == 1 else tuple(outputs)
