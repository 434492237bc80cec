"""Putting together the files of an exported library."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from compiler import pipeline
from compiler.backends import backend_for
from compiler.backends.cpu import team
from compiler.backends.cpu.processor import portable
from compiler.codegen.stopwatch import Stopwatch
from compiler.errors import ProgramError, quoted
from compiler.export.embedding import DATA_ALIGNMENT, c_array, object_header
from compiler.export.header import Signature, header
from compiler.export.names import check_library_name
from compiler.export.plans import PlanPrinter, Slots
from compiler.export.sources import filled
from compiler.export.variants import Variant, find_variants
from compiler.float_mode import in_default_float_mode
from compiler.ir.sizes import SizeTrace, round_up
from compiler.plan import ALIGNMENT, Kernel, Plan, Tensor
from compiler.regions import size_names
from compiler.request import Limits, Request
from compiler.steps import each_launch
from compiler.targets import capability, parse_target

CPU = "cpu"

_CPU_LEVELS = {"x86-64-v4": 4, "x86-64-v3": 3}


class Export(NamedTuple):
    """What to export. A named size may have any value in a shape, and constants are built in."""

    request: Request
    name: str
    targets: tuple[str, ...]
    limits: Limits = Limits()
    output_names: tuple[str, ...] = ()

    @property
    def id(self) -> str:
        return "an export"


class Library(NamedTuple):
    """Each file but the Makefile has the library's name, so that libraries can share a folder."""

    files: dict[str, bytes]
    # This file has only its header so far. The caller appends the weights. `weight_offsets` maps
    # each one's position among the operands to its offset from the header's end.
    weights_file: str | None
    weight_offsets: dict[int, int]


class _Target(NamedTuple):
    name: str
    variants: list[Variant]

    @property
    def stem(self) -> str:
        return self.name.replace("-", "_")

    @property
    def kernels(self) -> list[Kernel]:
        return list(
            {kernel.id: kernel for x in self.variants for kernel in x.plan.kernels}.values()
        )

    @property
    def setups(self) -> dict[tuple[str, tuple[int, ...]], Plan]:
        """Each distinct set-up of its plans, as a plan of its own, by its key and sources."""
        plans = [variant.plan for variant in self.variants]
        return {(x.key, x.sources): plan.of_setup(x) for plan in plans for x in plan.setups}


def parse_targets(spellings: Sequence[str]) -> tuple[str, ...]:
    """Gives "cpu" alone, or GPU architectures from the newest down. An entry may list several."""
    words = [word.strip().lower() for entry in spellings for word in entry.split(",")]
    if not words or (CPU in words and set(words) != {CPU}):
        raise ProgramError(
            f'a library is for "cpu" or for GPUs such as "sm_80", not for {quoted(words)}: '
            "their functions differ, so export one library for each"
        )
    if CPU in words:
        return (CPU,)
    return tuple(sorted(set(map(parse_target, words)), key=lambda x: (capability(x), x))[::-1])


@in_default_float_mode
def export(what: Export) -> Library:
    check_library_name(what.name)
    names = parse_targets(what.targets)
    is_gpu = names != (CPU,)
    targets = [
        _Target(name, find_variants(what.request, name, what.limits))
        for name in (names if is_gpu else _CPU_LEVELS)
    ]
    plan = targets[0].variants[0].plan
    if plan.steps is None:
        raise ProgramError("give each input a shape, in which a size may be a name such as N")
    return _LibraryWriter(what, targets, is_gpu).library()


class _LibraryWriter:
    def __init__(self, what: Export, targets: list[_Target], is_gpu: bool) -> None:
        self.name, self.targets, self.is_gpu = what.name, targets, is_gpu
        plan = targets[0].variants[0].plan
        weights = [at for at, operand in enumerate(what.request.operands) if operand.constant]
        self.given = [at for at in range(len(plan.inputs)) if at not in weights]
        offsets, self.weight_bytes = _weight_offsets([plan.inputs[at] for at in weights])
        self.offsets = dict(zip(weights, offsets, strict=True))
        self.outputs = range(len(plan.inputs), len(plan.inputs) + len(plan.outputs))
        self.scratch = self.outputs.stop + max(len(target.setups) for target in targets)
        named = itertools.zip_longest(plan.outputs, what.output_names)
        self.signature = Signature(
            what.name,
            is_gpu,
            [plan.inputs[at] for at in self.given],
            [tensor._replace(name=name) for tensor, name in named],
            size_names(what.request),
        )

    def library(self) -> Library:
        code = dict(self._cubins() if self.is_gpu else self._objects())
        weights_file = f"{self.name}.weights.o" if self.offsets else None
        if weights_file:
            code[weights_file] = object_header(f"{self.name}_km_weights", self.weight_bytes)
        source = [self._runtime(), *self._plans(), *self._images(code), *self._entry_points()]
        texts = {
            f"{self.name}.h": header(self.signature, [target.name for target in self.targets]),
            f"{self.name}.c": "\n".join(source),
            "Makefile": filled("Makefile.txt", self.name),
            f"{self.name}.kernelmill.mk": filled(
                "library.mk",
                self.name,
                objects=" ".join(name for name in code if name.endswith(".o")),
                libraries="-ldl" if self.is_gpu else "-pthread",
            ),
        }
        files = {name: text.encode() for name, text in texts.items()} | code
        return Library(files, weights_file, self.offsets)

    def _symbol(self, target: _Target, number: int) -> str:
        return f"{self.name}_km_{target.stem}_{number}"

    def _objects(self) -> Iterator[tuple[str, bytes]]:
        """Object files whose symbols start with the library's name, so libraries link together."""
        for target in self.targets:
            backend = backend_for(target.name)
            kernels = [
                pipeline.scalarised(kernel)._replace(name=self._symbol(target, number))
                for number, kernel in enumerate(target.kernels)
            ]
            module = backend.emit(kernels).replace("define void @", "define hidden void @")
            yield f"{self.name}.{target.stem}.o", backend.assemble(module, Stopwatch()).binary
        processor = portable(self.targets[-1].name)
        yield f"{self.name}.team.o", team.team_object(processor, f"{self.name}_km_")

    def _cubins(self) -> Iterator[tuple[str, bytes]]:
        for target in self.targets:
            code = pipeline.build_module(target.kernels, target.name)
            yield f"{self.name}.{target.stem}.cubin", code.binary
            yield f"{self.name}.{target.stem}.ptx", (code.ptx or "").encode()

    def _images(self, code: Mapping[str, bytes]) -> Iterator[str]:
        """The cubins and the PTX that `create` may load, as arrays."""
        for _, target, image in self._choices():
            if image:
                yield c_array(
                    f"km_{target.stem}_{image}", code[f"{self.name}.{target.stem}.{image}"]
                )

    def _runtime(self) -> str:
        plans = [variant.plan for target in self.targets for variant in target.variants]
        plans += [plan for target in self.targets for plan in target.setups.values()]
        common = filled(
            "common.c",
            self.name,
            buffers=self.scratch + max(len(x.scratch_bytes) for x in plans),
            most_arguments=max(map(_most_arguments, plans)),
        )
        if self.is_gpu:
            kernels = max(1, *(len(target.kernels) for target in self.targets))
            return common + filled("gpu.c", self.name, kernels=kernels, alignment=ALIGNMENT)
        return common + filled(
            "cpu.c",
            self.name,
            patience=team.PATIENCE,
            thread_work=team.THREAD_WORK,
            claims=team.CLAIMS_PER_THREAD,
            team_words=team.team_words(0),
            seat_words=team.team_words(1) - team.team_words(0),
        )

    def _plans(self) -> Iterator[str]:
        for target in self.targets:
            stem, entries = target.stem, [kernel.entry for kernel in target.kernels]
            kernels: Mapping[str, str]
            if self.is_gpu:
                kernels = {entry: str(number) for number, entry in enumerate(entries)}
                listed = "".join(f'\n    "{entry}",' for entry in entries)
                yield f"static const char *const km_{stem}_entries[] = {{{listed}\n    NULL\n}};"
            else:
                kernels = {x: self._symbol(target, number) for number, x in enumerate(entries)}
                yield "".join(f"KM_HIDDEN km_kernel {symbol};\n" for symbol in kernels.values())
            yield from self._target_plans(target, kernels)

    def _target_plans(self, target: _Target, kernels: Mapping[str, str]) -> Iterator[str]:
        """A target's plans, and a function that prepares a handle by running their set-ups."""
        stem, setups = target.stem, target.setups
        derived = {key: slot for slot, key in enumerate(setups, self.outputs.stop)}

        def printed(
            name: str, variant: Variant, inputs: Sequence[int], outputs: Sequence[int]
        ) -> str:
            printer = PlanPrinter(
                variant, Slots(inputs, outputs, self.scratch), kernels, self.is_gpu
            )
            return printer.function_text(name, self.name)

        names = [f"km_{stem}_plan{number}" for number in range(len(target.variants))]
        for name, variant in zip(names, target.variants, strict=True):
            results = [derived[x.key, x.sources] for x in variant.plan.setups]
            yield printed(name, variant, [*range(self.outputs.start), *results], self.outputs)
        yield f"static km_plan *const km_{stem}_plans[] = {{{', '.join([*names, 'NULL'])}}};\n"
        lines = []
        for key, plan in setups.items():
            name = f"km_{stem}_setup{derived[key]}"
            yield printed(name, Variant(plan, SizeTrace(), []), key[1], [derived[key]])
            size = plan.outputs[0].nbytes
            lines += [f"KM_TRY(km_reserve(self, &self->buffers, {derived[key]}, {size}));"]
            lines += [f"KM_TRY({name}(self, NULL));"]
        lines += [f"self->plans = km_{stem}_plans;", "return km_settle(self);"]
        yield _function(f"static int km_{stem}_start({self.name}_t *self)", lines)

    def _choices(self) -> Iterator[tuple[str, _Target, str | None]]:
        """The C test of the hardware, the target and the image to load, from the best down."""
        for target in self.targets:
            if not self.is_gpu:
                yield f"km_level() >= {_CPU_LEVELS[target.name]}", target, None
            elif target.name.endswith("a"):
                yield f"self->capability == {capability(target.name)}", target, "cubin"
            else:
                # A cubin runs on the later cards of its own major version.
                least = capability(target.name)
                test = f"self->capability >= {least} && self->capability / 10 == {least // 10}"
                yield test, target, "cubin"
        for target in self.targets if self.is_gpu else ():
            if target.name[-1].isdigit():
                yield f"self->capability >= {capability(target.name)}", target, "ptx"

    def _entry_points(self) -> Iterator[str]:
        name, lines = self.name, list[str]()
        if self.offsets:
            yield f"KM_WEIGHTS({name}_km_weights);\n"
            lines += ["uint64_t weights;"]
            lines += [f"KM_TRY(km_resident(self, km_weights, {self.weight_bytes}, &weights));"]
            lines += [
                f"self->buffers.address[{at}] = weights + {x};" for at, x in self.offsets.items()
            ]
        for test, target, image in self._choices():
            arguments = f"km_{target.stem}_{image}, km_{target.stem}_entries"
            lines += [
                f"if ({test}) {{",
                *[f"    KM_TRY(km_load(self, {arguments}));"] * bool(image),
            ]
            lines += [f"    return km_{target.stem}_start(self);", "}"]
        lines += [f"return {name.upper()}_BAD_DEVICE;"]
        yield _function(f"static int km_choose_plans({name}_t *self)", lines)
        yield _function(self.signature.declaration(self.signature.generic_names), self._run())
        yield _function(
            f"const char *{name}_last_fault(const {name}_t *self)",
            ['return self && self->faults.found ? self->faults.found : "";'],
        )

    def _run(self) -> list[str]:
        generic_names, places = self.signature.generic_names, [*self.given, *self.outputs]
        lines = [f"const int64_t sizes[] = {{{', '.join(generic_names[len(places) :]) or 0}}};"]
        lines += [f"if (!self) return {self.name.upper()}_BAD_ARGUMENT;"]
        lines += ["self->faults.found = NULL;"]
        pointers = zip(places, generic_names, strict=False)
        lines += [f"self->buffers.address[{at}] = (uintptr_t){stem};" for at, stem in pointers]
        run = "km_run_plans(self, self->plans, sizes)"
        if not self.is_gpu:
            return [*lines, f"return {run};"]
        lines += ["self->stream = stream;", "KM_TRY(km_enter(self));"]
        return [*lines, f"return km_leave(self, {run});"]


def _weight_offsets(tensors: Sequence[Tensor]) -> tuple[list[int], int]:
    """Where each weight starts if they lie one after another, and where the last ends."""
    offsets, end = [], 0
    for tensor in tensors:
        offsets.append(round_up(end, DATA_ALIGNMENT))
        end = offsets[-1] + tensor.nbytes
    return offsets, end


def _function(declaration: str, lines: Sequence[str]) -> str:
    return "\n    ".join([f"{declaration} {{", *lines]) + "\n}\n"


def _most_arguments(plan: Plan) -> int:
    return max((len(x.args) for x in each_launch(plan.steps)), default=1)
