"""What the GPU's schedules share: index types, division constants, and a thread's elements."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from compiler.backends.nvptx.emitter import PtxEmitter
from compiler.codegen.body import Coordinates, KernelBody
from compiler.codegen.function import Lanes
from compiler.codegen.kernel import widest_element
from compiler.codegen.memory import Parts, read, write
from compiler.dtypes import UINT32, UINT64, DType
from compiler.ir.loops import Access, Fusion, Nest
from compiler.ir.machine import convert, minimum
from compiler.ir.sizes import ceil_div, surely_multiple
from compiler.ir.value import Value
from compiler.plan import ALIGNMENT
from compiler.steps import Scalar

PtxBody = KernelBody[PtxEmitter]

BLOCK = 256
WARP = 32
# An H100 has this many. Launches are cut to fill them whatever the card, so that shapes alone
# decide the order of a sum.
MULTIPROCESSORS = 132

# Elements may take this many of a thread's 255 registers. The rest are for addresses and the steps
# of the math.
_WORDS_IN_REGISTERS = 128
# A reduction holds a term, a running part and a total.
_VALUES_PER_REDUCTION = 3


def vector_length(nest: Nest) -> int:
    """How many elements a thread moves at once: 16 bytes of the widest buffer, if they fit."""
    return min(ALIGNMENT // widest_element(nest, stored_only=True), most_elements(nest))


def whole_vector(fusion: Fusion) -> int:
    """`vector_length`, or 1 unless the innermost loop is whole vectors."""
    length = vector_length(fusion.nest)
    return length if surely_multiple(fusion.extents[-1], length) else 1


def most_elements(nest: Nest) -> int:
    """How many elements' operands, accumulators and results fit in a thread's registers."""
    loads = [x for x in nest.find("load") if any(x.attr.of.varies)]
    sums = nest.find("reduce") * _VALUES_PER_REDUCTION
    words = sum(ceil_div(x.dtype.itemsize, 4) for x in [*loads, *nest.results, *sums])
    return 1 << max(1, _WORDS_IN_REGISTERS // words).bit_length() - 1


def index_type(*reaches: int) -> DType:
    """The type of a kernel's indices, which is uint32 if they stay well below 2^31.

    Division by a constant needs the top bit free, and a block may overshoot the last index.
    """
    return UINT32 if all(reach < 2**31 - 2**20 for reach in reaches) else UINT64


def size_scalars(dtype: DType, values: Mapping[str, int]) -> dict[str, Scalar]:
    return {name: Scalar(dtype, value) for name, value in values.items()}


def divisor_scalars(dtype: DType, values: Mapping[str, int]) -> dict[str, Scalar]:
    """Sizes with the constants to divide by them (Granlund and Montgomery's round-up method)."""
    scalars: dict[str, Scalar] = {}
    for name, divisor in values.items():
        shift = (divisor - 1).bit_length()
        magic = ((1 << shift) - divisor) * (1 << dtype.bits) // divisor + 1
        scalars |= size_scalars(
            dtype, {name: divisor, f"{name}_magic": magic, f"{name}_shift": shift}
        )
    return scalars


def extent_scalars(fusion: Fusion, dtype: DType) -> dict[str, Scalar]:
    """The loops' extents as divisors. The outermost is left out, as no index needs it."""
    return divisor_scalars(
        dtype, {f"extent{i}": size for i, size in enumerate(fusion.extents) if i}
    )


class Vectors(NamedTuple):
    """A thread's elements: `length` adjacent ones along the innermost loop, from each point."""

    body: PtxBody
    points: Sequence[Coordinates]
    length: int
    dtype: DType
    # Whether a vector is aligned only in the buffers that have an element for every point.
    is_skewed: bool = False

    @property
    def mask(self) -> None:
        """There is no mask, since a thread is never given a point outside the nest."""

    def coordinate(self, loop: int, dtype: DType) -> Value:
        out, steps = self.body.out, range(self.length if loop == self.body.nest.rank - 1 else 1)
        starts = [convert(at[loop], dtype) for at in self.points]
        if len(steps) == 1 and len(set(starts)) == 1:
            return starts[0]
        each = [start + step if step else start for start in starts for step in steps]
        return out.join(each, Lanes(1, self.length // len(steps)))

    def read(self, access: Access, displacement: Value | None = None) -> Parts:
        out, pointer, strided = self.body.out, self.body.pointers[access.slot], access.strided
        step, last = access.step(-1) if self.length > 1 else 0, self.body.nest.rank - 1
        is_aligned = access.is_flat if self.is_skewed else strided is None or strided.aligned
        is_vector = step == 1 and is_aligned
        # How many of a vector's elements each load gives, and how many it reads.
        covered, run = self.length if is_vector or step == 0 else 1, self.length if is_vector else 1
        count = len(self.points) * self.length
        shifts = [None] * count if displacement is None else self._each(displacement, count)
        offsets = []
        for element in range(0, count, covered):
            at, lane = self.points[element // self.length], element % self.length
            at = {**at, last: at[last] + lane} if lane else at
            offset = self.body.offset(access, at, self.dtype, shifts[element])
            if strided is not None and strided.limit is not None:
                offset = minimum(offset, convert(self.body[strided.limit], self.dtype) - run)
            offsets.append(offset)
        if run == 1 and len(set(offsets)) == 1:
            return read(out, pointer, offsets[0])
        loaded = [read(out, pointer, offset, Lanes(1, run)) for offset in offsets]
        return [out.join(parts, Lanes(1, covered)) for parts in zip(*loaded, strict=True)]

    def _each(self, value: Value, count: int) -> list[Value]:
        is_uniform = self.body.out.lanes_of(value).copies == 1
        return [value] * count if is_uniform else self.body.out.pieces(value, Lanes(1, count))

    def write(self, access: Access, values: Parts) -> None:
        offsets = [self.body.offset(access, at, self.dtype) for at in self.points]
        write_vectors(self.body, access, offsets, self.length, values)


def split_vectors(out: PtxEmitter, values: Parts, count: int, length: int) -> list[Parts]:
    """Values of `count * length` lanes, as `count` lists of values of `length` lanes."""
    pieces = [out.pieces(value, Lanes(1, count * length)) for value in values]
    return [
        [out.join(lanes[i * length : (i + 1) * length]) for lanes in pieces] for i in range(count)
    ]


def write_vectors(
    body: PtxBody, access: Access, offsets: Sequence[Value], length: int, values: Parts
) -> None:
    vectors = split_vectors(body.out, values, len(offsets), length)
    for offset, vector in zip(offsets, vectors, strict=True):
        write(body.out, body.pointers[access.slot], offset, vector, Lanes(1, length))
