"""Packs what Kernelmill needs on a GPU machine with no network into the folder `.kmgpu`.

That machine must run x86-64 Linux, with a C library no older than this machine's. It must have
NumPy, SciPy, CuPy, cuda-bindings, nvJitLink and ml-dtypes, and PyTorch for the benchmark.
"""

import argparse
import importlib.metadata
import json
import lzma
import platform
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import tomllib
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
LIMIT_BYTES = 64 * 2**20

_LEFT_OUT = re.compile(
    r"numpy|ml.dtypes|cuda.|nvidia."  # The machine has these, to match its CUDA.
    r"|onnx|obstore"  # These are large, and nothing that is run on a GPU imports them.
)
_FOR_TESTS = ("hypothesis", "mpmath", "pytest", "pytest-xdist")
_PLATFORMS = [f"manylinux_2_{minor}_x86_64" for minor in range(28, 16, -1)]
_PLATFORMS += ["manylinux2014_x86_64"]
# Every machine has these, and a copy would not match its dynamic loader.
_C_LIBRARY = re.compile(r"lib(c|m|dl|rt|pthread|resolv|gcc_s|stdc\+\+)\.so")
# As zips, the wheels are over the limit. The x86 filter makes machine code compress better.
_FILTERS = [{"id": lzma.FILTER_X86}, {"id": lzma.FILTER_LZMA2, "preset": 5, "dict_size": 2**26}]

_REDIS = """#!/bin/sh
here=$(dirname "$0")/../redis
LD_LIBRARY_PATH=$here exec "$here/redis-server" "$@"
"""


def pack(folder: Path, python: str) -> None:
    """Pack the source, and the packages too if the Python or the requirements have changed."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    wanted = [x for x in (*project["dependencies"], *_FOR_TESTS) if not _LEFT_OUT.match(x)]
    pins = (ROOT / "constraints.txt").read_text().split()
    contents = json.dumps({"python": python, "requirements": wanted, "pins": pins})
    manifest = folder / "contents.json"
    folder.mkdir(parents=True, exist_ok=True)
    (folder / ".gitignore").write_text("*\n")
    if not (manifest.exists() and manifest.read_text() == contents):
        manifest.unlink(missing_ok=True)
        with tempfile.TemporaryDirectory() as scratch:
            staged = Path(scratch, "staged")
            add_redis(staged)
            _add_packages(staged / "site", Path(scratch, "wheels"), wanted, python)
            _archive(folder / "packages.tar.xz", staged, [x.name for x in staged.iterdir()])
        manifest.write_text(contents)
    _archive(folder / "source.tar.xz", ROOT, _source_files())
    shutil.copy(Path(__file__).with_name("run.py"), folder)


def add_redis(staged: Path) -> None:
    """Copy this machine's redis-server, with its libraries in a folder that only it looks in."""
    if not (server := shutil.which("redis-server")):
        sys.exit("redis-server is missing; `make pack-gpu` installs it")
    needed = re.findall(r"(\S+) => (/\S+)", subprocess.check_output(["ldd", server], text=True))
    for name in ("bin", "redis"):
        (staged / name).mkdir(parents=True)
    for name, path in [("redis-server", server), *needed]:
        if not (_C_LIBRARY.match(name) or name.startswith("/")):
            shutil.copy(path, staged / "redis" / name)
    (staged / "bin/redis-server").write_text(_REDIS)
    (staged / "bin/redis-server").chmod(0o755)


def _add_packages(site: Path, wheels: Path, requirements: list[str], python: str) -> None:
    command = [sys.executable, "-m", "pip", "download", "-q", "--only-binary=:all:", "-d", wheels]
    command += ["--python-version", python, *(f"--platform={x}" for x in _PLATFORMS)]
    subprocess.run([*command, "-c", ROOT / "constraints.txt", *requirements], check=True)
    for path in wheels.iterdir():
        if not _LEFT_OUT.match(path.name):
            with zipfile.ZipFile(path) as wheel:
                wheel.extractall(site)
    # Symbols for debuggers take some megabytes that cannot be spared.
    subprocess.run(["strip", "--strip-unneeded", *site.rglob("*.so")], check=True)
    # The service reads its version from its installed metadata.
    ours = importlib.metadata.distribution("kernelmill")
    (described := site / f"kernelmill-{ours.version}.dist-info").mkdir()
    (described / "METADATA").write_text(ours.read_text("METADATA") or "")


def _source_files() -> list[str]:
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    names = subprocess.check_output(command, cwd=ROOT, text=True).split("\0")
    return [name for name in names if (ROOT / name).is_file()]


def _archive(path: Path, folder: Path, names: list[str]) -> None:
    with lzma.open(path, "wb", filters=_FILTERS) as file, tarfile.open(None, "w|", file) as archive:
        for name in names:
            archive.add(folder / name, name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", default="3.12", help="the GPU machine's version of Python")
    parser.add_argument("-o", "--output", type=Path, default=ROOT / ".kmgpu")
    options = parser.parse_args()
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        sys.exit("Pack on x86-64 Linux, because this machine's redis-server is taken along.")
    pack(options.output, options.python)
    files = [*options.output.iterdir(), *(ROOT / name for name in _source_files())]
    nbytes = sum(path.stat().st_size for path in files)
    print(f"{options.output} and the source tree take {nbytes / 2**20:.1f} MiB")
    if nbytes > LIMIT_BYTES:
        sys.exit(f"That is over the limit of {LIMIT_BYTES >> 20} MiB.")


if __name__ == "__main__":
    main()
