"""A version of a model that is ready to run, and the matching of a call's inputs to its own."""

import hashlib
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

import numpy as np

from compiler.caching import cached_property
from compiler.errors import ProgramError, quoted
from compiler.request import Operand, Program, Request, Shape, parse_precision
from kernelmill.arrays import Array
from service.executor.weights import Weight
from service.models.signature import Signature, checked_shape, operand_for, seed_operands


def as_weight(
    identity: str, dtype: np.dtype[Any], shape: Shape, read: Callable[[], Array]
) -> Weight:
    """A weight that `read` gives. Its `identity` must differ wherever its bytes do."""
    digest = hashlib.sha256(f"{identity} {dtype} {shape}".encode()).hexdigest()
    return Weight(digest, dtype, shape, read)


@dataclass(frozen=True, eq=False)
class Model:
    """A version that holds its weights, so a call finishes even if the version is deleted."""

    name: str
    version: int
    program: Program
    signature: Signature
    weight_operands: tuple[Operand, ...]
    weights: tuple[Weight, ...]
    # A read of a weight has failed from each of these blobs of the store.
    damaged_blobs: set[str] = field(default_factory=set)
    # A stored model has its manifest's checksum, as a backup may put another under its number.
    checksum: str = ""

    @property
    def reference(self) -> str:
        return f"{self.name}:{self.version}"

    @property
    def output_names(self) -> list[str]:
        return [spec.name for spec in self.signature.outputs]

    def describe(self) -> dict[str, Any]:
        return self.signature.describe(self.name, self.version)

    def positions(self, names: Sequence[str | None]) -> list[int]:
        """Which of the model's inputs each of a call's is: by name, or else by position."""
        ours = [spec.name for spec in self.signature.inputs]
        if len(names) == len(ours):
            given = [own if name is None else name for name, own in zip(names, ours, strict=True)]
            if given == ours or sorted(given) == sorted(ours):
                places = {name: at for at, name in enumerate(ours)}
                return [places[name] for name in given]
        found = [name for name in names if name is not None] or len(names)
        raise ProgramError(
            f"the model {self.name!r} takes the inputs {quoted(ours, 200)}, each once, "
            f"but was given {quoted(found, 200)}"
        )

    def request(
        self, operands: Sequence[Operand], shape: Shape | None = None, precision: str | None = None
    ) -> Request:
        """The request for a call's operands, in any order. The signature fills in the rest."""
        specs = self.signature.inputs
        operands = operands or [Operand()] * len(specs)
        given = dict(zip(self.positions([one.name for one in operands]), operands, strict=True))
        sizes: dict[str, tuple[int, str]] = {}
        inputs = [
            Operand(
                name, dtype, checked_shape(specs[at], given[at], shape, sizes), None, size_names
            )
            for at, (name, dtype, size_names) in enumerate(self._declared)
        ]
        allowed = parse_precision(precision, self.signature.precision)
        return Request(self.program, (*inputs, *self._own_operands), precision=allowed)

    def own_values(self, seed: object = None) -> Sequence[Any]:
        """What follows a call's inputs: a seed if the program takes one, and then the weights."""
        if seed is not None and (isinstance(seed, bool) or not isinstance(seed, Integral)):
            raise ProgramError(f"the seed must be a whole number, not {quoted(seed)}")
        if seed is not None and not -(2**63) <= int(seed) < 2**64:
            raise ProgramError("the seed must fit in 64 bits")
        if not self.program.takes_seed:
            return self.weights
        number = secrets.randbits(64) if seed is None else int(seed) % 2**64
        return (np.array(number, np.uint64), *self.weights)

    @cached_property
    def _declared(self) -> list[tuple[str | None, str | None, tuple[str | None, ...]]]:
        """The parts of each input's operand that are the same in every call."""
        operands = [operand_for(spec, ()) for spec in self.signature.inputs]
        return [(x.name, x.dtype, x.size_names) for x in operands]

    @cached_property
    def _own_operands(self) -> tuple[Operand, ...]:
        names = {x.name for x in self.signature.inputs} | {x.name for x in self.weight_operands}
        constants = [operand._replace(constant=True) for operand in self.weight_operands]
        return (*seed_operands(self.program, names), *constants)
