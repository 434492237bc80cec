"""Every interface's very first call, raced from several threads in a new process."""

import subprocess
import sys

import numpy as np
import pytest

from kernelmill import Client
from tests.fleet.rig import Rig, wait_for_workers
from tests.install.first_calls import check_values, race
from tests.servers import KERNELMILL, ROOT, environment

SWEPT = pytest.mark.sweep
once_or_twenty_times = pytest.mark.parametrize("times", [1, pytest.param(20, marks=SWEPT)])


def in_a_new_process(*arguments):
    command = [sys.executable, "-m", "tests.install.first_calls", *arguments]
    subprocess.run(command, cwd=ROOT, check=True, timeout=600)


@once_or_twenty_times
@pytest.mark.parametrize(
    "scenario",
    [
        "one_engine",
        "jit",
        "models_and_kept_tensors",
        *(pytest.param(x, marks=SWEPT) for x in ("an_engine_each", "gpu")),
    ],
)
def test_the_engine(scenario, times):
    for _ in range(times):
        in_a_new_process(scenario)


@once_or_twenty_times
def test_the_client_and_the_service(start_server, times):
    for _ in range(times):
        server = start_server(cpu_threads=2)
        in_a_new_process("client", server.url)
        server.stop()


@SWEPT
def test_a_services_models_and_kept_tensors(start_server):
    for _ in range(20):
        server = start_server(cpu_threads=2)
        in_a_new_process("models_and_kept_tensors", server.url)
        server.stop()


@SWEPT
def test_a_worker(tmp_path):
    with Rig(tmp_path, cpu_threads=2) as rig, Client((api := rig.serve()).url) as mill:
        for _ in range(20):
            worker = rig.worker()
            wait_for_workers(api, 1)
            race(lambda number: check_values(mill, number))
            worker.process.terminate()
            assert worker.process.wait(60) == 0
            assert (len(worker.started), worker.log.count(" ran ")) == (1, 8)
            wait_for_workers(api, 0)


@SWEPT
def test_commands_that_share_a_new_cache_folder(tmp_path):
    x = np.linspace(-1, 1, 2**20, dtype=np.float32)
    np.save(tmp_path / "x.npy", x)

    def command(number, env):
        out = tmp_path / f"out{number}"
        run = ["run", "Exp", tmp_path / "x.npy", "-o", out.with_suffix(".npy")]
        words = run if number % 2 else ["compile", "Exp", "--dtype", "float32", "-o", out]
        subprocess.run([*KERNELMILL, *words], cwd=ROOT, env=env, check=True, capture_output=True)
        if number % 2:
            np.testing.assert_allclose(np.load(run[-1]), np.exp(x), rtol=1e-6)
        else:
            assert (out / "kernel.cubin").read_bytes().startswith(b"\x7fELF")

    for time in range(20):
        env = environment(cache_dir=tmp_path / f"cache{time}")
        race(lambda number, env=env: command(number, env))


def test_a_child_forked_during_a_compile_works():
    in_a_new_process("fork_while_compiling")


def test_a_child_forked_during_planning_collects_garbage():
    in_a_new_process("fork_while_planning")


def test_a_forked_child_gets_its_own_answers_from_its_parents_client(server):
    in_a_new_process("fork_a_client", server.url)
