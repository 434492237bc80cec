"""`cp.async`: copies from global to shared memory, which a thread commits in groups and waits for.

A copy lands as late as the PTX ISA allows: at the wait that covers its group.
"""

import re

import numpy as np

from tests.ptx.errors import KernelFault
from tests.ptx.values import PRED, U8, U32

_COPY = re.compile(r"cp\.async\.(?P<cache>ca|cg)\.shared(::cta)?\.global(\.L2::\d+B)?")
_SIZES = {"ca": (4, 8, 16), "cg": (16,)}


class AsyncCopies:
    """The copies that a batch has in flight."""

    def __init__(self, lanes, shared):
        self._shared = shared
        self._committed = np.zeros(lanes, np.int32)
        self._in_flight = []

    def start(self, lanes, access, values):
        self._shared.start_copy(access, values)
        self._in_flight.append((lanes, self._committed[lanes], access))

    def commit(self, lanes):
        self._committed[lanes] += 1

    def wait(self, lanes, newest_groups):
        """Until only that many of each lane's committed groups may be incomplete."""
        complete = np.zeros_like(self._committed)
        complete[lanes] = self._committed[lanes] - newest_groups
        copies, self._in_flight = self._in_flight, []
        for owners, groups, access in copies:
            lands = groups < complete[owners]
            if lands.any():
                self._shared.finish_copy(access.of(lands))
            if not lands.all():
                self._in_flight.append((owners[~lands], groups[~lands], access.of(~lands)))


def decode(opcode):
    if found := _COPY.fullmatch(opcode):
        return lambda frame, *operands: _copy(_SIZES[found["cache"]], frame, *operands)
    return _GROUP_INSTRUCTIONS.get(opcode)


def _commit(frame):
    frame.batch.copies.commit(frame.lanes)


def _wait(frame, newest_groups):
    frame.batch.copies.wait(frame.lanes, int(newest_groups, 0))


def _wait_for_all(frame):
    _commit(frame)
    _wait(frame, "0")


_GROUP_INSTRUCTIONS = {
    "cp.async.commit_group": _commit,
    "cp.async.wait_group": _wait,
    "cp.async.wait_all": _wait_for_all,
}


def _copy(sizes, frame, destination, source, size_text, limit=None):
    """`limit` is how many bytes to read, or a predicate to read none. The rest become zeros."""
    size, count, batch = int(size_text, 0), len(frame.lanes), frame.batch
    if limit and limit.startswith("%") and frame.register_type(limit) is PRED:
        lengths = np.where(frame.read(limit, PRED), 0, size)
    else:
        lengths = frame.read(limit or size_text, U32)
    if size not in sizes or lengths.max() > size:
        raise KernelFault(f"cp.async cannot copy {lengths.max()} of {size} bytes")
    lengths, addresses = (np.broadcast_to(x, count) for x in (lengths, frame.addresses(source)))
    if (addresses[lengths > 0] % size).any():
        raise KernelFault(f"misaligned copy of {size} bytes from a global buffer")
    values = np.zeros((count, size), U8)
    whole = np.flatnonzero(lengths == size)
    if len(whole):
        values[whole] = batch.memory.load(addresses[whole], U8, size)
    lanes, places = np.nonzero(np.arange(size) < (lengths % size)[:, None])
    if len(lanes):
        values[lanes, places] = batch.memory.load(addresses[lanes] + places.astype(U32), U8, 1)[
            :, 0
        ]
    access = batch.shared.locate(frame.blocks, frame.threads, frame.addresses(destination), size)
    batch.copies.start(frame.lanes, access, values)
