"""CUDA tensors: on a stand-in for CUDA and, marked `gpu`, on a card."""

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from service.pytorch import local
from service.pytorch.options import Options
from service.pytorch.partition import Part, Partition
from service.pytorch.programs import program_of
from tests.gpu.libraries import StandIn
from tests.pytorch import modules
from tests.pytorch.comparing import assert_alike, compiled
from tests.pytorch.test_training import assert_trains_alike, cnn


def steps_of(function, *types):
    with FakeTensorMode():
        arguments = [torch.empty(shape, device=device) for shape, device in types]
        graph = make_fx(function)(*arguments).graph
    return Partition(graph, lambda node, reason: pytest.fail(f"{node}: {reason}")).steps


class StandInTensor:
    """What the back end asks of a dense CUDA tensor. It cannot be read on the host."""

    is_cuda = True

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    def contiguous(self):
        return self

    detach = resolve_conj = resolve_neg = contiguous


def test_a_graph_is_cut_where_it_changes_device():
    steps = steps_of(lambda x: (x + 1).to("cuda").exp(), ([4], "cpu"))
    assert [x.device.type if isinstance(x, Part) else x.name for x in steps] == [
        *("cpu", "_to_copy", "cuda")
    ]


def test_tensors_come_and_go_by_dlpack(monkeypatch):
    library, x = StandIn(), np.arange(12, dtype=np.float32).reshape(3, 4)
    monkeypatch.setattr(local, "engine_for", lambda threads, gpu: library.engine)
    monkeypatch.setattr(torch, "from_dlpack", library.take)
    (part,) = steps_of(lambda x, scale: (x * scale).sum(1), ([3, 4], "cuda"), ([], "cpu"))
    runner = local.runner_for(program_of(part, (), ())[0], Options())
    (y,) = runner([StandInTensor(library.array(x)), torch.tensor(2.0)], "highest")
    assert library.host(y).tolist() == (x * 2).sum(1).tolist()


@pytest.mark.parametrize("freeze", [False, True])
def test_host_tensors_can_run_on_a_gpu(monkeypatch, freeze):
    engine, module = StandIn().engine, torch.nn.Linear(16, 8).requires_grad_(False)
    monkeypatch.setattr(local, "engine_for", lambda threads, gpu: engine if gpu == 0 else None)
    fast, x = compiled(module, device="gpu", freeze=freeze), torch.randn(3, 16)
    assert_alike([fast(x), fast(x)], [module(x)] * 2)


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_asking_for_a_gpu_that_is_not_there():
    with pytest.raises(Exception, match="cannot open GPU 0"):
        compiled(torch.exp, device="gpu")(torch.ones(3))


@pytest.mark.gpu
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_model_on_a_card(dynamic):
    module = modules.bert().cuda().requires_grad_(False)
    inputs = {name: x.cuda() for name, x in modules.tokens(2, 16).items()}
    assert_alike(compiled(module, dynamic)(**inputs), module(**inputs))


@pytest.mark.gpu
def test_training_on_a_card():
    """Without dropout, for which eager mode draws other numbers there."""
    with torch.device("cuda"), torch.backends.cudnn.flags(allow_tf32=False):
        module = torch.nn.Sequential(*(x for x in cnn() if not isinstance(x, torch.nn.Dropout)))
        assert_trains_alike(module, lambda _: torch.randn(6, 3, 16, 16), steps=5)
