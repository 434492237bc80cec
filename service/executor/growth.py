"""The bookkeeping of a step of a model whose kept inputs grow in place.

An *append* is an output that is one of the inputs, its *past*, with more elements after it.
`prefixes.py` describes the storages that they share.
"""

import itertools
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from compiler.plan import Append, Plan
from compiler.request import Program, Request, Shape
from service.devices.base import Device, DeviceBuffer, Executable
from service.executor.prefixes import Evaluate, Stage, prefixes_of, room_for, stage_of, storage_for
from service.executor.setups import digests_of
from service.executor.tensors import DeviceTensor
from service.numbers import NUMPY_DTYPES

_SHORTEST_PAST = 2  # A length of 0 or 1 would need a plan of its own.
_STEPS_AHEAD = 15

PreparedStep = tuple[Plan, Executable]


class Appends:
    """A model's appends, in the forms that each step needs."""

    def __init__(self, appends: tuple[Append, ...]) -> None:
        self.all = appends
        self.inputs = [x.input for x in appends]
        # Expressions of one text share their appends, and one of them may have fewer inputs.
        self.least_inputs = max(self.inputs, default=-1) + 1
        self.places = [(number, x.axis) for number, x in enumerate(appends)]

    def can_grow(
        self, request: Request, inputs: Sequence[Any], keep: Collection[int], device: Device
    ) -> bool:
        """Whether all these inputs are kept on the device, and their outputs are to be."""
        if len(inputs) != len(request.operands) or len(inputs) < self.least_inputs:
            return False
        for position, output, axis in self.all:
            x = inputs[position]
            if type(x) is not DeviceTensor or x.home is not device or output not in keep:
                return False
            if x.shape != request.operands[position].shape or 0 in x.shape:
                return False
            if len(x.shape) <= axis or x.shape[axis] < _SHORTEST_PAST:
                return False
        return True

    def kept(self, keep: Collection[int]) -> list[int]:
        """The positions to keep among a plan's outputs, which lack those that grow."""
        grown = {x.output for x in self.all}
        return [at - sum(x < at for x in grown) for at in keep if at not in grown]


class GrowingStep:
    """One call's way from its pasts, through storages with room, to the outputs that grew."""

    def __init__(self, appends: Appends, inputs: Sequence[Any]) -> None:
        self._appends, self._inputs = appends, inputs
        # While these live, nothing writes over them, even if their tensors are deleted.
        self._pasts: list[Any] = [inputs[position].backing for position in appends.inputs]
        self._storages: list[DeviceBuffer] = []
        self._stage: Stage | None = None
        self.past_stage = stage_of(self._pasts, appends.places)

    @property
    def past_length(self) -> int:
        length: int = self._pasts[0].shape[self._appends.all[0].axis]
        return length

    def room_for(self, length: int) -> int:
        return room_for(self._pasts, self.past_length, length)

    def claim(self, length: int) -> bool:
        """Take the room after the pasts, if it is free."""
        self._stage = self.past_stage and self.past_stage.claim(length)
        self._storages = [x.storage for x in self._pasts] if self._stage else []
        return self._stage is not None

    def copy(self, length: int, room: int, evaluate: Evaluate) -> None:
        """Take new storages that start with the pasts."""
        places, moved = self._appends.places, Stage(self.past_length, room, evaluate, [])
        pairs = zip(self._pasts, places, strict=True)
        self._storages = [storage_for(x, axis, room, evaluate) for x, (_, axis) in pairs]
        self._stage = moved.claim(length)
        # A dense past that is continued again then needs no copy, and its own memory goes.
        if self.past_stage is None and length <= 2 * self.past_length:
            prefixes = prefixes_of(moved, self._storages, places)
            for position, prefix in zip(self._appends.inputs, prefixes, strict=True):
                self._inputs[position].move_to(prefix)

    def inputs(self) -> list[Any]:
        """The call's inputs, with a storage for each that grows."""
        values = list(self._inputs)
        for position, storage in zip(self._appends.inputs, self._storages, strict=True):
            values[position] = storage
        return values

    def finish(self, outputs: list[Any], made_by: "LastStep") -> None:
        """Put the tensors that have grown among the outputs."""
        assert self._stage is not None
        self._stage.made_by, device = made_by, made_by.device
        prefixes = prefixes_of(self._stage, self._storages, self._appends.places)
        generation = device.generation
        for append, prefix in zip(self._appends.all, prefixes, strict=True):
            outputs.insert(append.output, DeviceTensor(device, prefix, generation))


class StepsAhead:
    """Steps that are ready to run, by their sizes.

    A step leaves the processor's caches cold, and preparing one then takes several times as long as
    preparing another straight after it. So while sizes change steadily, a few are prepared at once.
    """

    def __init__(self) -> None:
        self._ready: dict[Shape, PreparedStep | None] = {}
        self._latest: tuple[Shape, ...] = ()

    def step(
        self, sizes: Shape, prepare: Callable[[Shape], PreparedStep | None]
    ) -> PreparedStep | None:
        latest = self._latest = (*self._latest[-2:], sizes)
        if (found := self._ready.get(sizes)) is None:
            ready = {sizes: (found := prepare(sizes))}
            changes = {tuple(map(operator.sub, y, x)) for x, y in itertools.pairwise(latest)}
            if found and len(latest) == 3 and len(changes) == 1:
                for change in [*changes] * _STEPS_AHEAD:
                    sizes = tuple(map(operator.add, sizes, change))
                    ready[sizes] = prepare(sizes)
            self._ready = ready
        return found


class LastStep(NamedTuple):
    """A step that has passed every check. One that differs only in sizes needs few of them."""

    plan: Plan
    device: Device
    keep: Collection[int]
    # These are the same positions among the plan's outputs, which lack those that grow.
    plan_keep: list[int]
    # The positions of the inputs that neither grow nor are weights.
    others: list[int]
    digests: list[str | None]
    ahead: StepsAhead

    @classmethod
    def of(
        cls, plan: Plan, appends: Appends, inputs: Sequence[Any], keep: Collection[int], on: Device
    ) -> "LastStep":
        count = sum(not operand.constant for operand in plan.request.operands)
        others = sorted(set(range(count)).difference(appends.inputs))
        return cls(plan, on, keep, appends.kept(keep), others, digests_of(inputs), StepsAhead())

    def is_like(self, program: Program, precision: str, keep: Collection[int], device: str) -> bool:
        """Whether a call has this step's options, and its very program and so its weights."""
        request = self.plan.request
        is_same = request.program is program and request.precision == precision
        return is_same and keep == self.keep and device in ("auto", self.device.kind)

    def sizes_of(self, inputs: list[Any]) -> Shape | None:
        """A later step's sizes, or None if its inputs differ from this one's in anything else."""
        operands, sequel = self.plan.request.operands, self.plan.form.sequel
        if sequel is None:
            return None
        for position in self.others:
            x, operand = inputs[position], operands[position]
            is_dense = x.flags.c_contiguous if type(x) is np.ndarray else type(x) is DeviceTensor
            if not is_dense or x.dtype != NUMPY_DTYPES[self.plan.inputs[position].dtype]:
                return None
            if len(x.shape) != len(operand.shape or ()):
                return None
            if operand.values is not None and np.ravel(x).tolist() != list(operand.values):
                return None
        return tuple([size for at in sequel.positions for size in inputs[at].shape])

    def plan_for(self, sizes: Shape) -> Plan | None:
        """The plan at other sizes, from the template, unless they fail its guards."""
        first, sequel = self.plan.request, self.plan.form.sequel
        request = Request(first.program, precision=first.precision, room=first.room)
        found = sequel and sequel.template(request, [*sizes, first.room])
        return found and found[0].in_form(self.plan.form, found[1])
