"""A plan as a C function, which tests its guards, works out its sizes and makes its launches."""

import itertools
import string
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from compiler.errors import Fault
from compiler.export.variants import Variant
from compiler.ir.printing.sizes import SizePrinter
from compiler.ir.sizes import Function, Symbolic
from compiler.steps import Buffer, If, Launch, Repeat, Steps, While, folded

_TRIPS_PER_CHECK = 256
_PLAIN = frozenset(f"{string.ascii_letters}{string.digits} ,.:'()[]+-=<>_".encode())


class Slots(NamedTuple):
    """Where a plan's buffers are in the handle's table of them."""

    inputs: Sequence[int]
    outputs: Sequence[int]
    # The scratch buffers start here. The slots before are shared, and a plan may leave some unused.
    scratch: int

    def of(self, buffer: Buffer) -> int:
        if buffer.kind == "scratch":
            return self.scratch + buffer.position
        return (self.inputs if buffer.kind == "input" else self.outputs)[buffer.position]


class PlanPrinter(SizePrinter):
    """Prints one plan as C. `kernels` maps each kernel's entry point to a C expression for it."""

    def __init__(
        self, variant: Variant, slots: Slots, kernels: Mapping[str, str], is_gpu: bool
    ) -> None:
        super().__init__(variant.trace)
        self.variant, self.slots, self.kernels, self.is_gpu = variant, slots, kernels, is_gpu

    def definition(self, name: str, formula: str) -> str:
        return f"KM_MAYBE_UNUSED const km_wide {name} = {formula};"

    def refusal(self, condition: str) -> str:
        return f"if (overflow || !({condition})) return KM_OTHER_SIZES;"

    def function(self, function: Function, operands: Sequence[str]) -> str:
        return f"km_{function}({', '.join(operands)}, &overflow)"

    def product(self, factors: Sequence[str]) -> str:
        *others, last = factors
        return f"km_mul({self.product(others)}, {last}, &overflow)" if others else last

    def number(self, number: int) -> str:
        if abs(number) < 2**63:
            return str(number)
        high, low = divmod(number, 2**62)
        return f"((km_wide){self.number(high)} * {2**62} + {low})"

    def function_text(self, name: str, library: str) -> str:
        plan, given = self.variant.plan, self.slots.scratch
        self.check(self.variant.sizes)
        places = [*self.slots.inputs, *self.slots.outputs]
        tensors = dict(zip(places, (*plan.operands, *plan.outputs), strict=True))
        nbytes = [tensors[at].nbytes if at in tensors else 0 for at in range(given)]
        nbytes += plan.scratch_bytes
        status = -1 if plan.status is None else given + plan.status
        work = [
            *(_fault_table(plan.faults, library) if status >= 0 else ()),
            f"KM_TRY(km_begin(self, {self._array(nbytes)}, {given}, {len(nbytes)}, {status}));",
            *self._steps(plan.steps or (), status),
            f"return km_end(self, {status});",
        ]
        lines = ["int overflow = 0;", "(void)sizes;", *self.lines, self.refusal("1"), *work]
        body = "".join(f"    {line}\n" for line in lines)
        return f"static int {name}({library}_t *self, const int64_t *sizes) {{\n{body}}}\n"

    def _steps(self, steps: Steps, status: int) -> list[str]:
        trips = (f"trip{number}" for number in itertools.count())

        def indented(lines: list[str]) -> list[str]:
            return [f"    {line}" for line in lines]

        def read(flag: Buffer) -> str:
            return f"KM_TRY(km_read_flag(self, {self.slots.of(flag)}, {status}, &flag));"

        def repeat(step: Repeat, body: list[str]) -> list[str]:
            trip = next(trips)
            head = f"for (int64_t {trip} = 0; {trip} < {self._word(step.times)}; {trip}++) {{"
            # A fault must not wait for the end of a long loop, but each check makes a GPU wait.
            check = f"if (({trip} + 1) % {_TRIPS_PER_CHECK} == 0) KM_TRY(km_end(self, {status}));"
            return [head, *indented([*body, *[check] * (status >= 0)]), "}"]

        def loop(step: While, body: list[str]) -> list[str]:
            return ["for (;;) {", *indented([read(step.flag), "if (!flag) break;", *body]), "}"]

        def branch(step: If, then: list[str], otherwise: list[str]) -> list[str]:
            arms = ["if (flag) {", *indented(then), "} else {", *indented(otherwise), "}"]
            return [read(step.flag), *arms]

        def launch(step: Launch) -> list[str]:
            return [f"KM_TRY(km_launch(self, {self._launch(step)}));"]

        return ["KM_MAYBE_UNUSED int flag = 0;", *folded(steps, launch, repeat, loop, branch)]

    def _launch(self, launch: Launch) -> str:
        buffers = [self.slots.of(x) for x in launch.args if isinstance(x, Buffer)]
        values = [*buffers, *(x.value for x in launch.args if not isinstance(x, Buffer))]
        if self.is_gpu:
            geometry = self._array([*launch.grid, *launch.block, launch.shared_bytes])
        else:
            geometry = f"{self._word(launch.grid[0])}, {self._word(launch.task_cost)}"
        counts = f"{len(buffers)}, {len(values)}"
        return f"{self.kernels[launch.entry]}, {geometry}, {counts}, {self._array(values)}"

    def _word(self, size: int) -> str:
        """A size as a C int64_t. A kernel's scalar argument has only those low 64 bits."""
        is_plain = not isinstance(size, Symbolic) and abs(size) < 2**63
        return self.size(size) if is_plain else f"(int64_t){self.size(size)}"

    def _array(self, sizes: Sequence[int]) -> str:
        return f"(const int64_t[]){{{', '.join(map(self._word, sizes))}}}"


def _fault_table(faults: Sequence[Fault], library: str) -> list[str]:
    statuses = [f"{library.upper()}_BAD_{'INDEX' if x.is_index else 'DATA'}" for x in faults]
    rows = [
        f"    {{{a}, {_literal(str(b.error()))}}}," for a, b in zip(statuses, faults, strict=True)
    ]
    table = ["static const km_fault faults[] = {", *rows, "};", "self->faults.possible = faults;"]
    return table if rows else []


def _literal(text: str) -> str:
    """A message may hold the user's own words, so all but the plainest bytes are escaped."""
    encoded = text.encode(errors="replace")
    return '"' + "".join(chr(x) if x in _PLAIN else f"\\{x:03o}" for x in encoded) + '"'
