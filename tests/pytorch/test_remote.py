"""With `url`, on real workers."""

import signal

import pytest
import torch
from torch import nn

from kernelmill import Client
from tests.fleet.rig import Rig, wait_for_workers
from tests.ptx import StandInGpus
from tests.pytorch import modules
from tests.pytorch.comparing import assert_alike, compiled
from tests.pytorch.test_training import assert_trains_alike, cnn

WEIGHT_BYTES = 4 * 512 * 512


def layers():
    module = nn.Sequential(*(nn.Linear(512, 512) for _ in range(4)), nn.Tanh())
    return module.requires_grad_(False)


def fleet(folder, workers):
    rig = Rig(folder)
    rig.api, rig.workers = rig.serve(), [rig.worker() for _ in range(workers)]
    wait_for_workers(rig.api, workers)
    return rig


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    with fleet(tmp_path_factory.mktemp("fleet"), 2) as rig:
        yield rig


def weights_sent(rig, call):
    """How many weights' worth of bytes enter Redis, which all that goes to a worker does."""
    before = rig.redis.client.info("stats")["total_net_input_bytes"]
    call()
    return round((rig.redis.client.info("stats")["total_net_input_bytes"] - before) / WEIGHT_BYTES)


def test_only_inputs_and_changed_parameters_travel(rig):
    module, x = layers(), torch.randn(2, 512)
    fast = compiled(module, url=rig.api.url)

    def call():
        assert_alike(fast(x), module(x))

    assert [weights_sent(rig, call) for _ in range(2)] == [4, 0]
    for at in (0, 2, 3, 1, 0, 3):  # Whichever worker is free, it must join the others.
        module[at].weight.data[7, 9] += 1
        assert [weights_sent(rig, call) for _ in range(2)] == [1, 0]


def test_frozen_parameters_are_uploaded_once_for_everyone(rig):
    module, x = layers(), torch.randn(2, 512)
    with Client(rig.api.url) as mill:
        before = {model.reference for model in mill.models()}
        for _ in range(2):
            torch._dynamo.reset()
            assert_alike(compiled(module, url=rig.api.url, freeze=True)(x), module(x))
        (added,) = {model.reference for model in mill.models()} - before
        mill.delete_model(added)
    assert_alike(compiled(module, url=rig.api.url, freeze=True)(x), module(x))


def test_dynamic_shapes(rig):
    module = modules.bert().requires_grad_(False)
    fast = compiled(module, True, url=rig.api.url)
    for sizes in [(2, 12), (3, 31)]:
        inputs = modules.tokens(*sizes)
        assert_alike(fast(**inputs), module(**inputs))


def test_training(rig):
    def batch(step):
        return torch.randn(4 + step, 3, 16, 16)

    assert_trains_alike(cnn(), batch, steps=3, dynamic=True, url=rig.api.url)


def test_an_index_out_of_range_is_the_same_error(rig):
    with pytest.raises(IndexError, match="out of range"):
        compiled(nn.Embedding(5, 2), url=rig.api.url)(torch.tensor([0, 5]))


def test_a_device_that_the_service_lacks_is_refused_at_once(server):
    with pytest.raises(Exception, match="GPU"):
        compiled(torch.exp, url=server.url, device="gpu")(torch.ones(3))


@pytest.mark.parametrize("freeze", [False, True])
def test_a_lost_worker_costs_only_a_delay(tmp_path, freeze):
    module, x = layers(), torch.randn(2, 512)
    with fleet(tmp_path, 1) as rig:
        fast = compiled(module, url=rig.api.url, freeze=freeze)
        assert_alike(fast(x), module(x))
        assert rig.worker().name
        rig.workers[0].signal_all(signal.SIGKILL)
        assert_alike([fast(x), fast(x)], [module(x)] * 2)


def test_a_gpu_worker_and_a_key(tmp_path):
    module, x = nn.Linear(16, 8).requires_grad_(False), torch.randn(3, 16)
    (tmp_path / "gpus").mkdir()
    with Rig(tmp_path) as rig:
        api = rig.serve(api_keys="a-long-enough-key-0123456789")
        rig.worker("gpu", env=StandInGpus(tmp_path / "gpus").environment).wait_for_starts(1)
        api.http.headers["Authorization"] = "Bearer a-long-enough-key-0123456789"
        wait_for_workers(api, 1)
        fast = compiled(module, url=api.url, api_key="a-long-enough-key-0123456789", device="gpu")
        assert_alike(fast(x), module(x))
        assert api.metric("executions_total", device="gpu") == 1
