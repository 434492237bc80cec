"""Which memory a function's result has in NumPy: its own, an argument's, or a view of that."""

from collections.abc import Callable, Sequence
from typing import Any

from compiler.errors import ProgramError
from compiler.frontend.arrays.cells import Cell, View, in_cell
from compiler.frontend.arrays.conversion import as_tensor
from compiler.frontend.arrays.order import note_order
from compiler.frontend.arrays.untyped import is_operand, kind_of, shape_of
from compiler.frontend.functions.moving import reinterpret
from compiler.frontend.functions.table import Function
from compiler.frontend.functions.ufuncs import UFUNCS
from compiler.frontend.tensors import broadcast_to, reshaped
from compiler.frontend.tracing import current, op
from compiler.ir.value import Value

# These make an array in C order, whatever they are given.
_ROW_MAJOR = frozenset(
    "zeros ones empty ndarray full eye identity arange flatten ndarray.copy".split()
)
# Beside the universal functions, these make an array in the order of their operands.
_TAKE_ORDER = frozenset(
    "where clip astype copy zeros_like ones_like empty_like full_like sum mean max min "
    "matmul dot outer linspace".split()
)
# A result of rank 0 is an array from these, and a scalar from the others.
_GIVE_ARRAYS = frozenset(
    "array asarray asanyarray zeros ones empty ndarray full zeros_like ones_like empty_like "
    "full_like copy broadcast_to".split()
)
# These give an array for an array of rank 0, and a scalar for a scalar.
_KEEP_ARRAYS = ("astype", "ndarray.copy")
# Where these share memory and keep the rank, the result is the very argument.
_ITSELF = frozenset(
    "array asarray asanyarray astype ndarray.conj ndarray.conjugate real diff linalg.matrix_power "
    "histogram broadcast_arrays atleast_1d atleast_2d atleast_3d squeeze".split()
)
# These copy unless the array is contiguous or, for `reshape`, has strides that fit.
_BY_LAYOUT = ("reshape", "ravel", "ascontiguousarray")


def with_memory(
    callee: Function,
    args: Sequence[object],
    values: Sequence[Any],
    options: dict[str, Any],
    result: Any,
) -> object:
    """The result of a call, in its cells. `values` are the contents of `args`."""

    name = callee.name
    # An order of "K" or "A" keeps a layout that is not known.
    in_c_order = all(
        x not in ("F", "K", "A") for x in (*values, *options.values()) if type(x) is str
    )

    def placed(part: Any, index: int | None) -> object:
        at = _shared_argument(callee, values, options, part, index) if args else None
        if at is not None and at < len(args) and isinstance(base := args[at], Cell):

            def read(source: Value) -> Any:
                again = callee([*values[:at], source, *values[at + 1 :]], options)
                return again if index is None else again[index]

            return _in_memory_of(base, part, name, read, in_c_order)
        takes_order = name in _TAKE_ORDER or name in UFUNCS
        if takes_order and "order" not in options:
            note_order(part, args)
        elif isinstance(part, Value):
            current().row_major.discard(part)
        is_array = name in _GIVE_ARRAYS or (name in _KEEP_ARRAYS and isinstance(args[0], Cell))
        if isinstance(part, Value) and (is_array or (name in _ROW_MAJOR and part.shape)):
            cell = Cell(part)
            is_row_major = name in _ROW_MAJOR and in_c_order
            cell.is_row_major = is_row_major or part in current().row_major
            return cell
        return part if index is None else in_cell(part)

    if type(result) is tuple:
        return tuple(placed(part, index) for index, part in enumerate(result))
    return placed(result, None)


def _shared_argument(
    callee: Function, values: Sequence[Any], options: dict[str, Any], part: Any, index: int | None
) -> int | None:
    """The position of the argument whose memory NumPy's result may share."""
    first = values[0]
    match callee.name:
        case "broadcast_arrays" | "ix_":
            return index
        case "histogram":
            return 1 if index == 1 else None
        case "einsum":
            return 1 if len(values) == 2 and part.shape and _sums_nothing(first) else None
        case _ if not (is_operand(first) and is_operand(part)):
            shares = callee.view
        case "asarray" | "asanyarray" | "ascontiguousarray":
            shares = not (len(values) > 1 and values[1]) or _has_same_dtype(first, part)
        case "array" | "astype":
            shares = not options.get("copy", True) and _has_same_dtype(first, part)
        case "ndarray.conj" | "ndarray.conjugate":
            shares = kind_of(first) != "complex"
        case "flip":
            shares = bool(shape_of(first))
        case "imag":
            shares = kind_of(first) == "complex"
        case "diag":
            shares = len(shape_of(first)) == 2
        case "diff" | "linalg.matrix_power":
            shares = part is first
        case name:
            shares = callee.view or name in ("real", "view", "trim_zeros")
    return 0 if shares else None


def _sums_nothing(subscripts: str) -> bool:
    given, arrow, kept = subscripts.replace(".", "").replace(" ", "").partition("->")
    return set(given) == set(kept) if arrow else len(set(given)) == len(given)


def _in_memory_of(
    base: Cell, part: Any, name: str, read: Callable[[Value], Any], in_c_order: bool
) -> Cell:
    """The cell for a result that shares memory with `base`. `read` computes it from the base."""
    source = base.get()
    if name.endswith("as_strided") and base.may_have_gaps:
        # NumPy's strides would step through the memory between the view's elements too.
        raise ProgramError("as_strided takes a contiguous vector: give it a .copy() of this view")
    if name in ("real", "imag") and kind_of(source) == "complex":
        return Cell(part, base, View(read, lambda z, new: _with_part(z, name, new), picks=False))
    if name == "view":
        return Cell(part, base, View(read, lambda x, new: reinterpret(new, x.dtype), picks=False))
    if name == "trim_zeros":  # Which elements it shares depends on their values.
        return Cell(part, base)
    if name in _BY_LAYOUT:
        is_row_major = base.is_row_major and in_c_order
        is_view = is_row_major or (name == "reshape" and len(source.shape) < 2 and in_c_order)
        view = View(read, lambda x, new: reshaped(new, x.shape)) if is_view else None
        cell = Cell(part, base, view)
        cell.is_row_major = is_row_major
        cell.may_have_gaps = name == "reshape" and base.may_have_gaps
        return cell
    if name in ("broadcast_arrays", "array") and part is not source:
        return Cell(part, base, View.picking(lambda x: broadcast_to(x, part.shape)))
    if name in _ITSELF and len(shape_of(part)) == len(source.shape):
        return base
    return Cell(part, base, View.picking(read))


def _with_part(z: Value, name: str, new: Value) -> Value:
    parts = (new, op("Imag", z)) if name == "real" else (op("Real", z), new)
    return op("Complex", *parts)


def _has_same_dtype(x: object, y: object) -> bool:
    return as_tensor(x).dtype is as_tensor(y).dtype
