"""Float sums, means and products that must not overflow or underflow on the way to their result.

Each becomes two results of one reduction: `scaled`, and the `scale` that restores it. A sum's scale
is a factor, and a product's is an exponent of two. Usually the scale changes nothing: see
`codegen/reductions.py`. Splits hand on both, so terms may come with scales of their own.

    mean(x)    ->    scaled / n * scale, where sum(x) = scaled * scale
    prod(x)    ->    ldexp(scaled, scale)
"""

from compiler.dtypes import FLOAT16, DType
from compiler.ir.hlo.tensor import Combiner
from compiler.ir.loops import Part
from compiler.ir.machine import from_parts, parts_of
from compiler.ir.value import Value, node
from compiler.math.scaling import ldexp


def scaled_reductions(combiner: Combiner, terms: Value) -> dict[Combiner, DType]:
    """The reductions that together hold this one at any magnitude, short of a mean's division."""
    dtype = terms.dtype
    if combiner not in ("add", "mean", "mul") or dtype.is_integer:
        return {combiner: dtype}
    if combiner == "mul":
        return {"mul.scaled": dtype, "mul.scale": dtype.part.signed}
    if _is_small(terms) or (combiner == "add" and _is_never_negative(terms)):
        return {"add": dtype}
    return {"add.scaled": dtype, "add.scale": dtype}


def _is_small(x: Value) -> bool:
    """Whether it is a float16, a byte or a product of two, so that no sum overflows float32."""
    factors = x.args if x.op == "mul" else [x]
    sources = [factor.args[0].dtype if factor.op == "cast" else x.dtype for factor in factors]
    return all(dtype is FLOAT16 or dtype.bits == 8 for dtype in sources)


def _is_never_negative(x: Value) -> bool:
    """Whether no term is negative. Such a sum overflows only if its result does."""
    is_square = x.op == "mul" and x.args[0] is x.args[1]
    return x.dtype.kind == "float" and (is_square or x.op in ("abs", "exp"))


def rescale(value: Value) -> Value | None:
    """A rewrite rule for `lhlo`, which gives each float sum, mean and product its scale."""
    if value.op != "reduce" or value.attr.of not in ("add", "mean", "mul"):
        return None
    combiner = value.attr.of
    operands = value.args[:-1] if combiner == "mean" else value.args
    result, *scales = (
        node("reduce", dtype, operands, Part(name))
        for name, dtype in scaled_reductions(combiner, operands[0]).items()
    )
    parts = list(parts_of(result))
    if combiner == "mean":
        parts = [part / value.args[-1] for part in parts]
    elif not scales:
        return None
    if combiner == "mul":
        parts = [ldexp(part, scales[0]) for part in parts]
    elif scales:
        parts = [part * factor for part, factor in zip(parts, parts_of(scales[0]), strict=True)]
    return from_parts(parts)
