"""`python -m tests.install.other_system PLATFORM URL` uses a service as if from macOS or Windows.

It runs in an empty folder, without what that system lacks. The libraries that are installed on
every system are imported first, as they would otherwise look for that system's own modules.
"""

import ctypes
import importlib
import mmap
import os
import signal
import sys
from pathlib import Path

import numpy as np
import onnx.parser

LIBRARIES = (
    "concurrent.futures.thread httpcore httpx ml_dtypes numpy.testing rich.console rich.progress "
    "safetensors.numpy secrets starlette.exceptions typer"
)
LINUX_PACKAGES = "celery cuda cupy kombu llvmlite nvidia obstore redis uvicorn uvloop"
LINUX_ONLY = {os: "sched_getaffinity memfd_create posix_fadvise O_TMPFILE", mmap: "MADV_HUGEPAGE"}
UNIX_MODULES = "fcntl grp pwd resource termios"
UNIX_ONLY = {
    os: "fork register_at_fork getuid sysconf uname pread O_NONBLOCK O_CLOEXEC O_NOFOLLOW",
    mmap: "MAP_PRIVATE MAP_SHARED PROT_READ",
    signal: "SIGKILL SIGHUP pthread_sigmask",
}


def become(platform):
    for name in LIBRARIES.split():
        importlib.import_module(name)
    is_windows = platform == "win32"
    for name in [*LINUX_PACKAGES.split(), *UNIX_MODULES.split() * is_windows]:
        sys.modules[name] = None
    for module, names in [*LINUX_ONLY.items(), *[*UNIX_ONLY.items()] * is_windows]:
        for name in names.split():
            vars(module).pop(name, None)
    ctypes.CDLL = type("NoCLibrary", (), {})
    sys.platform = platform


def command(*words):
    """What a command exits with."""
    from service.cli import main

    sys.argv = ["kernelmill", *words]
    try:
        main()
    except SystemExit as exited:
        return exited.code


def use_the_client(url):
    from kernelmill import Client

    x = np.float32([[1, 2], [3, 4]])
    with Client(url) as mill:
        assert mill.run("Sum", mill.put(x), axis=0).tolist() == [4, 6]

        @mill.jit
        def smoothed(x, k):
            for _ in range(20):
                x = np.maximum(x - k, x.mean(axis=0))
            return x

        np.testing.assert_allclose(smoothed(x, 0.5), smoothed.__wrapped__(x, 0.5), 1e-6)


def use_the_command_line(url):
    for words in (["serve"], ["worker"], ["warm"], ["run", "Neg", "1"]):
        assert "needs Linux" in command(*words)
    Path("x.csv").write_bytes(b"1,2\r\n3,4\r\n")
    model = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["" : 21]> main (float[2, 2] x) => (y) { y = Add(x, w) }'
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32([10, 20]), "w"))
    onnx.save(model, "m.onnx", save_as_external_data=True, size_threshold=0)
    for line in (
        "run x*y x=x.csv y=[1,2] --dtype float32 -o a.npy",
        "run Sum a.npy axis=0 -o b.safetensors",
        "models upload elsewhere m.onnx",
        "run model:elsewhere a.npy -o c.npy",
        "models delete elsewhere",
        "compile Maximum --dtype uint32 -o kernel",
        "explain x+1 x=float32:4 --stage tf",
        "export x+1 x=float32:N -o library",
        "ops Maximum",
    ):
        assert not (failure := command(*line.split(), "--url", url)), (line, failure)
    assert np.load("c.npy").tolist() == [[11, 24], [13, 28]]


if __name__ == "__main__":
    become(sys.argv[1])
    use_the_client(sys.argv[2])
    use_the_command_line(sys.argv[2])
