"""What the store does with the weights that an importer gives, whatever their source."""

import numpy as np

from compiler.frontend.model import ModelDefinition, TensorSpec
from compiler.request import Limits, Program
from service.model_store import importing
from service.models import formats
from service.models.weight_files import NamedFile
from service.system.deadline import Deadline

VALUES = np.arange(2**16, dtype=np.int32)


def import_raw(source, files, declared, limits):
    """As a format with external data: views of a file, at any offset, and computed weights."""
    data = files.others["data.bin"]
    weights = {
        "aligned": np.frombuffer(data, np.int32, 1000, 64),
        "misaligned": np.frombuffer(data, np.int32, 1000, 4),
        "strided": np.frombuffer(data, np.int32)[:2000:2],
        "decoded": np.full(1000, int(bytes(source)), np.int32),
    }
    program = Program(expr=" + ".join(weights), is_model=True)
    return ModelDefinition(program, (), (TensorSpec("sum"),), weights)


def serve_with_raw(connection, serve=importing._serve):
    formats.IMPORTERS[".raw"] = f"{__name__}:import_raw"
    serve(connection)


def test_views_are_mapped_from_their_blob_and_the_rest_from_a_nameless_file(tmp_path, monkeypatch):
    monkeypatch.setattr(importing, "_serve", serve_with_raw)
    program, data = NamedFile("m.raw", tmp_path / "0"), NamedFile("data.bin", tmp_path / "1")
    program.path.write_text("7")
    VALUES.tofile(data.path)
    upload = importing.Upload(program, [data], None)
    job = importing.ImportJob(upload, tmp_path / "blobs", tmp_path / "scratch", Limits(), 2**20)
    imported = importing.import_model(job, Deadline(120))
    assert [x.blob is not None for x in imported.locations] == [True, True, False, False]
    assert not list(job.scratch.iterdir())
    model = imported.as_model("m", 1, job.blobs)
    wanted = [VALUES[16:1016], VALUES[1:1001], VALUES[:2000:2], np.full(1000, 7)]
    np.testing.assert_array_equal([weight.value() for weight in model.weights], wanted)
    assert model.signature.outputs == (TensorSpec("sum", "int32", (1000,)),)
