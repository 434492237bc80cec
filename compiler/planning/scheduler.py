"""Gives each loop nest its schedule, its kernel and its launch."""

import collections
import contextlib
import functools
import pickle
from collections.abc import Sequence
from typing import NamedTuple

from compiler.backends import backend_for
from compiler.codegen.kernel import Definition, LaunchConfig
from compiler.digests import digest_of
from compiler.dtypes import INT64, UINT32
from compiler.errors import Fault
from compiler.ir.hlo.rows import Batch
from compiler.ir.kinds import Stage
from compiler.ir.loops import Fusion
from compiler.ir.printing.stages import print_nest
from compiler.ir.provenance import current_provenance
from compiler.ir.rewrite import walk
from compiler.ir.serial import SerialFusion, SerialNest
from compiler.ir.sizes import largest
from compiler.ir.value import Value
from compiler.ir.verify import verify
from compiler.passes.fusion.bufferise import STATUS, LaunchRules, bufferise
from compiler.passes.setups import Hoisted
from compiler.plan import Kernel, Setup, Tensor
from compiler.planning.lowering import ready_to_fuse
from compiler.steps import Buffer, Launch, Scalar, Steps, renamed
from compiler.targets import STATIC_SHARED_BYTES

AnyFusion = Fusion | SerialFusion


class Launches(NamedTuple):
    scratch_bytes: tuple[int, ...]
    steps: Steps
    status: int | None


class Scheduler:
    """Collects one plan's kernels. Equal nests under equal schedules share a kernel.

    With an `entry`, the plan is one unranked kernel, which has that name.
    """

    def __init__(self, target: str, entry: str | None, batch: Batch | None) -> None:
        self.target, self.entry, self._batch = target, entry, batch
        self._uses = collections.Counter[tuple[AnyFusion, ...]]()
        self.kernels: dict[Definition, Kernel] = {}
        # What each fault writes to the status word.
        self.faults: dict[Fault, int] = {}
        self._scheduled: dict[tuple[AnyFusion, ...], Launch] = {}
        self._config = functools.cache(self._configured)
        self._setups: dict[Value, Setup] = {}

    def launches(self, outputs: Sequence[Value], inputs: Sequence[Value] | None = None) -> Launches:
        """The steps that compute the outputs. `inputs` is as for `bufferise`."""
        backend = backend_for(self.target)
        self._has_status = False
        can_share = functools.partial(backend.can_share, schedule=self._config)
        rules = LaunchRules(backend.alignment, self._launch, can_share)
        steps, scratch = bufferise(ready_to_fuse(outputs, backend, self._batch), rules, inputs)
        if not self._has_status:
            return Launches(tuple(scratch), tuple(steps), None)
        status = Buffer("scratch", len(scratch))
        placed = renamed(tuple(steps), lambda buffer: status if buffer == STATUS else buffer)
        return Launches((*scratch, backend.status_bytes), placed, status.position)

    def setup(self, hoisted: Hoisted) -> Setup:
        """The set-up for a formula. Layers that differ only in their weights share its launches."""
        formula, sources = hoisted
        if formula not in self._setups:
            provenance = current_provenance()
            with provenance.in_setup() if provenance else contextlib.nullcontext():
                launches, result = self.launches([formula]), Tensor(formula.dtype, formula.shape)
            key = digest_of(self.target, repr(result), repr(launches))
            self._setups[formula] = Setup(key, (), result, *launches)
        return self._setups[formula]._replace(sources=sources)

    def orders(self) -> tuple[tuple[object, int], ...]:
        """A plan's `orders`, for the launches so far.

        A sum whose order the backend cannot name matches only the same kernel at the same sizes.
        """
        found: list[tuple[object, int]] = []
        for fusions, times in self._uses.items() if self._batch else ():
            launch = self._scheduled[fusions]
            exact_launch = (
                launch.entry,
                tuple(x.value for x in launch.args if isinstance(x, Scalar)),
            )
            for fusion in fusions:
                if isinstance(fusion, SerialFusion):
                    found += [(exact_launch, times)] * _may_sum_floats(fusion.nest)
                elif sums := fusion.nest.rounded_sums:
                    order = backend_for(self.target).order(fusion, self._config(fusion))
                    found.append((order or exact_launch, times * len(sums)))
        return tuple(found)

    def _configured(self, fusion: AnyFusion) -> LaunchConfig:
        if self._batch and isinstance(fusion, Fusion):
            fusion = fusion._replace(has_rows=True)
        return backend_for(self.target).schedule(fusion)

    def _launch(self, fusions: tuple[AnyFusion, ...], buffers: Sequence[Buffer]) -> Launch:
        self._uses[fusions] += 1
        if (launch := self._scheduled.get(fusions)) is None:
            launch = self._scheduled[fusions] = self._schedule(fusions)
        self._has_status |= fusions[0].nest.has_status
        return launch._replace(args=(*buffers, *launch.args))

    def _schedule(self, fusions: tuple[AnyFusion, ...]) -> Launch:
        """A launch that lacks only its buffers, and so serves every layer that is alike."""
        configs, members, args = list(map(self._config, fusions)), [], list[Scalar]()
        shared = max(config.shared_bytes for config in configs)
        shared = shared if shared > STATIC_SHARED_BYTES else 0
        for fusion, config in zip(fusions, configs, strict=True):
            scalars = self._scalars(fusion, config)
            if len(fusions) > 1:
                scalars |= {
                    f"grid_{x}": Scalar(UINT32, n) for x, n in zip("xy", config.grid, strict=False)
                }
            signature = tuple([(argument, scalar.dtype) for argument, scalar in scalars.items()])
            parts = (config.schedule, signature, config.block, shared, config.resident_blocks)
            members.append(Definition("", fusion.nest, *parts))
            args += scalars.values()
        definition, config = members[0]._replace(siblings=tuple(members[1:])), configs[0]
        if definition not in self.kernels:
            self.kernels[definition] = self._kernel(definition)
        grid, block = config.grid, (config.block, 1, 1)
        if len(fusions) > 1:
            across, down, _ = zip(*(config.grid for config in configs), strict=True)
            grid = (largest(*across), largest(*down), len(fusions))
        is_nest = isinstance(fusions[0], SerialFusion)
        entry = self.kernels[definition].entry
        return Launch(entry, grid, block, tuple(args), shared, config.task_cost, is_nest)

    def _scalars(self, fusion: AnyFusion, config: LaunchConfig) -> dict[str, Scalar]:
        sizes = {f"size{i}": Scalar(INT64, size) for i, size in enumerate(fusion.sizes)}
        codes = [self.faults.setdefault(fault, len(self.faults) + 1) for fault in fusion.faults]
        return config.scalars | sizes | {f"fault{i}": Scalar(INT64, x) for i, x in enumerate(codes)}

    def _kernel(self, definition: Definition) -> Kernel:
        """The kernel is named after its own text alone, so that any program can share it."""
        nest = definition.nest
        verify([x for member in definition.members for x in member.nest.results], Stage.LHLO)
        digest = digest_of(self.target, self.entry or "", describe(definition))
        dtype = nest.buffers[nest.read_only] if nest.kind == "serial" else nest.results[0].dtype
        stem = f"{nest.kind}_{dtype}"
        entry = self.entry or f"{stem}_{digest[:12]}"
        pickled = pickle.dumps(definition._replace(name=entry))
        return Kernel(
            f"{stem.replace('_', '-')}-{self.target}-{digest}", entry, self.target, pickled
        )


def _may_sum_floats(nest: SerialNest) -> bool:
    """Whether it adds or multiplies floats. In a serial nest, any such step may be in a sum."""
    ops = {x.op for x in walk(nest.results) if x.dtype.kind in ("float", "complex")}
    return not ops.isdisjoint({"add", "mul", "fma"})


def describe(kernel: Definition) -> str:
    """The kernel's `lhlo`, with everything else that its code depends on."""
    scalars = ", ".join(f"{name}: {dtype}" for name, dtype in kernel.scalars)
    own = f"// {kernel.schedule}\n// scalars: {scalars}\n{print_nest(kernel.nest, kernel.name)}"
    return "\n// In the same launch:\n".join([own, *map(describe, kernel.siblings)])
