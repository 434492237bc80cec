"""Python's built-in functions, and `math.prod`."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from compiler.dtypes import BOOLEAN, COMPLEX128, FLOAT64, INT64
from compiler.errors import ProgramError
from compiler.frontend.arrays import integers
from compiler.frontend.arrays.arguments import (
    AnyOperand,
    FixedInt,
    known_int,
)
from compiler.frontend.arrays.conversion import as_operand, truth
from compiler.frontend.arrays.integers import Integer
from compiler.frontend.arrays.sequences import (
    Generated,
    LazyIterator,
    PythonList,
    RandomAccess,
    Range,
    contents,
    item_at,
    items_of,
    iterate,
    length,
    random_access,
    size_of,
)
from compiler.frontend.arrays.untyped import (
    Operand,
    Untyped,
    highest_kind,
    is_number,
    is_operand,
    kind_of,
    shape_of,
    typed,
)
from compiler.frontend.counts import as_count, is_literal
from compiler.frontend.functions import ufuncs
from compiler.frontend.functions.elementwise import where
from compiler.frontend.functions.python_math import as_python, to_integer
from compiler.frontend.functions.table import FUNCTIONS, function
from compiler.frontend.functions.tensorflow import op_function
from compiler.frontend.tracing import current, op
from compiler.ir.sizes import largest, smallest
from compiler.ir.value import Value

_RANGE = ("start", "stop", "step")


@function("range", elementwise=True)
def make_range(start: AnyOperand, stop: AnyOperand | None = None, step: AnyOperand = 1) -> Range:
    given = (0, start, step) if stop is None else (start, stop, step)
    first, limit, stride = (
        _integer(x, f"range's {name}") for x, name in zip(given, _RANGE, strict=True)
    )
    (lowest, highest), (least, most) = integers.extremes(first), integers.extremes(limit)
    if isinstance(stride, Value):
        stride = current().builder.check(stride, op("Equal", stride, 0), "range's step cannot be 0")
        short = op("Sub", integers.as_scalar(integers.minus(limit, first)), op("Sign", stride))
        count = integers.greater(integers.plus(op("FloorDiv", short, stride), 1), 0)
        return Range(first, stride, count, (smallest(lowest, least), largest(highest, most)))
    if (stride := int(stride)) == 0:
        raise ProgramError("range's step cannot be 0")
    distance = integers.minus(*((limit, first) if stride > 0 else (first, limit)))
    count = integers.divided_up(integers.greater(distance, 0), abs(stride))
    if not isinstance(first, Value) and not is_literal(given[0]):
        first = as_count(first)
    return Range(first, stride, count, (lowest, most - 1) if stride > 0 else (least + 1, highest))


def _integer(x: Operand, what: str) -> Integer:
    return known_int(x, what) if (found := integers.at_run_time(x)) is None else found


def _as_number(size: Integer) -> Operand:
    return Untyped.whole(size) if isinstance(size, Value) else as_count(size)


@function("len", elementwise=True, keeps_cells=True)
def measure(obj: object) -> Operand:
    return length(obj) if isinstance(obj, list | tuple | str) else _as_number(size_of(obj))


@function("tuple", elementwise=True, keeps_cells=True)
def make_tuple(iterable: object = ()) -> tuple[object, ...]:
    return tuple(items_of(iterable))


@function("list", elementwise=True, keeps_cells=True)
def make_list(iterable: object = ()) -> PythonList:
    return PythonList(items_of(iterable))


@function("reserve_lists", elementwise=True)
def reserve_lists(size: FixedInt) -> None:
    """The bytes that each list gets from here on, if a loop with no bound appends to it."""
    current().list_room = size


@function("reversed", elementwise=True, keeps_cells=True)
def reverse(sequence: object) -> LazyIterator:
    last = integers.minus(size_of(sequence), 1)

    def by_number() -> RandomAccess | None:
        items = random_access(sequence)
        return items and items._replace(item=lambda at: items.item(integers.minus(last, at)))

    places = (at for whole_sequence in [sequence] for at in reversed(range(length(whole_sequence))))
    return LazyIterator((item_at(sequence, at) for at in places), by_number)


@function("enumerate", elementwise=True, keeps_cells=True)
def number_items(iterable: object, start: FixedInt = 0) -> LazyIterator:
    def by_number() -> RandomAccess | None:
        items = random_access(iterable)
        return items and RandomAccess(
            items.count,
            lambda at: (_as_number(integers.plus(at, start)), items.item(at)),
            sources=items.sources,
        )

    return LazyIterator(enumerate(iterate(iterable), start), _once(by_number, [iterable]))


@function("zip", elementwise=True, keeps_cells=True)
def pair_items(*iterables: object) -> LazyIterator:
    def by_number() -> RandomAccess | None:
        every = [x for x in map(random_access, iterables) if x]
        if not every or len(every) < len(iterables):
            return None
        count = functools.reduce(integers.lesser, [x.count for x in every])
        return RandomAccess(
            count,
            lambda at: tuple(x.item(at) for x in every),
            sources=tuple(y for x in every for y in x.sources),
        )

    return LazyIterator(zip(*map(iterate, iterables), strict=False), _once(by_number, iterables))


def _once(
    by_number: Callable[[], RandomAccess | None], iterables: Sequence[object]
) -> Callable[[], RandomAccess | None]:
    """Wraps `by_number` so that it also lists the iterators that it uses up.

    It gives None if one iterator is given twice, as the items would then alternate.
    """

    def taken() -> RandomAccess | None:
        inner = [x for x in iterables if isinstance(x, LazyIterator)]
        if len(set(inner)) < len(inner) or (items := by_number()) is None:
            return None
        return items._replace(sources=(*items.sources, *inner))

    return taken


@function("slice", elementwise=True)
def make_slice(*bounds: object) -> slice:
    if not 1 <= len(bounds) <= 3:
        raise ProgramError("slice takes (stop) or (start, stop, step)")
    return slice(*bounds)


def _scalar(x: Operand, name: str) -> Operand:
    if shape_of(x):
        raise ProgramError(f"{name}() takes one number: for an array write x.astype({name})")
    return x


@function("int", elementwise=True, as_dtype=INT64)
def make_int(x: AnyOperand) -> Operand:
    return as_python(to_integer(_scalar(x, "int"), "trunc"))


@function("float", elementwise=True, as_dtype=FLOAT64)
def make_float(x: object) -> Operand:
    if isinstance(x, str) and x.strip().lower().lstrip("+-") in ("inf", "infinity", "nan"):
        return float(x)
    number = _scalar(as_operand(x), "float")
    if kind_of(number) == "complex":
        raise ProgramError("float() does not take a complex number: write z.real")
    return (
        float(number)
        if is_literal(number) and isinstance(number, int | float)
        else Untyped("float", typed(number, FLOAT64))
    )


@function("bool", elementwise=True, as_dtype=BOOLEAN)
def make_bool(x: AnyOperand) -> Operand:
    return bool(x) if is_number(x) else as_python(truth(_scalar(x, "bool")))


@function("complex", elementwise=True, as_dtype=COMPLEX128)
def make_complex(real: AnyOperand, imag: AnyOperand = 0) -> object:
    if isinstance(real, int | float | complex) and isinstance(imag, int | float):
        return complex(real, imag)
    return op_function("Complex")([real, imag], {})


@function("round", elementwise=True)
def round_number(x: AnyOperand, decimals: FixedInt | None = None) -> object:
    """Python's for a number with no dtype, and otherwise NumPy's."""
    if isinstance(x, int | float) and math.isfinite(x) and abs(decimals or 0) <= 308:
        return round(x, decimals)
    if decimals is None and not isinstance(x, Value) and not shape_of(x):
        return to_integer(x, "rint")
    return FUNCTIONS["np.round"]([x, decimals or 0], {})


def _chosen(name: str, best: Operand, other: Operand) -> Operand:
    """The item that Python's `max` or `min` keeps, which is the first if either is a NaN."""
    beats = (ufuncs.greater if name == "max" else ufuncs.less)(other, best)
    if isinstance(beats, Value) and (settled := integers.compared(beats)) is not None:
        beats = settled
    return (other if beats else best) if isinstance(beats, bool) else where(beats, other, best)


def _folding(name: str, pairwise: ufuncs.Ufunc, twin: str = "") -> None:
    """Adds `sum`, `max` or `min` with no prefix: Python's where that is meant, or else NumPy's."""

    @function(name, elementwise=True)
    def fold(*args: Any, **keywords: object) -> object:
        if twin and len(args) > 1:
            if keywords or not all(is_operand(x) and not shape_of(x) for x in args):
                raise ProgramError(
                    f"Python and NumPy disagree on {name}(x, y): to compare two values write "
                    f"{twin}(x, y), and for an axis {name}(x, axis=...)"
                )
            args = (args,)
        items = args[0] if len(args) == 1 and not keywords else None
        if isinstance(items, list | tuple) and (items or name == "sum"):
            operands = [as_operand(x) for x in items]
            if isinstance(items, Generated) or not any(map(shape_of, operands)):
                current().spend(8 * len(items))
                is_ordered = twin and not any(map(shape_of, operands))
                if is_ordered and highest_kind(operands) == "float":
                    return functools.reduce(functools.partial(_chosen, name), operands)
                return functools.reduce(pairwise, operands, *([0] if name == "sum" else []))
            raise ProgramError(
                f"Python and NumPy disagree on {name} of a list of arrays: for Python's write "
                f"np.{name}(arrays, axis=0), and for NumPy's np.{name}(arrays)"
            )
        return FUNCTIONS[f"np.{name}"](args, keywords)


_folding("sum", ufuncs.add)
_folding("max", ufuncs.maximum, "maximum")
_folding("min", ufuncs.minimum, "minimum")


@function("math.prod", elementwise=True)
def product(iterable: object) -> Operand:
    operands = [as_operand(contents(x)) for x in items_of(iterable)]
    current().spend(8 * len(operands))
    return functools.reduce(ufuncs.multiply, [1, *operands])
