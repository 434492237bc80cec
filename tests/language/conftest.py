import pytest

from service.engine import Engine
from tests.cli.conftest import cli
from tests.gpu.engines import gpu_engine

__all__ = ["cli", "gpu_engine"]


@pytest.fixture(scope="session")
def engine():
    return Engine()
