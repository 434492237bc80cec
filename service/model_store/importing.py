"""Reading a model's files in a child process, which may crash, hang or run out of memory alone."""

import bisect
import contextlib
import hashlib
import math
import os
import resource
import tempfile
import traceback
from collections.abc import Mapping
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle, send_handle
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from compiler.errors import CompilerError, LimitError, ProgramError
from compiler.frontend.model import TensorSpec, WeightFiles
from compiler.plan import ALIGNMENT
from compiler.request import Limits, Operand, Precision, Program
from kernelmill import wire
from kernelmill.arrays import Array, as_operand
from service.errors import TooLargeError, UnavailableError
from service.executor.weights import Weight
from service.model_store import manifest
from service.model_store.blobs import (
    DamagedBlobError,
    digest_of,
    digest_of_mapped,
    map_file,
    move_to_blob,
    write_blob,
)
from service.model_store.manifest import Sources, StoredArray, StoredFile
from service.model_store.stored_weights import OpenBlob, Span, WeightReader
from service.models.examples import parse_examples
from service.models.formats import importer_for
from service.models.model import Model, as_weight
from service.models.output_types import checked_outputs
from service.models.signature import MOST_INPUTS, Signature
from service.models.trial_plans import batch_obstacle
from service.models.weight_files import NamedFile, SentWeights
from service.system.deadline import Deadline
from service.system.supervisor import ChildDiedError, Supervisor

# The child may allocate this much, and a multiple of its largest file, which parsers copy.
_BASE_MEMORY_BYTES = 2 * 2**30
_MEMORY_FACTOR = 4


class Upload(NamedTuple):
    program: NamedFile
    weights: list[NamedFile]
    declared_inputs: tuple[TensorSpec, ...] | None
    precision: Precision = "highest"
    warm: bytes = b"[]"  # As JSON.
    batching: bool | None = None
    example_sizes: Mapping[str, int] | None = None


class ImportJob(NamedTuple):
    # An upload is split into blobs and checked by planning. Stored blobs are checked by digest.
    model: Upload | manifest.Manifest
    blobs: Path
    # The weights that an importer computes or decodes go into one nameless file in this folder.
    scratch: Path
    limits: Limits
    max_bytes: int


class WeightLocation(NamedTuple):
    """Where a weight's bytes are: in a blob or, with none, in the nameless file."""

    blob: str | None
    offset: int
    digest: str  # The SHA-256 of the bytes, which every read of them is checked against.


class Imported(NamedTuple):
    sources: Sources
    program: Program
    signature: Signature
    weights: tuple[Operand, ...]
    locations: tuple[WeightLocation, ...]
    decoded: Array | None = None  # This is the nameless file's content.

    def as_model(self, name: str, version: int, blobs: Path) -> Model:
        opened = {
            blob: OpenBlob(blobs / blob) if blob else OpenBlob(blobs / "decoded", self.decoded)
            for blob in {location.blob for location in self.locations}
        }
        damaged: set[str] = set()

        def weight(operand: Operand, location: WeightLocation) -> Weight:
            dtype, shape = wire.numpy_dtype(operand.dtype or ""), operand.shape or ()
            span = Span(opened[location.blob], location.offset, location.digest)
            return as_weight(
                location.digest, dtype, shape, WeightReader(span, dtype, shape, damaged)
            )

        weights = tuple(map(weight, self.weights, self.locations))
        return Model(name, version, self.program, self.signature, self.weights, weights, damaged)


def import_model(job: ImportJob, deadline: Deadline) -> Imported:
    child = Supervisor("a model's import", _serve)
    try:
        child.send((job, deadline.seconds_left))
        while not child.has_answered(deadline):
            deadline.check()
        result = child.receive(deadline)
        if isinstance(result, Exception):
            raise result
        imported: Imported = result
        if any(location.blob is None for location in imported.locations):
            return imported._replace(decoded=map_file(recv_handle(child.connection)))
        return imported
    except ChildDiedError as error:
        kind = ProgramError if isinstance(job.model, Upload) else UnavailableError
        raise kind(
            f"the process that read the model ended ({error}): a file is damaged, or needs too "
            "much memory"
        ) from None
    finally:
        child.end()


def _serve(connection: Connection) -> None:
    job, seconds = connection.recv()
    decoded = _DecodedWeights(job.scratch)
    try:
        _limit_resources(job, seconds)
        connection.send(_import(job, decoded))
    except MemoryError:
        connection.send(LimitError("reading the model takes too much memory for its files' size"))
    except (ProgramError, TooLargeError, UnavailableError, OSError) as error:
        connection.send(error)
    except Exception as error:
        failure = CompilerError("reading the model failed")
        failure.add_note("".join(traceback.format_exception(error)))
        connection.send(failure)
    else:
        if decoded.file:
            send_handle(connection, decoded.file.fileno(), os.getppid())
            connection.recv()  # Some systems drop a descriptor whose sender has gone.


def _limit_resources(job: ImportJob, seconds: float) -> None:
    if isinstance(job.model, Upload):
        paths = [file.path for file in (job.model.program, *job.model.weights)]
    else:
        paths = [job.blobs / blob for blob in job.model.sources.blobs]
    largest = max(path.stat().st_size for path in paths)
    for kind, most in (
        (resource.RLIMIT_DATA, _BASE_MEMORY_BYTES + _MEMORY_FACTOR * largest),
        (resource.RLIMIT_CPU, math.ceil(seconds) + 1),  # This holds even if the parent dies.
        (resource.RLIMIT_CORE, 0),
    ):
        with contextlib.suppress(ValueError):  # There is a lower limit already.
            resource.setrlimit(kind, (most, most))


def _import(job: ImportJob, decoded: "_DecodedWeights") -> Imported:
    if not isinstance(job.model, Upload):
        check_digests(job.model.sources, job.blobs)
        return _import_sources(job, job.model.sources, {}, decoded)
    sent = SentWeights(job.model.program.name, job.model.weights)
    sources = _split(job.model, sent, job.blobs, job.max_bytes)
    with sent.explaining_absences():
        return _import_sources(job, sources, sent.left_out, decoded)


def _import_sources(
    job: ImportJob, sources: Sources, left_out: Mapping[str, str], decoded: "_DecodedWeights"
) -> Imported:
    mapped = {blob: map_file(job.blobs / blob) for blob in sources.blobs}
    files = WeightFiles(
        {x.name: _view(mapped[x.blob], 0, x.dtype, x.shape) for x in sources.arrays},
        {x.name: mapped[x.blob].data for x in sources.files},
        left_out,
    )
    declared = sources.declared_inputs
    definition = importer_for(sources.program.name)(
        mapped[sources.program.blob].data,
        files,
        None if declared is None else manifest.as_specs(declared),
        job.limits,
    )
    finder = _BlobFinder(mapped)
    weights, locations = [], []
    for name, weight in definition.weights.items():
        array = np.asarray(as_operand(weight))
        weights.append(Operand(name, array.dtype.name, array.shape))
        locations.append(finder.find(array) or decoded.add(array))
    if isinstance(job.model, Upload):
        if len(definition.inputs) > MOST_INPUTS:
            raise LimitError(f"the model is over the limit of {MOST_INPUTS:,} inputs")
        outputs = checked_outputs(definition, weights, job.limits, job.model.example_sizes or {})
        is_off = job.model.batching is False
        obstacle = None if is_off else batch_obstacle(definition, weights, job.limits)
    else:
        job.model.check_describes(definition)
        outputs, obstacle = job.model.signature.outputs, job.model.batch_obstacle
    warm = job.model.warm
    examples = parse_examples(warm, definition.inputs) if isinstance(warm, bytes) else warm
    options = job.model.precision, examples, job.model.batching, obstacle
    signature = Signature(definition.inputs, outputs, *options)
    return Imported(sources, definition.program, signature, tuple(weights), tuple(locations))


def check_digests(sources: Sources, blobs: Path) -> None:
    if damaged := [blob for blob in sources.blobs if digest_of(blobs / blob) != blob]:
        raise DamagedBlobError(damaged[0])


def _split(upload: Upload, sent: SentWeights, blobs: Path, max_bytes: int) -> Sources:
    """Turn an upload into blobs, one for each array, so that models share equal ones."""
    blobs.mkdir()
    arrays = []
    unpacked_bytes = 0
    for array in sent.arrays():
        unpacked_bytes += array.nbytes
        if unpacked_bytes > max_bytes:
            raise TooLargeError(f"unpacked, the weights are over the limit of {max_bytes:,} bytes")
        blob = write_blob(array.chunks, blobs)
        arrays.append(StoredArray(name=array.name, dtype=array.dtype, shape=array.shape, blob=blob))
    program, *files = [
        StoredFile(name=file.name, blob=move_to_blob(file.path, blobs))
        for file in (upload.program, *sent.others)
    ]
    declared = (
        None if upload.declared_inputs is None else manifest.stored_specs(upload.declared_inputs)
    )
    return Sources(program=program, declared_inputs=declared, arrays=arrays, files=files)


def _view(memory: Array | None, offset: int, dtype: str, shape: tuple[int, ...]) -> Array:
    return np.ndarray(shape, wire.numpy_dtype(dtype), memory, offset)


class _BlobFinder:
    """Finds the blob that an array is a view of, by its address. Devices take any alignment."""

    def __init__(self, mapped: Mapping[str, Array]) -> None:
        self._mapped = mapped
        self._spans = sorted((x.ctypes.data, x.nbytes, blob) for blob, x in mapped.items())

    def find(self, array: Array) -> WeightLocation | None:
        index = bisect.bisect_right(self._spans, array.ctypes.data, key=lambda span: span[0])
        start, size, blob = self._spans[index - 1]
        offset = array.ctypes.data - start
        if not index or offset + array.nbytes > size:
            return None
        part = self._mapped[blob][offset : offset + array.nbytes]
        return WeightLocation(blob, offset, blob if part.size == size else digest_of_mapped(part))


class _DecodedWeights:
    """A file with no name, made on first use, which no crash can leave behind."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.file: IO[bytes] | None = None

    def add(self, array: Array) -> WeightLocation:
        if self.file is None:
            self._folder.mkdir(parents=True, exist_ok=True)
            self.file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115 (the parent gets it)
        self.file.write(bytes(-self.file.tell() % ALIGNMENT))
        offset = self.file.tell()
        self.file.write(wire.raw_bytes(array))
        self.file.flush()
        return WeightLocation(None, offset, hashlib.sha256(wire.raw_bytes(array)).hexdigest())
