"""Models with sizes that data decides give ONNX Runtime's answers."""

import numpy as np
import pytest

from tests.onnx.graphs import assert_close, model_of, normal, reference

CHOSEN = "h = MatMul(x, w) s = ReduceMax<keepdims = 0>(h, one) m = Greater(s, limit)"
MODELS = {
    "bounded": f"{CHOSEN} y = Compress<axis = 0>(h, m) z = NonZero(m)",
    "cut": f"""{CHOSEN} at = NonZero(m) flat = Reshape(at, all) rows = Gather(h, flat)
        g = MatMul(rows, w) y = Softmax(g) z = Shape(y)""",
    "unsorted": f"{CHOSEN} r = Round(h) y, a, z = Unique<sorted = 0>(r)",
}


def model_for(body):
    constants = {"one": np.array([1]), "all": np.array([-1]), "limit": np.float32(2)}
    return model_of(f"(float[N, 4] x) => (y, z) {{ {body} }}", w=normal(4, 4), **constants)


@pytest.mark.parametrize("body", MODELS.values(), ids=MODELS)
def test_any_count_of_rows_is_chosen(engine, body):
    proto = model_for(body)
    model = engine.load(proto)
    assert model.outputs["y"].shape[0] is None
    for x in (normal(9, 4), normal(12, 4), normal(9, 4) * 0, normal(9, 4) * 9):
        assert_close(model(x), reference(proto, {"x": x}))


@pytest.mark.parametrize("name", ["bounded", "cut"])
def test_through_open_inference(client, http, name):
    proto, x = model_for(MODELS[name]), normal(9, 4)
    client.load(proto, name=f"sizes-{name}")
    given = {"name": "x", "datatype": "FP32", "shape": [9, 4], "data": x.ravel().tolist()}
    answer = http.post(f"/v2/models/sizes-{name}/infer", json={"inputs": [given]}).json()
    for got, expected in zip(answer["outputs"], reference(proto, {"x": x}), strict=True):
        assert got["shape"] == list(expected.shape)
        np.testing.assert_allclose(got["data"], expected.ravel(), 1e-4, 1e-5)
