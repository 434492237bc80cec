import math

import pytest

from compiler import pipeline
from compiler.request import Operand, Program, Request
from tests.service.calls import answer, problem

MAXIMUM = {
    "op": "Maximum",
    "dtype": "uint32",
    "inputs": [{"shape": [1024, 512]}, {"shape": [512]}],
    "target": "sm_90",
}


def test_an_answer_has_the_plan_and_links_to_the_artifacts(http):
    kernel = answer(http.post("/v1/compile", json=MAXIMUM))
    assert kernel["id"].startswith("maximum-uint32-sm_90-")
    assert [one["dtype"] for one in kernel["inputs"]] == ["uint32", "uint32"]
    assert kernel["outputs"] == [{"dtype": "uint32", "shape": [1024, 512]}]
    assert (kernel["alignment"], kernel["scratch_bytes"], kernel["abi"]) == (16, [], None)
    (launch,) = kernel["launches"]
    assert launch["args"][:3] == [
        {"kind": "input", "index": 0},
        {"kind": "input", "index": 1},
        {"kind": "output", "index": 0},
    ]
    assert f".entry {launch['entry']}" in http.get(kernel["artifacts"]["ptx"]).text
    cubin = http.get(kernel["artifacts"]["cubin"]).content
    assert cubin.startswith(b"\x7fELF")
    metadata = answer(http.get(f"/v1/kernels/{kernel['id']}"))
    assert (metadata["target"], metadata["entries"]) == ("sm_90", [launch["entry"]])
    assert metadata["bytes"]["cubin"] == len(cubin)


def test_timings_name_the_stages_that_ran(http):
    request = {"expr": "x * 104729", "dtype": "int32", "shape": [9]}
    cold, warm = (answer(http.post("/v1/compile", json=request)) for _ in range(2))
    assert (cold["cached"], set(cold["timings_ms"])) == (
        False,
        {"lower", "llvm", "assemble", "total"},
    )
    assert (warm["cached"], set(warm["timings_ms"])) == (True, {"total"})


def test_no_shapes_give_the_unranked_kernel(http):
    kernel = answer(http.post("/v1/compile", json={"op": "exp", "dtype": "f16"}))
    assert (kernel["launches"], kernel["target"]) == (None, "sm_80")
    assert kernel["outputs"] == [{"dtype": "float16", "shape": None}]
    assert kernel["abi"]["elements_per_block"] % math.prod(kernel["abi"]["block"]) == 0


def test_an_empty_result_has_no_launches(http):
    request = {"op": "Exp", "dtype": "float32", "shape": [0, 3]}
    assert answer(http.post("/v1/compile", json=request))["launches"] == []


@pytest.mark.parametrize("suffix", ["", "/ptx", "/cubin"])
def test_artifacts_are_immutable(http, suffix):
    url = f"/v1/kernels/{answer(http.post('/v1/compile', json=MAXIMUM))['id']}{suffix}"
    first = http.get(url)
    assert "immutable" in first.headers["cache-control"]
    again = http.get(url, headers={"If-None-Match": f'"other", W/{first.headers["etag"]}'})
    assert (again.status_code, again.content) == (304, b"")
    assert http.get(url, headers={"If-None-Match": '"other"'}).content == first.content


@pytest.mark.parametrize("kernel_id", ["exp-float32-sm_90-00", "%00", "é", "x" * 999], ids=range(4))
def test_an_unknown_kernel_says_to_compile_again(http, kernel_id):
    assert "compile it again" in problem(http.get(f"/v1/kernels/{kernel_id}/cubin"), 404)


def test_host_code_is_not_served(http):
    answer(
        http.post("/v1/execute", json={"op": "Abs", "dtype": "i8", "inputs": [{"data": [1, 2]}]})
    )
    plan = pipeline.plan(Request(Program.of("Abs"), (Operand(None, "int8", (2,)),)), "host")
    problem(http.get(f"/v1/kernels/{plan.id}/cubin"), 404)


def test_explain_gives_every_stage(http):
    stages = answer(http.post("/v1/explain", json=MAXIMUM))["stages"]
    assert list(stages) == ["tf", "hlo", "lhlo", "scalar", "llvm", "ptx"]
    assert "stablehlo.maximum" in stages["hlo"]
    assert ".target sm_90" in stages["ptx"]


def test_the_catalog(http):
    ops = {op["name"]: op for op in answer(http.get("/v1/ops"))["ops"]}
    assert (ops["Exp"]["max_ulps"], len(ops["Maximum"]["inputs"])) == (1, 2)
    assert "bfloat16" in ops["Exp"]["dtypes"]
    assert [(attr["name"], attr["required"]) for attr in ops["Cast"]["attrs"]] == [("to", True)]
    targets = answer(http.get("/v1/targets"))
    assert {"sm_75", "sm_90", "sm_120", targets["default"]} <= set(targets["targets"])


def test_an_expression_error_has_its_position(http):
    response = http.post("/v1/compile", json={"expr": "t = x\nt + expp(x)", "dtype": "float32"})
    assert problem(response, 422).startswith("line 2, column 5: ")
    assert (response.json()["line"], response.json()["column"]) == (2, 5)


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        (b"", 400, "line 1, column 1, at the end"),
        (b'{"op": "Exp"\n "dtype": 1}', 400, "line 2, column 2"),
        (b'{"op": "\xff"}', 400, "save the file as UTF-8"),
        (b"[" * 100_000, 400, "nested too deeply"),
        (b'{"shape": [' + b"9" * 5000 + b"]}", 400, "thousands of digits"),
        (b"[]", 422, "the request must be a JSON object"),
        (b"{}", 422, '"op" and "expr"'),
        (b'{"op": "Exp", "op": "Log"}', 422, "'op' is given twice"),
        (b'{"op": "Exp", "dtypes": "f32"}', 422, "did you mean 'dtype'"),
        (b'{"op": "Exp", "inputs": [{"value": [1]}]}', 422, "did you mean 'values'"),
        (b'{"op": "Exp", "inputs": [{"data": 1}]}', 422, "inputs[0] has an unknown field 'data'"),
        (b'{"op": "Exp", "shape": [2, -1]}', 422, "shape[1] is -1"),
        (b'{"op": "Exp", "shape": [true]}', 422, "shape[0] is True"),
        (b'{"op": "Maximun", "dtype": "f32"}', 422, "Maximum"),
        (b'{"op": "Exp", "dtype": "int32"}', 422, "float32"),
        (b'{"op": "Exp", "dtype": "f32", "target": "sm_1"}', 422, "sm_90"),
        (b'{"op": "Cast", "dtype": "f32", "attrs": {"to": {}}}', 422, "'to'"),
        (b'{"op": "\\ud800"}', 422, "op"),
        (b'{"\\ud800": 1}', 422, "request"),
        (b'{"expr": "x + \\ud800", "dtype": "f32"}', 422, ""),
        (b'{"expr": "x\\u0000", "dtype": "f32"}', 422, ""),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_request_is_told_its_cause(http, body, status, message):
    assert message in problem(http.post("/v1/compile", content=body), status)


def test_other_failures_are_problems_too(http):
    assert "/openapi.json" in problem(http.get("/v1/nothing"), 404)
    wrong_method = http.get("/v1/compile")
    problem(wrong_method, 405)
    assert wrong_method.headers["allow"] == "POST"
    problem(http.post("/v1/compile", json=MAXIMUM, headers={"Content-Encoding": "gzip"}), 415)


def test_an_input_that_decides_the_plan_is_asked_for_and_taken(http):
    def compiled(**n):
        inputs = [{"name": "x", "shape": [8]}, {"name": "n", "dtype": "int8", "shape": [], **n}]
        return http.post("/v1/compile", json={"expr": "x[:n]", "dtype": "f32", "inputs": inputs})

    assert (compiled().status_code, compiled().json()["input"]) == (422, 1)
    assert [answer(compiled(values=[n]))["outputs"][0]["shape"] for n in (3, -1)] == [[3], [7]]
    for wrong in ({"values": [300]}, {"values": [1, 2]}, {"values": [1], "dtype": None}):
        assert "inputs[1].values" in compiled(**wrong).json()["detail"]


def test_a_repeat_is_written_out_unless_that_is_too_long(http):
    def compiled(trips):
        text = f"for _ in range({trips}):\n    x = x[::-1] * 3 + x\nx"
        request = {"expr": text, "dtype": "int32", "shape": [9000]}
        return answer(http.post("/v1/compile", json=request))

    def count(steps):
        return sum(x["times"] * count(x["steps"]) if x["kind"] == "repeat" else 1 for x in steps)

    flat, nested = compiled(12_000), compiled(10**15)
    assert flat["steps"] is None and 12_000 <= len(flat["launches"]) < 12_005
    assert nested["launches"] is None and count(nested["steps"]) - 10**15 in range(5)
