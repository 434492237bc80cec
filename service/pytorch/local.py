"""Running a part in this process."""

import collections
import functools
import itertools
import sys
import weakref
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from compiler.request import Limits, Operand, Precision, Program, Request, Shape
from kernel_cache.lru import Lru
from kernelmill.profiles import current_profile
from service.devices.cpu import CpuDevice
from service.engine import Engine, Weight
from service.errors import UnavailableError
from service.executor.rerun import Rerun
from service.models.spilled_weights import is_spilled, private_weights
from service.pytorch.frozen import Frozen
from service.pytorch.options import Options
from service.pytorch.programs import Input, PartProgram
from service.pytorch.tensors import StaticArrays, host_array, host_tensor, in_memory_order

_REMEMBERED_SHAPES = 256
# Fewer sizes than this may be equal by chance, and would be planned again once they differ.
_LEAST_ALIKE = 4


@functools.cache
def engine_for(threads: int, gpu: int | None) -> Engine:
    """On as many cores as PyTorch uses, and on the GPU with this number, if any."""
    # Limits protect a service from its callers. Here the only one is the machine's memory.
    limits = Limits(expression_ops=sys.maxsize // 64, scalar_instructions=sys.maxsize)
    new = functools.partial(
        Engine, cpu=CpuDevice(threads), limits=limits, max_output_bytes=sys.maxsize
    )
    if gpu is None:
        return new()
    with torch.cuda.device(gpu if torch.cuda.is_available() else -1):
        engine = new(gpu="auto")
    if engine.gpu is None or engine.gpu.dlpack_device[1] != gpu:
        raise UnavailableError(
            f"Kernelmill cannot open GPU {gpu}: it needs the `gpu` extra, and sm_75 or later"
        )
    return engine


def runner_for(program: PartProgram, options: Options) -> "_Runner":
    if program.device.type == "cuda" and options.device != "cpu":
        return _GpuRunner(program, engine_for(torch.get_num_threads(), program.device.index))
    gpu = 0 if options.device == "gpu" else None
    return _HostRunner(program, engine_for(torch.get_num_threads(), gpu))


class _Runner:
    def __init__(self, program: PartProgram, engine: Engine, first_constant: int) -> None:
        self._program, self._engine = program, engine
        self._text = Program(expr=program.text, is_model=True)
        self._operands = [
            Operand(x.name, x.dtype, x.example, constant=at >= first_constant)
            for at, x in enumerate(program.inputs)
        ]
        self._varying = [at for at, x in enumerate(program.inputs) if x.shape != x.example]

    def __call__(self, arguments: Sequence[Any], precision: Precision) -> list[torch.Tensor]:
        raise NotImplementedError

    def _request(self, precision: Precision, *shapes: Shape) -> Request:
        """For these shapes of the inputs whose shapes vary."""
        operands, inputs = list(self._operands), self._program.inputs
        formulas = [size for at in self._varying for size in inputs[at].shape]
        names = _size_names(dict(zip(formulas, itertools.chain(*shapes), strict=True)))
        for at, shape in zip(self._varying, shapes, strict=True):
            own = tuple(map(names.get, inputs[at].shape))
            operands[at] = operands[at]._replace(shape=shape, size_names=own)
        return Request(self._text, tuple(operands), precision=precision)


def _size_names(sizes: dict[int | str, int]) -> dict[int | str, str]:
    """Dynamo gives each layer's cache a length of its own. As one name, they plan as one layer."""
    named = {formula: size for formula, size in sizes.items() if isinstance(formula, str)}
    counts, first = collections.Counter(named.values()), dict[int, str]()
    return {
        formula: first.setdefault(size, formula) if counts[size] >= _LEAST_ALIKE else formula
        for formula, size in named.items()
    }


class _GpuRunner(_Runner):
    """CUDA tensors come and go by DLPack, so a parameter is read where it lies, frozen or not."""

    def __init__(self, program: PartProgram, engine: Engine) -> None:
        super().__init__(program, engine, len(program.inputs))

    def __call__(self, arguments: Sequence[Any], precision: Precision) -> list[torch.Tensor]:
        values: list[Any] = [
            self._engine.borrowed(in_memory_order(x, spec))
            if getattr(x, "is_cuda", False)
            else host_array(x, spec)
            for x, spec in zip(arguments, self._program.inputs, strict=True)
        ]
        request = self._request(precision, *[values[at].shape for at in self._varying])
        kept = range(len(self._program.outputs))
        outputs = self._engine.execute(request, values, "gpu", keep=kept).outputs
        return [torch.from_dlpack(outputs[at]) for at in kept]


class _Constants(NamedTuple):
    weights: list[Weight]
    # By precision and shapes, a quicker way to repeat a call.
    reruns: Lru[Hashable, Rerun]


class _HostRunner(_Runner):
    def __init__(self, program: PartProgram, engine: Engine) -> None:
        super().__init__(program, engine, program.first_frozen)
        self._device = "gpu" if engine.gpu else "cpu"
        # Only the host's tensors can be read by their addresses.
        first_static = (
            program.first_static if program.device.type == "cpu" else program.first_frozen
        )
        self._static, self._frozen = (
            slice(first_static, program.first_frozen),
            slice(program.first_frozen, None),
        )
        self._specs, self._in_place = (
            program.inputs[:first_static],
            StaticArrays(program.inputs[self._static]),
        )
        self._constants = Frozen(
            functools.partial(_constants, engine, program.inputs[self._frozen])
        )

    def __call__(self, arguments: Sequence[Any], precision: Precision) -> list[torch.Tensor]:
        arrays = [
            *map(host_array, arguments, self._specs),
            *self._in_place(arguments[self._static]),
        ]
        weights, reruns = self._constants(arguments[self._frozen])
        shapes = [arrays[at].shape for at in self._varying]
        key = precision, *shapes
        rerun = reruns.get(key) if current_profile() is None else None
        if rerun is None or (outputs := rerun(arrays)) is None:
            request, values = self._request(precision, *shapes), [*arrays, *weights]
            outputs = self._engine.execute(request, values, self._device).outputs
            if rerun := self._engine.rerun(request, values, self._device):
                reruns.put(key, rerun)
        return list(map(host_tensor, outputs))


class _Snapshot:
    """A frozen tensor's value. Every graph that takes the tensor shares its packed forms."""

    def __init__(self, engine: Engine, weight: Weight) -> None:
        self.weight = weight
        for cache in engine.weights.values():
            weakref.finalize(self, cache.forget, [weight.digest]).atexit = False


# For each frozen tensor, its snapshots by the engine and the type that they were taken for.
_snapshots = WeakIdKeyDictionary()


def _constants(
    engine: Engine, specs: Sequence[Input], tensors: Sequence[torch.Tensor]
) -> _Constants:
    taken = [_snapshots.setdefault(x, {}) for x in tensors]
    keys = [(engine, x.dtype, x.example, x.order) for x in specs]
    new = [at for at, key in enumerate(keys) if key not in taken[at]]
    arrays = [host_array(tensors[at], specs[at]) for at in new]
    arrays = arrays if is_spilled(arrays) else [x.copy() for x in arrays]
    for at, weight in zip(new, private_weights(arrays), strict=True):
        taken[at].setdefault(keys[at], _Snapshot(engine, weight))
    weights = [own[key].weight for own, key in zip(taken, keys, strict=True)]
    return _Constants(weights, Lru(_REMEMBERED_SHAPES))
