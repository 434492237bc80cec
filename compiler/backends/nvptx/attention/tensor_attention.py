"""Attention on the tensor cores: over halves, and over float32 where it may be less exact.

Each warp has one or two bands of 16 queries. Its scores come out of one product just as the next
product takes its weights, so they never leave the registers.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

from compiler.backends.nvptx.attention.online_softmax import launch
from compiler.backends.nvptx.attention.tensor_softmax import Rows, Running, TensorSoftmax
from compiler.backends.nvptx.tensor_cores.epilogue import BAND, band_bytes, for_each_vector
from compiler.backends.nvptx.tensor_cores.mma import LINES, STEP_BYTES, Fragments, TensorCore
from compiler.backends.nvptx.tensor_cores.pipeline import Pipeline
from compiler.backends.nvptx.tensor_cores.shared_tiles import (
    CHUNK,
    Axis,
    Layout,
    SharedTile,
    Source,
    shared_memory,
)
from compiler.backends.nvptx.tensor_cores.sums import longest_run
from compiler.backends.nvptx.threads import MULTIPROCESSORS, WARP, PtxBody, whole_vector
from compiler.codegen.attention import AttentionNest
from compiler.codegen.emitter import State
from compiler.codegen.function import UNIFORM
from compiler.codegen.kernel import LaunchConfig
from compiler.dtypes import FLOAT32, UINT32
from compiler.ir.hlo.attention import WIDEST_HEAD
from compiler.ir.hlo.tensor import HALF_FACTOR
from compiler.ir.loops import Fusion
from compiler.ir.machine import bitcast, convert
from compiler.ir.rewrite import walk
from compiler.ir.sizes import power_of_two_for, surely_at_most
from compiler.ir.value import Value, const
from compiler.passes.attention.decoding import are_few
from compiler.targets import capability

_NARROWEST, _MOST_COLUMNS = 32, 128
# Over this many keys, plain sums in float32 could lose more than rounding the weights does.
_MOST_KEYS = 1 << 17
# With more queries than this, the work is worth a kernel of larger tiles.
MANY_QUERIES = 512
# A product of this depth stays within its bound in the tensor cores; from sm_90 on, twice that.
_DEEPEST_RUN = 64


class Geometry(NamedTuple):
    """The shape of a block: its warps, its tile of keys, and the stages of its pipeline."""

    warps: int
    # How many bands of queries each warp has.
    bands: int
    keys: int
    stages: int = 2

    @property
    def queries(self) -> int:
        return self.warps * self.bands * BAND


def schedule(fusion: Fusion, target: str) -> LaunchConfig | None:
    """The launch on the tensor cores, or None if they cannot take this attention.

    All the operands must be of one type, to which the program lets the weights round.
    """
    nest, (_, keys, depth, columns) = AttentionNest(fusion.nest), fusion.extents[-4:]
    sources = [x for x in map(Source.of, (nest.q, nest.k, nest.v)) if x is not None]
    dtypes = {source.load.dtype for source in sources}
    if len(sources) < 3 or len(dtypes) > 1 or keys > _MOST_KEYS:
        return None
    (dtype,) = dtypes
    core = TensorCore.of(dtype, dtype, nest.dtype, capability(target), fusion.precision)
    rounds = any(x.op == "cast" and x.attr == HALF_FACTOR for x in walk([nest.v]))
    axes = (nest.query, nest.depth), (nest.key, nest.depth), (nest.column, nest.key)
    layouts = tuple(
        Layout.of(fusion, source, [lines], [summed])
        for source, (lines, summed) in zip(sources, axes, strict=True)
    )
    if core is None or not (dtype is FLOAT32 or (rounds and all(x.run > 1 for x in layouts))):
        return None
    depth = power_of_two_for(depth, _NARROWEST, WIDEST_HEAD)
    if depth * dtype.itemsize > WARP * CHUNK:
        return None
    # With no asynchronous copies, a tile on its way takes registers too.
    is_tight = depth == WIDEST_HEAD and not core.is_ampere
    columns = power_of_two_for(columns, _NARROWEST, _MOST_COLUMNS // (2 if is_tight else 1))
    # Rounding the weights takes half of what they are allowed, and these sums may take the rest.
    sums_in_cores = surely_at_most(keys, 2 * longest_run(core, capability(target)))
    run = min(depth, _DEEPEST_RUN * (2 if capability(target) >= 90 else 1))
    run = depth if dtype is FLOAT32 else run
    width = (depth + columns) * dtype.itemsize
    # Before sm_90, the assembler spills even a lean kernel of two bands to a warp.
    is_lean = sums_in_cores and run == depth and capability(target) >= 90
    geometry = _geometry(fusion, core, width, is_lean)
    chosen = TensorAttention(
        core, geometry, depth, columns, run, sums_in_cores, layouts, whole_vector(fusion)
    )
    config = launch(fusion, chosen, (geometry.queries, columns), geometry.warps * WARP)
    return config._replace(shared_bytes=chosen.shared_bytes)


def _geometry(fusion: Fusion, core: TensorCore, width: int, is_lean: bool) -> Geometry:
    """The shape of a block, where `width` is the bytes of a key and a value together.

    A kernel `is_lean` if it holds no second copy of any sums.
    """
    queries, keys, _, columns = fusion.extents[-4:]
    if not core.is_ampere:
        return Geometry(4, 1, 64 if width <= 256 else 32) if width <= 512 else Geometry(2, 1, 16)
    if are_few(queries, keys, BAND):
        return Geometry(1, 1, 32, stages=3 if width <= 512 else 2)
    large = Geometry(4, 2, 64 if width <= 256 else 32)
    is_many = surely_at_most(MANY_QUERIES + 1, queries) and surely_at_most(
        MULTIPROCESSORS * large.queries * columns, fusion.extent(reduced=False)
    )
    # With two bands to a warp, each fragment that is loaded does twice the work.
    if is_many and is_lean and width <= 512:
        return large
    return Geometry(4, 1, 64 if width <= 512 else 32)


class TensorAttention(NamedTuple):
    core: TensorCore
    geometry: Geometry
    # The sizes of its tiles.
    depth: int
    columns: int
    # How much of the depth the tensor cores sum, before an ordinary addition.
    depth_run: int
    # Whether they add each tile's weighted values to the sums so far.
    sums_in_cores: bool
    layouts: tuple[Layout, ...]
    # How many adjacent results a thread stores at once.
    length: int

    @property
    def stages_bytes(self) -> int:
        _, _, keys, stages = self.geometry
        return stages * keys * (self.depth + self.columns) * self.core.a.itemsize

    @property
    def shared_bytes(self) -> int:
        queries = self.geometry.queries * self.depth * self.core.a.itemsize
        return max(self.stages_bytes + queries, self.geometry.warps * band_bytes(self.columns))

    def emit(self, body: PtxBody) -> None:
        _Block(body, self).emit()


class _Block:
    def __init__(self, body: PtxBody, schedule: TensorAttention) -> None:
        self.out, self.schedule, self.core = body.out, schedule, schedule.core
        geometry = self.geometry = schedule.geometry
        softmax = TensorSoftmax(body, (geometry.queries, schedule.columns), self.core.a)
        self.softmax, nest = softmax, softmax.nest
        query, depth, column = (
            Axis([loop], softmax.extent(loop)) for loop in (nest.query, nest.depth, nest.column)
        )
        key = Axis([nest.key], softmax.stop)
        tiles = [
            (nest.q, (geometry.queries, schedule.depth), (query, depth)),
            (nest.k, (geometry.keys, schedule.depth), (key, depth)),
            (nest.v, (schedule.columns, geometry.keys), (column, key)),
        ]
        self.q, self.k, self.v = (
            SharedTile(body, operand, layout, shape, axes, softmax.batch)
            for (operand, shape, axes), layout in zip(tiles, schedule.layouts, strict=True)
        )
        self.step = STEP_BYTES // self.core.a.itemsize
        self.top = self.q.thread / WARP * (geometry.bands * BAND)
        self.rows = [self.top + softmax.lane / 4 + x * LINES for x in range(2 * geometry.bands)]
        self.origin, self.q_start = const(0, UINT32), const(schedule.stages_bytes, UINT32)

    def emit(self) -> None:
        out, softmax, geometry, rows = self.out, self.softmax, self.geometry, len(self.rows)
        front, threads = const(0, softmax.index), geometry.warps * WARP
        self.pipeline = Pipeline(
            (self.k, self.v),
            lambda key: [(key, front), (softmax.left, key)],
            (softmax.start, geometry.keys),
            threads,
            self.core.is_ampere,
            stages=geometry.stages,
        )
        shared_memory(out, self.schedule.shared_bytes)
        self.q.fetch(self.q_start, (softmax.top, front), threads, self.core.is_ampere)()
        self.pipeline.commit()
        self.pipeline.fill()
        self.open = softmax.open_range(self.top, geometry.bands * BAND)
        state = [softmax.nest.lowest] * rows
        state += [const(0, FLOAT32)] * rows * (1 + self.schedule.columns // 4)
        span = softmax.start, softmax.stop, geometry.keys
        final = out.loop(*span, self._attend, state, UNIFORM, compact=True)
        self.pipeline.wait()
        self._store(Running.of(final, rows))

    def _attend(self, first: Value, *state: Value) -> State:
        softmax, keys = self.softmax, self.geometry.keys
        (k, v), copies = self.pipeline.arrive(first), self.pipeline.refill(first)
        products = self._products(k)
        # A thread's two keys in a fragment are neighbours or, as TF32's weights need, 4 apart.
        apart, member = 4 if self.core.a is FLOAT32 else 1, softmax.lane % 4
        own = first + convert(member * 2 if apart == 1 else member, first.dtype)
        skips = [skip + at for skip in range(0, keys, LINES) for at in (0, apart)]
        is_open = (self.open[0] <= first) & (first + keys <= self.open[1])
        scores = softmax.scaled_scores(self.rows, own, skips, products, is_open)
        weights, running = softmax.weigh(*scores, Running.of(state, len(self.rows)))
        sums = self._weighted_values(v, [self._packed(row) for row in weights], running.sums)
        for finish in copies:
            finish()
        return running._replace(sums=sums).flat

    def _packed(self, weights: State) -> Sequence[Value]:
        """A row's weights as a line of fragments of A."""
        if self.core.a is FLOAT32:
            return self.core.rounded(self.out, [[bitcast(x, UINT32) for x in weights]])[0]
        return [self.core.pack(self.out, *weights[x : x + 2]) for x in range(0, len(weights), 2)]

    def _queries(self, step: int) -> Fragments:
        skips, steps = range(0, self.geometry.bands * BAND, BAND), range(step, step + 1)
        bands = [self.q.fragments(self.q_start, self.top, x, steps, is_b=False) for x in skips]
        return self.core.rounded(self.out, [line for band in bands for line in band])

    def _products(self, start: Value) -> Rows:
        lines, run = range(0, self.geometry.keys, BAND), self.schedule.depth_run // self.step
        runs = [range(at, at + run) for at in range(0, self.schedule.depth // self.step, run)]
        parts = (self._multiply(self._queries, self.k, start, steps, lines) for steps in runs)
        return functools.reduce(self._added, parts)

    def _weighted_values(self, start: Value, weights: Fragments, sums: Rows) -> Rows:
        steps, in_cores = range(self.geometry.keys // self.step), self.schedule.sums_in_cores

        def a(step: int) -> Fragments:
            return [line[2 * step : 2 * step + 2] for line in weights]

        lines = range(0, self.schedule.columns, BAND)
        if in_cores:
            return self._multiply(a, self.v, start, steps, lines, sums)
        added: Rows = [[] for _ in sums]
        for at, skip in enumerate(lines):
            found = self._multiply(a, self.v, start, steps, [skip])
            found = self._added([row[4 * at : 4 * at + 4] for row in sums], found)
            added = list(map(operator.add, added, found))
        return added

    def _added(self, x: Rows, y: Rows) -> Rows:
        return [list(self.out.compute(list(map(operator.add, *z)))) for z in zip(x, y, strict=True)]

    def _multiply(
        self,
        a: Callable[[int], Fragments],
        b: SharedTile,
        start: Value,
        steps: range,
        lines: Sequence[int],
        sums: Rows | None = None,
    ) -> Rows:
        """`sums` plus each step of A times the 16 lines of B from each of `lines`."""
        out, core, zeros = self.out, self.core, [const(0, FLOAT32)] * 4 * len(lines)
        flat = _by_fragments(sums or [zeros] * len(self.rows))
        is_mixed = core.a is FLOAT32 and b is self.k
        for step in steps:
            rows, one = a(step), range(step, step + 1)
            for number, skip in enumerate(lines):
                columns = core.rounded(
                    out, b.fragments(start, self.origin, skip, one, True, is_mixed)
                )
                for band in range(self.geometry.bands):
                    for half, column in enumerate(columns):
                        at = (band * len(lines) + number) * 8 + half * 4
                        own = rows[2 * band : 2 * band + 2]
                        flat[at : at + 4] = core.multiply(out, own, column, flat[at : at + 4])
        return _by_rows(flat, self.geometry.bands)

    def _store(self, final: Running) -> None:
        out, softmax, schedule = self.out, self.softmax, self.schedule
        totals = [softmax.across_team(x, operator.add) for x in final.totals]
        if softmax.nest.is_partial:
            length = min(2, schedule.length)
            for row, peak, total, sums in zip(
                self.rows, final.peaks, totals, final.sums, strict=True
            ):
                for at in range(0, len(sums), length):
                    column = softmax.lane % 4 * 2 + (at // 2 * LINES + at % 2)
                    results = [out.join(sums[at : at + length]), peak, total]
                    softmax.store(length, row, column, results)
            return
        factors = map(softmax.nest.factor, totals)
        means = [[x * by for x in row] for row, by in zip(final.sums, factors, strict=True)]
        for_each_vector(
            out.compute(_by_fragments(means)),
            self.q,
            self.v,
            schedule.columns,
            self.geometry.warps,
            schedule.length,
            lambda row, *rest: softmax.store(schedule.length, self.top + row, *rest),
        )


def _by_fragments(rows: Rows) -> list[Value]:
    """Rows of sums in the tensor cores' order: by band, then by fragment, two from each row."""
    return [
        x
        for band in range(0, len(rows), 2)
        for at in range(0, len(rows[0]), 2)
        for row in rows[band : band + 2]
        for x in row[at : at + 2]
    ]


def _by_rows(flat: State, bands: int) -> Rows:
    each = len(flat) // bands
    return [
        [x for at in range(first + skip, first + each, 4) for x in flat[at : at + 2]]
        for first in range(0, len(flat), each)
        for skip in (0, 2)
    ]
