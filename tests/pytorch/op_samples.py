"""PyTorch's own op samples, each run through `torch.compile` and compared with eager mode."""

import functools
import logging
import re
import warnings
from typing import NamedTuple
from unittest import mock

import torch
from torch.utils import _pytree as pytree

from service.pytorch import backend

# This import would otherwise freeze PyTorch's flags for every other test in the process.
with torch.backends.__allow_nonbracketed_mutation():
    from torch.testing._internal.common_methods_invocations import op_db

# Their results hold whatever was in memory.
_UNDEFINED = re.compile(r"(new_)?empty.*|resize_|resize_as_")


class Outcome(NamedTuple):
    """`kind` is "compiled", "no kernel", "fallback", "untraced" or "wrong".

    The first two pass strictly. A fallback's detail names its ops.
    """

    kind: str
    detail: str = ""


@functools.cache
def float32_ops():
    found = [x for x in op_db if torch.float32 in x.supported_dtypes("cpu")]
    return {f"{x.name}.{x.variant_test_name}".rstrip("."): x for x in found}


def samples_of(name, dtype=torch.float32, requires_grad=False):
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):
        return list(float32_ops()[name].sample_inputs("cpu", dtype, requires_grad=requires_grad))


def _function_of(name):
    """The op alone. A random one comes wrapped in code that sets the seed."""
    op = float32_ops()[name].op
    if "wrapper_set_seed" in getattr(getattr(op, "__code__", None), "co_names", ()):
        op.__globals__["wrapper_set_seed"] = lambda inner, *args, **kwargs: inner(*args, **kwargs)

    def function(*args, **kwargs):
        return op(*args, **kwargs)

    return function


def _copy(x, dtype=None):
    """With the same strides and offset into a storage of its own, as some ops write."""
    if not isinstance(x, torch.Tensor) or x.layout != torch.strided:
        return x
    whole = torch.empty(0, dtype=x.dtype).set_(x.untyped_storage().clone())
    whole = whole.to(dtype) if dtype and x.is_floating_point() else whole
    copy = whole.as_strided(x.shape, x.stride(), x.storage_offset())
    return copy.requires_grad_(x.requires_grad)


def _results(function, sample, dtype=None):
    """What it returns, its arguments afterwards, and their gradients if they need any."""
    given = (sample.input, *sample.args), sample.kwargs
    args, kwargs = pytree.tree_map(functools.partial(_copy, dtype=dtype), given)
    torch.manual_seed(1)
    results = pytree.tree_leaves(function(*args, **kwargs))
    tensors = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    varying = [x for x in results if isinstance(x, torch.Tensor) and x.requires_grad]
    if not varying:
        return results, tensors, []
    weights = [torch.randn(x.shape).to(x.dtype) for x in varying]
    leaves = [x for x in tensors if x.requires_grad]
    found = torch.autograd.grad(varying, leaves, weights, materialize_grads=True)
    return results, tensors, list(found)


def _check_close(got, want, exact):
    """As near to the float64 answer as PyTorch's own tests ask, or nearly as near as eager is."""
    try:
        torch.testing.assert_close(got, want, equal_nan=True)
    except AssertionError:
        if not isinstance(want, torch.Tensor) or not (
            want.is_floating_point() or want.is_complex()
        ):
            raise
        assert (got.dtype, got.shape) == (want.dtype, want.shape), "another dtype or shape"
        wide = torch.complex128 if want.is_complex() else torch.float64
        truth, epsilon = exact().detach().to(wide), torch.finfo(want.dtype).eps
        is_finite = want.isfinite() & truth.isfinite()
        torch.testing.assert_close(got[~is_finite], want[~is_finite], equal_nan=True)
        ours, theirs = ((x.to(wide) - truth)[is_finite].abs().max() for x in (got, want))
        scale = truth[is_finite].abs().max()
        assert ours <= 4 * theirs + 16 * epsilon * scale, f"off by {ours:.3g} in {scale:.3g}"


class _Fallbacks(logging.Handler):
    def __init__(self):
        super().__init__()
        self.names = []

    def emit(self, record):
        self.names.append(record.args[0])


def _traced(function, sample, compiler, dynamic):
    torch._dynamo.reset()
    return _results(
        torch.compile(function, backend=compiler, fullgraph=True, dynamic=dynamic), sample
    )


def outcome_of(name, sample, dynamic=False):
    function, fallbacks = _function_of(name), _Fallbacks()
    logger = logging.getLogger("kernelmill.pytorch")
    counting = mock.patch.object(backend, "program_of", wraps=backend.program_of)
    backend._logged.clear()
    logger.addHandler(fallbacks)
    try:
        with warnings.catch_warnings(action="ignore"), counting as parts:
            _compare(name, function, sample, dynamic)
    except Exception as error:
        if cause := _failure_without_us(name, function, sample, dynamic):
            return Outcome("untraced", cause)
        return Outcome("wrong", f"{sample.summary()}: {type(error).__name__}: {error}")
    finally:
        logger.removeHandler(fallbacks)
    if fallbacks.names:
        return Outcome("fallback", " ".join(fallbacks.names))
    return Outcome("compiled" if parts.called else "no kernel")


def _compare(name, function, sample, dynamic, compiler="kernelmill"):
    want = pytree.tree_leaves(_results(function, sample))
    got = pytree.tree_leaves(_traced(function, sample, compiler, dynamic))
    exact = functools.cache(lambda: pytree.tree_leaves(_results(function, sample, torch.float64)))
    assert len(got) == len(want), "another number of results"
    for at, (ours, theirs) in enumerate(zip(got, want, strict=True)):
        if _UNDEFINED.fullmatch(name):
            assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        else:
            _check_close(ours, theirs, lambda at=at: exact()[at])


def _failure_without_us(name, function, sample, dynamic):
    """Why PyTorch cannot trace it, or how its own run of the traced graph differs from eager."""
    try:
        with warnings.catch_warnings(action="ignore"):
            _compare(name, function, sample, dynamic, "aot_eager")
    except Exception as error:
        return f"{type(error).__name__}: {error}"[:200]
    return None
