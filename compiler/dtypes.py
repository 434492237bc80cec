"""The fifteen element types, their sets and their spellings."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from compiler.errors import ProgramError, quoted

Kind = Literal["bool", "signed", "unsigned", "float", "complex"]


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    """An element type. There is one object per type, so compare with `is`."""

    name: str
    kind: Kind
    bits: int
    mlir: str
    fraction_bits: int = 0

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[object, ...]:
        return parse_dtype, (self.name,)

    @property
    def itemsize(self) -> int:
        return self.bits // 8

    @property
    def is_integer(self) -> bool:
        return self.kind in ("signed", "unsigned")

    @property
    def carrier(self) -> DType:
        """The type that values of this one are computed in: float32 for the halves."""
        return FLOAT32 if self in HALF else self

    @property
    def part(self) -> DType:
        """The type of a complex number's two parts; any other type is its own."""
        return sized("float", self.bits // 2) if self.kind == "complex" else self

    @property
    def signed(self) -> DType:
        """The signed integer of the same width."""
        return sized("signed", self.bits)

    @property
    def unsigned(self) -> DType:
        """The unsigned integer of the same width."""
        return sized("unsigned", self.bits)

    @property
    def min(self) -> int:
        """An integer type's lowest value."""
        return -(1 << self.bits - 1) if self.kind == "signed" else 0

    @property
    def max(self) -> int:
        """An integer type's highest value."""
        return 1 if self.kind == "bool" else self.min + (1 << self.bits) - 1

    @property
    def lowest(self) -> int | float:
        """The value that no other is below, which for a float is minus infinity."""
        return -math.inf if self.kind == "float" else self.min

    @property
    def highest(self) -> int | float:
        """The value that no other is above, which for a float is infinity."""
        return math.inf if self.kind == "float" else self.max

    @property
    def exponent_bias(self) -> int:
        return (1 << self.bits - self.fraction_bits - 2) - 1

    @property
    def epsilon(self) -> float:
        """The distance from 1 to the next float."""
        return 2.0**-self.fraction_bits

    @property
    def largest(self) -> float:
        """The largest finite float."""
        return (2 - self.epsilon) * 2.0**self.exponent_bias

    @property
    def smallest_normal(self) -> float:
        return 2.0 ** (1 - self.exponent_bias)


BOOLEAN = DType("bool", "bool", 8, "i1")
INT8 = DType("int8", "signed", 8, "i8")
INT16 = DType("int16", "signed", 16, "i16")
INT32 = DType("int32", "signed", 32, "i32")
INT64 = DType("int64", "signed", 64, "i64")
UINT8 = DType("uint8", "unsigned", 8, "ui8")
UINT16 = DType("uint16", "unsigned", 16, "ui16")
UINT32 = DType("uint32", "unsigned", 32, "ui32")
UINT64 = DType("uint64", "unsigned", 64, "ui64")
FLOAT16 = DType("float16", "float", 16, "f16", 10)
BFLOAT16 = DType("bfloat16", "float", 16, "bf16", 7)
FLOAT32 = DType("float32", "float", 32, "f32", 23)
FLOAT64 = DType("float64", "float", 64, "f64", 52)
COMPLEX64 = DType("complex64", "complex", 64, "complex<f32>")
COMPLEX128 = DType("complex128", "complex", 128, "complex<f64>")

DTYPES = (
    *(BOOLEAN, INT8, INT16, INT32, INT64, UINT8, UINT16, UINT32, UINT64),
    *(FLOAT16, BFLOAT16, FLOAT32, FLOAT64, COMPLEX64, COMPLEX128),
)

DTypes = frozenset[DType]

ALL = frozenset(DTYPES)
BOOL = frozenset({BOOLEAN})
SIGNED = frozenset({INT8, INT16, INT32, INT64})
UNSIGNED = frozenset({UINT8, UINT16, UINT32, UINT64})
INTEGER = SIGNED | UNSIGNED
HALF = frozenset({FLOAT16, BFLOAT16})
FLOAT = HALF | {FLOAT32, FLOAT64}
COMPLEX = frozenset({COMPLEX64, COMPLEX128})
REAL = INTEGER | FLOAT
NUMBER = REAL | COMPLEX

_BY_SIZE = {(dtype.kind, dtype.bits): dtype for dtype in DTYPES if dtype is not BFLOAT16}

_SPELLINGS = {
    **{dtype.name: dtype for dtype in DTYPES},
    **{dtype.mlir: dtype for dtype in DTYPES},
    **{f"si{dtype.bits}": dtype for dtype in SIGNED},
    **{f"fp{dtype.bits}": dtype for dtype in FLOAT - {BFLOAT16}},
    "bool_": BOOLEAN,
    "boolean": BOOLEAN,
    "pred": BOOLEAN,
    "half": FLOAT16,
    "single": FLOAT32,
    "double": FLOAT64,
    "c64": COMPLEX64,
    "c128": COMPLEX128,
    "u16": UINT16,
    "u32": UINT32,
    "u64": UINT64,
    "u8": UINT8,
    # These libraries fix a width where the bare word has none.
    "dt_float": FLOAT32,
    "torch.float": FLOAT32,
    "torch.int": INT32,
    "torch.long": INT64,
    "torch.short": INT16,
    "torch.cfloat": COMPLEX64,
    "torch.cdouble": COMPLEX128,
}
_PREFIXES = ("dt_", "tf.", "torch.", "np.", "numpy.", "jnp.", "ml_dtypes.")
_AMBIGUOUS = {
    "float": "float32 or float64",
    "int": "int32 or int64",
    "uint": "uint32 or uint64",
    "long": "int32 or int64",
    "complex": "complex64 or complex128",
}


def sized(kind: Kind, bits: int) -> DType:
    return _BY_SIZE[kind, bits]


def in_order(dtypes: Iterable[DType]) -> list[DType]:
    return sorted(dtypes, key=DTYPES.index)


def names(dtypes: Iterable[DType]) -> str:
    return ", ".join(dtype.name for dtype in in_order(dtypes))


def parse_dtype(spelling: str) -> DType:
    """The type that NumPy, MLIR, TensorFlow or PyTorch means by a name."""
    word = spelling.strip().lower()
    bare = next((word.removeprefix(p) for p in _PREFIXES if word.startswith(p)), word)
    if dtype := _SPELLINGS.get(word) or _SPELLINGS.get(bare):
        return dtype
    if bare in _AMBIGUOUS:
        raise ProgramError(
            f"dtype {quoted(spelling)} is ambiguous, as libraries disagree on its width: "
            f"write {_AMBIGUOUS[bare]}"
        )
    raise ProgramError(f"unknown dtype {quoted(spelling)}; the dtypes are {names(DTYPES)}")
