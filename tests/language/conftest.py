import pytest

from service.engine import Engine


@pytest.fixture(scope="session")
def engine():
    return Engine()
