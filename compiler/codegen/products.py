"""What both targets' matrix products share: their sizes, and where their operands are."""

from typing import NamedTuple

from compiler.codegen.accumulators import LONGEST_RUN
from compiler.codegen.kernel import Coordinates, KernelBody, Out, Reader, ceil_div
from compiler.codegen.memory import Parts
from compiler.dtypes import DType, sized
from compiler.ir.loops import Access, Fusion, Nest, Product
from compiler.ir.machine import convert
from compiler.ir.rewrite import walk
from compiler.ir.tensor import Transposes
from compiler.ir.value import Value


class Tiling(NamedTuple):
    """A product's sizes, and how many tiles of the result there are along each axis."""

    rows: int
    columns: int
    depth: int
    batches: int
    row_tiles: int
    column_tiles: int

    @classmethod
    def of(cls, fusion: Fusion, tile_rows: int, tile_columns: int) -> "Tiling":
        (rows, depth, _), columns = product_of(fusion), fusion.extents[-1]
        tiles = ceil_div(rows, tile_rows), ceil_div(columns, tile_columns)
        return cls(rows, columns, depth, fusion.size // (rows * columns), *tiles)

    @property
    def tiles(self) -> int:
        return self.batches * self.row_tiles * self.column_tiles


def product_of(fusion: Fusion) -> Product:
    assert isinstance(fusion.geometry, Product)
    return fusion.geometry


def element_type(nest: Nest) -> DType:
    return nest.find("dot")[0].dtype


class Matrices:
    """The two operands and the result of the tile with this number."""

    def __init__(
        self, body: KernelBody[Out], tile: Value, transposes: Transposes, least_bits: int
    ) -> None:
        self.body, self.transposes = body, transposes
        self._results = body.nest.find("dot")
        operands = self._results[0].args
        self.parts = len(operands) // 2
        self._a, self._b = operands[: self.parts], operands[self.parts :]
        self.b_accesses = list(dict.fromkeys(x.attr.of for x in walk(self._b) if x.op == "load"))
        part = operands[0].dtype
        # Narrow integers wrap alike in any wider type, and multiply faster there.
        self.dtype = sized(part.kind, max(part.bits, least_bits))
        self.converts_a = self._a[0].op != "load" or self.dtype is not part
        self.compensates = part.kind == "float"
        # A complex product adds twice to each part.
        self.longest_run = LONGEST_RUN // self.parts
        rest, self.column_tile = body.out.divide(tile, "column_tiles")
        batch, self.row_tile = body.out.divide(rest, "row_tiles")
        self._first_row = batch * body["rows"]
        self._batch = self.row_coordinates(None)

    def row_coordinates(self, row: Value | None) -> Coordinates:
        flat = self._first_row if row is None else self._first_row + row
        return self.body.coordinates(flat, range(self.body.nest.rank - 1))

    def _matrix(self, access: Access, size: Value) -> Value:
        return self.body.offset(access, self._batch, size.dtype) * size

    def index_in_a(self, access: Access, row: Value, k: Value) -> Value:
        rows, depth = self.body["rows"], self.body["depth"]
        start = self._matrix(access, rows * depth)
        return start + row + k * rows if self.transposes.a else start + row * depth + k

    def index_in_b(self, access: Access, k: Value, column: Value) -> Value:
        depth, columns = self.body["depth"], self.body["columns"]
        start = self._matrix(access, depth * columns)
        return start + column * depth + k if self.transposes.b else start + column + k * columns

    def a(self, read: Reader) -> Parts:
        return [convert(x, self.dtype) for x in self.body.instantiate(self._a, read)]

    def b(self, read: Reader) -> Parts:
        return [convert(x, self.dtype) for x in self.body.instantiate(self._b, read)]

    def anchors(self, sums: Parts) -> dict[Value, Value]:
        return {result: convert(sums[result.attr.part], result.dtype) for result in self._results}
