"""The Open Inference Protocol, through NVIDIA's own client and by hand."""

import numpy as np
import pytest
import tritonclient.http as triton

from tests.models.dense import X, expected, upload
from tests.service.calls import answer


def key():
    """A new dict each time, as the client adds its own headers to the one that it is given."""
    return {"Authorization": "Bearer sesame"}


@pytest.fixture(scope="module")
def keyed(start_module_server):
    server = start_module_server(api_keys="sesame")
    server.http.headers.update(key())
    for seed in (0, 1):
        upload(server.http, "dense", seed)
    return server


@pytest.fixture
def stock(keyed):
    with triton.InferenceServerClient(keyed.url.removeprefix("http://")) as client:
        yield client


def inputs(binary=(True, True)):
    arrays = {"s": np.array(2, np.float32), "x": X}
    return [
        triton.InferInput(name, list(array.shape), "FP32").set_data_from_numpy(array, is_binary)
        for (name, array), is_binary in zip(arrays.items(), binary, strict=True)
    ]


def test_it_lists_and_describes_models(stock):
    assert stock.is_server_live()
    assert stock.is_server_ready()
    assert "binary_tensor_data" in stock.get_server_metadata(headers=key())["extensions"]
    assert stock.get_model_repository_index(headers=key()) == [
        {"name": "dense", "version": version, "state": "READY", "reason": ""} for version in "12"
    ]
    assert stock.is_model_ready("dense", "1", headers=key())
    assert not stock.is_model_ready("dense", "3", headers=key())
    metadata = stock.get_model_metadata("dense", headers=key())
    assert metadata["versions"] == ["1", "2"]
    assert metadata["inputs"][0] == {"name": "x", "datatype": "FP32", "shape": [-1, 4]}
    config = stock.get_model_config("dense", "1", headers=key())
    assert config["output"][1] == {"name": "total", "data_type": "TYPE_FP32", "dims": [-1]}


@pytest.mark.parametrize("sent", [(True, True), (False, False), (False, True)])
@pytest.mark.parametrize("received", [None, (True, True), (False, False), (True, False)])
def test_it_runs_a_model_in_json_and_in_binary(stock, sent, received):
    outputs = received and [
        triton.InferRequestedOutput(name, binary_data=is_binary)
        for name, is_binary in zip(("total", "y"), received, strict=True)
    ]
    result = stock.infer("dense", inputs(sent), outputs=outputs, request_id="7", headers=key())
    for name, values in zip(("y", "total"), expected(1), strict=True):
        np.testing.assert_array_equal(result.as_numpy(name), values, strict=True)
    assert (result.get_response()["id"], result.get_response()["model_version"]) == ("7", "2")


def test_it_chooses_a_version_and_outputs(stock):
    only = [triton.InferRequestedOutput("total")]
    result = stock.infer("dense", inputs(), "1", outputs=only, headers=key())
    np.testing.assert_array_equal(result.as_numpy("total"), expected(0)[1])
    assert result.as_numpy("y") is None


def test_it_needs_the_key_and_reads_our_errors(stock):
    for call in (
        stock.get_server_metadata,
        stock.get_model_repository_index,
        lambda: stock.get_model_config("dense"),
        lambda: stock.infer("dense", inputs()),
    ):
        with pytest.raises(triton.InferenceServerException, match=r"\[401\] this service needs"):
            call()
    with pytest.raises(triton.InferenceServerException, match=r"\[404\] there is no model"):
        stock.infer("absent", inputs(), headers=key())
    classes = [triton.InferRequestedOutput("y", class_count=2)]
    with pytest.raises(triton.InferenceServerException, match=r"\[400\] .*classification"):
        stock.infer("dense", inputs(), outputs=classes, headers=key())


S = {"name": "s", "datatype": "FP32", "shape": [], "data": [2]}
X_INPUT = {"name": "x", "datatype": "FP32", "shape": [2, 4], "data": X.tolist()}


def test_a_plain_request_gets_flat_json(keyed):
    result = answer(keyed.http.post("/v2/models/dense/infer", json={"inputs": [X_INPUT, S]}))
    y = {"name": "y", "datatype": "FP32", "shape": [2, 3], "data": expected(1)[0].ravel().tolist()}
    assert (result["model_name"], result["outputs"][0]) == ("dense", y)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({}, "inputs is missing"),
        ({"inputs": [{**X_INPUT, "datatype": "BYTES"}, S]}, "the datatypes are"),
        ({"inputs": [{**X_INPUT, "datatype": "FP64"}, S]}, "must be float32"),
        ({"inputs": [{**X_INPUT, "shape": [3, 4]}, S]}, "stated shape is [3, 4]"),
        ({"inputs": [{**X_INPUT, "dtype": "FP32"}, S]}, "did you mean 'datatype'"),
        ({"inputs": [{**X_INPUT, "data": None}, S]}, "binary_data_size"),
        (
            {"inputs": [{**X_INPUT, "data": None, "parameters": {"binary_data_size": 8}}, S]},
            "take 32 bytes",
        ),
        ({"inputs": [X_INPUT, S], "outputs": [{"name": "z"}]}, "it has ['y', 'total']"),
    ],
)
def test_an_error_has_the_protocols_form(keyed, body, message):
    response = keyed.http.post("/v2/models/dense/infer", json=body)
    assert (response.status_code, list(response.json())) == (400, ["error"])
    assert message in response.json()["error"]
