"""From a call's inputs to its plan's operands: weights, and what set-ups have made of them."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from compiler.plan import Form, Plan, Setup
from kernelmill.arrays import Array
from service.devices.base import DeviceBuffer, Executable
from service.devices.buffers import aligned
from service.executor.weights import Binding, DerivedWeight, Weight, WeightCache
from service.numbers import NUMPY_DTYPES
from service.system.deadline import Deadline

Loader = Callable[[Plan], Executable]


def operands_for(
    plan: Plan, values: list[Any], cache: WeightCache, load: Loader, deadline: Deadline
) -> list[Any]:
    """The plan's operands for its inputs. Only the weights that the device lacks are read."""
    digests = digests_of(values)
    if not (plan.setups or plan.replaced or any(digests)):
        return values
    bindings = cache.bindings()
    if (operands := bound_operands(plan, values, digests, cache)) is not None:
        return operands
    operands = _with_setups(plan, values, load, deadline)
    positions = [at for at, x in enumerate(operands) if type(x) in (Weight, DerivedWeight)]
    cached = cache.get_or_load([operands[at] for at in positions], deadline)
    for position, one in zip(positions, cached, strict=True):
        operands[position] = one.buffer
    if all(digests[at] for setup in plan.setups for at in setup.sources):
        per_call = [at for at, digest in enumerate(digests) if not (digest or at in plan.replaced)]
        shared = list(operands)
        for position in per_call:
            shared[position] = None
        # If the cache has dropped a weight meanwhile, it has replaced this mapping, as it must.
        bindings[plan.form] = Binding(digests, shared, per_call, cached)
    return operands


def bound_operands(
    plan: Plan, values: list[Any], digests: list[str | None], cache: WeightCache
) -> list[Any] | None:
    """As `operands_for`, if an earlier call has left these weights ready for the plan's form."""
    if not (binding := _binding_for(plan, digests, cache.bindings())):
        return None if plan.setups or plan.replaced or any(digests) else values
    return with_values(binding, values, cache)


def with_values(binding: Binding, values: Sequence[Any], cache: WeightCache) -> list[Any]:
    """The binding's operands for one call, which counts as a use of its weights."""
    cache.touch_again(binding)
    operands = list(binding.operands)
    for position in binding.per_call:
        operands[position] = values[position]
    return operands


def has_weights_ready(plan: Plan, values: Sequence[Any], cache: WeightCache) -> bool:
    """Whether `operands_for` would have no weight to read or prepare."""
    digests = digests_of(values)
    if not (plan.setups or any(digests)):
        return True
    return _binding_for(plan, digests, cache.bindings()) is not None


def binding_for(plan: Plan, values: Sequence[Any], cache: WeightCache) -> Binding | None:
    return _binding_for(plan, digests_of(values), cache.bindings())


def _binding_for(
    plan: Plan, digests: list[str | None], bindings: Mapping[Form, Binding]
) -> Binding | None:
    """Two versions of a model can share a form, so its binding must be for these very weights."""
    binding = bindings.get(plan.form)
    return binding if binding and binding.digests == digests else None


def digests_of(values: Sequence[Any]) -> list[str | None]:
    return [x.digest if type(x) is Weight else None for x in values]


@functools.cache
def _placeholder(dtype: np.dtype[Any]) -> Array:
    """One array stands for all the weights that set-ups replace, so a call touches less memory."""
    return np.empty(0, dtype)


def _with_setups(plan: Plan, values: list[Any], load: Loader, deadline: Deadline) -> list[Any]:
    """The inputs, and then each set-up's result. One of weights alone is left to the cache."""

    def make(setup: Setup) -> DeviceBuffer:
        sources = [values[position] for position in setup.sources]
        arrays = [x.value() if type(x) is Weight else x for x in sources]
        result: DeviceBuffer = load(plan.of_setup(setup)).run(arrays, (0,), deadline)[0]
        return aligned(result) if isinstance(result, np.ndarray) else result

    operands = list(values)
    for position in plan.replaced:
        operands[position] = _placeholder(values[position].dtype)
    for setup in plan.setups:
        digests = [values[at].digest for at in setup.sources if type(values[at]) is Weight]
        if len(digests) < len(setup.sources):
            operands.append(make(setup))
        else:
            dtype, shape = NUMPY_DTYPES[setup.result.dtype], setup.result.shape or ()
            key = (setup.key, *digests)
            is_lasting = all(values[at].is_lasting for at in setup.sources)
            operands.append(
                DerivedWeight(key, dtype, shape, functools.partial(make, setup), is_lasting)
            )
    return operands
