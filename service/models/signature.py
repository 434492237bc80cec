"""A model's inputs, outputs and options, and the operands that stand for its inputs."""

import itertools
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

from compiler.dtypes import parse_dtype
from compiler.errors import ProgramError, quoted
from compiler.frontend.model import TensorSpec
from compiler.request import Operand, Precision, Program, Shape

# A model on a service may have this many inputs, and every request's list has room for them.
MOST_INPUTS = 4096

# An example has a shape for each input.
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
    # A call that asks for no precision gets this one.
    precision: Precision = "highest"
    # These sizes are compiled before the model is called ready.
    warm: tuple[Example, ...] = ()
    # True lets a batch change last bits, and False forbids batches.
    batching: bool | None = None
    # This says why its rows cannot be run together. It is "" if they can, and None if unknown.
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


def operand_for(spec: TensorSpec, shape: Shape) -> Operand:
    """A declared input at one of its shapes. A size with no name is named after its axis."""
    names = tuple(
        None if isinstance(size, int) else size or f"{spec.name}[{axis}]"
        for axis, size in enumerate(spec.shape or ())
    )
    return Operand(spec.name, spec.dtype, shape, size_names=names if any(names) else ())


def seed_operands(program: Program, names: Container[str | None]) -> tuple[Operand, ...]:
    """The seed, if the program takes one, under a name that no input or weight has."""
    name = next(x for x in ("seed" + "_" * n for n in itertools.count()) if x not in names)
    return (Operand(name, "uint64", ()),) * program.takes_seed


def leading_names(inputs: Sequence[TensorSpec]) -> set[str]:
    """The named sizes that probably count a batch's rows."""
    names = [operand_for(spec, ()).size_names for spec in inputs]
    return {x[0] for x in names if len(x) > 1 and x[0]}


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
