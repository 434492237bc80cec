"""A pretrained transformer as a C library, with its batch and its length named."""

import subprocess
from pathlib import Path

import numpy as np
import pytest

from service.engine import Engine
from tests.export.libraries import (
    BAD_INDEX,
    BAD_SIZE,
    OK,
    Library,
    make,
    needs_compiler,
    run_sanitized,
    unpacked,
)
from tools import real_models

pytestmark = [needs_compiler, pytest.mark.sweep]


@pytest.fixture(scope="module")
def model():
    if not (real_models.FOLDER / "minilm" / "complete").exists():
        pytest.importorskip("transformers")
    engine = Engine()
    return engine, engine.load(real_models.model_path("minilm"))


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    engine, minilm = model
    folder = unpacked(engine.export(minilm, name="minilm"), tmp_path_factory.mktemp("minilm"))
    make(folder)
    return folder


def test_it_matches_the_engine_on_many_sizes(model, folder):
    generator = np.random.default_rng(0)
    drawn = ((5, 513) ** generator.random((200, 2))).astype(int).tolist()
    with Library(folder, "minilm") as library:
        for shape in [*np.ndindex(3, 3), (1, 512), (33, 12), *map(tuple, drawn)]:
            ids = generator.integers(0, 30000, shape)
            inputs = [ids, (ids % 7 > 0).astype(np.int64), ids % 2]
            got = np.empty((*shape, 384), np.float32)
            assert library.run(library.handle, [*inputs, got], shape) == OK
            np.testing.assert_allclose(got, model[1](*inputs), atol=1e-4)
        assert library.run(library.handle, [*inputs, got], (1, 513)) == BAD_SIZE
        assert library.run(library.handle, [ids + 10**6, *inputs[1:], got], shape) == BAD_INDEX


@pytest.mark.parametrize("sanitizer", ["address,undefined", "thread"])
def test_two_handles_under_a_sanitizer(folder, sanitizer, tmp_path):
    sources = [Path(__file__).with_name("minilm.c"), "minilm.c", *folder.glob("minilm.*.o")]
    command = ["cc", f"-fsanitize={sanitizer}", "-pthread", "-I.", *sources, "-o", tmp_path / "two"]
    subprocess.run(command, cwd=folder, check=True)
    assert run_sanitized(tmp_path / "two") == "right\n"
