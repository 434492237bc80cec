"""Attributes and methods, and calls of the language's own functions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from compiler.dtypes import DType
from compiler.errors import ProgramError, quoted
from compiler.frontend.arrays.cells import Cell
from compiler.frontend.arrays.conversion import as_operand, as_tensor, describe
from compiler.frontend.arrays.indexing import set_item
from compiler.frontend.arrays.sequences import contents
from compiler.frontend.arrays.untyped import Operand, Untyped, is_operand, size_as_number
from compiler.frontend.expression.namespaces import Module, member
from compiler.frontend.expression.views import with_memory
from compiler.frontend.functions.by_index import combine_at
from compiler.frontend.functions.elementwise import in_place, where
from compiler.frontend.functions.introspection import Record
from compiler.frontend.functions.python_math import as_python
from compiler.frontend.functions.table import FUNCTIONS, Function
from compiler.frontend.functions.ufuncs import UFUNCS
from compiler.frontend.tensors import broadcast_to
from compiler.frontend.tracing import current
from compiler.ir.value import Value

_PROPERTIES = {"T": "transpose", "mT": "matrix_transpose"}
_PROPERTIES |= {name: name for name in ("real", "imag", "shape", "ndim", "size")}
_ALSO_FUNCTIONS = frozenset(
    "nonzero "
    "all any argmax argmin argsort astype clip cumprod cumsum diagonal dot max "
    "mean min prod ravel repeat round searchsorted squeeze std sum swapaxes take trace var".split()
)
# JAX's `x.at[key].add(value)` and its kin.
_UPDATES = {"set": None, "add": "add", "multiply": "multiply", "mul": "multiply"}
_UPDATES |= {"subtract": "subtract", "min": "minimum", "max": "maximum"}


@dataclass(frozen=True)
class Method:
    function: Function
    owner: object


@dataclass(frozen=True)
class AtIndexer:
    """JAX's `x.at`, and with a key `x.at[key]`."""

    array: Value
    key: object = ...


def _spread(name: str) -> Function:
    """NumPy's function as a method that also takes sizes one by one, as in `x.reshape(5, 4)`."""

    def method(a: object, *sizes: object, **keywords: object) -> object:
        return FUNCTIONS[f"np.{name}"]([a, sizes] if len(sizes) > 1 else [a, *sizes], keywords)

    return Function(name, method, view=True)


def _item(a: object) -> Operand:
    return as_python(FUNCTIONS["np.reshape"]([a, ()], {}))


METHODS = {
    **{name: FUNCTIONS[f"np.{name}"] for name in _ALSO_FUNCTIONS},
    **{name[1:]: function for name, function in FUNCTIONS.items() if name.startswith(".")},
    **{name: _spread(name) for name in ("reshape", "transpose")},
    # Unlike NumPy's functions of these names, the methods give a real array itself, or C order.
    **{
        x: replace(FUNCTIONS[f"np.{x}"], name=f"ndarray.{x}") for x in ("conj", "conjugate", "copy")
    },
    "item": Function("item", _item),
}


def attribute(owner: object, name: str) -> object:
    if isinstance(owner, Module):
        return member(owner, name)
    if isinstance(owner, Cell) or is_operand(owner):
        return _of_array(owner, name)
    members: Mapping[str, object] = {}
    match owner:
        case Function():
            members = owner.members
        case Record():
            members = owner.fields
        case DType():
            members = {"type": owner, "itemsize": owner.itemsize, "name": owner.name}
        case AtIndexer() if name in _UPDATES:
            return _update(owner, name)
    if name not in members:
        what = owner.name if isinstance(owner, Function) else describe(owner)
        raise ProgramError(f"{what} has no attribute {quoted(name)} here")
    return members[name]


def _of_array(owner: object, name: str) -> object:
    if name in _PROPERTIES:
        return call(FUNCTIONS[f"np.{_PROPERTIES[name]}"], [owner], {})
    if name == "dtype":
        return as_tensor(contents(owner)).dtype
    if name in ("itemsize", "nbytes"):
        x = as_tensor(contents(owner))
        return x.dtype.itemsize if name == "itemsize" else size_as_number(x.size * x.dtype.itemsize)
    if name == "at":
        current().need_shapes("indexing")
        return AtIndexer(as_tensor(contents(owner)))
    if name in METHODS:
        return Method(METHODS[name], owner)
    raise ProgramError(f"arrays have no attribute or method {quoted(name)} here")


def _update(place: AtIndexer, name: str) -> Function:
    def update(values: object) -> Value:
        combine = _UPDATES[name]
        if combine is None:
            return set_item(place.array, place.key, values)
        return combine_at(combine, place.array, place.key, as_operand(values))

    return Function(name, update)


def call(callee: object, args: Sequence[object], keywords: Mapping[str, object]) -> object:
    if isinstance(callee, Method):
        return call(callee.function, [callee.owner, *args], keywords)
    if isinstance(callee, DType) and len(args) == 1 and not keywords:
        made = call(FUNCTIONS["np.asarray"], [args[0], callee], {})
        return made.get() if isinstance(made, Cell) and not made.get().shape else made
    if not isinstance(callee, Function):
        raise ProgramError(f"{describe(contents(callee))} cannot be called like this")
    if callee.keeps_cells:
        return callee(args, keywords)
    out = keywords.get("out")
    if out is None and callee.name in UFUNCS and len(args) == UFUNCS[callee.name].operand_count + 1:
        *args, out = args
    if isinstance(out, tuple) and len(out) == 1:
        out = out[0]
    args, keywords = callee.by_position(args, {k: x for k, x in keywords.items() if k != "out"})
    values, options = [contents(x) for x in args], {k: contents(x) for k, x in keywords.items()}
    if out is not None:
        return _into(out, callee, values, options)
    result = callee(values, options)
    if callee.in_place:
        store(args[0], result)
        return None
    return with_memory(callee, args, values, options, result)


def _into(out: object, callee: Function, args: list[object], options: dict[str, object]) -> object:
    """The call with `out=`, which stores the result in that array and returns the array."""
    old = as_tensor(contents(out))
    mask = options.pop("where", None) if callee.name in UFUNCS else None
    result = as_operand(callee(args, options))
    if callee.name in UFUNCS:
        result = broadcast_to(in_place(result, old, "out=", any_shape=True), old.shape)
    result = in_place(result, old, "out=")
    store(
        out, result if mask is None else in_place(where(as_operand(mask), result, old), old, "out=")
    )
    return out


def store(target: object, content: Value | Untyped) -> None:
    if not isinstance(target, Cell):
        raise ProgramError(
            f"only an array that has a name can be written to, not {describe(target)}"
        )
    target.set(content)
