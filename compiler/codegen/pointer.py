"""A typed pointer to a buffer, to the stack or to shared memory."""

from typing import NamedTuple

from compiler.dtypes import BOOLEAN, UINT8, DType
from compiler.ir.value import Value


class Pointer(NamedTuple):
    name: str
    dtype: DType
    # The LLVM address space, which only a GPU has.
    space: str = ""
    # Loads of memory that the kernel never writes are shared, and leave the loops that they can.
    constant: bool = False
    # Whether a run of elements always starts at a multiple of its own size, up to 16 bytes.
    aligned: bool = False
    # The buffer's length, which only the host needs.
    elements: Value | None = None

    @property
    def part(self) -> DType:
        return UINT8 if self.dtype is BOOLEAN else self.dtype.part

    @property
    def parts(self) -> int:
        return 2 if self.dtype.kind == "complex" else 1

    def alignment(self, elements: int) -> int:
        return min(16, self.dtype.itemsize * elements) if self.aligned else 1
