"""The OpenAPI spec: that the saved one is current, and that the service keeps to it."""

import json
import math
import re
import subprocess

import hypothesis
import pytest
import schemathesis
from hypothesis import strategies as st
from schemathesis.specs.openapi import checks

from compiler.dtypes import DTYPES, in_order
from compiler.frontend.names import all_ops
from tests.outside_clients import GENERATOR, python_with
from tests.servers import ROOT, environment
from tests.service.calls import answer

SAVED = ROOT / "openapi" / "openapi.json"
SPEC = schemathesis.openapi.from_path(SAVED)
CONFORMANCE = [
    checks.status_code_conformance,
    checks.content_type_conformance,
    checks.response_headers_conformance,
    checks.response_schema_conformance,
]


def seeded(examples):
    return hypothesis.settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )


def check(case, server):
    response = case.call(base_url=server.url, timeout=120)
    # The one 5xx in the contract: a request that insists on a GPU, where there is none.
    is_for_gpu = isinstance(case.body, dict) and case.body.get("device") == "gpu"
    assert response.status_code < 500 or (response.status_code == 503 and is_for_gpu), response.text
    case.validate_response(response, checks=CONFORMANCE)


def test_the_saved_spec_is_current(http):
    is_current = answer(http.get("/openapi.json")) == json.loads(SAVED.read_text())
    assert is_current, "run: python -m service.api > openapi/openapi.json"


def test_the_spec_is_valid_and_defines_just_what_it_refers_to():
    SPEC.validate()
    text = SAVED.read_text()
    referred = set(re.findall(r'"\$ref": "#/components/schemas/(.*)"', text))
    assert referred == set(json.loads(text)["components"]["schemas"])


@pytest.mark.sweep
def test_a_generated_client_can_call_every_operation(server, tmp_path):
    python, config = python_with(GENERATOR), tmp_path / "config.json"
    config.write_text('{"post_hooks": []}')  # They only reformat the code.
    options = ["--path", SAVED, "--config", config, "--meta", "none", "--fail-on-warning"]
    generate = ["-m", "openapi_python_client", "generate", "--output-path", "generated"]
    subprocess.run([python, *generate, *options], cwd=tmp_path, check=True)
    user = [python, "-P", ROOT / "tests/service/generated_client_user.py", server.url]
    called = subprocess.check_output(user, env=environment() | {"PYTHONPATH": tmp_path}, text=True)
    operations = [one for path in SPEC.raw_schema["paths"].values() for one in path.values()]
    assert sorted(called.split()) == sorted(one["operationId"] for one in operations)


@SPEC.parametrize()
@seeded(5)
def test_generated_requests_get_answers_within_the_spec(case, server):
    check(case, server)


@pytest.mark.sweep
@SPEC.parametrize()
@seeded(50)
def test_many_generated_requests_get_answers_within_the_spec(case, server):
    check(case, server)


@st.composite
def plausible_requests(draw, with_data):
    """Generated from the spec alone, a request almost never names a real op."""
    op = draw(st.sampled_from(all_ops()))
    sizes = [0, 1, 2, 3] if with_data else [0, 1, 2, 3, 2**31, 2**62]
    shapes = st.lists(st.sampled_from(sizes), max_size=4)
    shape = draw(shapes)
    values = st.sampled_from(
        [0, 1, -1, 2, 0.5, True, None, "nan", "SAME", "f16", [1, 1], [0], 2**70]
    )
    inputs = []
    for _ in op.inputs:
        own = draw(st.just(shape) | st.just(shape) | shapes)
        inputs.append({"shape": own})
        if with_data:
            inputs[-1]["data"] = [draw(st.sampled_from([0, 1, [1, 2]]) | values)] * math.prod(own)
    attrs = {attr.name: draw(values) for attr in op.attrs if draw(st.booleans())}
    dtype = draw(st.sampled_from(in_order(op.dtypes)) | st.sampled_from(DTYPES))
    return {"op": op.name, "dtype": dtype.name, "inputs": inputs, "attrs": attrs}


@pytest.mark.parametrize("path", ["/v1/compile", "/v1/execute", "/v1/explain"])
@hypothesis.given(data=st.data())
@seeded(40)
def test_plausible_requests_get_answers_within_the_spec(server, path, data):
    body = data.draw(plausible_requests(with_data=path == "/v1/execute"))
    check(SPEC[path]["POST"].Case(body=body, media_type="application/json"), server)
