"""An engine's models, which live in its process and nowhere else."""

import dataclasses
import functools
import gc
import threading
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import kernelmill.models
from compiler.frontend.model import Importer, WeightFiles
from compiler.request import Operand, Program, parse_precision
from kernelmill import wire
from kernelmill.arrays import Array, as_operand
from kernelmill.model_files import ModelFiles
from kernelmill.profiles import current_profile
from kernelmill.tensors import Keep, KeptTensor
from service.errors import NotFoundError
from service.executor.checks import kept_positions
from service.executor.executor import Executor
from service.executor.rerun import Rerun
from service.executor.weights import Weight
from service.models.declared_inputs import example_sizes, parse_declared
from service.models.examples import check_examples, parse_examples, run_examples
from service.models.formats import importer_for, may_crash
from service.models.isolated_import import import_in_child
from service.models.model import Model
from service.models.names import Reference, checked_name
from service.models.output_types import checked_outputs
from service.models.signature import Signature
from service.models.spilled_weights import is_spilled, private_weights
from service.models.weight_files import ArrayStream, NamedFile, SentWeights
from service.numbers import dtype_name
from service.system.deadline import NO_DEADLINE


class LoadedModels:
    """Thread-safe. A version that a later one has replaced stays only while a handle has it."""

    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._lock = threading.Lock()
        self._last_versions: dict[str, int] = {}
        self._versions = weakref.WeakValueDictionary[tuple[str, int], Model]()
        self._latest: dict[str, Model] = {}

    def load(self, files: ModelFiles) -> kernelmill.models.Model:
        name = checked_name(files.name)
        program, signature, operands, weights = self._imported(files)
        if is_spilled(weights):
            gc.collect()  # The errors of trial plans are in cycles, which hold the files' bytes.
        unnumbered = Model(name, 0, program, signature, operands, weights)
        check_examples(unnumbered, signature.warm, self._executor.limits.for_models(), NO_DEADLINE)
        with self._lock:
            version = self._last_versions[name] = self._last_versions.get(name, 0) + 1
            model = dataclasses.replace(unnumbered, version=version)
            self._latest[name] = self._versions[name, version] = model
        for cache in self._executor.weights.values():
            weakref.finalize(model, cache.forget, [weight.digest for weight in weights])
        run_examples(self._executor, model, signature.warm)
        return self._handle(model)

    def _imported(
        self, files: ModelFiles
    ) -> tuple[Program, Signature, tuple[Operand, ...], tuple[Weight, ...]]:
        limits = self._executor.limits.for_models()
        precision = parse_precision(files.precision)
        if may_crash(files.program.name) and not files.is_fresh:
            importer: Importer = functools.partial(import_in_child, files.program.name)
        else:
            importer = importer_for(files.program.name)
        sent = SentWeights(files.program.name, [NamedFile(*file) for file in files.weights])
        weight_files = WeightFiles(
            {stream.name: _collected(stream) for stream in sent.arrays()},
            {file.name: _read(file.path) for file in sent.others},
            sent.left_out,
        )
        declared = None if files.inputs is None else parse_declared(files.inputs)
        with sent.explaining_absences():
            definition = importer(_read(files.program), weight_files, declared, limits)
            arrays = {key: np.asarray(as_operand(x)) for key, x in definition.weights.items()}
            operands = tuple(Operand(key, x.dtype.name, x.shape) for key, x in arrays.items())
            outputs = checked_outputs(
                definition, operands, limits, example_sizes(files.inputs or "[]")
            )
            warm = parse_examples(files.warm or "[]", definition.inputs)
            signature = Signature(definition.inputs, outputs, precision, warm, files.batching)
        return definition.program, signature, operands, private_weights([*arrays.values()])

    def model(self, reference: str) -> kernelmill.models.Model:
        return self._handle(self.find(reference))

    def find(self, text: str) -> Model:
        reference = Reference.parse(text)
        with self._lock:
            versions = self._versions_of(reference.name)
        if not versions or reference.version not in (None, *versions):
            raise reference.not_found(sorted(versions))
        return versions[reference.version or max(versions)]

    def _handle(self, model: Model) -> kernelmill.models.Model:
        # These are the last call's types, and after two alike a quicker way to repeat it.
        last: tuple[object, Rerun | None] = (None, None)

        def run(
            _: object,
            inputs: Mapping[str, Any],
            device: str,
            keep: Keep,
            precision: str | None,
            seed: int | None,
        ) -> Sequence[Any]:
            """The inputs are arrays or kept tensors, in the model's order."""
            if self._versions.get((model.name, model.version)) is None:
                raise NotFoundError(f"{model.reference} has been deleted")
            nonlocal last
            arrays, (earlier, rerun), call = list(inputs.values()), last, None
            is_plain = keep is False and seed is None and not model.program.takes_seed
            is_plain = is_plain and current_profile() is None
            if is_plain and all(type(x) is np.ndarray and x.flags.c_contiguous for x in arrays):
                call = device, precision, [(x.dtype, x.shape) for x in arrays]
                if rerun and call == earlier and (outputs := rerun(arrays)) is not None:
                    return outputs
            inputs = {
                name: x if isinstance(x, np.ndarray | KeptTensor) else self._on_device(x)
                for name, x in inputs.items()
            }
            values = [*inputs.values(), *model.own_values(seed)]
            kept = kept_positions(keep, len(model.signature.outputs))
            allowed = parse_precision(precision, model.signature.precision)
            if kept and (
                outputs := self._executor.decoding.continue_last_step(
                    model.program, values, device, kept, allowed
                )
            ):
                return outputs
            operands = [Operand(name, dtype_name(x.dtype), x.shape) for name, x in inputs.items()]
            request = model.request(operands, precision=precision)
            outputs = self._executor.execute(request, values, device, keep=kept).outputs
            is_repeated = call is not None and call == earlier
            last = call, self._executor.rerun(request, values, device) if is_repeated else None
            return outputs

        return kernelmill.models.Model(model.describe(), run, lambda _: self._delete(model))

    def _on_device(self, array: object) -> Any:
        """Another library's array as an input, which stays on the GPU if it is on ours."""
        tensor = self._executor.borrowed(array)
        return as_operand(array) if tensor is None else tensor

    def _delete(self, model: Model) -> None:
        with self._lock:
            self._versions.pop((model.name, model.version), None)
            self._latest.pop(model.name, None)
            if versions := self._versions_of(model.name):
                self._latest[model.name] = versions[max(versions)]

    def _versions_of(self, name: str) -> dict[int, Model]:
        return {key[1]: model for key, model in self._versions.items() if key[0] == name}


def _read(path: Path) -> memoryview:
    """The file is read and not mapped, as the user may save over it while the model is in use."""
    return memoryview(path.read_bytes())


def _collected(stream: ArrayStream) -> Array:
    array = np.empty(stream.shape, wire.numpy_dtype(stream.dtype))
    filler = wire.Filler([wire.raw_bytes(array)])
    for chunk in stream.chunks:
        filler.feed(chunk)
    return array
