"""The main job from this checkout. `tests/install` runs it from a plain install."""

import pytest

from tests.gpu.engines import require_gpu
from tests.gpu.main_job import run_main_job
from tests.ptx import StandInGpus


@pytest.mark.sweep
def test_on_the_stand_in(tmp_path):
    gpus = StandInGpus(tmp_path / "gpus")
    run_main_job(tmp_path, worker_env=gpus.environment)
    assert gpus.launch_pids()


@pytest.mark.gpu
def test_on_a_card(tmp_path):
    require_gpu()
    run_main_job(tmp_path)
