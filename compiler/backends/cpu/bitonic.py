"""Bitonic sorting networks over the host's registers (Batcher's, with every run ascending)."""

from collections.abc import Sequence

from compiler.backends.cpu.vectors.emitter import CpuEmitter
from compiler.codegen.function import Lanes
from compiler.codegen.memory import shuffle
from compiler.ir.machine import maximum, minimum
from compiler.ir.value import Value


class Network:
    """The elements of an even number of registers, numbered from the first lane of the first.

    Registers go in pairs. A step leaves a pair's elements in whichever lanes it compared them in,
    so it costs one shuffle and one minimum or maximum for each register.
    """

    def __init__(self, out: CpuEmitter, keys: Value, lanes: Lanes) -> None:
        self._out, self._lanes, self._span = out, lanes, 2 * lanes.width
        registers = out.pieces(keys, lanes)
        self._pairs = [registers[at : at + 2] for at in range(0, lanes.copies, 2)]
        # For each pair, which of its elements each of its lanes holds.
        self._layouts = [list(range(self._span)) for _ in self._pairs]

    def sorted(self, run: int) -> Value:
        """The elements, with each run of `run` of them in order."""
        for size in [2 << step for step in range(run.bit_length() - 1)]:
            self._compare(size - 1)
            self._halve(size // 2)
        return self._joined()

    def sorted_from_bitonic(self) -> Value:
        """All the elements in order, given that they first rise and then fall."""
        self._halve(self._lanes.total)
        return self._joined()

    def _halve(self, size: int) -> None:
        for step in range(1, size.bit_length()):
            self._compare(size >> step)

    def _compare(self, flipped: int) -> None:
        """Order each element with the one whose number differs by these bits."""
        apart, within = divmod(flipped, self._span)
        for pair in range(len(self._pairs)):
            if not apart:
                lows = [at for at in range(self._span) if at < at ^ within]
                x, y = self._arranged(pair, [*lows, *(at ^ within for at in lows)])
                self._pairs[pair] = [minimum(x, y), maximum(x, y)]
            elif pair < pair ^ apart:
                facing = self._arranged(pair ^ apart, [at ^ within for at in self._layouts[pair]])
                own = self._pairs[pair]
                self._pairs[pair] = list(map(minimum, own, facing))
                self._pairs[pair ^ apart] = list(map(maximum, own, facing))

    def _arranged(self, pair: int, layout: list[int]) -> Sequence[Value]:
        """A pair's registers, shuffled so that their lanes hold these elements."""
        out, width, registers = self._out, self._lanes.width, self._pairs[pair]
        if layout != self._layouts[pair]:
            picks, dtype = list(map(self._layouts[pair].index, layout)), registers[0].dtype
            names = [out.names(x, self._lanes.single)[0] for x in registers]
            halves = [
                shuffle(out, dtype, width, names, picks[at : at + width]) for at in (0, width)
            ]
            self._pairs[pair] = [out.register(dtype, [name], width) for name in halves]
            self._layouts[pair] = layout
        return self._pairs[pair]

    def _joined(self) -> Value:
        in_order = list(range(self._span))
        registers = [x for pair in range(len(self._pairs)) for x in self._arranged(pair, in_order)]
        return self._out.join(registers, self._lanes.single)
