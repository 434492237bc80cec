"""What a front end makes of a model's files: a program, its signature and its weights."""

from collections.abc import Callable, Container, Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from compiler.errors import ProgramError, quoted
from compiler.request import Limits, Program

if TYPE_CHECKING:
    import numpy.typing as npt

Array: TypeAlias = "npt.NDArray[Any]"

# A fixed size; a name, which stands for the same size wherever it occurs; or None for any size.
Size = int | str | None


class TensorSpec(NamedTuple):
    """A model's input or output. An output's dtype and shape may be left to be inferred."""

    name: str
    dtype: str | None = None
    shape: tuple[Size, ...] | None = None


def holds_arrays(file_name: str) -> bool:
    return file_name.lower().endswith((".safetensors", ".npz", ".npy"))


class WeightFiles(NamedTuple):
    """The files that came with a program, as read-only memory: a front end is given no paths."""

    # The members of the safetensors and NumPy files, by name.
    arrays: Mapping[str, Array]
    # The bytes of every other file, such as ONNX's external data, by the name it was sent under.
    others: Mapping[str, memoryview]
    # Why each member whose dtype no kernel takes was left out. That matters only if it is used.
    left_out: Mapping[str, str] = MappingProxyType({})

    def check_not_left_out(self, used: Container[str]) -> None:
        for name, cause in self.left_out.items():
            if name in used:
                raise ProgramError(cause)

    def check_only_arrays(self, whose: str) -> None:
        if self.others:
            raise ProgramError(
                f"{quoted(next(iter(self.others)))} is not a .safetensors, .npz or .npy file, as "
                f"{whose} weights must be"
            )


class ModelDefinition(NamedTuple):
    """A request for the program has the inputs, any seed, then the weights, as named operands."""

    # The program holds no weight's data, and has `is_model` set.
    program: Program
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    # Each is read once, in order, so a lazy mapping need hold only one at a time. A dense view of
    # the program's bytes or of the weight files is mapped from there; anything else is copied.
    weights: Mapping[str, Array]


# An importer takes a program file's bytes, the weight files, and the inputs if the caller declared
# them. It runs at upload and whenever a stored model is opened, and raises ProgramError.
Importer = Callable[
    [memoryview, WeightFiles, tuple[TensorSpec, ...] | None, Limits], ModelDefinition
]
