"""A model's last call again, on other arrays of the same types, without checking each weight.

A model leaves the processor's caches cold, so checking hundreds of weights would take as long as
several layers do.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from compiler.plan import Form
from kernelmill.arrays import Array
from service.devices.base import Executable
from service.executor.setups import with_values
from service.executor.weights import WeightCache
from service.system.deadline import NO_DEADLINE


class Rerun(NamedTuple):
    form: Form
    executable: Executable
    cache: WeightCache
    # This list identifies the form's binding, which is not held here because it would keep dropped
    # weights alive. It is None if the program has no weights.
    digests: list[str | None] | None
    # The position and the bytes of each input whose values decided the plan.
    deciding: list[tuple[int, bytes]]

    def __call__(self, arrays: Sequence[Array]) -> list[Any] | None:
        """The outputs for these dense leading inputs, or None if this plan cannot give them."""
        for position, values in self.deciding:
            if arrays[position].tobytes() != values:
                return None
        if self.digests is None:
            return self.executable.run(arrays, (), NO_DEADLINE)
        binding = self.cache.bindings().get(self.form)
        if binding is None or binding.digests is not self.digests:
            return None
        return self.executable.run(with_values(binding, arrays, self.cache), (), NO_DEADLINE)
