"""What the compiler answers: which kernels a request needs, and how to launch them."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from compiler.caching import cached_property
from compiler.dtypes import INT64, DType
from compiler.errors import Fault
from compiler.request import Limits, Request, Shape
from compiler.steps import Launch, Steps, each_launch, launch_count, written_out

ALIGNMENT = 16

# The status word is an int32 that is 0 before the first launch. A kernel that meets the plan's
# fault number n sets it to n + 1, and a device sets it to this to end a serial nest early.
STOPPED = -1


class Tensor(NamedTuple):
    """A dense row-major buffer. The shape is None in the plan of an unranked kernel."""

    dtype: DType
    shape: Shape | None
    name: str | None = None
    # For a bare number: every type it is used as. It must fit each, and is stored as `dtype`.
    used_as: tuple[DType, ...] = ()
    # For an output: the axes whose sizes data decides. The shape has their upper bounds.
    varying: tuple[int, ...] = ()

    @property
    def known_shape(self) -> tuple[int | None, ...] | None:
        """The shape, with None for each size that data decides."""
        sizes = enumerate(self.shape or ())
        return self.shape and tuple(None if at in self.varying else size for at, size in sizes)

    @property
    def least(self) -> Tensor:
        """The smallest that the tensor can be, with 0 for each size that data decides."""
        if not self.varying:
            return self
        return Tensor(self.dtype, tuple(size or 0 for size in self.known_shape or ()))

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape or ()) * self.dtype.itemsize


class Setup(NamedTuple):
    """Launches that make one tensor from constant inputs alone, such as a packed weight.

    Their input `i` is the plan's input `sources[i]`. Equal keys and sources give equal results.
    """

    key: str
    sources: tuple[int, ...]
    result: Tensor
    scratch_bytes: tuple[int, ...]
    steps: Steps
    status: int | None


class Append(NamedTuple):
    """An output that is an input with more at the end of one axis."""

    input: int
    output: int
    axis: int


class Growth(NamedTuple):
    """A model's appends, in the order of their outputs, and the length that they all reach.

    If the plan's request has room, the plan lacks those outputs and writes to those inputs.
    """

    appends: tuple[Append, ...]
    length: int


class Origin(NamedTuple):
    """How a request was planned, so that planning it again gives the same kernels."""

    target: str
    # The request's sizes, in the order of `sizes_of`, with None for each that was known to vary.
    steady: tuple[int | None, ...]
    has_symbols: bool


class Kernel(NamedTuple):
    """One entry point, which is compiled and cached on its own. Programs share equal ones."""

    id: str
    entry: str
    target: str
    # All that `pipeline.build` needs, pickled. It never leaves our own processes, so a plan that
    # comes from a cache has only the way to make it again.
    definition: bytes | Origin


class PtxModule(NamedTuple):
    """A GPU plan's kernels, which are assembled together into one cubin."""

    id: str
    target: str
    texts: tuple[str, ...]


class Abi(NamedTuple):
    """How to launch an unranked kernel, which serves any shape.

    It takes the inputs, the outputs and a uint64 count of elements.
    """

    entry: str
    block: tuple[int, int, int]
    elements_per_block: int


class Placeholder(NamedTuple):
    """Stands in a form's steps for the number at this position among a plan's `numbers`."""

    position: int


class Sequel(NamedTuple):
    """A quick way to the plans of a decoder's later steps, which needs no request.

    Such a plan has its form's own steps, and neither operands nor names for its inputs.
    """

    # The operands whose shapes decide the plan: those that do not grow, and one of each shape that
    # does.
    positions: tuple[int, ...]
    # Takes those operands' sizes and then the room. Gives the plan and its `numbers`, or None if
    # those sizes need another form.
    template: Callable[[Request, Sequence[int]], tuple[Plan, tuple[int, ...]] | None]


@dataclass(eq=False)
class Form:
    """What is shared by plans that differ only in their sizes, so that a device prepares it once.

    Such plans have the same kernels, set-ups, shared memory and counts of repeats.
    """

    steps: Steps
    sequel: Sequel | None = None

    @cached_property
    def launches(self) -> list[Launch]:
        """Each launch as it is written."""
        return each_launch(self.steps)

    @cached_property
    def argument_count(self) -> int:
        return sum(len(launch.args) for launch in self.launches)


@dataclass(frozen=True, eq=False)
class Plan:
    """A request's kernels and launches. Picklable. Plans with one `id` have the same kernels."""

    request: Request
    target: str
    limits: Limits
    id: str
    kernels: tuple[Kernel, ...]
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    scratch_bytes: tuple[int, ...]
    # None for an unranked kernel, which has an `abi` instead.
    steps: Steps | None
    abi: Abi | None
    # The scratch buffer that holds the status word, if a kernel can fail or be stopped.
    status: int | None
    setups: tuple[Setup, ...] = ()
    # The inputs that its own launches never read, as only set-ups or the program's other parts do.
    replaced: tuple[int, ...] = ()
    faults: tuple[Fault, ...] = ()
    # A program that reads sizes from its data runs in parts, and these come first. Each gives one
    # reading, and then tensors that the later parts take as further inputs.
    earlier: tuple[Plan, ...] = ()
    # A probe is a plan that only computes a reading. This is set for one, and is the error for a
    # caller who wanted the whole program.
    refusal: Fault | None = None
    growth: Growth | None = None
    # Set for a whole program's plan that came through the pipeline.
    origin: Origin | None = None
    # For a request that can join a batch: each order in which its float sums add their terms, with
    # the number of sums that use it.
    orders: tuple[tuple[object, int], ...] = ()

    # These two are not fields, so a copy with other steps does not inherit them.
    @cached_property
    def form(self) -> Form:
        return Form(self.steps or ())

    @cached_property
    def numbers(self) -> tuple[int, ...]:
        """What the placeholders of its form stand for."""
        return ()

    def in_form(self, form: Form, numbers: tuple[int, ...]) -> Plan:
        """Notes that the plan's steps are those of a shared form, and gives the plan."""
        vars(self).update(form=form, numbers=numbers)
        return self

    @property
    def is_probe(self) -> bool:
        return self.refusal is not None

    def check_whole(self) -> None:
        """Raises if this is a probe, for a caller that needs the whole plan and cannot run one."""
        if self.refusal:
            raise self.refusal.error()

    def runs_as(self, other: Plan) -> bool:
        """Whether the two give the same outputs for the same inputs."""
        fields = ("id", "steps", "inputs", "outputs", "scratch_bytes", "setups")
        return self is other or all(getattr(self, x) == getattr(other, x) for x in fields)

    @cached_property
    def operands(self) -> tuple[Tensor, ...]:
        """The "input" buffers: the inputs, empty where replaced, and then set-ups' results."""
        tensors = [*self.inputs, *(setup.result for setup in self.setups)]
        for position in self.replaced:
            tensors[position] = tensors[position]._replace(shape=(0,))
        return tuple(tensors)

    @cached_property
    def written(self) -> tuple[Tensor, ...]:
        """The "output" buffers: the outputs and then, if any sizes vary, a vector of those."""
        count = sum(len(x.varying) for x in self.outputs)
        return (*self.outputs, Tensor(INT64, (count,))) if count else self.outputs

    def of_setup(self, setup: Setup) -> Plan:
        """A set-up as a plan of its own, with the same kernels."""
        return dataclasses.replace(
            self,
            inputs=tuple(self.inputs[position] for position in setup.sources),
            outputs=(setup.result,),
            scratch_bytes=setup.scratch_bytes,
            steps=setup.steps,
            status=setup.status,
            setups=(),
            replaced=(),
        )

    @property
    def entries(self) -> tuple[str, ...]:
        return tuple(kernel.entry for kernel in self.kernels)

    @cached_property
    def launches(self) -> tuple[Launch, ...] | None:
        """The steps with their repeats written out, unless data decides which are made."""
        is_flat = self.steps is not None and launch_count(self.steps) is not None
        return tuple(written_out(self.steps or ())) if is_flat else None


@dataclass(frozen=True)
class Code:
    """A cubin with its PTX, PTX with an empty binary, or the host's object file with no PTX."""

    binary: bytes
    ptx: str | None
    timings_ms: dict[str, float] = field(default_factory=dict)
