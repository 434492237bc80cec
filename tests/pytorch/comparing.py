"""Compiling with our back end, and comparing with eager mode."""

import copy

import torch
from torch.utils import _pytree as pytree


def compiled(function, dynamic=None, fullgraph=True, **options):
    options = {"strict": True} | options
    return torch.compile(
        function, backend="kernelmill", fullgraph=fullgraph, dynamic=dynamic, options=options
    )


def tensors_in(results):
    return [x for x in pytree.tree_leaves(results) if isinstance(x, torch.Tensor)]


def assert_alike(got, want, tolerance=2e-5, check_stride=True):
    """Within that share of each result's largest element, and with the same types and strides."""
    for ours, theirs in zip(tensors_in(got), tensors_in(want), strict=True):
        finite = theirs.detach()[theirs.isfinite()]
        is_exact = not (finite.numel() and (finite.is_floating_point() or finite.is_complex()))
        allowed = 0 if is_exact else tolerance * finite.abs().max().item()
        torch.testing.assert_close(
            ours, theirs, rtol=0, atol=allowed, equal_nan=True, check_stride=check_stride
        )


def assert_as_eager(function, *args, tolerance=2e-5, **options):
    """Its results, and its arguments afterwards. Gives the compiled function's results."""
    ours, theirs = copy.deepcopy(args), copy.deepcopy(args)
    torch.manual_seed(1)
    got = compiled(function, **options)(*ours)
    torch.manual_seed(1)
    assert_alike((got, ours), (function(*theirs), theirs), tolerance)
    return got
