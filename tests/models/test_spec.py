"""Generated requests for a model that exists, which those from the spec alone never name."""

import hypothesis
import pytest
from hypothesis import strategies as st

from tests.service.test_spec import SPEC, check, seeded

SIZES = st.lists(st.sampled_from([0, 1, 4, 2**40]), max_size=3)


@st.composite
def inputs(draw, **dtypes):
    """Mostly what the model takes, with any one thing wrong."""
    rows = draw(st.integers(0, 3))
    x = {"name": "x", "shape": [rows, 4], "data": [1] * 4 * rows}
    given = draw(st.permutations([x, {"name": "s", "shape": [], "data": ["nan"]}]))
    ((field, (right, wrong)),) = dtypes.items()
    given = [{**one, field: right} for one in given]
    change = st.fixed_dictionaries(
        {},
        optional={
            "name": st.sampled_from(["x", "w", ""]),
            "shape": SIZES,
            field: st.just(wrong),
            "data": st.sampled_from([None, 1, [], [[1]], "x"]),
        },
    )
    return [given[0] | draw(st.just({}) | change), *given[1 : draw(st.sampled_from([2, 2, 2, 1]))]]


@hypothesis.given(data=st.data())
@seeded(40)
def test_inferences_get_answers_within_the_spec(server, dense, data):
    names = st.lists(st.sampled_from(["y", "total", "z"]), max_size=2)
    body = {"inputs": data.draw(inputs(datatype=("FP32", "INT8")))}
    body["outputs"] = [{"name": name} for name in data.draw(names)]
    case = SPEC["/v2/models/{name}/infer"]["POST"].Case(
        path_parameters={"name": dense}, body=body, media_type="application/json"
    )
    check(case, server)


@pytest.mark.parametrize("path", ["/v1/compile", "/v1/execute"])
@hypothesis.given(data=st.data())
@seeded(25)
def test_model_requests_get_answers_within_the_spec(server, dense, path, data):
    given = data.draw(inputs(dtype=("f32", "int8")))
    if path == "/v1/compile":
        given = [{key: value for key, value in one.items() if key != "data"} for one in given]
    body = {"model": dense, "inputs": given}
    check(SPEC[path]["POST"].Case(body=body, media_type="application/json"), server)


def test_descriptions_of_a_model_are_within_the_spec(server, dense):
    for path, operations in SPEC.raw_schema["paths"].items():
        if "{name}" in path and "get" in operations:
            names = {"name": dense} | ({"version": "1"} if "{version}" in path else {})
            check(SPEC[path]["GET"].Case(path_parameters=names), server)
    check(SPEC["/v1/models"]["GET"].Case(), server)
    check(SPEC["/v2/repository/index"]["POST"].Case(), server)
