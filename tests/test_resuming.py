"""A sweep that is resumed runs only what has not yet passed."""

import os
import subprocess
import sys

import pytest

from tests.servers import ROOT

TESTS = """
import os

def test_steady():
    print("steady ran")

def test_mended():
    assert os.environ["MENDED"]
"""


@pytest.mark.sweep
def test_only_what_has_not_passed_runs_again(tmp_path):
    def run(mended):
        command = [sys.executable, "-m", "pytest", "-sq", "-p", "tests.resuming", "--resume"]
        environment = {
            "MENDED": mended,
            "PYTHONPATH": str(ROOT),
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        }
        done = subprocess.run(
            command, cwd=tmp_path, env=os.environ | environment, capture_output=True
        )
        return done.returncode, b"steady ran" in done.stdout

    (tmp_path / "test_some.py").write_text(TESTS)
    assert [run(""), run(""), run("yes"), run("")] == [
        (1, True),
        (1, False),
        (0, False),
        (0, False),
    ]
    (tmp_path / "test_some.py").write_text(TESTS + "\n")
    assert run("yes") == (0, True)
