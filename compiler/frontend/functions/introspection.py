"""NumPy's functions that describe shapes and dtypes."""

from dataclasses import dataclass

from compiler.dtypes import DType
from compiler.errors import ProgramError
from compiler.frontend.arrays.arguments import (
    AnyOperand,
    Array,
    Axis,
    Type,
    dtype_of,
)
from compiler.frontend.arrays.promotion import result_type
from compiler.frontend.arrays.untyped import (
    Operand,
    is_operand,
    kind_of,
    size_as_number,
    typed,
)
from compiler.frontend.functions.table import function
from compiler.ops.attributes import resolve_axis


@dataclass(frozen=True)
class Record:
    """Named values, such as `finfo` gives."""

    fields: dict[str, object]


@function("np.shape")
def shape(a: Array) -> tuple[Operand, ...]:
    return tuple(map(size_as_number, a.shape))


@function("np.ndim")
def ndim(a: Array) -> int:
    return len(a.shape)


@function("np.size")
def size(a: Array, axis: Axis | None = None) -> Operand:
    return size_as_number(a.size if axis is None else a.shape[resolve_axis(axis, len(a.shape))])


@function("np.dtype", elementwise=True)
def make_dtype(dtype: Type) -> DType:
    return dtype


@function("np.result_type np.promote_types", elementwise=True)
def common_dtype(first: object, *others: object) -> DType:
    return result_type(
        [x if is_operand(x) else typed(0, dtype_of(x, "each argument")) for x in (first, *others)]
    )


@function("np.iscomplexobj", elementwise=True)
def is_complex(x: AnyOperand) -> bool:
    return kind_of(x) == "complex"


@function("np.finfo", elementwise=True)
def finfo(dtype: Type) -> Record:
    if (part := dtype.part).kind != "float":
        raise ProgramError(f"finfo takes a float dtype, not {dtype}")
    numbers = {"eps": part.epsilon, "max": part.largest, "min": -part.largest}
    numbers |= dict.fromkeys(["tiny", "smallest_normal"], part.smallest_normal)
    return Record({"bits": part.bits} | {name: typed(x, part) for name, x in numbers.items()})


@function("np.iinfo", elementwise=True)
def iinfo(dtype: Type) -> Record:
    if not dtype.is_integer:
        raise ProgramError(f"iinfo takes an integer dtype, not {dtype}")
    return Record({"bits": dtype.bits, "min": dtype.min, "max": dtype.max})
