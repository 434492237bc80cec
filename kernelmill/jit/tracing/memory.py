"""The caller's arrays, which a function may write to: its arguments and those that it captures.

A text never changes an input, so each array that has changed is an output, and is copied back.
Arrays that overlap are given to the text as one vector, of which it takes each one as a view.
"""

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.lib.stride_tricks import as_strided

from compiler.frontend.arrays.cells import Cell
from kernelmill.jit.tracing.tracer import Tracer

if TYPE_CHECKING:
    from kernelmill.jit.tracing.trace import Trace

# Telling whether two views share an element can take exponential time. Past this much work, NumPy
# gives up and says that they may.
_MOST_WORK = 10_000


class MemoryLayout(NamedTuple):
    """All that a function's writes depend on in some arrays, but for their dtypes and shapes."""

    # For each array that is read-only or strided: its position, and if it is writable and dense.
    unusual: tuple[tuple[int, bool, bool], ...] = ()
    # For each group that overlaps: its members' positions, distances from the first, and strides.
    groups: tuple[tuple[tuple[int, int, tuple[int, ...]], ...], ...] = ()


USUAL_LAYOUT = MemoryLayout()


def layout_of(values: Sequence[Any]) -> MemoryLayout:
    unusual, owners, count = [], set(), 0
    for at, x in enumerate(values):
        if isinstance(x, np.ndarray):
            flags, owner = x.flags, x if x.base is None else x.base
            if not (flags.writeable and flags.c_contiguous):
                unusual.append((at, flags.writeable, flags.c_contiguous))
            count += 1
            # Two arrays that own their memory are apart. Of any other owner nothing is known.
            if type(owner) is np.ndarray and owner.flags.owndata:
                owners.add(id(owner))
    if len(owners) == count or count == 1:
        return MemoryLayout(tuple(unusual)) if unusual else USUAL_LAYOUT
    return MemoryLayout(tuple(unusual), _groups(values))


def _groups(values: Sequence[Any]) -> tuple[Any, ...]:
    """The groups of arrays that overlap, directly or through others."""
    arrays = {at: x for at, x in enumerate(values) if isinstance(x, np.ndarray)}
    groups: dict[int, tuple[int, ...]] = {at: (at,) for at in arrays}
    for one, other in itertools.combinations(arrays, 2):
        if overlap(arrays[one], arrays[other]):
            joined = tuple(sorted({*groups[one], *groups[other]}))
            groups |= dict.fromkeys(joined, joined)
    return tuple(
        tuple((at, _address(arrays[at]) - _address(arrays[x[0]]), arrays[at].strides) for at in x)
        for x in sorted(set(groups.values()))
        if len(x) > 1
    )


def overlap(a: Any, b: Any) -> bool:
    return bool(np.may_share_memory(a, b, max_work=_MOST_WORK))  # type: ignore[arg-type]


def _address(x: Any) -> int:
    return int(x.__array_interface__["data"][0])


def _are_alike(arrays: Sequence[Any]) -> bool:
    return len({(_address(x), x.shape, x.strides, x.dtype) for x in arrays}) == 1


def _forwards(x: Any) -> Any:
    """The view of the same elements whose strides are not negative."""
    return x[(*[slice(None, None, -1 if s < 0 else 1) for s in x.strides], ...)]


def common_memory(arrays: Sequence[Any]) -> Any:
    """An array that overlapping arrays are all views of."""
    if _are_alike(arrays):
        return arrays[0]
    first = min(map(_forwards, arrays), key=_address)
    size = (max(byte_bounds(x)[1] for x in arrays) - _address(first)) // first.itemsize
    return as_strided(first, (size,), (first.itemsize,), writeable=False)


class CallersArray(NamedTuple):
    array: Any
    tracer: Tracer
    # The memory that the tracer is a view of, and what that held when the trace began.
    root: Cell
    content: object


class Memory:
    def __init__(self, trace: "Trace") -> None:
        self._trace = trace
        # The arguments' arrays, and then the captured ones.
        self.arrays: list[CallersArray] = []
        self.roots: set[Cell] = set()
        # For each group in `hints.shared`: the input that is its common memory, and its tracer.
        self.common: dict[int, tuple[int, Tracer]] = {}

    def tracer_for(self, array: Any, tracer: Tracer) -> Tracer:
        """What the function is given for one of the caller's arrays, whose input is `tracer`."""
        trace = self._trace
        groups = [at for at, x in enumerate(trace.hints.shared) if any(y is array for y in x)]
        if groups:
            tracer = self._view(array, groups[0], trace.hints.shared[groups[0]])
        elif trace.hints.knows_layout and array.flags.c_contiguous and array.flags.writeable:
            tracer = tracer.copy()  # A copy is known to be contiguous, so its reshape is a view.
        root = tracer.content.root
        self.arrays.append(CallersArray(array, tracer, root, root.content))
        self.roots.add(root)
        return tracer

    def _view(self, array: Any, at: int, group: list[Any]) -> Tracer:
        """A tracer for an array as a view of the common memory of its group, number `at`."""
        trace, size = self._trace, array.itemsize
        steps = [*array.strides, _address(array) - _address(group[0])]
        if array.dtype != group[0].dtype or any(x % size for x in steps):
            raise trace.error(
                "the function writes to memory that two of its arrays read as different elements: "
                "pass a .copy() of one"
            )
        memory = common_memory(group)
        if at not in self.common:
            position, whole = (
                len(trace.inputs.described),
                trace.inputs.add("memory", memory, None, False),
            )
            self.common[at] = position, whole.copy() if memory.flags.c_contiguous else whole
        _, whole = self.common[at]
        if _are_alike(group):
            return whole
        forwards = _forwards(array)
        start = (_address(forwards) - _address(memory)) // size
        if not array.ndim:
            form = f"{{}}[{start}, ...]"
        elif array.ndim == 1 and (step := forwards.strides[0] // size):
            form = f"{{}}[{start}:{start + (array.size - 1) * step + 1}:{step}]"
        else:
            layout = f"{array.shape}, {forwards.strides}"
            form = f"np.lib.stride_tricks.as_strided({{}}[{start}:], {layout})"
        key = "".join("::-1, " if x < 0 else ":, " for x in array.strides)
        form += f"[{key}]" * ("-" in key)
        return trace.record(lambda text: form.format(text(whole)), None)  # type: ignore[no-any-return]

    def written(self) -> list[CallersArray]:
        """The arrays that the function has changed."""
        found = [x for x in self.arrays if x.root.content is not x.content]
        return [x for x in found if x.array.flags.writeable or self._trace.keeps_sizes]
