"""A ring of stages in shared memory, so that some tiles are on their way while one is used."""

import itertools
from collections.abc import Callable, Sequence

from compiler.backends.nvptx.tensor_cores.shared_tiles import Corner, SharedTile, shared_memory
from compiler.dtypes import UINT32
from compiler.ir.machine import convert
from compiler.ir.value import Value, const


class Pipeline:
    """A ring of stages, each of which has room for one copy of every tile."""

    def __init__(
        self,
        tiles: Sequence[SharedTile],
        corners: Callable[[Value], Sequence[Corner]],
        positions: tuple[Value, int],
        threads: int,
        is_async: bool,
        stages: int,
    ) -> None:
        """`positions` are a start and a step, and `corners` places the tiles at each position."""
        self.out, self.tiles, self.corners = tiles[0].out, tiles, corners
        (self.start, self.step), self.threads, self.is_async = positions, threads, is_async
        *self.skips, self.stage_bytes = itertools.accumulate((x.nbytes for x in tiles), initial=0)
        self.stages, self.ahead = stages, stages - 1
        shared_memory(self.out, self.stages * self.stage_bytes)

    def fill(self) -> None:
        """Start the stages that come before the first trip's refill."""

        def one(stage: Value) -> None:
            position = self.start + convert(stage, self.start.dtype) * self.step
            for finish in self._fetch(position, stage):
                finish()

        self.out.loop(const(0, UINT32), self.ahead, 1, one, compact=True)

    def arrive(self, position: Value) -> list[Value]:
        """Wait for this position's tiles, and give the byte at which each starts."""
        # Past this, the stage is full, and no warp still reads the one that is refilled next.
        self.wait(self.ahead - 1)
        return [self._stage(position) * self.stage_bytes + skip for skip in self.skips]

    def refill(self, position: Value) -> list[Callable[[], None]]:
        """Start to copy a later position's tiles. Call each result before the trip ends."""
        later = position + self.ahead * self.step
        return self._fetch(later, self._stage(later))

    def wait(self, newest: int = 0) -> None:
        """Wait until the whole block's copies have landed, except those of the `newest` stages."""
        if self.is_async:
            self.out.assembly(f"cp.async.wait_group {newest};")
        self.out.barrier()

    def commit(self) -> None:
        if self.is_async:
            self.out.assembly("cp.async.commit_group;")

    def _stage(self, position: Value) -> Value:
        return convert((position - self.start) / self.step % self.stages, UINT32)

    def _fetch(self, position: Value, stage: Value) -> list[Callable[[], None]]:
        copies = [
            tile.fetch(stage * self.stage_bytes + skip, corner, self.threads, self.is_async)
            for tile, skip, corner in zip(
                self.tiles, self.skips, self.corners(position), strict=True
            )
        ]
        self.commit()
        return copies
