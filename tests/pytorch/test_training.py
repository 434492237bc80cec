"""Training follows eager mode: its losses, gradients, parameters and buffers."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

from tests.pytorch import modules
from tests.pytorch.comparing import assert_alike, compiled


def cnn():
    return nn.Sequential(
        *(nn.Conv2d(3, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16), nn.SiLU()),
        *(nn.MaxPool2d(3, 2, 1), nn.Conv2d(16, 16, 3, 2, 1, groups=16, bias=False)),
        *(nn.BatchNorm2d(16), nn.GELU(), nn.Conv2d(16, 24, 1), nn.Tanh(), nn.AvgPool2d(2)),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(0.2), nn.Linear(24, 10)),
    )


def transformer(dropout):
    layer = nn.TransformerEncoderLayer(32, 4, 64, dropout, "gelu", batch_first=True)
    return nn.Sequential(
        nn.Embedding(50, 32), nn.TransformerEncoder(layer, 2), nn.Flatten(0, 1), nn.Linear(32, 10)
    )


def trained(module, forward, batch, steps):
    """What each step leaves."""
    torch.manual_seed(2)
    optimiser, history = torch.optim.SGD(module.parameters(), 0.05, 0.9), []
    for step in range(steps):
        optimiser.zero_grad()
        logits = forward(batch(step))
        loss = functional.cross_entropy(logits, torch.randint(10, logits.shape[:1]))
        loss.backward()
        gradients = torch.cat([x.grad.flatten() for x in module.parameters()])
        optimiser.step()
        history.append((loss.detach(), gradients, copy.deepcopy(module.state_dict())))
    return history


def assert_trains_alike(module, batch, steps=20, **options):
    twin = copy.deepcopy(module)
    got = trained(module, compiled(module, **options), batch, steps)
    assert_alike(got, trained(twin, twin, batch, steps), 1e-4)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_cnn_with_batch_norm(dynamic):
    def batch(step):
        return torch.randn(6 + dynamic * (step % 3), 3, 16, 20 + dynamic * (step % 2) * 4)

    assert_trains_alike(cnn(), batch, dynamic=dynamic)


@pytest.mark.parametrize(("dropout", "dynamic"), [(0.0, False), (0.1, False), (0.1, True)])
def test_a_transformer(dropout, dynamic):
    def batch(step):
        return torch.randint(50, (3, 9 + dynamic * (step % 4)))

    assert_trains_alike(transformer(dropout), batch, dynamic=dynamic)


def test_freezing_leaves_training_alone():
    assert_trains_alike(cnn(), lambda _: torch.randn(4, 3, 16, 16), steps=3, freeze=True)


def gradients_of(module, loss):
    module.zero_grad()
    torch.manual_seed(3)
    (value := loss()).backward()
    return value, torch.cat([x.grad.flatten() for x in module.parameters() if x.grad is not None])


def test_a_language_models_own_loss():
    module, inputs = modules.llama().train(), modules.tokens(3, 10)
    inputs["labels"] = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
    fast = compiled(module)
    got = gradients_of(module, lambda: fast(**inputs).loss)
    assert_alike(got, gradients_of(module, lambda: module(**inputs).loss))


def test_autocast_gives_eagers_dtypes_and_nearly_its_gradients():
    module, x = cnn(), torch.randn(8, 3, 16, 16)
    fast = compiled(module)

    def loss(forward):
        with torch.autocast("cpu", torch.bfloat16):
            logits = forward(x)
        assert logits.dtype == torch.bfloat16
        return logits.float().square().mean()

    exact = gradients_of(module, lambda: module(x).square().mean())[1]
    ours, theirs = (gradients_of(module, lambda f=f: loss(f))[1] for f in (fast, module))
    assert (ours - exact).norm() <= 1.5 * (theirs - exact).norm()


def test_checkpointing_draws_the_same_masks_again():
    module, x = nn.Sequential(nn.Linear(8, 8), nn.Dropout(), nn.Linear(8, 8)), torch.randn(16, 8)

    def loss():
        return checkpoint(module, x, use_reentrant=False).square().sum()

    assert_alike(gradients_of(module, compiled(loss)), gradients_of(module, loss))


def test_an_output_may_be_written_to_before_the_backward_pass():
    module, x = nn.Conv2d(3, 8, 3).to(memory_format=torch.channels_last), torch.randn(2, 3, 6, 6)
    fast = compiled(module)
    got = gradients_of(module, lambda: fast(x).relu_().sum())
    assert_alike(got, gradients_of(module, lambda: module(x).relu_().sum()))


@pytest.mark.parametrize(
    "wrap", [nn.utils.spectral_norm, parametrizations.spectral_norm, parametrizations.weight_norm]
)
def test_a_reparametrised_layer_that_is_called_twice(wrap):
    module, x = wrap(nn.Linear(6, 5)), torch.randn(4, 6)
    twin = wrap(nn.Linear(6, 5))
    twin.load_state_dict(module.state_dict())
    fast = compiled(module, fullgraph=False)
    got = gradients_of(module, lambda: (fast(x) * fast(x + 1)).sum())
    want = gradients_of(twin, lambda: (twin(x) * twin(x + 1)).sum())
    assert_alike((got, module.state_dict()), (want, twin.state_dict()))


def test_a_gradient_sees_an_input_as_it_was_before_the_write():
    def function(w, doubled, counted):
        before = counted.clone()
        counted.add_(1)
        return (w * doubled.mul_(2) * before).sum()

    w = torch.ones(3, requires_grad=True)
    compiled(function)(w, torch.tensor([1.0, 2, 3]), torch.ones(3)).backward()
    assert w.grad.tolist() == [2, 4, 6]


def test_the_gradient_of_a_mask_that_picks_nothing():
    x = torch.ones(5, requires_grad=True)
    compiled(lambda x: x[x > 2].sum())(x).backward()
    assert x.grad.tolist() == [0] * 5


@pytest.mark.parametrize("foreach", [False, True])
def test_an_optimisers_step_compiles(foreach):
    module = nn.Linear(4, 3)
    twin, x = copy.deepcopy(module), torch.randn(5, 4)
    for one in (module, twin):
        optimiser = torch.optim.AdamW(one.parameters(), 0.1, amsgrad=True, foreach=foreach)
        step = compiled(optimiser.step, fullgraph=False) if one is module else optimiser.step
        for _ in range(3):
            gradients_of(one, lambda one=one: one(x).square().sum())
            step()
    assert_alike(module.state_dict(), twin.state_dict())
