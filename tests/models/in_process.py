"""Uploads to a store in this process, with no service around it."""

import json

import safetensors.numpy

from service.model_store.importing import Upload
from service.models.declared_inputs import parse_declared
from service.models.weight_files import NamedFile
from service.system.deadline import Deadline
from tests.models.dense import INPUTS, PROGRAM, weights


def add(store, name, seed=0, columns=3):
    """Gives the new version of the model in dense.py."""
    with store.scratch.folder() as folder:
        program, arrays = (NamedFile(x, folder / x) for x in ("dense.py", "dense.safetensors"))
        program.path.write_text(PROGRAM)
        safetensors.numpy.save_file(weights(seed, columns), arrays.path)
        upload = Upload(program, [arrays], parse_declared(json.dumps(INPUTS)))
        return store.add(name, upload, folder, Deadline(300))
