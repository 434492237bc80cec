"""Products with packed codes on the GPU, which reads them where a model's file has them."""

from typing import NamedTuple

from compiler.backends.nvptx.matmul import thin, tiled
from compiler.backends.nvptx.threads import PtxBody
from compiler.codegen.codes import Unpacker
from compiler.codegen.kernel import LaunchConfig
from compiler.codegen.memory import Parts, read
from compiler.codegen.products import ProductLoops
from compiler.dtypes import FLOAT32, HALF, UINT32
from compiler.ir.hlo.codes import Codes, as_given, custom_dot
from compiler.ir.hlo.movement import narrowed, stored_unless_dense
from compiler.ir.loops import Fusion
from compiler.ir.machine import convert, minimum, select
from compiler.ir.value import Value

# Up to this many rows, reading the codes again for each few is quicker than tiles are.
_MOST_THIN_ROWS = 16
# The most weights that are unpacked into scratch space, for the tensor cores.
_MOST_UNPACKED = 1 << 27


def product(a: Value, codes: Value, *parameters: Value, bits: int, zero: int) -> Value | None:
    """The GPU's definition of QuantisedMatMul.

    It is None for many rows of halves, which take the usual definition and so the tensor cores.
    """
    (rows, depth), (columns, blocks, _) = a.shape, codes.shape
    if columns == 1:
        return None
    is_half = narrowed(a, HALF) is not None
    if is_half and rows > _MOST_THIN_ROWS and depth * columns <= _MOST_UNPACKED:
        return None
    buffers = [stored_unless_dense(x) for x in (codes, *map(as_given, parameters))]
    return custom_dot(stored_unless_dense(a), buffers, Codes(bits, depth // blocks, zero), columns)


def schedule(fusion: Fusion) -> LaunchConfig:
    if ProductLoops.of(fusion.nest).sizes(fusion)[1] <= _MOST_THIN_ROWS:
        return thin.schedule(fusion)
    config = tiled.schedule(fusion)
    plain = config.schedule
    assert isinstance(plain, tiled.Tiled)
    loops = plain.loops._replace(b_along_depth=True)
    return config._replace(schedule=Unpacking(plain._replace(loops=loops)))


class Unpacking(NamedTuple):
    plain: tiled.Tiled

    def emit(self, body: PtxBody) -> None:
        _Tile(body, self.plain).emit()


class _Tile(tiled.Tile):
    """A tile of a product in which each weight is unpacked on its way to shared memory."""

    def element(self, operand: str, k: Value, position: Value) -> Parts:
        if operand == "a":
            return super().element(operand, k, position)
        out, depth, unpacker = self.out, self.body["depth"], Unpacker(self.body)
        codes, within = unpacker.format, minimum(k, depth - 1)
        column = minimum(self.origin["b"] + position, self.body["columns"] - 1)
        (word,) = read(
            out, unpacker.words, column * (depth / codes.per_word) + within / codes.per_word
        )
        code = word >> convert(within % codes.per_word, UINT32) * codes.bits & (1 << codes.bits) - 1
        place = column * (depth / codes.block) + within / codes.block
        scale, *zeros = (x.widened(read(out, x.pointer, place)[0]) for x in unpacker.parameters)
        weight = (convert(code, FLOAT32) - (zeros[0] if zeros else codes.zero)) * scale
        return [select(k < self.stop, weight, 0)]
