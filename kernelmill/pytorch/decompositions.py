"""PyTorch's own definitions of the ops that the library lacks, in terms of those that it has."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, decomposition_table

from kernelmill.pytorch.calls import rule_for

_aten = torch.ops.aten

# Their decompositions would give other values than eager mode does, or only rename an op we lack.
_LEFT_WHOLE = frozenset(
    """alpha_dropout cauchy dropout exponential geometric log_normal normal normal_functional randn
    uniform bernoulli _fused_dropout rrelu_with_noise rrelu_with_noise_functional igamma igammac
    special_bessel_j0 special_bessel_j1 special_spherical_bessel_j0 special_erfcx item""".split()
)


def _dropout(x: Any, p: float, train: bool | None) -> Any:
    """Its mask takes the numbers from PyTorch's generator that eager mode on the CPU takes."""
    if train is False or p == 0:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    if p == 1:
        return x * 0, torch.zeros_like(x, dtype=torch.bool)
    mask = _aten.bernoulli.p(torch.empty_like(x, dtype=torch.bool), 1 - p)
    return x * mask * (1 / (1 - p)), mask


@functools.cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    table = {
        op: function
        for op, function in decomposition_table.items()
        if isinstance(op, torch._ops.OpOverload)
        and op.namespace == "aten"
        and op.overloadpacket.__name__.rstrip("_") not in _LEFT_WHOLE
        and rule_for(op) is None
        # What is composite has come apart before autograd sees it, in the way that eager mode takes.
        and not torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "CompositeImplicitAutograd")
    }
    return table | {_aten.native_dropout.default: _dropout}
