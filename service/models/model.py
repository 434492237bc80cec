"""A version of a model that is ready to run, and the matching of a call's inputs to its own."""

import hashlib
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from compiler.caching import cached_property
from compiler.dtypes import parse_dtype
from compiler.errors import ProgramError, quoted
from compiler.frontend.model import TensorSpec
from compiler.request import Operand, Precision, Program, Request, Shape, parse_precision
from kernelmill.arrays import Array
from service.executor.weights import Weight
from service.models.signature import operand_for, seed_operands


def as_weight(
    identity: str, dtype: np.dtype[Any], shape: Shape, read: Callable[[], Array]
) -> Weight:
    """`identity` must differ wherever the bytes do."""
    digest = hashlib.sha256(f"{identity} {dtype} {shape}".encode()).hexdigest()
    return Weight(digest, dtype, shape, read)


# A shape for each input.
Example = tuple[Shape, ...]


_TURNED_OFF = "its upload turned batching off"


def batch_fields(obstacle: str | None) -> dict[str, Any]:
    """What a model's description says of batches, given a signature's `batch_obstacle`."""
    if obstacle:
        return {"batched": False, "unbatched_reason": obstacle}
    return {} if obstacle is None else {"batched": True}


class Signature(NamedTuple):
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    # That of each call that asks for none.
    precision: Precision = "highest"
    # The sizes that are compiled before the model is called ready.
    warm: tuple[Example, ...] = ()
    # True lets a batch change last bits, and False forbids batches.
    batching: bool | None = None
    # Why its rows cannot be run together: "" if they can, and None if that is not known.
    batch_obstacle: str | None = None

    def describe(self, name: str, version: int) -> dict[str, Any]:
        return {
            "name": name,
            "version": version,
            "inputs": [spec._asdict() for spec in self.inputs],
            "outputs": [spec._asdict() for spec in self.outputs],
            **({} if self.precision == "highest" else {"precision": self.precision}),
            **({"warm": list(map(self._by_name, self.warm))} if self.warm else {}),
            **({} if self.batching is None else {"batching": self.batching}),
            **batch_fields(_TURNED_OFF if self.batching is False else self.batch_obstacle),
        }

    def _by_name(self, example: Example) -> dict[str, list[int]]:
        return {spec.name: list(shape) for spec, shape in zip(self.inputs, example, strict=True)}


@dataclass(frozen=True, eq=False)
class Model:
    """It holds its weights, so a call finishes on it even if the version is deleted meanwhile."""

    name: str
    version: int
    program: Program
    signature: Signature
    weight_operands: tuple[Operand, ...]
    weights: tuple[Weight, ...]
    # The blobs from which a read of a weight has failed.
    damaged_blobs: set[str] = field(default_factory=set)
    # Its manifest's, if it is stored. A backup may put other content under the same number.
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
        """For a call's operands, in any order. What they leave out comes from the signature."""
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


def checked_shape(
    spec: TensorSpec, given: Operand, default: Shape | None, sizes: dict[str, tuple[int, str]]
) -> Shape:
    """An input's shape. `sizes` collects each named size, and any input that set it."""
    declared = spec.shape or ()
    if given.dtype not in (None, spec.dtype) and parse_dtype(given.dtype).name != spec.dtype:
        raise ProgramError(
            f"input {quoted(spec.name)} must be {spec.dtype}, not {parse_dtype(given.dtype)}"
        )
    shape = given.shape
    if shape is None:
        fixed = tuple(size for size in declared if isinstance(size, int))
        shape = fixed if fixed == declared else default
    if shape is None:
        raise ProgramError(f"input {quoted(spec.name)} needs a shape, of the form {list(declared)}")
    if len(shape) != len(declared):
        raise _wrong_shape(spec, shape)
    for name, size in zip(declared, shape, strict=False):
        if isinstance(name, int):
            if name != size:
                raise _wrong_shape(spec, shape)
        elif name is not None:
            first, where = sizes.setdefault(name, (size, spec.name))
            if first != size:
                origin = f" in input {quoted(where)}" if where else ""
                raise ProgramError(
                    f"the size {quoted(name)} is {first}{origin}, but {size} in {quoted(spec.name)}"
                )
    return shape


def _wrong_shape(spec: TensorSpec, shape: Shape) -> ProgramError:
    declared = list(spec.shape or ())
    return ProgramError(
        f"input {quoted(spec.name)} must have the shape {declared}, not {list(shape)}"
    )
