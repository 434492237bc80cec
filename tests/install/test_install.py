"""A new user's first minutes: from a clone, a wheel or a git URL, each in a new environment.

These install what is committed, and need a package index.
"""

import contextlib
import os
import re
import signal
import subprocess
import sys

import httpx
import numpy as np
import pytest

from tests.docs.pages import blocks, install_commands
from tests.docs.reader import pointed_at
from tests.gpu.engines import require_gpu
from tests.gpu.main_job import run_main_job
from tests.ptx import StandInGpus
from tests.servers import ROOT, environment, wait_until

pytestmark = pytest.mark.sweep

CLIENT_SCRIPT = """
import sys, numpy as np, kernelmill
assert kernelmill.__file__.startswith(sys.prefix)
x = np.arange(12, dtype=">f4").reshape(3, 4).T[::2]
with kernelmill.Client(sys.argv[1]) as mill:
    assert np.array_equal(mill.run("tf.multiply", x, 2), x * 2)
"""


class User:
    """Has an empty folder, and nothing of this checkout or this environment on any path."""

    def __init__(self, scratch):
        self.folder = scratch / "empty folder é"
        self.folder.mkdir()
        self.venv = scratch / "venv"
        self._log = scratch / "server.log"
        self._env = environment(cache_dir=scratch / "cache", port=0)
        for name in ("PYTHONPATH", "VIRTUAL_ENV", "MAKEFLAGS", "ARGS"):
            self._env.pop(name, None)
        self._env["PATH"] = f"{self.venv}/bin:{os.environ['PATH']}"

    def create_venv(self):
        subprocess.run([sys.executable, "-m", "venv", self.venv], check=True)

    def types(self, text):
        command = ["bash", "-euo", "pipefail", "-c", text]
        return subprocess.check_output(command, cwd=self.folder, env=self._env, text=True)

    @contextlib.contextmanager
    def serving(self, *command):
        """The URL of the service that a command starts."""
        with self._log.open("wb") as log:
            process = subprocess.Popen(
                command, cwd=self.folder, env=self._env, stdout=log, stderr=log, process_group=0
            )

        def announced():
            assert process.poll() is None, self._log.read_text()
            return re.search(r"serving on (http://\S+)\n", self._log.read_text())

        try:
            yield wait_until(announced, seconds=900)[1]
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGTERM)
            process.wait()


@pytest.fixture
def user(tmp_path):
    return User(tmp_path)


def try_the_service(user, url):
    readme = [block for block in blocks(ROOT / "README.md") if block.text.startswith("curl")]
    for block in readme:
        user.types(pointed_at(block.text, lambda: url))
    printed = user.types(f"KERNELMILL_URL={url} sh '{ROOT}/examples/curl.sh'")
    assert '"data":[[5,4294967295],[7,2]]' in printed
    assert (user.folder / "maximum.cubin").read_bytes().startswith(b"\x7fELF")

    request = '{"op": "floor_div", "dtype": "I8",\r\n "inputs": [{"data": [-7]}, {"data": 2}]}\r\n'
    (user.folder / "request.json").write_bytes(request.encode("utf-8-sig"))
    assert '"data":[-4]' in user.types(f"curl -sS --data-binary @request.json {url}/v1/execute")

    with httpx.Client(base_url=url, trust_env=False) as http:
        for page in ("/", "/docs"):
            assets = re.findall(r'"(assets/[^"]+)"', http.get(page).text)
            assert assets
            assert all(http.get(asset).is_success for asset in assets)


def test_make_run_in_a_fresh_clone(user):
    user.types(f"git clone -q '{ROOT}' .")
    with user.serving("make", "run") as url:
        try_the_service(user, url)


def installed(tmp_path_factory, package):
    user = User(tmp_path_factory.mktemp("user"))
    user.create_venv()
    user.types(f"pip install -q '{package}'")
    return user


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    build = [sys.executable, "-m", "build", "--outdir", folder, ROOT]
    subprocess.run(build, check=True, capture_output=True)
    (path,) = folder.glob("*.whl")
    return path


@pytest.fixture(scope="module")
def wheel_user(tmp_path_factory, wheel):
    return installed(tmp_path_factory, wheel)


@pytest.fixture
def git_user(tmp_path_factory):
    return installed(tmp_path_factory, f"git+{ROOT.as_uri()}")


@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_the_main_job_from_a_plain_install(wheel_user, device, tmp_path, monkeypatch):
    """The GPU is the stand-in, which is all that the worker can import from this checkout."""
    monkeypatch.delenv("PYTHONPATH", raising=False)
    gpus = StandInGpus(tmp_path / "gpus", self_check=True)
    (only_tests := tmp_path / "importable").mkdir()
    (only_tests / "tests").symlink_to(ROOT / "tests")
    env = gpus.environment | {"PYTHONPATH": f"{gpus.import_path}:{only_tests}"}
    command = [wheel_user.venv / "bin/kernelmill"]
    run_main_job(tmp_path, device, command=command, worker_env=env if device == "gpu" else None)
    assert bool(gpus.launch_pids()) == (device == "gpu")


@pytest.mark.gpu
def test_the_main_job_from_a_plain_install_on_a_card(wheel, tmp_path, tmp_path_factory):
    require_gpu()
    user = installed(tmp_path_factory, f"{wheel}[gpu]")
    run_main_job(tmp_path, command=[user.venv / "bin/kernelmill"])


@pytest.mark.parametrize("source", ["wheel_user", "git_user"])
def test_an_installed_package(request, source):
    user = request.getfixturevalue(source)
    x = np.arange(6, dtype=np.float32).reshape(2, 3)
    np.save(user.folder / "entrée 1.npy", x.astype(">f4").T)
    user.types("kernelmill compile maximum --dtype DT_UINT32 --target sm_90 -o kernel")
    assert (user.folder / "kernel/kernel.cubin").read_bytes().startswith(b"\x7fELF")
    with user.serving(user.venv / "bin/kernelmill", "serve") as url:
        try_the_service(user, url)
        user.types(f"python - {url} <<'END'{CLIENT_SCRIPT}END")
        for number, where in enumerate(["", f"--url {url}"]):
            user.types(f"kernelmill run 'x * y' 'x=entrée 1.npy' y={number} -o 'out é.npy' {where}")
            assert np.array_equal(np.load(user.folder / "out é.npy"), x.T * number)


@pytest.mark.parametrize("command", install_commands())
def test_the_manuals_install_commands(user, command):
    user.types(f"git clone -q '{ROOT}' .")
    user.create_venv()
    user.types(command)
    assert "Maximum" in user.types("kernelmill ops")
