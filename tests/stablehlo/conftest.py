import pytest

from tests.gpu.engines import gpu_engine

pytest.importorskip("jax")

__all__ = ["gpu_engine"]
