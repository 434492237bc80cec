"""The client against a real service."""

import concurrent.futures
import subprocess
import sys
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as strategies

import kernelmill
from compiler.dtypes import DTYPES
from kernelmill import Client, TensorType
from kernelmill.wire import numpy_dtype
from tests.servers import ROOT


def assert_same(got, expected):
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    assert got.tobytes() == expected.tobytes()


@pytest.mark.parametrize("dtype", [numpy_dtype(dtype.name) for dtype in DTYPES], ids=str)
def test_every_dtype_comes_back(client, dtype):
    x = np.arange(6).reshape(2, 3).astype(dtype)
    got = client.run("Identity", x)
    assert_same(got, x)
    assert got.flags.writeable


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.data())
def test_any_layout_and_byte_order_gives_the_same_result(client, data):
    shape = data.draw(strategies.array_shapes(min_dims=0, max_dims=4, min_side=0))
    x = data.draw(strategies.arrays(st.sampled_from(["<i4", ">i4"]), shape))
    x = x.transpose(data.draw(st.permutations(range(x.ndim))))
    x = x[data.draw(strategies.basic_indices(x.shape, allow_newaxis=True))]
    assert_same(client.run("Invert", x), np.asarray(~x, np.int32))


def test_read_only_broadcast_and_unaligned_arrays(client):
    x = np.frombuffer(b"\0" + np.float32([1, 2, 3]).tobytes(), np.float32, offset=1)
    assert client.run("add", x, np.broadcast_to(x, (2, 3))).tolist() == [[2, 4, 6]] * 2


@pytest.mark.parametrize(
    ("x", "number"),
    [
        (np.float16([1, 2]), 0.25),
        (np.float32([1, 2]), -0.0),
        (np.float32([1, 2]), float("-inf")),
        (np.float64([1, 2]), 0.1),
        (np.uint64([1]), 2**64 - 1),
        (np.int8([3]), np.int8(-2)),
        (np.complex64([1, 2j]), 1 - 2j),
    ],
)
def test_a_python_number_takes_the_arrays_dtype(client, x, number):
    assert_same(client.run("multiply", x, number), x * number)
    assert_same(client.evaluate("x * k", {"x": x, "k": number}), x * number)


def test_attributes_and_several_outputs(client):
    x = np.arange(6, dtype=np.int32).reshape(2, 3)
    assert client.run("Sum", x, axis=np.int64(1), keepdims=True).tolist() == [[3], [12]]
    assert client.run("Reshape", x, shape=(3, -1)).shape == (3, 2)
    assert client.run("Cast", x, to=ml_dtypes.bfloat16).dtype == ml_dtypes.bfloat16
    low, total = client.evaluate("min(x, axis=0), sum(x)", {"x": x})
    assert (low.tolist(), total.tolist()) == ([0, 1, 2], 15)
    assert_same(client.evaluate("x", {"x": x}), x)
    assert client.evaluate("pi", {}) == np.float32(np.pi)


def test_execute_says_where_it_ran(client):
    done = client.execute("Sqrt", [2], dtype=np.float64, device="cpu")
    assert (done.device, done.worker, done.kernel) == ("cpu", "local", None)
    assert done.outputs[0] == 2**0.5
    assert done.timings_ms["total"] > 0


def test_compile_gives_the_services_plan_and_code(client, http):
    kernel = client.compile("Exp", dtype="float16", shape=(4096,), target="sm_90")
    assert kernel.outputs == [TensorType("float16", (4096,))]
    assert f".entry {kernel.launches[0]['entry']}" in kernel.ptx
    assert kernel.cubin == http.get(f"/v1/kernels/{kernel.id}/cubin").content
    assert client.compile("tf.exp", [np.empty(4096, ">f2")], target="sm_90").id == kernel.id
    assert client.compile("exp", dtype=np.float16, shape=4096, target="sm_90").cached

    unranked = client.compile("x * k", {"x": TensorType(), "k": TensorType(shape=())}, dtype="f32")
    assert unranked.launches is None
    assert unranked.abi["elements_per_block"] > 0
    summed = client.compile("Sum", dtype="int32", shape=(8, 4), attrs={"axis": 0})
    assert summed.outputs[0].shape == (4,)


def test_explain_and_ops(client):
    stages = client.explain("x + x", dtype="int8")
    assert list(stages) == ["tf", "hlo", "lhlo", "scalar", "llvm", "ptx"]
    assert "Maximum" in [op["name"] for op in client.ops()]


def test_arrays_are_not_copied_on_the_way(client):
    x = np.arange(2**22, dtype=np.int32)
    client.run("Invert", x[:8])
    tracemalloc.start()
    try:
        got = client.run("Invert", x)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 1.2 * got.nbytes
    assert np.array_equal(got, ~x)


def test_threads_share_a_client(client):
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda i: client.run("Invert", np.int32([i])), range(64)))
    assert np.concatenate(results).tolist() == [~i for i in range(64)]


def test_a_bad_request_carries_the_services_words_and_position(client):
    with pytest.raises(kernelmill.RequestError, match="did you mean Sigmoid") as raised:
        client.evaluate("t = x\nt + sigmod(x)", {"x": np.ones(2**20, np.float32)})
    assert (raised.value.status, raised.value.line, raised.value.column) == (422, 2, 5)
    assert raised.value.detail == str(raised.value)
    assert raised.value.request_id
    assert client.run("Invert", np.int32(0)) == -1  # The connection is still good.


@pytest.mark.parametrize("value", [None, "1.5", np.array(["a"]), {"a": 1}])
def test_what_is_not_numbers_is_refused_by_name(client, value):
    with pytest.raises(TypeError, match="input 'x' must be a number or an array"):
        client.evaluate("x + 1", {"x": value})


def test_an_array_is_not_taken_for_a_list_of_inputs(client):
    with pytest.raises(TypeError, match="inputs must be a list"):
        client.execute("Maximum", np.ones((2, 3)))


def test_keys(start_server):
    url = start_server(api_keys="k1").url
    for key in (None, "k2"):
        with Client(url, key) as mill, pytest.raises(kernelmill.AccessError, match="API key"):
            mill.ops()
    with Client(url, api_key="k1\r\n") as mill:
        assert mill.compile("Neg", dtype="int8").cubin


def test_the_client_imports_none_of_the_service():
    script = "import sys; from kernelmill import *; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True).split()
    assert not {"torch", "service", "compiler", "llvmlite", "fastapi"} & set(modules)
