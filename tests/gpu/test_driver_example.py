"""The examples of the driver API against a real service, and a driver with CUDA's C prototypes."""

import ctypes
import re
import runpy
import subprocess
import sys
import types
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p

import numpy as np
import pytest
from cuda.bindings.driver import CUdevice_attribute as Attribute

from tests.gpu.engines import require_gpu
from tests.ptx.cuda_standin import host_bytes
from tests.ptx.machine import LoadedModule
from tests.ptx.memory import GlobalMemory
from tests.servers import ROOT

EXAMPLE = ROOT / "examples" / "driver_api.py"
STEPS_EXAMPLE = ROOT / "examples" / "driver_steps.py"


def interpreted_driver(cubin, ptx):
    memory, buffers, driver = GlobalMemory(), {}, types.SimpleNamespace(loads=0)
    module = LoadedModule(ptx, memory)
    entries = list(module.kernels)

    def export(*parameters):
        def declare(function):
            status = ctypes.CFUNCTYPE(c_int, *parameters)(lambda *args: function(*args) or 0)
            # Called by address and with no prototype, as a function of a library is.
            setattr(driver, function.__name__, ctypes.cast(status, ctypes.CFUNCTYPE(c_int)))

        return declare

    @export(c_uint)
    def cuInit(flags):
        return flags

    @export(POINTER(c_int), c_int)
    def cuDeviceGet(device, ordinal):
        device[0] = ordinal

    @export(POINTER(c_void_p), c_int)
    def cuDevicePrimaryCtxRetain(context, device):
        context[0] = 2**40

    @export(c_void_p)
    def cuCtxSetCurrent(context):
        return context != 2**40

    @export(POINTER(c_int), c_int, c_int)
    def cuDeviceGetAttribute(value, attribute, device):
        value[0] = {
            Attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: 8,
            Attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: 6,
        }[attribute]

    @export(POINTER(c_void_p), c_void_p)
    def cuModuleLoadData(handle, image):
        driver.loads += 1
        return ctypes.string_at(image, len(cubin)) != cubin

    @export(POINTER(c_void_p), c_void_p, c_char_p)
    def cuModuleGetFunction(handle, _module, name):
        handle[0] = entries.index(name.decode()) + 1

    @export(POINTER(c_uint64), c_size_t)
    def cuMemAlloc_v2(address, size):
        allocation = memory.allocate(size)
        buffers[allocation.address], address[0] = allocation, allocation.address

    @export(c_uint64)
    def cuMemFree_v2(address):
        del buffers[address]

    @export(c_uint64, c_void_p, c_size_t)
    def cuMemcpyHtoD_v2(target, source, size):
        buffers[target].write(host_bytes(source, size))

    @export(c_uint64, c_uint, c_size_t)
    def cuMemsetD32_v2(target, word, count):
        buffers[target].fill(word, 4 * count)

    @export(c_void_p, c_uint64, c_size_t)
    def cuMemcpyDtoH_v2(target, source, size):
        host_bytes(target, size)[:] = buffers[source].read(np.uint8, size)

    @export(c_void_p, *[c_uint] * 7, c_void_p, POINTER(c_void_p), c_void_p)
    def cuLaunchKernel(handle, *rest):
        entry, pointers = entries[handle - 1], rest[8]
        dtypes = enumerate(module.kernels[entry].parameters.values())
        arguments = [host_bytes(pointers[i], dtype.itemsize).view(dtype)[0] for i, dtype in dtypes]
        module.launch(entry, rest[:3], rest[3:6], arguments, rest[6])

    return driver


def assert_right_on_several_sizes(output):
    errors = [float(error) for error in re.findall(r"relative error (\S+)", output)]
    assert len(errors) == 3 and max(errors) < 3 * 2**-23


def run_on_the_interpreter(example, request, server, monkeypatch):
    request |= {"dtype": "float32", "target": "sm_86"}
    paths = server.http.post("/v1/compile", json=request).json()["artifacts"]
    cubin, ptx = (server.http.get(paths[kind]).content for kind in ("cubin", "ptx"))
    driver = interpreted_driver(cubin, ptx.decode())
    monkeypatch.setattr(ctypes, "CDLL", {"libcuda.so.1": driver}.get)
    monkeypatch.setattr(sys, "argv", [str(example), server.url])
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    variables = runpy.run_path(str(example))
    assert driver.loads == 1
    return variables


def test_on_the_interpreter(server, monkeypatch, capsys):
    run_on_the_interpreter(EXAMPLE, {"expr": "exp(x) * y"}, server, monkeypatch)
    assert_right_on_several_sizes(capsys.readouterr().out)


def assert_roots_and_then_a_fault(output):
    roots, fault = output.splitlines()
    assert float(roots.split()[-1]) < 1e-3
    assert fault.startswith("from -5: line 3, column 5: ") and "there is no root" in fault


def test_steps_on_the_interpreter(server, monkeypatch, capsys):
    text = re.search(r'NEWTON = """\\\n(.*?)"""', STEPS_EXAMPLE.read_text(), re.DOTALL)[1]
    request = {"expr": text, "shape": [5000]}
    plan = run_on_the_interpreter(STEPS_EXAMPLE, request, server, monkeypatch)["plan"]
    assert plan["launches"] is None and "while" in [step["kind"] for step in plan["steps"]]
    assert_roots_and_then_a_fault(capsys.readouterr().out)


@pytest.mark.parametrize("example", [EXAMPLE, STEPS_EXAMPLE], ids=lambda path: path.name)
def test_it_imports_only_the_standard_library(example):
    imported = re.findall(r"^\s*(?:from|import) (\w+)", example.read_text(), re.MULTILINE)
    assert imported and set(imported) <= sys.stdlib_module_names


@pytest.mark.gpu
def test_on_a_gpu(request):
    require_gpu()
    command = [sys.executable, "-I", EXAMPLE, request.getfixturevalue("server").url]
    assert_right_on_several_sizes(subprocess.check_output(command, text=True))
    command[2] = STEPS_EXAMPLE
    assert_roots_and_then_a_fault(subprocess.check_output(command, text=True))
