"""PyTorch's own definitions of the ops that the library lacks, in terms of those that it has."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import _core_aten_decompositions_post_autograd, get_decompositions

from compiler.ir.hlo.movement import inverse_order
from kernelmill.pytorch.calls import rule_for
from kernelmill.pytorch.values import memory_order

_aten = torch.ops.aten

# Beyond PyTorch's core set. Its other decompositions write in place, or draw other random numbers.
_FURTHER = """_addmm_activation _batch_norm_no_update _batch_norm_with_update_functional
_native_batch_norm_legit _native_batch_norm_legit_functional _upsample_nearest_exact1d
_upsample_nearest_exact2d _upsample_nearest_exact3d addmv batch_norm_backward dist elu
grid_sampler_2d lcm ldexp leaky_relu lift linalg_vector_norm narrow_copy native_batch_norm
new_empty_strided rrelu_with_noise_backward special_ndtr tril_indices triu_indices unbind_copy
upsample_bicubic2d upsample_bilinear2d upsample_nearest1d upsample_nearest2d upsample_nearest3d
upsample_trilinear3d"""
_FOR_EACH = """abs add addcdiv addcmul clamp_max clamp_min div exp lerp log maximum minimum mul neg
pow reciprocal rsqrt sign sqrt sub"""
# These would draw other numbers than eager mode does, or fall back in pieces.
_LEFT_WHOLE = (_aten.bernoulli.default, _aten.special_log_ndtr.default)


def _dropout(x: Any, p: float, train: bool | None) -> Any:
    """Its mask takes the numbers from PyTorch's generator that eager mode on the CPU takes."""
    if train is False or p == 0:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    if p == 1:
        return x * 0, torch.zeros_like(x, dtype=torch.bool)
    order = memory_order(x)
    blank = x.new_empty([x.shape[axis] for axis in order], dtype=torch.bool)
    mask = _aten.bernoulli.p(blank, 1 - p).permute(inverse_order(order))
    return x * mask * (1 / (1 - p)), mask


def _for_each(name: str, *args: Any, **keywords: Any) -> list[Any]:
    """One of the ops with which an optimiser updates a list of tensors, as an op for each."""
    count = next(len(x) for x in args if isinstance(x, list | tuple))
    rows = zip(*(x if isinstance(x, list | tuple) else [x] * count for x in args), strict=True)
    if name in ("addcdiv", "addcmul") and len(args) == 4:
        return [getattr(torch, name)(*row[:3], value=row[3]) for row in rows]
    function = {"maximum": torch.clamp_min, "minimum": torch.clamp_max}.get(name)
    return [(function or getattr(torch, name))(*row, **keywords) for row in rows]


@functools.cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    table = _core_aten_decompositions_post_autograd()
    table |= get_decompositions([getattr(_aten, name) for name in _FURTHER.split()])
    table = {op: x for op, x in table.items() if rule_for(op) is None and op not in _LEFT_WHOLE}
    for name in _FOR_EACH.split():
        overloads = getattr(_aten, f"_foreach_{name}")
        for form in {"default", "List", "Scalar", "ScalarAndTensor", "ScalarList"} & {
            *overloads.overloads()
        }:
            table[getattr(overloads, form)] = functools.partial(_for_each, name)
    for name in ("add", "div", "mul"):
        table[getattr(_aten, f"_foreach_{name}").Tensor] = functools.partial(_for_each, name)
    return table | {_aten.native_dropout.default: _dropout}
