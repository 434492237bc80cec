"""The command for a few minutes on a card, and the pack from which it runs with no network."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.gpu.peers import PEERS
from service.system.deadline import Deadline
from tests.ptx import StandInGpus
from tests.servers import ROOT, RedisServer, wait_until
from tools.gpu import pack, trial

# It ignores Ctrl-C, and starts a process in a session of its own, as a worker does.
STUBBORN = """
import signal, subprocess, time
signal.signal(signal.SIGINT, signal.SIG_IGN)
print(subprocess.Popen(["sleep", "600"], start_new_session=True).pid, flush=True)
time.sleep(600)
"""


def step(name, script, share=1):
    return trial.Step(name, name, share, [sys.executable, "-S", "-c", script])


def outcomes(folder):
    rows = [line.split("|") for line in (folder / "summary.md").read_text().splitlines()[2:]]
    return {row[1].strip(): row[2].strip() for row in rows}


def is_running(pid):
    try:
        return "zombie" not in Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return False


def test_a_step_that_fails_hangs_or_is_missing_does_not_stop_the_rest(tmp_path, monkeypatch):
    monkeypatch.setattr(trial, "GRACE_SECONDS", 1.1)
    chosen = [
        step("fails", "raise ValueError('the cause')"),
        step("hangs", STUBBORN, share=0.03),
        trial.Step("missing", "missing", 1, ["no-such-sanitizer"]),
        step("passes", "print('x' * 2**25)"),
    ]
    assert not trial.run(chosen, tmp_path, Deadline(100))
    expected = {"fails": "failed", "hangs": "out of time", "missing": "not run", "passes": "passed"}
    assert outcomes(tmp_path) == expected
    assert "ValueError: the cause" in (tmp_path / "summary.md").read_text()
    assert max(path.stat().st_size for path in tmp_path.iterdir()) < 16 * 2**20
    orphan = (tmp_path / "hangs.log").read_text().split()[-1]
    wait_until(lambda: not is_running(int(orphan)), what="the step's child to end")


def test_a_step_with_no_time_is_no_success(tmp_path):
    assert trial.run([step("only", "")], tmp_path, Deadline(100))
    assert not trial.run([step("only", "")], tmp_path, Deadline(1))
    assert outcomes(tmp_path) == {"only": "not run"}


def test_the_packed_redis_server_runs(tmp_path, monkeypatch):
    pack.add_redis(tmp_path / "a pack")
    monkeypatch.setenv("PATH", f"{tmp_path / 'a pack/bin'}:{os.environ['PATH']}")
    server = RedisServer(tmp_path)
    try:
        assert Path(f"/proc/{server.process.pid}/exe").resolve().is_relative_to(tmp_path)
    finally:
        server.stop()


@pytest.mark.sweep
def test_the_trial_collects_every_test_for_a_gpu_that_the_pack_can_run():
    command = [sys.executable, "-m", "pytest", "--co", "-q", "-m", "gpu and not sweep"]
    listed = subprocess.check_output(command, cwd=ROOT, text=True)
    files = set(re.findall(r"^(\S+)::", listed, re.MULTILINE))
    assert files
    for name in [x for x in files if not x.startswith(trial.TEST_PATHS)]:
        module = name.removesuffix(".py").replace("/", ".")
        script = f"import sys, {module}; assert 'onnx' in sys.modules, {name!r}"
        subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)


@pytest.mark.sweep
def test_the_trial_runs_from_a_pack_alone(tmp_path):
    """Its Python has only what a GPU machine must have, and is started outside any source tree."""
    python, version = tmp_path / "venv/bin/python", "{}.{}".format(*sys.version_info)
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    provided = ["numpy", "ml-dtypes", "cuda-bindings", "nvidia-nvjitlink"]
    install = [python, "-m", "pip", "install", "-q", "-c", ROOT / "constraints.txt", *provided]
    subprocess.run(install, check=True)
    packing = [sys.executable, "-m", "tools.gpu.pack", "--python", version, "-o", tmp_path / "pack"]
    subprocess.run(packing, cwd=ROOT, check=True)

    gpus = StandInGpus(tmp_path / "gpus")
    env = os.environ | gpus.environment
    env |= {"PYTHONPATH": gpus.import_path, "XDG_CACHE_HOME": str(tmp_path / "cache")}
    command = [python, "pack/run.py", "-m", "tools.gpu.trial", "-o", "out"]
    command += [f"--stage={name}" for name in ("self-check", "main-job", "benchmark")]
    command += ["--operand-bytes=4096", *(f"--without={name}" for name in PEERS), "op request"]
    subprocess.run(command, cwd=tmp_path, env=env, check=True)
    assert list(outcomes(tmp_path / "out").values()) == ["passed"] * 3
    assert (tmp_path / "out/gpu.json").exists()
