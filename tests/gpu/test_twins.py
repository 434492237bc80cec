"""Tests for a real GPU are collected only where they can run, or when they are asked for."""

import os
import subprocess
import sys

import pytest

from tests.servers import ROOT


def collected(folder, nvidia_smi, *options):
    """The tests of one file, on a machine whose `nvidia-smi -L` prints that line."""
    (folder / "nvidia-smi").write_text(f"#!/bin/sh\necho '{nvidia_smi}'\n")
    (folder / "nvidia-smi").chmod(0o755)
    command = [sys.executable, "-m", "pytest", "--co", "-q", "tests/programs/test_matmul.py"]
    env = os.environ | {"PATH": str(folder)}
    return subprocess.check_output([*command, *options], cwd=ROOT, env=env, text=True)


@pytest.mark.sweep
def test_without_a_card_twins_are_left_out_unless_asked_for(tmp_path):
    assert "cupy" not in collected(tmp_path, "No devices found.")
    assert "[cupy" in collected(tmp_path, "No devices found.", "-m", "gpu")


@pytest.mark.sweep
def test_with_a_card_only_tests_that_use_it_have_twins(tmp_path):
    names = collected(tmp_path, "GPU 0: a card")
    assert "[cupy" in names
    assert "test_sizes_past_the_cache_blocks[" in names
    assert "test_sizes_past_the_cache_blocks[cupy" not in names
