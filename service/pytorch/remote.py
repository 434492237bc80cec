"""Running a part on a service, as a model that is named by its content.

Parameters and buffers are kept tensors there, or the model's weights if they are frozen. A part
changes nothing, so whatever the service has lost is sent again and the call is repeated.
"""

import functools
import hashlib
import itertools
import json
import tempfile
import threading
import time
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from compiler.request import Precision
from kernelmill import Client, KeptTensor, Model, RequestError, TransportError, UnavailableError
from kernelmill.arrays import Array
from service.pytorch.frozen import Frozen
from service.pytorch.options import Options
from service.pytorch.programs import PartProgram
from service.pytorch.tensors import digest_of, host_array, host_tensor

# For this long a service that has answered before may be without a worker, or be restarting.
_PATIENCE_SECONDS = 60
_MOST_LOSSES = 8
_SMALL_BYTES = 1024
_BYTES_PER_UPLOAD, _TENSORS_PER_UPLOAD = 64 * 2**20, 1024


class _Service:
    """A connection, and the parameters that are kept at its other end."""

    def __init__(self, url: str, api_key: str | None, device: str) -> None:
        self.client, self.device, self.has_answered = Client(url, api_key), device, False
        self._lock = threading.Lock()
        # A parameter holds on to its last value there. Any input of that content may use it.
        self._holders = WeakIdKeyDictionary()
        self._by_digest = weakref.WeakValueDictionary[bytes, KeptTensor]()

    def inputs(self, arrays: Sequence[Array], parameters: Sequence[torch.Tensor]) -> list[Any]:
        """The arrays, or kept tensors in their place. The last of them are the parameters'."""
        digests, first = list(map(digest_of, arrays)), len(arrays) - len(parameters)
        with self._lock:
            known = dict(self._by_digest)
            pairs = zip(digests[first:], arrays[first:], strict=True)
            changed = {digest: array for digest, array in pairs if digest not in known}
            for some in _in_uploads(changed):
                beside = next(iter(known.values()), None)
                kept = self.client.put_all([changed[x] for x in some], self.device, beside)
                known |= zip(some, kept, strict=True)
                self._by_digest.update(zip(some, kept, strict=True))
            for parameter, digest in zip(parameters, digests[first:], strict=True):
                self._holders[parameter] = known[digest]
        # A small input may decide a shape, which a kept tensor cannot.
        return [
            known.get(digest, array) if at >= first or array.nbytes > _SMALL_BYTES else array
            for at, (digest, array) in enumerate(zip(digests, arrays, strict=True))
        ]

    def forget(self) -> None:
        with self._lock:
            self._holders.clear()
            self._by_digest.clear()


def _in_uploads(arrays: dict[bytes, Array]) -> list[list[bytes]]:
    uploads, room = list[list[bytes]](), 0
    for digest, array in arrays.items():
        if array.nbytes > room or not uploads or len(uploads[-1]) == _TENSORS_PER_UPLOAD:
            uploads.append([])
            room = _BYTES_PER_UPLOAD
        uploads[-1].append(digest)
        room -= array.nbytes
    return uploads


_service = functools.cache(_Service)


def runner_for(program: PartProgram, options: Options) -> "_Runner":
    api_key = options.api_key and options.api_key.get_secret_value()
    return _Runner(program, _service(options.url, api_key, options.device))


class _Runner:
    def __init__(self, program: PartProgram, service: _Service) -> None:
        self._program, self._service = program, service
        self._sent = program.first_frozen
        self._models = Frozen(self._model)

    def __call__(self, arguments: Sequence[Any], precision: Precision) -> list[torch.Tensor]:
        service, losses = self._service, itertools.count(1)
        give_up_at = time.monotonic() + _PATIENCE_SECONDS
        while True:
            try:
                outputs = self._run(arguments, precision)
                service.has_answered = True
                return list(map(host_tensor, outputs))
            except RequestError as error:
                if error.status != 404 or next(losses) == _MOST_LOSSES:
                    raise
            except (UnavailableError, TransportError):
                if not service.has_answered or time.monotonic() > give_up_at:
                    raise
                time.sleep(0.5)
            service.forget()
            self._models.forget()

    def _run(self, arguments: Sequence[Any], precision: Precision) -> list[Array]:
        service, model = self._service, self._models(arguments[self._sent :])
        arrays = list(map(host_array, arguments[: self._sent], self._program.inputs))
        inputs = service.inputs(arrays, arguments[self._program.first_static : self._sent])
        options: dict[str, Any] = {"device": service.device, "precision": precision}
        return service.client.execute(model, inputs, **options).outputs

    def _model(self, frozen: Sequence[torch.Tensor]) -> Model:
        """Anyone who has compiled the same graph for this service has uploaded it already."""
        text, inputs, client = self._program.text, self._program.inputs, self._service.client
        weights = {
            spec.name: host_array(x, spec)
            for x, spec in zip(frozen, inputs[self._sent :], strict=True)
        }
        declared = [
            {"name": x.name, "dtype": x.dtype, "shape": x.shape} for x in inputs[: self._sent]
        ]
        content = [json.dumps([text, declared]).encode(), *map(digest_of, weights.values())]
        name = f"torch-{hashlib.sha256(b''.join(content)).hexdigest()[:32]}"
        try:
            return client.model(name)
        except RequestError as error:
            if error.status != 404:
                raise
        declared = [one | {"example": x.example} for one, x in zip(declared, inputs, strict=False)]
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, "graph.py")).write_text(text, "utf-8")
            return client.load(path, name=name, weights=weights, inputs=declared, batching=False)
