"""A GPU's proof, before it takes jobs, that each family of schedules agrees with the CPU."""

from typing import NamedTuple

import numpy as np

from compiler.dtypes import parse_dtype
from compiler.request import Operand, Program, Request, Shape
from service.engine import Engine
from service.errors import UnavailableError
from service.numbers import NUMPY_DTYPES
from service.system.deadline import Deadline, DeadlineError

_SECONDS = 120.0


class Case(NamedTuple):
    """Its operands x, y and z are small whole numbers, which add exactly in any order."""

    family: str
    expr: str
    dtype: str
    shapes: tuple[Shape, ...]
    # For results of about 1, where exponentials are summed.
    tolerance: float = 0


_PRODUCT = ((40, 336), (336, 80))
_HEADS = ((2, 40, 32), (2, 136, 32), (2, 136, 32))
_CONVOLUTION = 'Conv2D(x, y, padding="SAME")'

CASES = (
    Case("elementwise", "tanh(x) * y", "float32", ((33, 67), (67,))),
    Case("transposing", "x.T + y", "float32", ((40, 70), (70, 40))),
    Case("sums along rows", "Sum(x, axis=1)", "int32", ((3, 2051),)),
    Case("sums down columns", "Sum(x, axis=0)", "int32", ((300, 256),)),
    Case("products", "x @ y", "float32", ((40, 520), (520, 24))),
    Case("float16 products", "x @ y", "float16", _PRODUCT),
    Case("bfloat16 products", "x.T @ y.T", "bfloat16", ((336, 40), (80, 336))),
    Case("int8 products", "x @ y", "int8", _PRODUCT),
    Case("convolutions", _CONVOLUTION, "float16", ((1, 6, 7, 8), (3, 3, 8, 24))),
    Case("float16 attention", "Attention(x, y, z)", "float16", _HEADS, 4e-3),
    Case("attention", "Attention(x, y, z)", "float32", _HEADS, 1e-4),
    Case("scans", "Cumsum(x)", "int32", ((3000,),)),
    Case("sorts", "Sort(x)", "int32", ((9001,),)),
    Case("scatters", "TensorScatterAdd(x, y[:, :1], y)", "int32", ((5, 9), (70, 9))),
)


def check_gpu(engine: Engine) -> None:
    """Raises UnavailableError, which names the first family that fails."""
    deadline, rng = Deadline(_SECONDS), np.random.default_rng(0)
    for family, expr, dtype, shapes, tolerance in CASES:
        arrays = [rng.integers(-2, 3, x).astype(NUMPY_DTYPES[parse_dtype(dtype)]) for x in shapes]
        operands = (Operand(name, dtype, x) for name, x in zip("xyz", shapes, strict=False))
        request = Request(Program.of(expr=expr), tuple(operands))
        failure = f"the GPU failed its self-check of {family} ({expr} on {dtype})"
        try:
            got, expected = (
                engine.execute(request, arrays, device, deadline).outputs[0].astype(np.float64)
                for device in ("gpu", "cpu")
            )
        except (UnavailableError, DeadlineError) as error:
            raise UnavailableError(f"{failure}: {error}") from None
        if len(wrong := np.flatnonzero(~(abs(got - expected) <= tolerance))):
            raise UnavailableError(
                f"{failure}: {len(wrong)} of {got.size} results differ from the CPU's, "
                f"first {got.flat[wrong[0]]:g} for {expected.flat[wrong[0]]:g}"
            )
