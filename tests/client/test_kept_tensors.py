"""Kept tensors behave alike on an engine's CPU, on its GPU, and through a service."""

import contextlib
import copy
import gc
import inspect
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from compiler.dtypes import DTYPES
from kernelmill import Client, KeptTensor, Mill
from kernelmill.wire import numpy_dtype
from service.engine import Engine
from tests.ptx import interpreted_engine
from tests.servers import ROOT, wait_until
from tests.service.calls import answer, problem

X = np.arange(6, dtype=np.int32).reshape(2, 3)


@pytest.fixture(scope="module", params=["engine", "gpu", "client"])
def mill(request):
    if request.param == "client":
        return request.getfixturevalue("client")
    return Engine() if request.param == "engine" else interpreted_engine()


def test_it_has_the_protocols_calls(mill):
    for name, call in vars(Mill).items():
        if not name.startswith("_"):
            wanted, present = (inspect.signature(x).parameters for x in (call, getattr(mill, name)))
            assert list(wanted)[1:] == list(present), name


def test_a_loop_of_steps(mill):
    expected = np.linspace(-3, 3, 50)
    t = mill.put(expected)
    for _ in range(20):
        t = mill.evaluate("t - k * tanh(t)", {"t": t, "k": 0.1}, keep=True)
        expected = expected - 0.1 * np.tanh(expected)
    assert (isinstance(t, KeptTensor), t.dtype, t.shape) == (True, np.float64, (50,))
    np.testing.assert_allclose(t.numpy(), expected, rtol=1e-13)


def test_every_dtype_and_odd_shape_comes_back_as_it_went(mill):
    rng = np.random.default_rng(0)
    for dtype in (numpy_dtype(one.name) for one in DTYPES):
        for shape in [(), (0, 3), (3, 1, 5)]:
            x = rng.integers(0, 99, shape).astype(dtype).T
            back = mill.put(x).numpy()
            assert (back.dtype, back.shape, back.tobytes()) == (dtype, x.shape, x.tobytes())
    assert mill.put([1, 2]).dtype == np.int64
    assert mill.put(X.astype(">i4")).numpy().tolist() == X.tolist()
    assert mill.run("Neg", mill.put(X[:0]), keep=True).numpy().shape == (0, 3)


def test_it_never_changes(mill):
    x = X.copy()
    t = mill.put(x)
    x[...] = t.numpy()[...] = np.asarray(t)[...] = mill.run("Identity", t)[...] = -1
    assert t.numpy().tolist() == X.tolist()


def test_some_outputs_stay_and_others_come_back(mill):
    a, b, c = mill.evaluate("x + y, x * y, sum(x)", {"x": mill.put(X), "y": X}, keep=[2, 0])
    assert (type(b), b.tolist()) == (np.ndarray, (X * X).tolist())
    assert (a.numpy().tolist(), c.numpy().tolist()) == ((2 * X).tolist(), 15)


@pytest.mark.parametrize("keep", [[1], [-1], [True], [0.5], "yes", 0, [[0]]], ids=str)
def test_a_wrong_keep_is_named(mill, keep):
    with pytest.raises(ValueError, match="keep"):
        mill.run("Neg", X, keep=keep)


def test_a_deleted_tensor_says_so(mill):
    t = mill.put(X)
    t.delete()
    t.delete()
    for use in (t.numpy, lambda: mill.run("Neg", t)):
        with pytest.raises(ValueError, match="was deleted"):
            use()


def test_what_is_no_tensor_is_refused(mill):
    for value in ("text", None, np.ma.array([1])):
        with pytest.raises(TypeError):
            mill.put(value)
    with pytest.raises(ValueError, match="float128"):
        mill.put(np.zeros(2, np.longdouble))
    with pytest.raises(TypeError, match="pickled"):
        pickle.dumps(t := mill.put(X))
    assert copy.deepcopy([t])[0] is t


def test_a_tensor_may_be_used_on_another_device_or_mill(mill):
    assert mill.run("Neg", mill.put(X), device="cpu").tolist() == (-X).tolist()
    assert mill.run("Neg", mill.put(X, "cpu"), keep=True).device == "cpu"
    assert mill.run("Neg", Engine().put(X)).tolist() == (-X).tolist()
    assert Engine().run("Neg", mill.put(X)).tolist() == (-X).tolist()


def test_threads_share_tensors(mill):
    one = mill.put(np.int32(1))

    def count_from(start):
        t = mill.put(X + start)
        for _ in range(5):
            t = mill.run("AddV2", t, one, keep=True)
        return t.numpy().tolist() == (X + start + 5).tolist()

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(count_from, range(8)))


def test_the_routes_in_json(http):
    request = {"dtype": "int8", "inputs": [{"data": [[1, 2]]}, {"data": 3}]}
    x, k = answer(http.post("/v1/tensors", json=request))["tensors"]
    assert x == {"tensor": x["tensor"], "dtype": "int8", "shape": [1, 2]} | {
        "device": "cpu",
        "worker": "local",
    }
    inputs = [{"name": "x", "tensor": x["tensor"]}, {"name": "k", "tensor": k["tensor"]}]
    request = {"expr": "x * k, x - k", "inputs": inputs, "keep": [0], "free": [k["tensor"]]}
    kept, sent = answer(http.post("/v1/execute", json=request))["outputs"]
    assert (sent["data"], kept.keys()) == ([[-2, -1]], {"dtype", "shape", "tensor"})
    assert answer(http.get(f"/v1/tensors/{kept['tensor']}"))["outputs"][0]["data"] == [[3, 6]]
    assert f"{k['tensor']} was deleted" in problem(http.post("/v1/execute", json=request), 404)
    assert http.delete(f"/v1/tensors/{x['tensor']}").status_code == 204
    assert x["tensor"] in problem(http.delete(f"/v1/tensors/{x['tensor']}"), 404)


def test_an_id_that_is_altered_finds_nothing(http, client):
    t = client.put(X)
    changes = [("-2-3", "-3-2"), ("-2-3", "-2-300"), ("int32", "int64"), ("cpu", "gpu"), ("s", "w")]
    for text in ["nonsense", *(t.id[::-1].replace(a[::-1], b[::-1], 1)[::-1] for a, b in changes)]:
        problem(http.get(f"/v1/tensors/{text}"), 404)
        problem(http.post("/v1/execute", json={"op": "Neg", "inputs": [{"tensor": text}]}), 404)
    for extra in ({"data": [1]}, {"shape": [6]}, {"dtype": "int8"}):
        request = {"op": "Neg", "inputs": [{"tensor": t.id, **extra}]}
        assert "inputs[0]" in problem(http.post("/v1/execute", json=request), 422)


@pytest.fixture(scope="module")
def small(start_module_server):
    return start_module_server(max_kept_bytes="1MiB", tensor_idle_seconds=3, max_json_bytes="64KiB")


@pytest.mark.parametrize(
    ("expr", "keep", "status"),
    [
        ("x[x + 5000]", True, 422),
        ("x[:, None] + x", True, 503),
        ("x, sqrt(float64(x) + 2)", [0], 422),
    ],
    ids=["its kernel fails", "its output has no room", "its answer is too long"],
)
def test_a_request_that_fails_keeps_the_input_that_it_would_free(small, expr, keep, status):
    with Client(small.url) as mill:
        t = mill.put(np.arange(5000))
        before = small.metric("kept_bytes")
        inputs = [{"name": "x", "tensor": t.id}]
        request = {"expr": expr, "inputs": inputs, "keep": keep, "free": [t.id]}
        problem(small.http.post("/v1/execute", json=request), status)
        assert t.numpy().tolist() == list(range(5000))
        assert small.metric("kept_bytes") == before


def test_a_full_device_refuses_new_tensors_and_an_idle_one_expires(small):
    with Client(small.url) as mill:
        used, idle = (mill.put(np.full(400_000, n, np.uint8)) for n in (1, 2))
        for more in (
            lambda: mill.put(np.zeros(400_000, bool)),
            lambda: mill.run("Invert", used, keep=True),
        ):
            with pytest.raises(Exception, match="the CPU is full") as refusal:
                more()
            assert refusal.value.status == 503
        assert mill.run("Max", idle) == 2
        wait_until(lambda: mill.run("Max", used) == 1 and small.metric("kept_bytes") < 500_000)
        with pytest.raises(ValueError, match=f"{idle.id} expired"):
            idle.numpy()
    assert small.metric("kept_bytes") == 0


def test_collected_tensors_are_freed_with_the_next_call_or_else_soon(server):
    def exists(tensor_id):
        return server.http.get(f"/v1/tensors/{tensor_id}").is_success

    with Client(server.url) as mill:
        t = mill.put(X)
        ids = [t.id]
        for _ in range(5):
            t = mill.run("Neg", t, keep=True)
            ids.append(t.id)
        with contextlib.suppress(ValueError):
            mill.run("NoSuchOp", t)
        assert list(map(exists, ids[:4])) == [False] * 4
        del t
        gc.collect()
        wait_until(lambda: not any(map(exists, ids)))


def test_a_program_frees_its_tensors_as_it_ends_and_a_forked_child_leaves_them(server):
    script = f"""
import os, sys, kernelmill
t = kernelmill.Client({server.url!r}).put([7])
if os.fork() == 0:
    sys.exit(int(t.numpy()[0]))
assert os.waitstatus_to_exitcode(os.wait()[1]) == t.numpy()[0] == 7
print(t.id, end="")
"""
    tensor_id = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True)
    assert "was deleted" in problem(server.http.get(f"/v1/tensors/{tensor_id}"), 404)
