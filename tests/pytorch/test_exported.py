"""`load` of an ExportedProgram and of an ONNXProgram."""

import io
import zipfile

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim, export

from service.engine import Engine
from tests.pytorch import modules
from tests.pytorch.comparing import assert_alike, tensors_in


@pytest.fixture(params=["engine", "client"])
def mill(request):
    return Engine() if request.param == "engine" else request.getfixturevalue("client")


def assert_runs_as(model, module, *args, **kwargs):
    got = model(*tensors_in((args, kwargs)))
    got = [torch.tensor(x) for x in (got if isinstance(got, tuple) else [got])]
    with torch.no_grad():
        assert_alike(got, module(*args, **kwargs), check_stride=False)


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def test_a_bert_keeps_its_names_and_its_dynamic_sizes(mill):
    module, sizes = modules.bert(), {0: Dim("batch"), 1: Dim("length", max=512)}
    inputs = modules.tokens(2, 12)
    model = mill.load(
        export(module, (), inputs, dynamic_shapes=dict.fromkeys(inputs, sizes)), name="bert"
    )
    assert {name: x.shape for name, x in (model.inputs | model.outputs).items()} == {
        **dict.fromkeys(inputs, ("batch", "length")),
        "last_hidden_state": ("batch", "length", 64),
        "pooler_output": ("batch", 64),
    }
    for shape in [(3, 40), (1, 1), (1, 9)]:
        assert_runs_as(model, module, **modules.tokens(*shape))
    with pytest.raises(ValueError, match="axis 1 of the input input_ids must be at most 512"):
        model(modules.tokens(1, 513))


def test_a_cnn_is_served_by_the_open_inference_protocol(client, http):
    module, images = modules.vision("resnet10t"), torch.randn(2, 3, 32, 32)
    model = client.load(export(module, (images,), dynamic_shapes=[{0: Dim("N")}]), name="torch-cnn")
    assert model.batched
    given = {"name": "x", "datatype": "FP32", "shape": [1, 3, 32, 32]}
    given["data"] = images[0].flatten().tolist()
    answer = http.post("/v2/models/torch-cnn/infer", json={"inputs": [given]}).json()
    assert_alike(torch.tensor(answer["outputs"][0]["data"]), module(images)[0].detach())


def test_it_is_exported_as_a_library(mill):
    program = export(nn.Linear(4, 3), (torch.ones(2, 4),), dynamic_shapes=[{0: Dim("N", max=99)}])
    archive = mill.export(mill.load(program, name="linear"), name="linear")
    assert any(x.endswith("linear.h") for x in zipfile.ZipFile(io.BytesIO(archive)).namelist())


def test_an_onnx_program(mill):
    module, x = nn.Sequential(nn.Linear(40, 300), nn.GELU()).eval(), torch.randn(2, 40)
    program = torch.onnx.export(module, (x,), dynamic_shapes=[{0: "N"}], dynamo=True, verbose=False)
    model = mill.load(program, name="dense")
    assert [x.shape for x in model.inputs.values()] == [("N", 40)]
    assert_runs_as(model, module, torch.randn(7, 40))


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(5, 8, 2, batch_first=True, bidirectional=True, proj_size=3),
        lambda: nn.GRU(5, 8, 2, bias=False),
        lambda: nn.RNN(5, 8, bidirectional=True),
    ],
    ids=["lstm", "gru", "rnn"],
)
def test_a_recurrent_layer(make):
    module = make().eval()
    axis = 0 if module.batch_first else 1
    model = Engine().load(export(module, (torch.ones(4, 6, 5),), dynamic_shapes=[{axis: Dim("N")}]))
    assert_runs_as(model, module, torch.randn((9, 6, 5) if module.batch_first else (4, 9, 5)))


def test_what_tracing_assumed_is_checked_even_after_saving():
    module = Function(lambda x: (x + 1 if x.shape[0] > 2 * x.shape[1] else x - 1).reshape(-1, 2))
    program = export(module, (torch.ones(9, 4),), dynamic_shapes=[{0: Dim.AUTO, 1: Dim.AUTO}])
    torch.export.save(program, file := io.BytesIO())
    for one in (program, torch.export.load(file)):
        model = Engine().load(one)
        assert_runs_as(model, module, torch.randn(20, 6))
        with pytest.raises(ValueError, match="exported for sizes with"):
            model(np.ones((8, 4), np.float32))


def test_a_size_that_is_derived_from_another():
    module = Function(lambda x: x[1:].reshape(-1, 3).sum(1))
    model = Engine().load(
        export(module, (torch.ones(37),), dynamic_shapes=[{0: 3 * Dim("n", min=10) + 1}])
    )
    assert_runs_as(model, module, torch.randn(61))
    for size in (60, 7):
        with pytest.raises(ValueError, match=r"axis 0 of the input x|exported for"):
            model(np.ones(size, np.float32))


def test_a_squeeze_that_would_change_the_rank_is_an_error():
    module = Function(lambda x: x.squeeze() + 1)
    model = Engine().load(export(module, (torch.ones(2, 1, 3),), dynamic_shapes=[{0: Dim("N")}]))
    assert_runs_as(model, module, torch.ones(4, 1, 3))
    with pytest.raises(ValueError, match="squeeze"):
        model(np.ones((1, 1, 3), np.float32))


def test_starred_arguments_keep_their_names_and_their_guards():
    class Joined(nn.Module):
        def forward(self, *xs):
            return (
                torch.cat(xs[:2] if xs[0].shape[0] > xs[1].shape[0] else xs[1::-1]).sum(1)
                * xs[2].shape[0]
            )

    xs, auto = (torch.ones(9, 2), torch.ones(4, 2), torch.ones(3)), {0: Dim.AUTO}
    model = Engine().load(export(Joined(), xs, dynamic_shapes=((auto, auto, {0: Dim("N")}),)))
    assert model.inputs["xs_2"].shape == ("N",)
    with pytest.raises(ValueError, match="exported for sizes with"):
        model(xs[1], xs[0], xs[2])


def test_branches_and_sizes_from_data():
    def function(x):
        y = torch.cond(x.sum() > 0, torch.exp, torch.neg, (x,))
        return y[y > 0.5] * x.max().item()

    model = Engine().load(export(module := Function(function), (torch.ones(8),)))
    for x in (torch.rand(8), -torch.rand(8), torch.zeros(8)):
        assert_runs_as(model, module, x)


def test_tied_weights_and_halves():
    module = modules.llama().to(torch.bfloat16)
    module.lm_head.weight = module.model.embed_tokens.weight
    ids, engine = modules.tokens(1, 6)["input_ids"], Engine()
    model = engine.load(export(module, (ids,), {"use_cache": False}), name="llama")
    assert sum(x.shape == (100, 64) for x in engine.loaded_models.find("llama").weights) == 1
    got = torch.tensor(model(ids).astype(np.float32)).bfloat16()
    assert_alike(got, module(ids).logits.detach(), 2e-2)


def test_a_bare_module_gets_the_line_to_write():
    with pytest.raises(TypeError, match=r"mill\.load\(torch\.export\.export\(module"):
        Engine().load(nn.Linear(2, 2))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.BatchNorm1d(3), r"writes to running_mean.*eval\(\)"),
        (
            lambda: Function(lambda x: torch.linalg.qr(x)[0].igamma(x)),
            r"aten\.linalg_qr.*aten\.igamma",
        ),
        (nn.Dropout, r"bernoulli.*eval\(\)"),
    ],
)
def test_what_a_model_cannot_do_is_refused_by_name(make, message):
    with pytest.raises(ValueError, match=message):
        Engine().load(export(make(), (torch.ones(3, 3),)))
