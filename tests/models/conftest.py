import shutil

import pytest

from tests.cli.conftest import cli, either_cli  # noqa: F401
from tests.models.dense import upload
from tests.models.mock_bucket import MockBucket
from tests.models.seaweed import Seaweed


@pytest.fixture(scope="session")
def dense(http):
    """The name of a model on the shared server, whose versions 1 and 2 have the seeds 0 and 1."""
    assert [upload(http, "shared-dense", seed) for seed in (0, 1)] == [1, 2]
    return "shared-dense"


@pytest.fixture
def seaweed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("seaweed")
    server = Seaweed(folder)
    try:
        server.wait_until_ready()
        yield server
    finally:
        server.stop()
        shutil.rmtree(folder)


@pytest.fixture
def mock_bucket():
    server = MockBucket()
    yield server
    server.stop()
