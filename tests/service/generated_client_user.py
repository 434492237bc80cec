"""Uses the package `generated`, which openapi-python-client has written from the spec.

It runs in the generator's environment, with a service's URL, and fails on a wrong answer.
"""

import importlib
import io
import pkgutil
import sys
import zipfile

import generated.api
from generated import Client, models
from generated.types import File

client = Client(sys.argv[1], raise_on_unexpected_status=True, httpx_args={"trust_env": False})
operations = {
    found.name.rpartition(".")[2].rstrip("_"): importlib.import_module(found.name)
    for found in pkgutil.walk_packages(generated.api.__path__, "generated.api.")
    if not found.ispkg
}
unused = set(operations)


def call(operation, *path, status=None, **keywords):
    unused.discard(operation)
    response = operations[operation].sync_detailed(*path, client=client, **keywords)
    assert response.status_code in ([status] if status else [200, 204]), (operation, response)
    return response.parsed


x = {"name": "x", "dtype": "float32"}
put = models.TensorsRequest.from_dict({"inputs": [{**x, "data": [[1, 2], [3, 4]]}]})
kept = call("put_tensors", body=put).tensors[0].tensor
inputs = [models.ExecuteInput(name="x", tensor=kept), models.ExecuteInput(name="k", data=0.5)]
step = models.ExecuteRequest(expr="x * k, x - k", inputs=inputs, keep=[1])
scaled, shifted = call("execute", body=step).outputs
assert scaled.data == [[0.5, 1], [1.5, 2]]
assert call("get_tensor", shifted.tensor).outputs[0].data == [[0.5, 1.5], [2.5, 3.5]]
for tensor in (kept, shifted.tensor):
    call("delete_tensor", tensor)
assert "was deleted" in call("get_tensor", kept, status=404).detail

for shape in ([8], None):
    program = models.CompileRequest(op="Neg", dtype="int8", shape=shape, target="sm_90")
    plan = call("compile", body=program)
    assert (plan.launches[0].args[0].kind if shape else plan.abi.entry) in ("input", "neg_int8")
assert call("kernel", plan.id).target == "sm_90"
assert call("cubin", plan.id).payload.read(4) == b"\x7fELF"
assert ".entry" in call("ptx", plan.id)
assert "tf.Neg" in call("explain", body=program).stages.tf
assert call("inputs", body=program).inputs == ["x"]
library = call("export", body=models.ExportRequest(op="Neg", dtype="int8", shape=["N"], name="neg"))
assert any(name.endswith("neg.h") for name in zipfile.ZipFile(library.payload).namelist())

name = "generated-double"
form = models.UploadModelBody(
    program=File(io.BytesIO(b"y = 2 * x"), "double.py"),
    inputs='[{"name": "x", "dtype": "float32", "shape": ["N"]}]',
)
version = str(call("upload_model", name, body=form).version)
assert call("model", name).inputs[0].shape == ["N"]
assert name in [model.name for model in call("models").models]
assert name in [entry.name for entry in call("repository_index")]
call("unload_model", name)
call("load_model", name)
request = models.InferRequest([models.InferInput("x", [2], "FP32", data=[1, 2])])
for suffix, path in (("", [name]), ("_by_version", [name, version])):
    assert call(f"infer{suffix}", *path, body=request).outputs[0].data == [2, 4]
    assert call(f"model_metadata{suffix}", *path).versions == [version]
    assert call(f"model_config{suffix}", *path).output[0].dims == [-1]
    assert call(f"model_ready{suffix}", *path).ready
    assert call(f"model_statistics{suffix}", *path).model_stats[0].inference_count > 0
assert name in [one.name for one in call("all_statistics").model_stats]
call("delete_model", name)

assert "Neg" in [op.name for op in call("ops").ops]
assert "sm_90" in call("targets").targets
assert call("workers").workers is not None
assert call("healthz").status == call("readyz").status == "ok"
assert call("server_live").live and call("server_ready").ready
assert call("server_metadata").name == "kernelmill"
assert "kernelmill_requests_total" in call("metrics")
assert not unused, unused
print(*operations)
