"""A GPU's proof, before it takes jobs, that each family of schedules agrees with the CPU."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from compiler.dtypes import parse_dtype
from compiler.request import Operand, Precision, Program, Request, Shape
from service.engine.engine import Engine
from service.errors import UnavailableError
from service.executor.tensors import DeviceTensor
from service.numbers import NUMPY_DTYPES
from service.system.deadline import Deadline, DeadlineError

_SECONDS = 120.0


class Case(NamedTuple):
    """Its operands x, y and z are small whole numbers, which add exactly in any order."""

    family: str
    expr: str
    dtype: str
    shapes: tuple[Shape, ...]
    # Only the cases that sum exponentials need a tolerance. Their results are about 1.
    tolerance: float = 0
    # Each run has new operands.
    runs: int = 1
    precision: Precision = "highest"


_PRODUCT = ((40, 336), (336, 80))
# A product gets large tiles only if it has one for each of an H100's multiprocessors.
_LARGE_TILES = ((132, 72, 48), (132, 48, 72))
_HEADS = ((2, 40, 32), (2, 136, 32), (2, 136, 32))
_LONG_CACHE = ((3, 32), (300, 32), (300, 32))
_CAUSAL = "Attention(x, y, z, causal=True)"
_CONVOLUTION = 'Conv2D(x, y, padding="SAME")'

CASES = (
    Case("elementwise", "tanh(x) * y", "float32", ((33, 67), (67,))),
    Case("transposing", "x.T + y", "float32", ((40, 70), (70, 40))),
    Case("sums along rows", "Sum(x, axis=1)", "int32", ((3, 2051),)),
    Case("sums down columns", "Sum(x, axis=0)", "int32", ((300, 256),)),
    Case("float sums along rows", "Sum(x, axis=1)", "float32", ((3, 2051),)),
    Case("float sums down columns", "Sum(x, axis=0)", "float32", ((300, 256),)),
    Case("softmax", "Softmax(x) * 100", "float32", ((5, 300),), 1e-4),
    # A program of several launches is a CUDA graph from its second run. Later ones update that.
    Case("graphs", "Cumsum(x) + Sum(x)", "int32", ((300,),), runs=4),
    Case("products", "x @ y", "float32", ((40, 520), (520, 24))),
    Case("float16 products", "x @ y", "float16", _PRODUCT),
    Case("bfloat16 products", "x.T @ y.T", "bfloat16", ((336, 40), (80, 336))),
    Case("int8 products", "x @ y", "int8", _PRODUCT),
    Case(
        "TF32 products",
        "x @ y + x @ z",
        "float32",
        ((40, 72), (72, 40), (72, 40)),
        precision="high",
    ),
    Case("products in large tiles", "x @ y", "float32", _LARGE_TILES),
    Case("float16 products in large tiles", "x @ y", "float16", _LARGE_TILES),
    Case("convolutions", _CONVOLUTION, "float16", ((1, 6, 7, 8), (3, 3, 8, 24))),
    Case("float16 attention", "Attention(x, y, z)", "float16", _HEADS, 4e-3),
    Case("attention", _CAUSAL, "float32", _HEADS, 1e-4),
    Case("TF32 attention", _CAUSAL, "float32", _HEADS, 4e-3, precision="high"),
    Case("attention of few queries", "Attention(x, y, z)", "float16", _LONG_CACHE, 4e-3),
    Case("scans", "Cumsum(x)", "int32", ((3000,),)),
    Case("sorts", "Sort(x)", "int32", ((9001,),)),
    Case("scatters", "TensorScatterAdd(x, y[:, :1], y)", "int32", ((5, 9), (70, 9))),
)


def check_gpu(engine: Engine) -> None:
    """Raises UnavailableError, which names the first family that fails."""
    for failure in failures(engine, CASES):
        raise UnavailableError(failure)


def failures(engine: Engine, cases: Iterable[Case]) -> Iterator[str]:
    """A message for each case that the GPU fails."""
    deadline, rng = Deadline(_SECONDS), np.random.default_rng(0)
    for case in cases:
        try:
            kept: list[DeviceTensor] = []
            runs = (_difference(engine, case, rng, kept, deadline) for _ in range(case.runs))
            found = next(filter(None, runs), None)
        except (UnavailableError, DeadlineError) as error:
            found = str(error)
        if found:
            what = f"{case.family} ({case.expr} on {case.dtype})"
            yield f"the GPU failed its self-check of {what}: {found}"


def _difference(
    engine: Engine,
    case: Case,
    rng: np.random.Generator,
    kept: list[DeviceTensor],
    deadline: Deadline,
) -> str | None:
    """How a run differs from the CPU's. Its result joins `kept`, so the next has a new address."""
    dtype = NUMPY_DTYPES[parse_dtype(case.dtype)]
    arrays = [rng.integers(-2, 3, shape).astype(dtype) for shape in case.shapes]
    operands = (Operand(name, case.dtype, x.shape) for name, x in zip("xyz", arrays, strict=False))
    request = Request(Program.of(expr=case.expr), tuple(operands), precision=case.precision)
    kept += engine.execute(request, arrays, "gpu", deadline, keep=[0]).outputs
    got = kept[-1].read(deadline).astype(np.float64)
    expected = engine.execute(request, arrays, "cpu", deadline).outputs[0].astype(np.float64)
    if not len(wrong := np.flatnonzero(~(abs(got - expected) <= case.tolerance))):
        return None
    return (
        f"{len(wrong)} of {got.size} results differ from the CPU's, "
        f"first {got.flat[wrong[0]]:g} for {expected.flat[wrong[0]]:g}"
    )
