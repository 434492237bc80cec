import json

import numpy as np
import pytest

from tests.service.calls import BINARY, HEADER_LENGTH, answer, framed, in_chunks, problem, unframed

MAXIMUM = {
    "op": "Maximum",
    "dtype": "uint32",
    "inputs": [{"data": [[1, 4294967295], [7, 0]]}, {"data": [5, 2]}],
}
MAXIMUM_OUTPUTS = [{"dtype": "uint32", "shape": [2, 2], "data": [[5, 4294967295], [7, 2]]}]


def test_an_answer_has_the_outputs_and_says_where_they_came_from(http):
    http.post("/v1/execute", json=MAXIMUM)
    result = answer(http.post("/v1/execute", json=MAXIMUM))
    timings_ms = result.pop("timings_ms")
    where = {"device": "cpu", "worker": "local", "kernel": None, "cached": True}
    assert result == {"outputs": MAXIMUM_OUTPUTS, **where}
    assert 0 <= timings_ms["run"] <= timings_ms["total"]


def test_only_the_request_that_compiles_is_not_cached(http):
    request = {"expr": "x * 7919 + 1", "inputs": [{"name": "x", "dtype": "int16", "data": [1]}]}
    results = [answer(http.post("/v1/execute", json=request)) for _ in range(2)]
    assert [result["cached"] for result in results] == [False, True]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_request_file_may_be_saved_as_windows_saves_it(http, encoding):
    request = {
        "expr": "größe = x + 1\r\ngröße * 2\r\n",
        "inputs": [{"name": "x", "dtype": "int32", "data": [1, 2]}],
    }
    text = json.dumps(request, indent=2, ensure_ascii=False).replace("\n", "\r\n") + "\r\n"
    as_curl_sends = {"Content-Type": "application/x-www-form-urlencoded"}
    response = http.post("/v1/execute", content=text.encode(encoding), headers=as_curl_sends)
    assert answer(response)["outputs"][0]["data"] == [4, 6]


def test_a_bare_number_takes_the_other_operands_dtype(http):
    def scale(rate):
        inputs = [{"name": "x", "dtype": "uint8", "data": [1, 2]}, {"name": "rate", "data": rate}]
        return http.post("/v1/execute", json={"expr": "x * rate", "inputs": inputs})

    assert answer(scale(3))["outputs"] == [{"dtype": "uint8", "shape": [2], "data": [3, 6]}]
    assert answer(scale(4))["cached"]
    assert "'rate' is 300, which uint8 cannot hold" in problem(scale(300), 422)


def test_a_bare_number_may_be_complex(http):
    inputs = [{"dtype": "complex64", "data": [[1, 2]]}, {"data": "1j"}]
    response = http.post("/v1/execute", json={"op": "Mul", "inputs": inputs})
    assert answer(response)["outputs"][0]["data"] == [[-2, 1]]


def test_the_default_dtype_skips_a_condition(http):
    inputs = [{"data": [True, False]}, {"data": [1, 2]}, {"data": 9}]
    response = http.post("/v1/execute", json={"op": "where", "dtype": "i8", "inputs": inputs})
    assert answer(response)["outputs"] == [{"dtype": "int8", "shape": [2], "data": [1, 9]}]


@pytest.mark.parametrize("send", [dict, in_chunks])
@pytest.mark.parametrize("count", [0, 1, 100_003])
def test_binary_inputs_are_unpadded_and_mix_with_json(http, send, count):
    flags = np.arange(count).astype(np.uint8)  # Any byte but 0 is true.
    x = np.arange(count, dtype=np.float64)
    inputs = [
        {"name": "flags", "dtype": "bool", "shape": [count]},
        {"name": "other", "data": -1},
        {"name": "x", "dtype": "float64", "shape": [count]},
    ]
    request = {"expr": "~flags, where(flags, x, other)", "inputs": inputs}
    header, rest = unframed(http.post("/v1/execute", **send(framed(request, flags, x))))
    assert header["outputs"] == [{"dtype": name, "shape": [count]} for name in ("bool", "float64")]
    assert rest == (flags == 0).tobytes() + np.where(flags, x, -1).tobytes()


@pytest.mark.parametrize("send", [dict, in_chunks])
@pytest.mark.parametrize("sent", [0, 99_999, 100_001])
def test_a_body_of_the_wrong_length_never_shows_an_earlier_requests_bytes(http, send, sent):
    request = {"op": "Identity", "inputs": [{"dtype": "int32", "shape": [100_000]}]}
    unframed(http.post("/v1/execute", **framed(request, np.full(100_000, 0x5EC2E7, np.int32))))
    response = http.post(
        "/v1/execute",
        **send(
            framed(request, np.zeros(sent, np.int32)),
        ),
    )
    assert "(int32 [100000]) take 400,000 bytes" in problem(response, 422)


@pytest.mark.parametrize(
    ("expr", "shapes"),
    [
        ("sum(x, axis=0)", {"x": [0, 65_536]}),
        ("x @ y", {"x": [256, 0], "y": [0, 256]}),
        ("zeros_like(x)", {"x": [65_536]}),
        ("x", {"x": [65_531]}),
    ],
)
def test_a_reused_output_buffer_is_written_in_full(http, expr, shapes):
    secret = {"op": "Identity", "inputs": [{"dtype": "float32", "shape": [65_536]}]}
    unframed(http.post("/v1/execute", **framed(secret, np.full(65_536, 7, np.float32))))
    inputs = [{"name": name, "shape": shape} for name, shape in shapes.items()]
    zeros = [np.zeros(shape, np.float32) for shape in shapes.values()]
    request = framed({"expr": expr, "dtype": "float32", "inputs": inputs}, *zeros)
    result = np.frombuffer(unframed(http.post("/v1/execute", **request))[1], np.float32)
    assert len(result) >= 65_531
    assert not result.any()


@pytest.mark.parametrize(
    ("accept", "expected"),
    [
        ("*/*", "application/json"),
        (f"{BINARY}, application/problem+json", BINARY),
        (f"application/json, {BINARY};q=0.5", "application/json"),
        (f"application/json;q=0.25, {BINARY}; q=0.5", BINARY),
        (f"{BINARY};q=0.0", "application/json"),
    ],
)
def test_the_accept_header_chooses_the_answers_form(http, accept, expected):
    response = http.post("/v1/execute", json=MAXIMUM, headers={"Accept": accept})
    assert response.headers["content-type"] == expected


@pytest.mark.parametrize("length", [None, "", "-1", "1e3", "9" * 30, "5000", "3"])
def test_a_wrong_framing_header_is_a_400(http, length):
    headers = {"Content-Type": BINARY} | ({} if length is None else {HEADER_LENGTH: length})
    for send in (dict, in_chunks):
        keywords = send({"content": json.dumps(MAXIMUM).encode(), "headers": headers})
        expected = "not valid JSON" if length == "3" else HEADER_LENGTH
        assert expected in problem(http.post("/v1/execute", **keywords), 400)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ([], "input"),
        ([{}], 'inputs[0] needs "data"'),
        ([{"shape": [2]}], 'has no "data"'),
        ([{"data": [1]}, {"data": [1]}], "Neg"),
        ([{"values": [1]}], "the fields are name, dtype, shape, data"),
    ],
)
def test_missing_values_are_explained(http, inputs, message):
    response = http.post("/v1/execute", json={"op": "Neg", "dtype": "int8", "inputs": inputs})
    assert message in problem(response, 422)


def test_lists_need_a_dtype(http):
    response = http.post("/v1/execute", json={"op": "Neg", "inputs": [{"data": [1]}]})
    assert "dtype" in problem(response, 422)


def test_an_input_that_only_the_defaults_describe_may_decide_the_plan(http):
    request = {"expr": "np.arange(n) * step", "dtype": "int64", "shape": []}
    _, data = unframed(http.post("/v1/execute", **framed(request, np.int64(3), np.int64(5))))
    assert np.frombuffer(data, np.int64).tolist() == [0, 5, 10]
