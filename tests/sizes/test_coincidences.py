"""Named sizes that happen to equal each other or a constant, which no index formula can use."""

import numpy as np
import onnx
import pytest

from kernelmill import TensorType
from service.engine import Engine
from tests.onnx.graphs import assert_close, model_of, normal, reference
from tests.sizes.formulas import softmax

ATTENTION = {"a": ("M", "K"), "b": ("K", "N"), "c": ("N", "P")}


def _check(model, folder, *inputs):
    onnx.save(model, folder / "model.onnx")
    loaded = Engine().load(folder / "model.onnx")
    for x in inputs:
        assert_close(loaded(x), reference(model, {"x": x}))


@pytest.mark.parametrize("times", [2, 3])
def test_a_sum_tiled_as_many_times_as_it_has_terms(tmp_path, times):
    text = "(float[N, H] x) => (y) { s = ReduceSum(x, axes) y = Tile(s, times) }"
    model = model_of(text, axes=np.array([1]), times=np.array([1, times]))
    _check(model, tmp_path, *(normal(4, width) for width in (2, 3, 5)))


def test_a_quantised_product_with_as_many_rows_as_its_depth(tmp_path):
    text = """(float[B, S, 1536] x) => (y) {
        q, scale, zero = DynamicQuantizeLinear(x)
        p = MatMulInteger(q, w, zero)
        y = Cast<to = 1>(p)
    }"""
    model = model_of(text, w=normal(1536, 576, scale=9).astype(np.int8))
    _check(model, tmp_path, normal(1, 5, 1536), normal(2, 3, 1536), normal(2, 768, 1536))


@pytest.mark.parametrize("sizes", [(3, 3, 1, 3), (3, 1, 3, 3), (3, 3, 3, 1), (1, 3, 3, 3)])
def test_attention_with_four_named_sizes(tmp_path, sizes):
    (tmp_path / "model.py").write_text("softmax(a @ b) @ c")
    types = {name: TensorType("float32", shape) for name, shape in ATTENTION.items()}
    size = dict(zip("MKNP", sizes, strict=True))
    a, b, c = (normal(*map(size.get, shape)) for shape in ATTENTION.values())
    model = Engine().load(tmp_path / "model.py", inputs=types)
    assert_close(model(a, b, c), [softmax(a @ b, -1) @ c])


@pytest.mark.sweep
def test_attention_with_four_named_sizes_exports():
    types = {name: TensorType("float32", shape) for name, shape in ATTENTION.items()}
    assert Engine().export("softmax(a @ b) @ c", types).startswith(b"PK")


def test_a_model_loads_whose_sizes_must_be_equal_and_multiples_of_three(tmp_path):
    text = "t = np.concatenate([x, y])\nt.reshape(len(t), t.shape[1], -1, 3, t.shape[3]) + z"
    (tmp_path / "model.py").write_text(text)
    shapes = {"x": (3, "A", "A", "A"), "y": ("B", "C", "C", "D"), "z": ("E", 1, 3, "A")}
    types = {name: TensorType("float32", shape) for name, shape in shapes.items()}
    x, y, z = normal(3, 6, 6, 6), normal(2, 6, 6, 6), normal(6, 1, 3, 6)
    model = Engine().load(tmp_path / "model.py", inputs=types)
    assert_close(model(x, y, z), [np.concatenate([x, y]).reshape(5, 6, 2, 3, 6) + z])


@pytest.mark.parametrize(
    ("text", "x_shape"), [("x[:2][1:] @ w", (5,)), ("x.reshape(7, -1).sum(1)[6:] @ w", (21,))]
)
def test_a_model_loads_of_whose_sizes_only_one_must_be_1(tmp_path, text, x_shape):
    (tmp_path / "m.py").write_text(text)
    inputs = {"x": TensorType("float32", ("N",)), "w": TensorType("float32", ("M", "N"))}
    x, w = np.arange(*x_shape, dtype=np.float32), np.ones((1, *x_shape), np.float32)
    np.testing.assert_array_equal(Engine().load(tmp_path / "m.py", inputs=inputs)(x, w), eval(text))
