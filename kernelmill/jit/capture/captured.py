"""What a function reads besides its arguments: globals, closures, defaults and what they hold.

A copy of the function is traced, in which captured arrays are tracers, and so are read afresh at
each call. Everything else gets a guard. If something cannot be guarded, every call is traced.
"""

import builtins
import collections
import contextlib
import copy
import dis
import enum
import functools
import inspect
import itertools
import operator
import random
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from kernelmill.errors import JitError
from kernelmill.jit.capture.effects import Holder, restorer
from kernelmill.jit.control_flow.rewriting import rewritten, rewritten_code
from kernelmill.jit.tracing.arguments import mapped, why_not_plain
from kernelmill.jit.tracing.builtin_names import STAND_INS, is_stand_in, lent, stand_in_for
from kernelmill.jit.tracing.gpu_arrays import as_gpu_array
from kernelmill.jit.tracing.libraries import Ops, is_library, stand_in
from kernelmill.jit.tracing.trace import Trace
from kernelmill.jit.tracing.tracer import Tracer
from kernelmill.tensors import KeptTensor

Guard = Callable[[], bool]

_MOST_OBJECTS = 2000
# Rewriting takes milliseconds, so past this many objects a function waits until it is called.
_MOST_REWRITTEN_EARLY = 64
# Past this, comparing an array with its copy would cost more than tracing does.
_MOST_COMPARED_BYTES = 2**20
_MISSING = object()
_UNCHANGING = (
    *(int, float, complex, str, bytes, range, slice, frozenset, enum.Enum, Ops),
    *(type(None), type(...), np.generic, np.dtype, np.ufunc, np.finfo, np.iinfo),
)
# What these give depends on their arguments alone, unless one of the names below is used.
_PURE_MODULES = frozenset(
    "numpy scipy math cmath operator _operator functools _functools itertools collections typing "
    "builtins dataclasses copy ml_dtypes kernelmill abc enum".split()
)
_IMPURE_NAMES = frozenset(
    "random rvs load loadtxt genfromtxt fromfile memmap loadmat io open input globals vars eval "
    "exec getattr __import__ datetime64".split()
)


def _codes(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        yield from _codes(constant) if isinstance(constant, types.CodeType) else ()


@functools.lru_cache(maxsize=1024)
def _scan(code: types.CodeType) -> tuple[frozenset[str], frozenset[str], bool, bool]:
    """Its globals, all its names, whether it assigns outside itself, and whether it is pure."""
    steps = [step for inner in _codes(code) for step in dis.get_instructions(inner)]
    names = frozenset(name for inner in _codes(code) for name in inner.co_names)
    loaded = [x.argval for x in steps if x.opname in ("LOAD_GLOBAL", "LOAD_NAME")]
    # A test runner's assertions read globals that no source could name, and only to report.
    read = frozenset(filter(str.isidentifier, loaded))
    assigns = any(
        x.opname == "STORE_GLOBAL" or (x.opname == "STORE_DEREF" and x.argval in code.co_freevars)
        for x in steps
    )
    imports = [x.argval for x in steps if x.opname == "IMPORT_NAME"]
    return read, names, assigns, names.isdisjoint(_IMPURE_NAMES) and all(map(_is_pure, imports))


@functools.lru_cache(maxsize=1024)
def _compares_identities(code: types.CodeType) -> bool:
    """Whether it may ask if two arrays are one, which `x is None` does not."""
    return not _scan(code)[1].isdisjoint(("id", "is_", "is_not")) or any(
        step.opname == "IS_OP" and before.opname != "LOAD_CONST"
        for inner in _codes(code)
        for before, step in itertools.pairwise(dis.get_instructions(inner))
    )


def _is_pure(module: str) -> bool:
    parts = module.split(".")
    return parts[0] in _PURE_MODULES and _IMPURE_NAMES.isdisjoint(parts)


def _is_foreign(module: str) -> bool:
    """Whether it is a standard or a known library, and so is not looked into."""
    first = module.partition(".")[0]
    return first in _PURE_MODULES or (first in sys.stdlib_module_names and first != "__main__")


def _import(*args: Any, **keywords: Any) -> Any:
    return stand_in(builtins.__import__(*args, **keywords))


_BUILTINS = vars(builtins) | STAND_INS | {"__import__": _import}
_CACHED = type(functools.cache(len))


class Captured:
    def __init__(self, trace: Trace) -> None:
        self.guards: list[Guard] = []
        # Whether the guards cover all that the function's result may depend on.
        self.is_guarded = True
        self.compares_identities = False
        # Each captured array, and what the function has for it.
        self.arrays: list[tuple[Any, Any]] = []
        self._trace, self._loans = trace, contextlib.ExitStack()
        self._seen: dict[tuple[int, bool], tuple[object, Any]] = {}
        self._modules: dict[tuple[int, bool, frozenset[str]], types.ModuleType] = {}
        self._copies: list[tuple[str, Guard]] = []
        self._holders: list[Holder] = []
        self._restorers: list[Callable[[], object] | None] = []
        self.has_leaked = self.has_copied_methods = False
        trace.prepared = self.prepared

    def prepared(self, callee: Any) -> Any:
        """What is called in place of a callable, so that its loops and branches can be compiled."""
        kind = type(callee)
        if kind is types.MethodType:
            function = self.prepared(callee.__func__)
            return callee if function is callee.__func__ else kind(function, callee.__self__)
        if kind is functools.partial:
            return kind(self.prepared(callee.func), *callee.args, **callee.keywords)
        if kind is not types.FunctionType:
            if hasattr(kind, "traced_function"):
                return self.prepared(callee.traced_function)
            method = inspect.getattr_static(kind, "__call__", None)
            is_users = type(method) is types.FunctionType and not _is_foreign(kind.__module__)
            return self.prepared(types.MethodType(method, callee)) if is_users else callee
        if _is_foreign(callee.__globals__.get("__name__") or "unknown"):
            return callee
        if (id(callee), False) in self._seen and self._trace.hints.copies_methods:
            self.has_copied_methods = True
            callee = self.visit(callee, callee.__name__)
        return rewritten(callee)

    @contextlib.contextmanager
    def effects(self) -> Iterator[None]:
        """Around the function's run. If it is refused, all that it has assigned is undone."""
        try:
            with self._loans:
                yield
        except JitError:
            self._undo()
            raise
        except BaseException:
            self._settle()
            raise
        if leak := self._settle():
            self.has_leaked = True
            raise JitError(
                f"the function stores a traced value in {leak}, where it would outlive the call: "
                "return the value, and store it outside the function"
            )

    def _settle(self) -> str | None:
        """Let the function's assignments take effect, or name one that cannot."""
        changed = [holder for holder in self._holders if holder.changes()]
        # Only a run of the function repeats them.
        self.is_guarded &= not changed
        originals = {id(twin): x for x, twin in self._seen.values()} if changed else {}

        def original(x: Any) -> Any:
            return originals.get(id(x), x)

        for holder in changed:
            if leak := holder.leak(original):
                self._undo()
                return leak
        for holder in changed:
            holder.commit(original)
        return None

    def _undo(self) -> None:
        for holder in self._holders:
            holder.undo()
        for restore in filter(None, reversed(self._restorers)):
            restore()

    def forbid_changes(self, arguments: Iterable[tuple[str, Any]]) -> None:
        """The lists and dicts among the arguments are copies too."""
        for name, x in arguments:
            if type(x) in (list, dict):
                self._copies.append((name, _unchanged(x)))
            if type(x) in (list, dict, tuple):
                self.forbid_changes((name, item) for item in (x.values() if type(x) is dict else x))

    def check_unchanged(self) -> None:
        """A write to one of our copies would be lost."""
        for name, is_unchanged in self._copies:
            if not is_unchanged():
                raise self._trace.error(
                    f"the function changes {name}, which it did not make: return the new value"
                )

    def visit(
        self, x: Any, name: str, replace: bool = True, names: frozenset[str] = frozenset()
    ) -> Any:
        """Guard x. With `replace`, give what stands for it; else its arrays' contents are guarded.

        `names` are the attributes that the code in question may read of a module.
        """
        if isinstance(x, _UNCHANGING):
            return x
        if isinstance(x, types.ModuleType):
            return self._module(x, replace, names)
        key = id(x), replace
        if key not in self._seen:
            self._seen[key] = x, x
            self.is_guarded &= len(self._seen) <= _MOST_OBJECTS
            if len(self._seen) <= _MOST_OBJECTS:
                self._seen[key] = x, self._visit(x, name, replace, names)
        return self._seen[key][1]

    def _visit(self, x: Any, name: str, replace: bool, names: frozenset[str]) -> Any:
        if type(x) is not Tracer and (on_gpu := as_gpu_array(x)) is not x:
            # If it is left as it is, Python may see its values, and no guard can compare those.
            self.is_guarded &= replace
            return self._visit(on_gpu, name, replace, names) if replace else x
        if isinstance(x, np.ndarray | KeptTensor):
            self.arrays.append((x, self._array(x, name, replace)))
            return self.arrays[-1][1]
        if replace and (builtin := stand_in_for(x)):
            return builtin
        if hasattr(type(x), "traced_function"):
            return self.visit(x.traced_function, name, replace)
        if isinstance(x, types.MethodType) and not is_library(x):
            return types.MethodType(
                self.visit(x.__func__, name, replace), self.visit(x.__self__, "self", replace)
            )
        if isinstance(x, _CACHED) and replace:
            return self._cached(x, name)
        if isinstance(x, collections.deque):
            self._holders.append(Holder(name, x))
        if isinstance(x, functools.partial):
            function, args, keywords = self.visit((x.func, x.args, x.keywords), name, replace)
            return functools.partial(function, *args, **keywords)
        if isinstance(x, list | tuple | dict | set):
            return self._container(x, name, replace, names)
        if isinstance(x, property | staticmethod | classmethod | functools.cached_property):
            inner = getattr(x, "fget", None) or getattr(x, "func", None) or x.__func__  # type: ignore[union-attr]
            self.visit(inner, name, False)
            return x
        is_code = isinstance(x, type | types.FunctionType | types.BuiltinFunctionType) or (
            callable(x) and is_library(x)
        )
        module = getattr(x if is_code else type(x), "__module__", None) or "unknown"
        if _is_foreign(module) and not isinstance(x, types.SimpleNamespace):
            has_owner = not isinstance(getattr(x, "__self__", None), types.ModuleType | type(None))
            is_pure = (
                is_code
                and not has_owner
                and _is_pure(module)
                and getattr(x, "__name__", "") not in _IMPURE_NAMES
            )
            self.is_guarded &= is_pure and (
                not isinstance(x, types.FunctionType) or not x.__closure__ or is_library(x)
            )
            self._restorers += [] if is_pure else [restorer(x)]
            return stand_in(x)
        if isinstance(x, types.FunctionType):
            return self._function(x, replace)
        if isinstance(x, type):
            return self._class(x)
        return self._instance(x, name, replace)

    def _cached(self, function: Any, name: str) -> Any:
        """Its cache outlives the trace, so it is given values, and is asked again at each call."""

        def known(x: Any) -> Any:
            need = f"{name} caches by an array's value, which is not known in a trace"
            return self._trace.value(x, need) if type(x) is Tracer else originals.get(id(x), x)

        originals: dict[int, Any] = {}

        @functools.wraps(function)
        def call(*args: Any, **keywords: Any) -> Any:
            originals.update({id(twin): x for x, twin in self._seen.values()})
            args, keywords = mapped((args, keywords), known)
            was_guarded, self.is_guarded = self.is_guarded, False  # It may raise, and be caught.
            result = function(*args, **keywords)
            self.is_guarded = was_guarded
            self.guards.append(lambda: function(*args, **keywords) is result)
            return self.visit(result, name)

        vars(call).update(cache_info=function.cache_info, cache_clear=function.cache_clear)
        return call

    def _array(self, x: Any, name: str, replace: bool) -> Any:
        dtype, shape = x.dtype, x.shape
        self.guards.append(lambda: x.shape == shape and x.dtype is dtype)
        if replace and dtype.kind in "biufcV" and not dtype.names and not why_not_plain(x):
            return self._trace.constant(x, name)
        if isinstance(x, np.ndarray):
            self.is_guarded &= x.nbytes <= _MOST_COMPARED_BYTES and not dtype.hasobject
            data = x.tobytes() if self.is_guarded else b""
            self.guards.append(lambda: x.tobytes() == data)
        return x

    def _module(self, module: types.ModuleType, replace: bool, names: frozenset[str]) -> Any:
        if _is_foreign(module.__name__):
            self.is_guarded &= _is_pure(module.__name__)
            return stand_in(module)
        # What is reached in other ways than by these names may be anything.
        self.is_guarded &= "__getattr__" not in vars(module) and bool(names)
        key = id(module), replace, names
        if key not in self._modules:
            self._modules[key] = twin = types.ModuleType(module.__name__)
            vars(twin).update(vars(module))
            for name in sorted(names & vars(module).keys()):
                vars(twin)[name] = self._named(vars(module), name, replace, names)
            self._copies.append((module.__name__, _unchanged(vars(twin))))
        return self._modules[key] if replace else module

    def _named(self, scope: Any, name: str, replace: bool, names: frozenset[str]) -> Any:
        value = scope.get(name, _MISSING)
        if name in STAND_INS and (value is _MISSING or is_stand_in(name, value)):
            # Any trace may have lent the scope a stand-in.
            builtin = STAND_INS[name]
            self.guards.append(lambda: scope.get(name, builtin) is builtin)
            return builtin
        self.guards.append(lambda: scope.get(name, _MISSING) is value)
        return value if value is _MISSING else self.visit(value, name, replace, names)

    def _function(self, function: types.FunctionType, replace: bool) -> Any:
        code, scope = function.__code__, function.__globals__
        read, names, assigns, is_pure = _scan(code)
        self.is_guarded &= is_pure and not assigns
        replace &= not assigns
        if "random" in names:
            self._restorers += map(restorer, (np.random.rand, random.random))
        self.compares_identities |= _compares_identities(code)
        if not replace and (names_read := read & STAND_INS.keys()):
            self._loans.enter_context(lent(scope, names_read))
        if assigns:
            self._holders.append(Holder("its module", scope))
            self._holders += [Holder("its closure", cell) for cell in function.__closure__ or ()]
        # Rewritten code has its callees rewritten, but `map` or code with no source does not.
        is_near = replace and len(self._seen) <= _MOST_REWRITTEN_EARLY
        cells = tuple(types.CellType() for _ in code.co_freevars)
        twin = types.FunctionType(
            rewritten_code(function) if is_near else code,
            scope | {"__builtins__": _BUILTINS},
            function.__name__,
            None,
            cells,
        )
        self._seen[id(function), replace] = function, twin if replace else function
        for name in sorted(read):
            if (value := self._named(scope, name, replace, names)) is not _MISSING:
                twin.__globals__[name] = value
        for name, real, cell in zip(
            code.co_freevars, function.__closure__ or (), cells, strict=True
        ):
            if (value := _content(real)) is not _MISSING:
                cell.cell_contents = self.visit(value, name, replace, names)
            self.guards.append(functools.partial(_holds, real, value))
        defaults = function.__defaults__
        self.guards.append(lambda: function.__code__ is code and function.__defaults__ is defaults)
        twin.__defaults__ = self.visit(function.__defaults__, "default", replace, names)
        twin.__kwdefaults__ = self.visit(function.__kwdefaults__, "default", replace, names)
        if vars(function).keys() - {"__wrapped__"}:
            vars(twin).update(self.visit(vars(function), function.__name__, replace, names))
        return twin if replace else function

    def _container(self, x: Any, name: str, replace: bool, names: frozenset[str]) -> Any:
        if not isinstance(x, tuple):
            self.guards.append(_unchanged(x))
            self._holders.append(Holder(name, x))
        keys = list(x) if isinstance(x, dict) else range(len(x))
        items = list(x.values() if isinstance(x, dict) else x)
        new = [
            self.visit(item, f"{name}_{key}", replace and not isinstance(x, set), names)
            for key, item in zip(keys, items, strict=True)
        ]
        if not replace or isinstance(x, set) or all(map(operator.is_, new, items)):
            return x
        if isinstance(x, tuple):
            return x._make(new) if hasattr(x, "_make") else tuple(new)
        twin = copy.copy(x)
        for key, item in zip(keys, new, strict=True):
            twin[key] = item
        self._holders.append(Holder(name, x, twin))
        return twin

    def _class(self, kind: type) -> type:
        for owner in kind.__mro__:
            if _is_foreign(owner.__module__):
                continue
            self._holders.append(Holder(owner.__name__, owner))
            for name, member in list(vars(owner).items()):
                # Python's own entries are left out, and so are the methods that dataclasses write.
                code = (
                    getattr(inspect.unwrap(member), "__code__", None)
                    if isinstance(member, types.FunctionType)
                    else None
                )
                is_users = code is not None and not code.co_filename.startswith("<string")
                if not _is_generated(owner, name) and (is_users or not name.startswith("__")):
                    self._named(vars(owner), name, False, frozenset())
        return kind

    def _instance(self, x: Any, name: str, replace: bool) -> Any:
        kind = type(x)
        self.visit(kind, name, False)
        is_plain = all(
            base in (object, types.SimpleNamespace) or not _is_foreign(base.__module__)
            for base in kind.__mro__
        )
        if (
            not is_plain
            or not hasattr(x, "__dict__")
            or hasattr(kind, "__slots__")
            or hasattr(kind, "__getattr__")
        ):
            self.is_guarded = False
            self._holders += [Holder(name, x), Holder(name, getattr(x, "__dict__", {}))]
            return x
        fields = self.visit(vars(x), name, replace)
        if fields is vars(x):
            return x
        twin = copy.copy(x)
        vars(twin).update(fields)
        self._holders.append(Holder(name, vars(x), vars(twin)))
        return twin


def _is_generated(owner: type, name: str) -> bool:
    """Whether `abc`, `enum` or `namedtuple` has put this entry in the class."""
    if issubclass(owner, tuple) and "_fields" in vars(owner):
        return name.startswith("_") or name in vars(owner)["_fields"]
    is_enums = issubclass(owner, enum.Enum) and name[0] == name[-1] == "_" != name[1]
    return is_enums or name.startswith("_abc")


def _content(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _MISSING


def _holds(cell: types.CellType, value: object) -> bool:
    return _content(cell) is value


def _unchanged(container: Any) -> Guard:
    def items() -> list[object]:
        return [*container, *container.values()] if isinstance(container, dict) else [*container]

    before = items()
    return lambda: len(now := items()) == len(before) and all(map(operator.is_, now, before))
