"""Fetch one unranked kernel, then launch it on several sizes with the CUDA driver API.

This needs an NVIDIA driver and Python's standard library, and nothing of Kernelmill's:

    python examples/driver_api.py http://127.0.0.1:8000
"""

import ctypes
import json
import math
import os
import sys
import urllib.parse
import urllib.request
from ctypes import addressof, byref, c_float, c_int, c_size_t, c_uint64, c_void_p, sizeof

COMPUTE_CAPABILITY_MAJOR, COMPUTE_CAPABILITY_MINOR = 75, 76

service = sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8000"
driver = ctypes.CDLL("libcuda.so.1")


def cuda(function: str, *arguments: object) -> None:
    if status := getattr(driver, function)(*arguments):
        sys.exit(f"{function} failed with CUresult {status}")


def fetch(path: str, body: object = None) -> bytes:
    headers = {"Content-Type": "application/json"}
    if key := os.environ.get("KERNELMILL_API_KEY"):
        headers["Authorization"] = f"Bearer {key}"
    data = json.dumps(body).encode() if body else None
    with urllib.request.urlopen(
        urllib.request.Request(urllib.parse.urljoin(f"{service}/", path), data, headers)
    ) as answer:
        return bytes(answer.read())


device, context, major, minor = c_int(), c_void_p(), c_int(), c_int()
cuda("cuInit", 0)
cuda("cuDeviceGet", byref(device), 0)
cuda("cuDevicePrimaryCtxRetain", byref(context), device)
cuda("cuCtxSetCurrent", context)
cuda("cuDeviceGetAttribute", byref(major), COMPUTE_CAPABILITY_MAJOR, device)
cuda("cuDeviceGetAttribute", byref(minor), COMPUTE_CAPABILITY_MINOR, device)

# With no shapes in the request, the answer is a kernel for any size.
request = {"expr": "exp(x) * y", "dtype": "float32", "target": f"sm_{major.value}{minor.value}"}
kernel = json.loads(fetch("v1/compile", request))
abi = kernel["abi"]

module, entry = c_void_p(), c_void_p()
cuda("cuModuleLoadData", byref(module), fetch(kernel["artifacts"]["cubin"]))
cuda("cuModuleGetFunction", byref(entry), module, abi["entry"].encode())

for n in (1, 1000, 100_003):
    x = (c_float * n)(*(math.sin(i) for i in range(n)))
    y = (c_float * n)(*range(1, n + 1))
    result = (c_float * n)()

    size = c_size_t(sizeof(result))
    buffers = [c_uint64(), c_uint64(), c_uint64()]
    for buffer in buffers:
        cuda("cuMemAlloc_v2", byref(buffer), size)
    cuda("cuMemcpyHtoD_v2", buffers[0], x, size)
    cuda("cuMemcpyHtoD_v2", buffers[1], y, size)

    # The arguments are the inputs, the outputs and the count, each passed by its address.
    arguments = [*buffers, c_uint64(n)]
    pointers = (c_void_p * len(arguments))(*map(addressof, arguments))
    blocks = -(-n // abi["elements_per_block"])
    cuda("cuLaunchKernel", entry, blocks, 1, 1, *abi["block"], 0, None, pointers, None)

    cuda("cuMemcpyDtoH_v2", result, buffers[2], size)
    for buffer in buffers:
        cuda("cuMemFree_v2", buffer)

    error = max(abs(result[i] / (math.exp(x[i]) * y[i]) - 1) for i in range(n))
    print(f"n = {n}: {blocks} blocks, largest relative error {error:.1e}")
