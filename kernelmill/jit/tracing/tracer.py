"""What a function is given in place of an array or a number. It records what is done to it."""

import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from compiler.frontend.arrays.cells import Cell
from compiler.frontend.arrays.lists import TracedList
from compiler.frontend.arrays.untyped import kind_of, shape_of
from compiler.frontend.expression.strict import GIVE_PYTHON_BOOLS
from compiler.frontend.extents import extents_in
from compiler.frontend.functions.table import FUNCTIONS

if TYPE_CHECKING:
    from kernelmill.jit.tracing.trace import Trace

UNKNOWN: Any = object()

_AS_NUMBER = (
    "this needs an array's value as a Python number, which is not known while the function is "
    "traced: compute with the array itself, through NumPy's functions"
)
_AS_ARRAY = (
    "this passes a traced array to code that jit cannot follow: call that code outside the "
    "function. To convert write x.astype(dtype), and for table[i] np.take(table, i, axis=0)"
)
_AS_TEXT = (
    "this needs an array's value as text, which is not known while the function is traced: "
    "return the value, and format it outside. print(x) shows a stand-in"
)
_ASSIGNED = ".{} cannot be assigned to under jit: make a new array"
_BINARY = {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%"}
_BINARY |= {"pow": "**", "matmul": "@", "and": "&", "or": "|", "xor": "^"}
_BINARY |= {"lshift": "<<", "rshift": ">>"}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_UNARY = {"neg": "-{}", "pos": "+{}", "invert": "~{}", "abs": "abs({})"}
_PYTHON_TYPES = {"bool": bool, "int": int, "float": float, "complex": complex}
_PROPERTIES = ("T", "mT", "real", "imag")
_IN_PLACE_METHODS = ("sort", "fill")


class Tracer:
    __slots__ = ("content", "is_python", "name", "origin", "owner", "register", "sources", "value")

    def __init__(
        self,
        trace: "Trace",
        name: str,
        content: Any,
        value: Any,
        sources: frozenset[int],
        is_python: bool,
    ) -> None:
        self.owner, self.name = trace, name
        trace.tracers[name] = self
        # The front end's object for it, which has its dtype and its shape.
        self.content = content
        # Its concrete value or UNKNOWN, and the positions of the inputs that this follows from.
        self.value, self.sources = value, sources
        # Whether it stands for one of Python's numbers, which have no dtype.
        self.is_python = is_python
        # Its register, if it is a number that Python has at each call.
        self.register: int | None = None
        # For a slice, the array and the key that it was taken by.
        self.origin: tuple[Tracer, Any] | None = None

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that `isinstance` takes the branch that it would take for the real thing."""
        if self.is_python:
            return _PYTHON_TYPES[kind_of(self.content)]
        if self.is_list:
            return list
        return np.ndarray if isinstance(self.content, Cell) else self.dtype.type

    def __repr__(self) -> str:
        return self._as_text(repr)

    def __format__(self, spec: str) -> str:
        return self._as_text(lambda value: format(value, spec))

    def __str__(self) -> str:
        return self._as_text(str)

    def _as_text(self, convert: Callable[[Any], str]) -> str:
        if self.owner.needs_true_text or (self.is_python and self.owner.has_value(self)):
            return convert(self._known(_AS_TEXT))
        return f"<traced {self.name}>"

    @property
    def traced_shape(self) -> tuple[int, ...]:
        """The shape in this trace, for jit's own use."""
        return shape_of(self.owner.operand_of(self))

    @property
    def shape(self) -> tuple[int, ...]:
        if self.is_python:
            raise AttributeError("a Python number has no shape")
        shape = self.traced_shape
        if shape and (self.owner.keeps_sizes or extents_in(shape)):
            shape = self.owner.record(lambda text: f"{text(self)}.shape", None, gives="python")
        return shape

    @shape.setter
    def shape(self, shape: object) -> None:
        self.owner.record(lambda text: f"{text(self)}.shape = {text(shape)}", None, changed=self)

    @property
    def dtype(self) -> np.dtype[Any]:
        if self.is_python:
            raise AttributeError("a Python number has no dtype")
        dtype: np.dtype[Any] = self.owner.record(
            lambda text: f"{text(self)}.dtype", lambda of: of(self).dtype
        )
        return dtype

    @dtype.setter
    def dtype(self, _: object) -> None:
        raise self.owner.error(_ASSIGNED.format("dtype"))

    @property
    def is_array(self) -> bool:
        return isinstance(self.content, Cell)

    @property
    def is_list(self) -> bool:
        """Whether it stands for a list that a compiled loop or branch has appended to."""
        return isinstance(self.content, TracedList)

    def reduced(self, name: str, *start: Any) -> Any:
        """Python's `sum`, `max` or `min` of a list."""
        is_python = self.content.holds_python_numbers and all(
            x.is_python if type(x) is Tracer else type(x) in (int, float) for x in start
        )
        return self.owner.record(
            lambda text: f"{name}({text.arguments([self, *start], {})})",
            None,
            gives="python" if is_python else "numpy",
        )

    def _list_method(self, name: str) -> Callable[[Any], None]:
        if not hasattr(list, name):
            raise AttributeError(f"'list' object has no attribute {name!r}")
        if name not in ("append", "extend"):
            raise self.owner.error(f"a list that grows has no .{name} outside compiled loops")

        def change(item: Any) -> None:
            self.owner.record(lambda text: f"{text(self)}.{name}({text(item)})", None, changed=self)

        return change

    @property
    def ndim(self) -> int:
        return len(self.shape if self.is_python else self.traced_shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    def __len__(self) -> int:
        if self.is_list:
            return self.owner.record(lambda text: f"len({text(self)})", None, gives="python")  # type: ignore[no-any-return]
        if not self.traced_shape:
            raise TypeError("len() of a scalar")
        return self.shape[0]

    def __iter__(self) -> Iterator["Tracer"]:
        if self.is_list:
            return (
                self[at] for at in itertools.takewhile(lambda at: at < len(self), itertools.count())
            )
        return (self[at] for at in range(len(self)))

    def __contains__(self, item: object) -> bool:
        return bool(np.any(self == item))

    def _known(self, need: str) -> Any:
        """Its concrete value. `need` is the error's message if it has none."""
        return self.owner.value(self, need)

    def _by_python(self, function: Callable[..., Any], *others: Any) -> Any:
        """Apply a function that only Python can compute, again at each call if that can be."""
        if self.is_python and is_computable(self, *others):
            return self.owner.inputs.computed(function, self, *others)
        return function(
            *[x._known(_AS_NUMBER) if type(x) is Tracer else x for x in (self, *others)]
        )

    def __hash__(self) -> int:
        if self.is_array:
            raise TypeError("unhashable type: 'numpy.ndarray'")
        return hash(self._known(_AS_NUMBER))

    def __bool__(self) -> bool:
        if not self.owner.has_value(self):
            raise self.owner.unknown_branch(self)
        return bool(self._known(""))

    def __index__(self) -> int:
        return operator.index(self._known(_AS_NUMBER))

    def __int__(self) -> int:
        return int(self._known(_AS_NUMBER))

    def __float__(self) -> float:
        return float(self._known(_AS_NUMBER))

    def __complex__(self) -> complex:
        return complex(self._known(_AS_NUMBER))

    def __round__(self, digits: int | None = None) -> Any:
        if self.owner.is_unknown(self):
            number = self.item() if digits is None and not self.is_python else self
            return self.owner.record(
                lambda text: f"round({text(number)}, {text(digits)})", None, gives="alike"
            )
        return self._by_python(round, *[digits] * (digits is not None))

    def __floor__(self) -> Any:
        return self._by_python(math.floor)

    def __ceil__(self) -> Any:
        return self._by_python(math.ceil)

    def __trunc__(self) -> Any:
        return self._by_python(math.trunc)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        array = np.array(self._known(_AS_ARRAY), dtype)
        array.flags.writeable = bool(copy)  # A write to it would not reach the tracer.
        return array

    def __copy__(self) -> Any:
        return self if self.is_python else self.copy()

    def __deepcopy__(self, _: object) -> Any:
        return self.__copy__()

    def __getitem__(self, key: Any) -> Any:
        if self.is_list:
            gives: Any = (
                "python"
                if self.content.holds_python_numbers and type(key) is not slice
                else "numpy"
            )
            return self.owner.record(
                lambda text: f"{text(self)}[{text.key(key)}]", None, gives=gives
            )
        key = self._with_known_masks(key)
        part = self.owner.record(
            lambda text: f"{text(self)}[{text.key(key)}]", lambda of: of(self)[of(key)]
        )
        if type(part) is Tracer and getattr(part.content, "base", None) is self.content:
            part.origin = self, key
        return part

    def __setitem__(self, key: Any, value: Any) -> None:
        origin = value.origin if type(value) is Tracer else None
        if origin and origin[0] is self and origin[1] is key and value.content.base is self.content:
            return  # The last step of `x[key] += y`, whose slice has changed x already.
        key = self._with_known_masks(key)
        self.owner.record(
            lambda text: f"{text(self)}[{text.key(key)}] = {text.operand(value)}",
            lambda of: operator.setitem(of(self), of(key), of(value)),
            changed=self,
        )

    def __delitem__(self, key: Any) -> None:
        raise self.owner.error("`del` takes nothing out of an array, or out of a list that grows")

    def _with_known_masks(self, key: Any) -> Any:
        """The key with indices for each mask whose value is known, if the hints ask for that."""
        trace, items = self.owner, key if isinstance(key, tuple) else (key,)
        known = [_is_mask(x) and (type(x) is not Tracer or trace.has_value(x)) for x in items]
        trace.has_known_mask |= any(known)
        if not (trace.hints.resolves_masks and any(known)):
            return key
        indices: list[Any] = []
        trial = []
        for x, is_known in zip(items, known, strict=True):
            indices += np.asarray(x).nonzero() if is_known else [x]
            is_unknown = type(x) is Tracer and not is_known
            trial.append(np.zeros(x.shape, int) if is_unknown else np.asarray(x) if is_known else x)
        try:
            np.broadcast_to(False, self.shape)[tuple(trial)]
        except IndexError as error:  # Indices would fit where a mask of the wrong shape does not.
            raise trace.error(str(error)) from None
        return tuple(indices)

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_") and self.is_list:
            return self._list_method(name)
        if name.startswith("_") or not hasattr(
            self.__class__ if self.is_python else np.ndarray, name
        ):
            raise AttributeError(f"an array has no attribute {name!r}")
        if not callable(getattr(np.ndarray, name, None)) or self.is_python:
            return getattr(self._known(f"an array's .{name} is not supported under jit"), name)

        def method(*args: Any, **keywords: Any) -> Any:
            if name == "item" and not args and is_computable(self):
                return self.owner.inputs.computed(np.generic.item, self)
            result = self.owner.record(
                lambda text: f"{text(self)}.{name}({text.arguments(args, keywords)})",
                lambda of: getattr(of(self), name)(*of(args), **of(keywords)),
                changed=self if name in _IN_PLACE_METHODS else keywords.get("out"),
                gives="python" if name == "item" else "numpy",
            )
            return None if name in _IN_PLACE_METHODS else result

        return method

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **keywords: Any) -> Any:
        owner = "np" if getattr(np, ufunc.__name__, None) is ufunc else "scipy.special"
        name = f"{owner}.{ufunc.__name__}" + f".{method}" * (method != "__call__")
        return traced_call(
            self.owner, name, getattr(ufunc, method), args, keywords, method == "__call__"
        )

    def __array_function__(self, function: Any, _types: object, args: Any, keywords: Any) -> Any:
        name = f"{function.__module__.replace('numpy', 'np', 1)}.{function.__name__}"
        return traced_call(self.owner, name, function, args, keywords)

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> Any:
        return other // self, other % self


def _is_mask(x: Any) -> bool:
    if type(x) is list:
        return bool(x) and all(type(item) is bool or _is_mask(item) for item in x)
    is_array = (x.is_array if type(x) is Tracer else isinstance(x, np.ndarray)) and x.ndim > 0
    return is_array and x.dtype == bool


def is_computable(*operands: Any) -> bool:
    """Whether they are all numbers that Python has at each call."""
    return all(
        x.register is not None if type(x) is Tracer else isinstance(x, int | float | complex)
        for x in operands
    )


def _are_python_numbers(*operands: Any) -> bool:
    """Whether they are all computable, and none is one of NumPy's scalars."""
    return is_computable(*operands) and all(
        x.is_python if type(x) is Tracer else not isinstance(x, np.generic) for x in operands
    )


def traced_call(
    trace: "Trace",
    name: str,
    function: Callable[..., Any],
    args: Sequence[Any],
    keywords: dict[str, Any],
    are_operands: bool = False,
) -> Any:
    """A call of the language's function `name`, which `function` is in NumPy."""
    if any(callable(x) and not isinstance(x, type) for x in (*args, *keywords.values())):
        raise trace.error(
            f"{name} is given a function to call, which is not supported under jit: compute on "
            "the whole array with axis=, or np.stack the results of a loop"
        )
    in_place = name.endswith(".at") or (name in FUNCTIONS and FUNCTIONS[name].in_place)
    out = keywords.get("out")
    changed = args[0] if in_place else out[0] if isinstance(out, tuple) else out
    if changed is not None:
        trace.check_writable(changed)
    result = trace.record(
        lambda text: f"{name}({text.arguments(args, keywords, are_operands)})",
        lambda of: function(*of(tuple(args)), **of(keywords)),
        changed=changed,
        gives="python" if name.startswith("math.") or name in GIVE_PYTHON_BOOLS else "numpy",
    )
    return None if in_place else result


def _add_operator(name: str, symbol: str) -> None:
    compute, update = getattr(operator, f"__{name}__"), getattr(operator, f"__i{name}__", None)

    def apply(trace: "Trace", x: Any, y: Any) -> Any:
        if _are_python_numbers(x, y):
            return trace.inputs.computed(compute, x, y)
        if any(
            side is None or (type(side) is not Tracer and isinstance(side, str)) for side in (x, y)
        ):
            return NotImplemented
        if any(type(side) in (list, tuple) for side in (x, y)) and any(
            getattr(side, "is_python", False) for side in (x, y)
        ):
            return compute(*[side._known("") if type(side) is Tracer else side for side in (x, y)])
        # A literal exponent compiles to products, so it must never become an input.
        return trace.record(
            lambda text: (
                f"{text.operand(x)} {symbol} {(text if name == 'pow' else text.operand)(y)}"
            ),
            lambda of: compute(of(x), of(y)),
            gives="numpy"
            if any(issubclass(type(side), np.generic) for side in (x, y))
            else "alike",
        )

    def in_place(self: Tracer, other: Any) -> Any:
        if self.is_list and name == "add" and type(other) in (list, tuple):
            self.extend(other)
            return self
        if self.is_list:
            raise self.owner.error("a list that grows has no operators: make it an np.array()")
        if not isinstance(self.content, Cell):
            return NotImplemented
        return self.owner.record(
            lambda text: f"{text(self)} {symbol}= {text.operand(other)}",
            lambda of: update(of(self), of(other)),  # type: ignore[misc]
            changed=self,
        )

    def forward(self: Tracer, other: Any, modulus: Any = None) -> Any:
        if modulus is None:
            return apply(self.owner, self, other)
        return self._by_python(pow, other, modulus)

    setattr(Tracer, f"__{name}__", forward)
    if update:
        setattr(Tracer, f"__r{name}__", lambda self, other: apply(self.owner, other, self))
        setattr(Tracer, f"__i{name}__", in_place)


def _add_unary(name: str, form: str) -> None:
    def apply(self: Tracer) -> Any:
        compute = getattr(operator, name)
        if _are_python_numbers(self):
            return self.owner.inputs.computed(compute, self)
        # In a text, ~ gives the opposite of any bool. Python takes its own for 0 or 1.
        written = "~int({})" if name == "invert" and self.__class__ is bool else form
        return self.owner.record(
            lambda text: written.format(text(self)), lambda of: compute(of(self)), gives="alike"
        )

    setattr(Tracer, f"__{name}__", apply)


def _add_property(name: str) -> None:
    def read(self: Tracer) -> Any:
        if name not in _PROPERTIES or (self.is_python and name in ("T", "mT")):
            return self.__getattr__(name)
        if _are_python_numbers(self):
            return self.owner.inputs.computed(operator.attrgetter(name), self)
        return self.owner.record(
            lambda text: f"{text(self)}.{name}", lambda of: getattr(of(self), name), gives="alike"
        )

    def write(self: Tracer, _: object) -> None:
        raise self.owner.error(_ASSIGNED.format(name))

    setattr(Tracer, name, property(read, write))


for _name in (*_PROPERTIES, "flat", "strides"):
    _add_property(_name)
for _name, _symbol in (_BINARY | _COMPARISONS).items():
    _add_operator(_name, _symbol)
for _name, _form in _UNARY.items():
    _add_unary(_name, _form)
