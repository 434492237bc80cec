"""Copying tiles of a matrix to shared memory, and loading the tensor cores' fragments from there.

A matrix has a depth, which its product sums over, and lines: the rows of A or the columns of B.
A tile keeps the order that its elements have in global memory, and moves in chunks of 16 bytes.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from compiler.backends.nvptx.emitter import TILES, PtxEmitter
from compiler.backends.nvptx.tensor_cores.mma import LINES, STEP_BYTES
from compiler.backends.nvptx.threads import WARP, PtxBody, Vectors
from compiler.codegen.body import Coordinates
from compiler.codegen.function import Lanes
from compiler.codegen.memory import write
from compiler.codegen.pointer import Pointer
from compiler.dtypes import UINT8, UINT32, UINT64
from compiler.ir.hlo.tensor import is_zero
from compiler.ir.loops import Access, Fusion, accesses_under, loops_under
from compiler.ir.machine import convert
from compiler.ir.sizes import surely_equal, surely_multiple
from compiler.ir.value import Value, const

CHUNK = 16
# Shared memory's 32 banks hold this many chunks side by side.
_BANK_CHUNKS = 8
_WORD = 4

# The first line and the first step of the depth in a tile.
Corner = tuple[Value, Value]


class Source(NamedTuple):
    """An operand that is a load, perhaps widened, and 0 where one of its conditions fails."""

    load: Value
    conditions: tuple[Value, ...]

    @classmethod
    def of(cls, value: Value, widenings: Sequence[str] = ("cast",)) -> "Source | None":
        conditions, casts = [], 0
        while value.op != "load":
            if value.op == "select" and is_zero(value.args[2]):
                conditions.append(value.args[0])
                value = value.args[1]
            elif value.op in widenings:
                value, casts = value.args[0], casts + (value.op == "cast")
            else:
                return None
        is_plain = casts <= 1 and not value.args and not accesses_under(conditions)
        return cls(value, tuple(conditions)) if is_plain else None

    @classmethod
    def of_scalar(cls, value: Value) -> "Source":
        """The source of an operand whose cast has already become machine ops."""
        source = cls.of(value, ("convert", "bitcast", "shl"))
        assert source is not None, "the schedule was chosen for this operand"
        return source

    @property
    def access(self) -> Access:
        access: Access = self.load.attr.of
        return access


class Layout(NamedTuple):
    """Whether a matrix's neighbours in memory lie along the depth, and how many one load takes."""

    along_depth: bool
    run: int

    @classmethod
    def of(
        cls, fusion: Fusion, source: Source, lines: Sequence[int], depth: Sequence[int]
    ) -> "Layout":
        deep, wide = (_longest_run(fusion, source, loops) for loops in (depth, lines))
        if deep != wide:
            return cls(deep > wide, max(deep, wide))
        step = source.access.step
        return cls(step(depth[-1]) == 1 and step(lines[-1]) is None, deep)


def _longest_run(fusion: Fusion, source: Source, loops: Sequence[int]) -> int:
    """How many elements along `loops` are always adjacent, aligned, and padded all or none."""
    offset, strides = fusion.addressing(source.access)
    is_tested, span = loops_under(source.conditions, fusion.nest.rank), 1
    for loop in reversed(loops):
        if is_tested[loop] or not surely_equal(strides[loop], span):
            break
        span, strides[loop] = span * fusion.extents[loop], 0
    itemsize = source.load.dtype.itemsize
    for size in (CHUNK, CHUNK // 2, _WORD):
        if all(surely_multiple(x, size // itemsize) for x in (span, offset, *strides)):
            return size // itemsize
    return 1


class Axis(NamedTuple):
    """The loops that make up a matrix's lines or its depth. From `stop` on, it reads as 0."""

    loops: Sequence[int]
    stop: Value


class SharedTile:
    """`lines` by `depth` elements of a matrix. Each method takes the byte at which the tile starts.

    Long rows are cut into panels of 128 bytes. A row's chunks are exchanged according to its
    number, so that one chunk from each of eight rows covers all the banks.
    """

    def __init__(
        self,
        body: PtxBody,
        operand: Value,
        layout: Layout,
        shape: tuple[int, int],
        axes: tuple[Axis, Axis],
        batch: Coordinates,
    ) -> None:
        self.body, self.out, self.layout = body, body.out, layout
        self.source, self.axes, self.batch = Source.of_scalar(operand), axes, batch
        self.itemsize = self.source.load.dtype.itemsize
        self.rows, length = shape if layout.along_depth else shape[::-1]
        self.chunks = length * self.itemsize // CHUNK
        # The bytes from a row to the next, within a panel.
        self.pitch = min(self.chunks, _BANK_CHUNKS) * CHUNK
        self.nbytes = self.rows * self.chunks * CHUNK
        self.memory = shared_memory(self.out, 0)
        self.thread = self.out.special("tid.x", UINT32)
        self.base = self.out.address_of(self.memory)
        # `ldmatrix` transposes only pairs of bytes, which leaves two fragments' lines alternating.
        self.interleaves = self.itemsize == 1 and not layout.along_depth
        # It cannot transpose float32 at all.
        self.by_words = self.itemsize == _WORD and not layout.along_depth

    def _place(self, row: Value, chunk: Value) -> Value:
        across = self.pitch // CHUNK
        # A load by words takes two chunks from each of four rows.
        row_key = (row * 2 if self.by_words else row / (_BANK_CHUNKS // across)) % across
        if across == self.chunks:
            return row * self.pitch + (chunk ^ row_key) * CHUNK
        panel = chunk / across * (self.rows * self.pitch)
        return panel + row * self.pitch + (chunk % across ^ row_key) * CHUNK

    def fetch(
        self, start: Value, corner: Corner, threads: int, is_async: bool
    ) -> Callable[[], None]:
        """Start to copy the tile with this first line and depth. Call the result to finish."""
        out, index, run = self.out, corner[0].dtype, self.layout.run
        size, pending = run * self.itemsize, []
        chunk = self.thread % self.chunks
        for first in range(0, self.rows, threads // self.chunks):
            row = self.thread / self.chunks + first
            # Rows that are 16 apart have their chunks in the same order.
            place = self._place(self._shared_row(self.thread / self.chunks + first % 16), chunk)
            place += start
            place += first // 16 * 16 * self.pitch
            loaded: list[Value] = []
            for skip in range(0, CHUNK, size):
                along = chunk * (CHUNK // self.itemsize) + skip // self.itemsize
                own = (row, along) if self.layout.along_depth else (along, row)
                line, k = (x + convert(y, index) for x, y in zip(corner, own, strict=True))
                address, is_inside = self._locate(line, k)
                if is_async and size >= _WORD:
                    _copy_async(out, self.base + place + skip, address, is_inside, size)
                else:
                    loaded += _load(out, address, is_inside, size)
            if loaded:
                pending.append((place, loaded))

        def finish() -> None:
            for place, loaded in pending:
                words = out.join(_packed(loaded))
                memory = self.memory._replace(dtype=UINT32)
                write(out, memory, place / _WORD, [words], Lanes(1, CHUNK // _WORD))

        return finish

    def _shared_row(self, row: Value) -> Value:
        """Where a row goes in shared memory.

        Rows of bytes are reordered, since a thread needs four adjacent bytes of the depth and gets
        two from each of two loads.
        """
        if not self.interleaves:
            return row
        return row & ~15 | (row & 2) << 2 | (row & 12) >> 1 | row & 1

    def _locate(self, line: Value, k: Value) -> tuple[Value, Value]:
        """An element's address, and whether it is there. Each axis adds a part of its own."""
        body, (lines, depth), access = self.body, self.axes, self.source.access
        across, down = body.coordinates(line, lines.loops), body.coordinates(k, depth.loops)
        zeros = dict.fromkeys([*self.batch, *across, *down], const(0, line.dtype))
        offset = body.offset(access, zeros | dict(self.batch) | across, line.dtype) + (
            body.offset(access, zeros | down, line.dtype) - body.offset(access, zeros, line.dtype)
        )
        is_inside = (line < lines.stop) & (k < depth.stop)
        point = Vectors(body, [{**self.batch, **across, **down}], 1, line.dtype)
        for condition in body.instantiate(self.source.conditions, point):
            is_inside &= condition
        buffer = self.out.address_of(body.pointers[access.slot])
        return buffer + convert(offset, UINT64) * self.itemsize, is_inside

    def fragments(
        self, start: Value, first: Value, skip: int, steps: range, is_b: bool, mixes: bool = False
    ) -> list[list[Value]]:
        """Two rows of fragments: the 16 lines from `first + skip`, a multiple of 16, by `steps`.

        If it `mixes` float32's lines, each fragment has them in the order 0, 4, 1, 5 and so on.
        """
        lane = self.thread % WARP
        # Threads 8i to 8i + 7 address fragment i, in the order of the instruction's registers.
        row, low, high = lane % LINES, lane / LINES % 2, lane / (2 * LINES)
        row = lane / 4 if self.by_words else row
        row = row / 2 + row % 2 * 4 if mixes else row
        if self.by_words:
            return self._words_across(start, first + skip + row, steps)
        wide, deep = (high, low) if is_b else (low, high)
        found: list[list[Value]] = [[], []]
        for step in steps:
            if self.layout.along_depth:
                place, rows = self._place(first + wide * LINES + row, deep + 2 * step), skip
            else:
                chunk, rows = (first + skip) / (CHUNK // self.itemsize), step * STEP_BYTES
                place = (
                    self._place(lane, chunk)
                    if self.interleaves
                    else self._place(deep * LINES + row, chunk + wide)
                )
                rows //= self.itemsize
            address = self.base + place + start + rows * self.pitch
            words = _load_matrices(self.out, address, transposes=not self.layout.along_depth)
            for line, own in enumerate(found):
                if self.interleaves:
                    own += [_alternate(self.out, words[at : at + 2], line) for at in (0, 2)]
                else:
                    own += words[2 * line : 2 * line + 2] if is_b else words[line::2]
        return found

    def _words_across(self, start: Value, first: Value, steps: range) -> list[list[Value]]:
        """Fragments of float32 whose depth goes down the tile's rows."""
        lane, per_chunk, found = self.thread % WARP, CHUNK // _WORD, []
        rows = range(steps.start * LINES, steps.stop * LINES, per_chunk)
        for line in (first, first + LINES):
            place = self._place(lane % 4, line / per_chunk) + line % per_chunk * _WORD
            addresses = [self.base + place + start + row * self.pitch for row in rows]
            text = "ld.shared.b32 $0, [$1];"
            found.append([self.out.assembly(text, [UINT32], [x])[0] for x in addresses])
        return found

    def line(self, fragment: int, number: Value) -> Value:
        """Which line of the tile is line `number` of a fragment."""
        if self.interleaves:
            return number * 2 + (fragment // 2 * 2 * LINES + fragment % 2)
        return number + fragment * LINES


def shared_memory(out: PtxEmitter, nbytes: int) -> Pointer:
    """The one area that holds all of a kernel's tiles, which is at least this long."""
    return out.shared(TILES, UINT8, nbytes)


def _copy_async(out: PtxEmitter, place: Value, address: Value, wanted: Value, size: int) -> None:
    """Start a copy to shared memory. Where it is not `wanted`, it only writes zeros."""
    text = f"cp.async.{'cg' if size == CHUNK else 'ca'}.shared.global [$0], [$1], {size}, $2;"
    out.assembly(text, [], [place, address, ~wanted])


def _load(out: PtxEmitter, address: Value, wanted: Value, size: int) -> list[Value]:
    """Load words, or one narrower element in a word. Nothing waits for them until they are used."""
    count = max(1, size // _WORD)
    names = [f"${number}" for number in range(count)]
    kind = f"v{count}.u32 {{{', '.join(names)}}}" if count > 1 else f"u{8 * size} $0"
    zeroing = "".join(f"mov.b32 {name}, 0; " for name in names)
    text = f"{zeroing}@${count + 1} ld.global.nc.{kind}, [${count}];"
    return out.assembly(text, [UINT32] * count, [address, wanted])


def _packed(elements: Sequence[Value]) -> list[Value]:
    """The four words of a chunk."""
    each, words = len(elements) // 4, []
    for first in range(0, len(elements), each):
        word = elements[first]
        for number in range(1, each):
            word |= elements[first + number] << number * 32 // each
        words.append(word)
    return words


def _load_matrices(out: PtxEmitter, address: Value, transposes: bool) -> list[Value]:
    opcode = f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * transposes}.shared.b16"
    return out.assembly(f"{opcode} {{$0, $1, $2, $3}}, [$4];", [UINT32] * 4, [address])


def _alternate(out: PtxEmitter, words: Sequence[Value], first: int) -> Value:
    """Every other byte of two words."""
    return out.assembly(f"prmt.b32 $0, $1, $2, {0x7531 if first else 0x6420};", [UINT32], words)[0]
