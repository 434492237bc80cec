"""These tests need PyTorch, so only `make test-pytorch` and `make sweep` collect them."""

import logging

import pytest


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    import torch

    from service.pytorch import backend

    torch._dynamo.reset()
    torch.manual_seed(0)
    backend._logged.clear()


@pytest.fixture
def fallbacks(caplog):
    """Gives the names of the ops that have been logged as running in PyTorch."""
    caplog.set_level(logging.WARNING, "kernelmill.pytorch")
    return lambda: [x.args[0] for x in caplog.records if x.name == "kernelmill.pytorch"]
