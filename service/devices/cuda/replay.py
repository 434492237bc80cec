"""Neighbouring launches, made again and again with other addresses and sizes.

They become one CUDA graph. Before each launch of it, only the nodes whose numbers have changed are
set anew, so a decoder's step with a longer cache replays the same graph as the step before.
"""

import functools
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from compiler.plan import Placeholder
from compiler.steps import Buffer, Launch
from kernelmill.arrays import Array
from service.devices.cuda.driver import CudaDriver
from service.devices.cuda.walker import ADD, HEAD_WORDS, LAUNCH, UPDATE, walker

WORD_MASK = 2**64 - 1


class Replay:
    """`place` says where a buffer's address or a placeholder's number is among a call's values."""

    def __init__(
        self,
        launches: Sequence[Launch],
        kernels: Mapping[str, Any],
        place: Callable[[Buffer | Placeholder], int],
        driver: CudaDriver,
    ) -> None:
        self.count, self._launches = len(launches), launches
        words: list[Any] = []
        for launch in launches:
            words += HEAD_WORDS + len(launch.args), kernels[launch.entry].ptr
            words += *launch.grid, *launch.block, launch.shared_bytes
            words += [x if isinstance(x, Buffer) else x.value for x in launch.args]
        # Buffers and placeholders are tuples, and each call fills in their words.
        slots = [at for at, word in enumerate(words) if isinstance(word, tuple)]
        self._slots = np.array(slots, np.intp)
        self._sources = np.array([place(words[at]) for at in slots], np.intp)
        fixed = [0 if isinstance(word, tuple) else word & WORD_MASK for word in words]
        self._table = np.array(fixed, np.uint64)
        self._extent = self._table.ctypes.data, len(words)
        self._driver, self._walk = driver, walker()
        self._has_run = False
        self._graph = 0

    def __call__(self, values: Array, stream: int) -> None:
        """The first call launches each kernel by itself, which costs less than making a graph."""
        self._table[self._slots] = values[self._sources]
        if self.count < 2 or not self._has_run:
            self._has_run = True
            return self._walk_table(LAUNCH, "cuLaunchKernel", stream, None, None)
        if not self._graph:
            self._instantiate()
        self._walk_table(UPDATE, "cuGraphExecKernelNodeSetParams_v2", self._graph, *self._as_graph)
        self._driver.call("cuGraphLaunch", self._graph, stream)

    def one_by_one(self, values: Array, stream: int) -> Iterator[tuple[str, Callable[[], None]]]:
        """Each launch's entry point, and a function that queues that launch alone."""
        self._table[self._slots] = values[self._sources]
        call, row = self._driver.addresses["cuLaunchKernel"], self._extent[0]

        def queue(row: int, words: int) -> None:
            self._driver.check(self._walk(LAUNCH, call, stream, row, words, None, None))

        for launch in self._launches:
            words = HEAD_WORDS + len(launch.args)
            yield launch.entry, functools.partial(queue, row, words)
            row += words * self._table.itemsize

    def _walk_table(self, action: int, function: str, target: int, *graph: int | None) -> None:
        call = self._driver.addresses[function]
        self._driver.check(self._walk(action, call, target, *self._extent, *graph))

    def _instantiate(self) -> None:
        """Build the graph node by node, as other threads' use of CUDA could spoil a capture."""
        driver = self._driver
        self._nodes, self._sent = np.zeros(self.count, np.uint64), self._table.copy()
        nodes = self._nodes.ctypes.data
        self._as_graph = nodes, self._sent.ctypes.data
        description = driver.get("cuGraphCreate", 0)
        # The nodes belong to the description, which therefore lasts as long as the graph.
        weakref.finalize(self, driver.functions["cuGraphDestroy"], description).atexit = False
        self._walk_table(ADD, "cuGraphAddKernelNode_v2", description, nodes, None)
        following = nodes + self._nodes.itemsize
        driver.call(
            "cuGraphAddDependencies_v2", description, nodes, following, None, self.count - 1
        )
        self._graph = driver.get("cuGraphInstantiateWithFlags", description, 0)
        weakref.finalize(self, driver.functions["cuGraphExecDestroy"], self._graph).atexit = False
