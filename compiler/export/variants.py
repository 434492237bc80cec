"""The plans that together serve every value of a program's named sizes.

Each serves one region of sizes, which are those that pass its guards.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from compiler.errors import LimitError, ProgramError
from compiler.ir.sizes import SizeTrace, Symbolic
from compiler.plan import Plan
from compiler.regions import MOST_NAMES, MOST_REGIONS, explore, first_points, size_names
from compiler.request import Limits, Request
from compiler.templates.families import trace_plan


class Variant(NamedTuple):
    plan: Plan
    trace: SizeTrace
    # Each named size is a symbol here, or else the 0 or 1 that this plan is for.
    sizes: list[int]

    @property
    def is_general(self) -> bool:
        return all(isinstance(size, Symbolic) for size in self.sizes)


def find_variants(request: Request, target: str, limits: Limits) -> list[Variant]:
    """The plans, with the most general first. Raises the program's own error if none fits."""
    names = size_names(request)
    if len(names) > MOST_NAMES:
        raise LimitError(f"{len(names)} named sizes are over the limit of {MOST_NAMES}")
    variants: list[Variant] = []
    errors: list[tuple[ProgramError, dict[str, int]]] = []

    def plan_for(sized: Request, trace: SizeTrace) -> Plan:
        plan = trace_plan(sized, target, limits, trace)
        plan.check_whole()
        if varying := [at for at, output in enumerate(plan.outputs) if output.varying]:
            raise ProgramError(
                f"output {varying[0]} has a size that data decides, which a library cannot "
                "return: give it a fixed size, as np.where(mask, x, 0) has"
            )
        return plan

    for region, found in explore(request, plan_for, first_points(len(names))):
        if isinstance(found, ProgramError):
            errors.append((found, dict(zip(names, region.point, strict=True))))
        else:
            variants.append(Variant(found, region.trace, _named_sizes(found.request, names)))
        if len(variants) + len(errors) > MOST_REGIONS or region.is_pinned:
            raise ProgramError(
                f"the program needs other kernels for nearly every value of {', '.join(names)}, "
                "as when a size bounds a loop that is unrolled: give that size as a number"
            )
    if not any(x.is_general for x in variants):
        fault, values = errors[0]
        if shown := [f"{name} = {x}" for name, x in values.items() if str(x) in str(fault)]:
            fault.cause += f" (trying {', '.join(shown)})"
        raise fault
    return sorted(variants, key=lambda x: not x.is_general)


def _named_sizes(request: Request, names: Sequence[str]) -> list[int]:
    pairs = [zip(x.size_names, x.shape or (), strict=False) for x in request.operands]
    return list(map(dict(itertools.chain(*pairs)).__getitem__, names))
