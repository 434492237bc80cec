"""JSON long enough to be read in blocks: its values, its errors, and what it costs others."""

import json
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from starlette.exceptions import HTTPException

from compiler.dtypes import INT32
from compiler.errors import ProgramError
from service.api.reading import json_text
from service.api.reading.json_input import read_array
from service.system.deadline import Deadline
from tests.processes import peak_mib
from tests.service.calls import BINARY, framed, problem, unframed, wait_until_idle


def identity(data, dtype="int32"):
    body = f'{{"op": "Identity", "dtype": "{dtype}", "inputs": [{{"data": {data}}}]}}'
    return {"content": body.encode(), "headers": {"Accept": BINARY}}


def rows(row, size):
    return f"[{','.join([row] * (size // (len(row) + 1)))}]"


def test_blocks_accept_and_refuse_what_the_standard_decoder_does(monkeypatch):
    monkeypatch.setattr(json_text, "BLOCK_CHARACTERS", 8)
    draw = random.Random(0)
    for _ in range(1500):
        shape = [draw.choice([0, 1, 1, 2, 3, 7]) for _ in range(draw.randint(1, 3))]
        data = np.arange(np.prod(shape)).reshape(shape).tolist()
        text = list(json.dumps(data, indent=draw.choice([None, None, 0, 5])))
        for _ in range(draw.choice([0, 1, 1, 2])):
            start = draw.randrange(len(text))
            text[start : start + draw.randint(0, 1)] = [draw.choice([*"[],1", "", " " * 9])]
        body = f'{{"data": {"".join(text)}}}'
        try:
            expected = np.array(json.loads(body)["data"], np.int32)
        except ValueError:
            expected = None
        try:
            parsed = json_text.parse_json(body.encode(), 1000, Deadline())
            found = read_array(parsed["data"], INT32, None, "data", 16)
        except (HTTPException, ProgramError):
            assert expected is None, body
        else:
            np.testing.assert_array_equal(found, expected, body, strict=True)


@pytest.mark.parametrize(
    ("data", "status", "message"),
    [
        (f"[{'[1, 2],' * 30_000} [1, 1.5]]", 422, "inputs[0].data[30000][1] is 1.5"),
        (f"[{'[1, 2],' * 30_000} [1]]", 422, "inputs[0].data[30000] has 1 items"),
        (f"[[{'1,' * 50_000} 1], [{'1,' * 50_000} null]]", 422, "data[1][50000] is null"),
        (f"[[{'1,' * 50_000} 1], [{'1,' * 49_999} 1]]", 422, "data[1] has the shape [50000]"),
        (f"[{'1,' * 50_000}\n 1 1, 1]", 400, "line 2, column 4"),
        (f"[{'1,' * 50_000}]", 400, "Expecting value"),
        ("[" * 100_000 + "]" * 100_000, 422, "rank"),
        (f'1, "shape": {rows("[]", 1_500_000)}', 422, 'apart from the inputs\' "data"'),
    ],
    ids=lambda value: str(value)[-12:],
)
def test_an_error_in_a_later_block_has_its_place(http, data, status, message):
    assert message in problem(http.post("/v1/execute", **identity(data)), status)


def test_special_values_survive_in_blocks(http):
    data = rows('[-0, "nan"],[-Infinity, 0.5]', 200_000)
    header, raw = unframed(http.post("/v1/execute", **identity(data, "complex64")))
    pairs = np.tile(np.float32([-0.0, np.nan, -np.inf, 0.5]), header["outputs"][0]["shape"][0] // 2)
    assert len(raw) > 100_000
    assert raw == pairs.tobytes()


def deep_answer(count):
    request = {"op": "Neg", "dtype": "int8", "inputs": [{"shape": [count] + [1] * 15}]}
    return framed(request, np.ones(count, np.int8), accept="*/*")


SLOW_REQUESTS = {
    "short rows": lambda: identity(rows("[1]", 20_000_000)),
    "deep rows": lambda: identity(rows("[" * 15 + "1" + "]" * 15, 20_000_000)),
    "widening": lambda: identity(rows("1", 20_000_000), "float64"),
    "deep answer": lambda: deep_answer(1_000_000),
    "planning": lambda: {
        "json": {
            "expr": "x = x @ x\n" * 990 + "x",
            "inputs": [{"name": "x", "dtype": "float32", "data": [[1]]}],
        }
    },
}


@pytest.mark.sweep
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("kind", SLOW_REQUESTS)
def test_probes_and_the_budget_hold_beside_a_slow_request(start_server, kind):
    server = start_server()
    request = SLOW_REQUESTS[kind]()
    unframed(server.http.post("/v1/execute", **identity("[1]")))
    idle_mib = peak_mib(server.process.pid)
    # The server's CPU time between probes, which a busy machine does not stretch.
    readings = [server.metric("process_cpu_seconds_total")]
    with ThreadPoolExecutor() as threads:
        slow = threads.submit(server.http.post, "/v1/execute", **request)
        while not slow.done():
            time.sleep(0.02)
            readings.append(server.metric("process_cpu_seconds_total"))
    assert slow.result().status_code == 200, slow.result().text
    assert np.diff(readings).max() < 0.5
    assert (peak_mib(server.process.pid) - idle_mib) * 2**20 < 16 * 20_000_000


def test_parsing_and_printing_stop_at_the_deadline(start_server):
    server = start_server(execute_seconds=0.25)
    # With its kernel compiled, all of the second request's time goes on printing.
    binary = deep_answer(1_000_000)
    binary["headers"]["Accept"] = BINARY
    for _ in range(100):
        if server.http.post("/v1/execute", **binary).status_code == 200:
            break
    for request in (identity(rows('"nan"', 30_000_000), "float32"), deep_answer(1_000_000)):
        before = server.metric("process_cpu_seconds_total")
        assert "0.25 s" in problem(server.http.post("/v1/execute", **request), 504)
        wait_until_idle(server)
        assert server.metric("process_cpu_seconds_total") - before < 1.25
