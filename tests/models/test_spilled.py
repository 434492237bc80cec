"""An engine keeps a large model's source in a temporary file, and not in memory."""

import tempfile
import tracemalloc

import numpy as np
import onnx
import pytest

from service.engine import Engine
from service.models import spilled_weights as spilled
from tests.onnx.graphs import assert_close, model_of, normal


@pytest.mark.parametrize("has_room", [True, False])
def test_a_model_runs_whether_or_not_there_is_room_for_the_file(monkeypatch, tmp_path, has_room):
    w, b, x = normal(1024, 1000), normal(1000), normal(1, 1024)
    text = "(float[1, 1024] x) => (y) { y = Gemm(x, w, b) }"
    onnx.save(model_of(text, w=w, b=b), path := tmp_path / "dense.onnx")
    Engine().load(path)  # So that what is imported on first use is not counted.
    monkeypatch.setattr(spilled, "_LEAST_MODEL_BYTES", w.nbytes)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path if has_room else tmp_path / "none"))
    tracemalloc.start()
    try:
        model = Engine().load(path)
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    path.write_bytes(b"")
    assert (held < w.nbytes // 4) == has_room
    assert_close(model(x), [np.float32(x.astype(float) @ w + b)])
