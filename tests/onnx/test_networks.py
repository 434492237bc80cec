"""A whole small transformer and a CNN, spelled as exporters spell them, on both targets."""

import numpy as np
import onnx
import pytest

from compiler import pipeline
from compiler.frontend.model import WeightFiles
from compiler.frontend.onnx.importer import import_onnx
from compiler.request import HOST, Operand, Request
from compiler.templates import families
from kernelmill import Client
from service.errors import UnavailableError
from service.factory import open_cache
from service.model_store.importing import Upload
from service.model_store.store import ModelStore
from service.models.signature import operand_for
from service.models.weight_files import NamedFile
from service.settings import Settings
from service.system.deadline import Deadline
from tests.onnx.graphs import LIMITS, assert_close, model_of, normal, reference

WIDTH, HEADS = 16, 2

_LAYER = """
shape# = Shape(h#) batch# = Gather(shape#, zero) length# = Gather(shape#, one)
b# = Unsqueeze<axes = [0]>(batch#) n# = Unsqueeze<axes = [0]>(length#)
split# = Concat<axis = 0>(b#, n#, heads) joined# = Concat<axis = 0>(b#, n#, width)
q0# = MatMul(h#, wq#) q1# = Reshape(q0#, split#) q# = Transpose<perm = [0, 2, 1, 3]>(q1#)
k0# = MatMul(h#, wk#) k1# = Reshape(k0#, split#) k# = Transpose<perm = [0, 2, 3, 1]>(k1#)
v0# = MatMul(h#, wv#) v1# = Reshape(v0#, split#) v# = Transpose<perm = [0, 2, 1, 3]>(v1#)
s0# = MatMul(q#, k#) s1# = Div(s0#, root) s2# = Add(s1#, bias) p# = Softmax<axis = 3>(s2#)
a0# = MatMul(p#, v#) a1# = Transpose<perm = [0, 2, 1, 3]>(a0#) a2# = Reshape(a1#, joined#)
a3# = MatMul(a2#, wo#) r# = Add(a3#, h#)
m# = ReduceMean<axes = [-1]>(r#) d# = Sub(r#, m#) d2# = Pow(d#, two)
var# = ReduceMean<axes = [-1]>(d2#) e# = Add(var#, epsilon) sd# = Sqrt(e#) z# = Div(d#, sd#)
f0# = MatMul(z#, up#) f1# = Erf(f0#) f2# = Mul(f0#, f1#) f3# = MatMul(f2#, down#)
h@ = Add(f3#, z#)
"""


def transformer(layers=2):
    random = np.random.default_rng(0)
    shapes = {"tokens": (50, WIDTH), "places": (600, WIDTH)}
    for layer in range(layers):
        shapes |= {f"w{name}{layer}_": (WIDTH, WIDTH) for name in "qkvo"}
        shapes |= {f"up{layer}_": (WIDTH, 2 * WIDTH), f"down{layer}_": (2 * WIDTH, WIDTH)}
    weights = {k: random.normal(0, 0.3, shape).astype(np.float32) for k, shape in shapes.items()}
    floats = {"two": 2, "root": 8**0.5, "epsilon": 1e-5, "unit": 1, "low": -1e4}
    wholes = {"zero": 0, "one": 1, "heads": [HEADS, -1], "width": [WIDTH]}
    body = "".join(_LAYER.replace("#", f"{n}_").replace("@", f"{n + 1}_") for n in range(layers))
    return model_of(
        "(int64[batch, length] ids, int64[batch, length] mask) => (y) {"
        "shape = Shape(ids) length = Gather(shape, one) order = Range(zero, length, one) "
        "words = Gather(tokens, ids) where = Gather(places, order) h0_ = Add(words, where) "
        "wide = Unsqueeze<axes = [1, 2]>(mask) real = Cast<to = 1>(wide) off = Sub(unit, real) "
        f"bias = Mul(off, low) {body} y = Identity(h{layers}_) }}",
        11,
        **weights,
        **{name: np.array(x, np.float32) for name, x in floats.items()},
        **{name: np.array(x, np.int64) for name, x in wholes.items()},
    )


def tokens(batch, length):
    ids = np.random.default_rng(length).integers(0, 50, (batch, length))
    return {"ids": ids, "mask": (np.arange(length) < length - np.arange(batch)[:, None]) * 1}


def cnn():
    return model_of(
        """(float[N, 3, 12, 12] x) => (y) {
        a = Conv<strides = [2, 2], pads = [1, 1, 1, 1]>(x, stem)
        b = BatchNormalization(a, gain, shift, shift, variance) c = Relu(b)
        d = MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>(c)
        e = Conv<group = 8, pads = [1, 1, 1, 1]>(d, depthwise, shift) f = HardSwish(e)
        g = Conv(f, pointwise) h = Add(g, d) i = GlobalAveragePool(h) j = Flatten(i)
        k = Gemm<transB = 1>(j, classes) y = Softmax(k) }""",
        stem=normal(8, 3, 3, 3, scale=0.2),
        gain=normal(8) + 2,
        shift=normal(8),
        variance=normal(8) ** 2 + 1,
        depthwise=normal(8, 1, 3, 3, scale=0.3),
        pointwise=normal(8, 8, 1, 1, scale=0.3),
        classes=normal(5, 8, scale=0.2),
    )


@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_a_transformer(engine, device):
    model = engine.load(proto := transformer())
    for inputs in (tokens(2, 5), tokens(3, 9)):
        assert_close(model(inputs, device=device), reference(proto, inputs))


@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_a_cnn(engine, device):
    inputs = {"x": normal(2, 3, 12, 12)}
    assert_close(engine.load(cnn())(inputs, device=device), reference(cnn(), inputs))


def plans(file, target, *all_inputs, packs=False):
    model = import_onnx(memoryview(file), WeightFiles({}, {}), None, LIMITS)
    weights = [
        Operand(name, x.dtype.name, x.shape, constant=packs) for name, x in model.weights.items()
    ]
    for inputs in all_inputs:
        operands = [operand_for(spec, inputs[spec.name].shape) for spec in model.inputs]
        yield pipeline.plan(Request(model.program, (*operands, *weights)), target, LIMITS)


def test_shape_arithmetic_keeps_sizes_symbolic(monkeypatch):
    traces, trace = [], families.make_plan
    monkeypatch.setattr(families, "make_plan", lambda *x: traces.append(x) or trace(*x))
    shapes = [tokens(batch, length) for batch in (2, 3, 5) for length in range(20, 30)]
    found = list(plans(transformer(3).SerializeToString(), HOST, *shapes))
    assert len({plan.id for plan in found}) == len(traces) == 1


def test_a_restarted_store_opens_a_model_without_parsing_it(tmp_path, monkeypatch):
    settings = Settings(store=str(tmp_path / "store"), cache_dir=tmp_path / "cache")
    store = ModelStore(settings, open_cache(settings))
    (folder := store.scratch.root / "upload").mkdir(parents=True)
    onnx.save(cnn(), path := folder / "cnn.onnx")
    added = store.add("cnn", Upload(NamedFile(path.name, path), [], None), folder, Deadline(120))
    monkeypatch.setattr("service.model_store.store.import_model", None)
    opened = ModelStore(settings, open_cache(settings)).open("cnn", 1)
    assert (opened.program, opened.signature) == (added.program, added.signature)
    assert opened.weight_operands == added.weight_operands
    for before, after in zip(added.weights, opened.weights, strict=True):
        np.testing.assert_array_equal(after.value(), before.value())
    (blob,) = (tmp_path / "store").glob("*/blobs/*")
    blob.chmod(0o600)
    blob.write_bytes(blob.read_bytes()[::-1])
    with pytest.raises(UnavailableError, match="damaged"):
        store.open("cnn", 1)


def test_with_external_data_through_a_service(server, tmp_path):
    """The data's file is found by its usual name."""
    options = {"save_as_external_data": True, "size_threshold": 0, "location": "net.onnx.data"}
    onnx.save(cnn(), tmp_path / "net.onnx", **options)
    inputs = {"x": normal(3, 3, 12, 12)}
    with Client(server.url) as client:
        model = client.load(tmp_path / "net.onnx", name="onnx-external")
        assert model.outputs["y"].shape == ("N", 5)
        assert_close(model(inputs), reference(cnn(), inputs))
        model.delete()
