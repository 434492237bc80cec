"""PyTorch's own op samples: none is wrong, and only those that the manual lists fall back."""

import gc
import random
import re

import pytest
import torch

from tests.pytorch.op_samples import float32_ops, outcome_of, samples_of
from tools.pytorch_coverage import PAGE

NAMES = list(float32_ops())


@pytest.fixture(scope="module", autouse=True)
def _quick_collections():
    """Each sample resets Dynamo, which collects garbage."""
    gc.freeze()
    yield
    gc.unfreeze()


def fallbacks_among(name, samples, dynamic=False):
    outcomes = [outcome_of(name, sample, dynamic) for sample in samples]
    assert [x.detail for x in outcomes if x.kind == "wrong"] == []
    return sum(x.kind == "fallback" for x in outcomes)


@pytest.mark.sweep
@pytest.mark.parametrize("name", NAMES)
def test_every_sample(name):
    fallbacks, page = fallbacks_among(name, samples_of(name)), PAGE.read_text()
    listed = re.search(rf"^\| `{re.escape(name)}` \| (\d+) of", page, re.MULTILINE)
    if f"PyTorch {torch.__version__.partition('+')[0]} " in page:
        assert fallbacks == (int(listed[1]) if listed else 0)


def test_the_manual_shows_that_three_quarters_pass_strictly():
    found = re.search(r"\(([\d.]+)%\) pass .* and (\d+) give", " ".join(PAGE.read_text().split()))
    assert (float(found[1]) >= 75, int(found[2])) == (True, 0)


@pytest.mark.parametrize(
    "name",
    [pytest.param(x, marks=[pytest.mark.sweep] * bool(at % 8)) for at, x in enumerate(NAMES)],
)
def test_a_sample_with_dynamic_shapes_and_gradients(name):
    samples = samples_of(name, requires_grad=float32_ops()[name].supports_autograd)
    fallbacks_among(name, random.Random(0).sample(samples, min(1, len(samples))), dynamic=True)
