"""Compiling a part of the op and dtype matrix before anyone asks for it."""

import itertools
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from compiler import pipeline
from compiler.dtypes import DTYPES, DType, in_order, names, parse_dtype
from compiler.errors import ProgramError
from compiler.frontend.names import all_ops, find_op
from compiler.ops.table import REQUIRED, Op
from compiler.plan import Plan
from compiler.request import Program, Request
from compiler.targets import gpu_targets, parse_target
from service.engine.engine import Engine
from service.errors import UnavailableError

# These give the kernel for any rank, and the one for operands that are all of one shape.
_ELEMENTWISE_SHAPES = (None, (4096,))
# Other ops' kernels depend on more than can be guessed: these are for their default attributes.
_OTHER_SHAPES = ((1024, 1024),)


def choose_plans(ops: Sequence[str], dtypes: Sequence[str], targets: Sequence[str]) -> list[Plan]:
    """One plan for each distinct kernel. With no ops or no dtypes named, all are meant."""
    chosen_ops = [find_op(name) for name in ops] or [op for op in all_ops() if op.elementwise]
    chosen_dtypes = {parse_dtype(name) for name in dtypes} or set(DTYPES)
    plans = {
        plan.id: plan
        for op, target in itertools.product(chosen_ops, chosen_targets(targets))
        for request in _requests(op, chosen_dtypes)
        for plan in [_plan(request, op, target)]
    }
    if not plans:
        raise ProgramError(f"none of those ops accepts {names(chosen_dtypes)}")
    return list(plans.values())


def compile_all(engine: Engine, plans: Sequence[Plan], threads: int) -> Iterator[bool]:
    """Whether each kernel was cached already. Stops if the kernels are not being kept."""
    pool = ThreadPoolExecutor(threads)
    try:
        for cached in pool.map(lambda plan: engine.compile_plan(plan).cached, plans):
            check_kept(engine)
            yield cached
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def chosen_targets(words: Sequence[str]) -> Sequence[str]:
    return gpu_targets() if "all" in words else list(map(parse_target, words))


def check_kept(engine: Engine) -> None:
    """Raise if the cache has failed, since what is compiled would then be lost."""
    if failure := engine.cache.last_failure or engine.cache.private.last_failure:
        raise UnavailableError(f"cannot use the shared cache: {failure}")


def _requests(op: Op, dtypes: set[DType]) -> Iterator[Request]:
    needs_result_type = any(attr.name == "to" and attr.default is REQUIRED for attr in op.attrs)
    all_attrs = [{"to": to.name} for to in in_order(dtypes)] if needs_result_type else [{}]
    shapes = _ELEMENTWISE_SHAPES if op.elementwise else _OTHER_SHAPES
    for dtype, attrs, shape in itertools.product(in_order(op.dtypes & dtypes), all_attrs, shapes):
        yield Request(Program.of(op.name, attrs=attrs), (), dtype.name, shape)


def _plan(request: Request, op: Op, target: str) -> Plan:
    try:
        return pipeline.plan(request, target)
    except ProgramError:
        raise ProgramError(
            f"{op.name}'s kernel depends on attributes or shapes that cannot be guessed; "
            "it compiles on first use, or with a request to /v1/compile"
        ) from None
