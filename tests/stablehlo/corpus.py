"""Tests from openxla/stablehlo, where a copy lies beside the project or at $STABLEHLO_TESTS."""

import functools
import json
import lzma
import os
from pathlib import Path

import numpy as np
import pytest

from tests.reference.formats import numpy_dtype

FOLDER = Path(os.environ.get("STABLEHLO_TESTS", Path(__file__).parents[3] / "shared" / "stablehlo"))

needs_corpus = pytest.mark.skipif(not FOLDER.exists(), reason=f"there is no {FOLDER}")


@functools.cache
def cases():
    """Single elementwise ops."""
    return json.loads((FOLDER / "cases.json").read_text()) if FOLDER.exists() else []


@functools.cache
def programs():
    """Modules that JAX made."""
    with lzma.open(FOLDER / "programs.jsonl.xz") as lines:
        return [json.loads(line) for line in lines]


def as_array(tensor):
    data = bytes.fromhex(tensor["hex"])
    return np.frombuffer(data, numpy_dtype(tensor["dtype"])).reshape(tensor["shape"])
