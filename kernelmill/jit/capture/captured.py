"""What a function reads besides its arguments: globals, closures, defaults and what they hold.

A copy of the function is traced, in which captured arrays are tracers, and so are read afresh at
each call. Everything else gets a guard. If something cannot be guarded, every call is traced.
The copy of a function, a container or an object is called its twin.
"""

import builtins
import collections
import contextlib
import copy
import enum
import functools
import inspect
import operator
import random
import types
from collections.abc import Iterator
from typing import Any

import numpy as np

from kernelmill.errors import JitError
from kernelmill.jit.capture.effects import Effects
from kernelmill.jit.capture.guards import (
    MISSING,
    CallGuard,
    cell_content,
    cell_holds,
    no_new_members,
    same_items,
)
from kernelmill.jit.capture.purity import (
    IMPURE_NAMES,
    compares_identities,
    is_foreign,
    is_pure_module,
    usage_of,
)
from kernelmill.jit.control_flow.rewriting import rewritten, rewritten_code
from kernelmill.jit.tracing.arguments import mapped, why_not_plain
from kernelmill.jit.tracing.builtin_names import STAND_INS, builtin_stand_in, is_stand_in, lent
from kernelmill.jit.tracing.gpu_arrays import as_gpu_array
from kernelmill.jit.tracing.libraries import Ops, is_library, library_stand_in
from kernelmill.jit.tracing.trace import Trace
from kernelmill.jit.tracing.tracer import Tracer
from kernelmill.tensors import KeptTensor

_MOST_OBJECTS = 2000
# Rewriting takes milliseconds, so past this many objects a function waits until it is called.
_MOST_REWRITTEN_EARLY = 64
# Past this, comparing an array with its copy would cost more than tracing does.
_MOST_COMPARED_BYTES = 2**20
_UNCHANGING = (
    *(int, float, complex, str, bytes, range, slice, frozenset, enum.Enum, Ops),
    *(type(None), type(...), np.generic, np.dtype, np.ufunc, np.finfo, np.iinfo),
)


def _import(*args: Any, **keywords: Any) -> Any:
    return library_stand_in(builtins.__import__(*args, **keywords))


_BUILTINS = vars(builtins) | STAND_INS | {"__import__": _import}
_CACHED = type(functools.cache(len))


class Captured:
    def __init__(self, trace: Trace) -> None:
        self.guards: list[CallGuard] = []
        # Whether the guards cover all that the function's result may depend on.
        self.is_guarded = True
        # Whether any of the code may ask if two arrays are one object.
        self.compares_identities = False
        # Each captured array, with its tracer, or with itself if it has none.
        self.arrays: list[tuple[Any, Any]] = []
        self._trace, self._loans = trace, contextlib.ExitStack()
        self._seen: dict[tuple[int, bool], tuple[object, Any]] = {}
        self._modules: dict[tuple[int, bool, frozenset[str]], types.ModuleType] = {}
        self.effects = Effects()
        # Whether a tracer was stored outside the function, and whether a method has a twin.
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
            is_users = type(method) is types.FunctionType and not is_foreign(kind.__module__)
            return self.prepared(types.MethodType(method, callee)) if is_users else callee
        if is_foreign(callee.__globals__.get("__name__") or "unknown"):
            return callee
        if (id(callee), False) in self._seen and self._trace.hints.copies_methods:
            self.has_copied_methods = True
            callee = self.visit(callee, callee.__name__)
        return rewritten(callee)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Wraps the function's run. If the trace fails, all that it has assigned is undone."""
        try:
            with self._loans:
                yield
        except JitError:
            self.effects.undo()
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
        if not (changed := self.effects.changed()):
            return None
        self.is_guarded = False  # Only another run of the function would repeat them.
        originals = self._originals()
        return self.effects.commit(changed, lambda x: originals.get(id(x), x))

    def _originals(self) -> dict[int, Any]:
        """Each object that has been visited, by the id of its twin."""
        return {id(twin): x for x, twin in self._seen.values()}

    def visit(
        self, x: Any, name: str, replace: bool = True, names: frozenset[str] = frozenset()
    ) -> Any:
        """Add guards for x and for all that it holds.

        With `replace`, this returns x's twin, which has tracers for its arrays. Otherwise it
        returns x, and the arrays' contents are guarded too. `names` are the attributes that the
        code which reaches x may read of a module.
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
        if replace and (builtin := builtin_stand_in(x)):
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
            self.effects.watch(name, x)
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
        if is_foreign(module) and not isinstance(x, types.SimpleNamespace):
            has_owner = not isinstance(getattr(x, "__self__", None), types.ModuleType | type(None))
            is_pure = (
                is_code
                and not has_owner
                and is_pure_module(module)
                and getattr(x, "__name__", "") not in IMPURE_NAMES
            )
            self.is_guarded &= is_pure and (
                not isinstance(x, types.FunctionType) or not x.__closure__ or is_library(x)
            )
            if not is_pure:
                self.effects.watch_randomness(x)
            return library_stand_in(x)
        if isinstance(x, types.FunctionType):
            return self._function(x, replace)
        if isinstance(x, type):
            return self._class(x)
        return self._instance(x, name, replace)

    def _cached(self, function: Any, name: str) -> Any:
        """A stand-in for a function under `functools.cache`, whose cache must hold no tracer.

        The function is given concrete values, and a guard calls it again at each call.
        """

        def known(x: Any) -> Any:
            need = f"{name} caches by an array's value, which is not known in a trace"
            return self._trace.value(x, need) if type(x) is Tracer else originals.get(id(x), x)

        originals: dict[int, Any] = {}

        @functools.wraps(function)
        def call(*args: Any, **keywords: Any) -> Any:
            originals.update(self._originals())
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
            return self._trace.inputs.captured(x, name)
        if isinstance(x, np.ndarray):
            self.is_guarded &= x.nbytes <= _MOST_COMPARED_BYTES and not dtype.hasobject
            data = x.tobytes() if self.is_guarded else b""
            self.guards.append(lambda: x.tobytes() == data)
        return x

    def _module(self, module: types.ModuleType, replace: bool, names: frozenset[str]) -> Any:
        if is_foreign(module.__name__):
            self.is_guarded &= is_pure_module(module.__name__)
            return library_stand_in(module)
        # Only attributes that the code names can be guarded.
        self.is_guarded &= "__getattr__" not in vars(module) and bool(names)
        key = id(module), replace, names
        if key not in self._modules:
            self._modules[key] = twin = types.ModuleType(module.__name__)
            vars(twin).update(vars(module))
            for name in sorted(names & vars(module).keys()):
                vars(twin)[name] = self._named(vars(module), name, replace, names)
            self.effects.forbid_change(module.__name__, vars(twin))
        return self._modules[key] if replace else module

    def _named(self, scope: Any, name: str, replace: bool, names: frozenset[str]) -> Any:
        """Visit a module's or a class's entry, and guard that it stays the same object."""
        value = scope.get(name, MISSING)
        if name in STAND_INS and (value is MISSING or is_stand_in(name, value)):
            # Another trace may put a stand-in in the scope for a time, which is no change.
            builtin = STAND_INS[name]
            self.guards.append(lambda: scope.get(name, builtin) is builtin)
            return builtin
        self.guards.append(lambda: scope.get(name, MISSING) is value)
        return value if value is MISSING else self.visit(value, name, replace, names)

    def _function(self, function: types.FunctionType, replace: bool) -> Any:
        code, scope = function.__code__, function.__globals__
        read, names, assigns, is_pure = usage_of(code)
        self.is_guarded &= is_pure and not assigns
        replace &= not assigns
        if "random" in names:
            self.effects.watch_randomness(np.random.rand)
            self.effects.watch_randomness(random.random)
        self.compares_identities |= compares_identities(code)
        if not replace and (names_read := read & STAND_INS.keys()):
            self._loans.enter_context(lent(scope, names_read))
        if assigns:
            self.effects.watch("its module", scope)
            for cell in function.__closure__ or ():
                self.effects.watch("its closure", cell)
        # Rewritten code rewrites a function as it calls it. `map` and code with no source do not,
        # so the first functions that are found are rewritten at once.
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
            if (value := self._named(scope, name, replace, names)) is not MISSING:
                twin.__globals__[name] = value
        for name, real, cell in zip(
            code.co_freevars, function.__closure__ or (), cells, strict=True
        ):
            if (value := cell_content(real)) is not MISSING:
                cell.cell_contents = self.visit(value, name, replace, names)
            self.guards.append(functools.partial(cell_holds, real, value))
        defaults, keyword_defaults = function.__defaults__, function.__kwdefaults__
        self.guards.append(
            lambda: (
                function.__code__ is code
                and function.__defaults__ is defaults
                and function.__kwdefaults__ is keyword_defaults
            )
        )
        twin.__defaults__ = self.visit(function.__defaults__, "default", replace, names)
        twin.__kwdefaults__ = self.visit(function.__kwdefaults__, "default", replace, names)
        if vars(function).keys() - {"__wrapped__"}:
            vars(twin).update(self.visit(vars(function), function.__name__, replace, names))
        return twin if replace else function

    def _container(self, x: Any, name: str, replace: bool, names: frozenset[str]) -> Any:
        if not isinstance(x, tuple):
            self.guards.append(same_items(x))
            self.effects.watch(name, x)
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
        self.effects.watch(name, x, twin)
        return twin

    def _class(self, kind: type) -> type:
        for owner in kind.__mro__:
            if is_foreign(owner.__module__):
                continue
            self.effects.watch(owner.__name__, owner)
            self.guards.append(no_new_members(owner))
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
            base in (object, types.SimpleNamespace) or not is_foreign(base.__module__)
            for base in kind.__mro__
        )
        if (
            not is_plain
            or not hasattr(x, "__dict__")
            or hasattr(kind, "__slots__")
            or hasattr(kind, "__getattr__")
        ):
            self.is_guarded = False
            self.effects.watch(name, x)
            self.effects.watch(name, getattr(x, "__dict__", {}))
            return x
        own = vars(x)
        self.guards.append(lambda: type(x) is kind and vars(x) is own)
        fields = self.visit(own, name, replace)
        if fields is own:
            return x
        twin = copy.copy(x)
        vars(twin).update(fields)
        self.effects.watch(name, own, vars(twin))
        return twin


def _is_generated(owner: type, name: str) -> bool:
    """Whether `abc`, `enum` or `namedtuple` has put this entry in the class."""
    if issubclass(owner, tuple) and "_fields" in vars(owner):
        return name.startswith("_") or name in vars(owner)["_fields"]
    is_enums = issubclass(owner, enum.Enum) and name[0] == name[-1] == "_" != name[1]
    return is_enums or name.startswith("_abc")
