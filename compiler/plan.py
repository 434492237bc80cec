"""What the compiler answers: which kernel a request needs, and how to launch it."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from compiler.dtypes import DType
from compiler.request import Limits, Request, Shape

ALIGNMENT = 16


class Tensor(NamedTuple):
    """A dense row-major buffer. The shape is None in the plan of an unranked kernel."""

    dtype: DType
    shape: Shape | None
    name: str | None = None
    # For a bare number: every type it is used as. It must fit each, and is stored as `dtype`.
    used_as: tuple[DType, ...] = ()

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape or ()) * self.dtype.itemsize


class Buffer(NamedTuple):
    """A launch argument that is the address of an input, an output or a scratch buffer."""

    kind: Literal["input", "output", "scratch"]
    position: int


class Scalar(NamedTuple):
    """A launch argument that is an integer, passed by value."""

    dtype: DType
    value: int


class Launch(NamedTuple):
    """One call of an entry point.

    On the host, `grid[0]` counts independent tasks, each of about `task_cost` instructions.
    """

    entry: str
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    args: tuple[Buffer | Scalar, ...]
    shared_bytes: int = 0
    task_cost: int = 0


class Abi(NamedTuple):
    """An unranked kernel takes the inputs, the outputs and a uint64 count of elements."""

    entry: str
    block: tuple[int, int, int]
    elements_per_block: int


@dataclass(frozen=True, eq=False)
class Plan:
    """A request's kernel and launches. Picklable. Plans with one `id` share their code."""

    request: Request
    target: str
    limits: Limits
    id: str
    entries: tuple[str, ...]
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    scratch_bytes: tuple[int, ...]
    launches: tuple[Launch, ...] | None
    abi: Abi | None


@dataclass(frozen=True)
class Code:
    """A compiled module: a cubin with its PTX, or an object file for the host with no PTX."""

    binary: bytes
    ptx: str | None
    timings_ms: dict[str, float] = field(default_factory=dict)
