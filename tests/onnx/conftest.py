import pytest

from tests.ptx import interpreted_engine


@pytest.fixture(scope="package")
def engine():
    """With the CPU, and the PTX interpreter as its GPU."""
    return interpreted_engine()
