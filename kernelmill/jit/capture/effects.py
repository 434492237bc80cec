"""What a function assigns outside itself. Plain values take effect, and traced ones are refused."""

import collections
import contextlib
import functools
import gc
import random
import types
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from kernelmill.jit.capture.guards import MISSING, CallGuard, same_items
from kernelmill.jit.tracing.builtin_names import is_stand_in
from kernelmill.jit.tracing.tracer import Tracer

_SEQUENCES = (list, set, collections.deque)


class Effects:
    """All that one run of a function may change, so that it can be committed or undone."""

    def __init__(self) -> None:
        self._holders: list[Holder] = []
        self._restorers: list[Callable[[], object]] = []
        self._forbidden: list[tuple[str, CallGuard]] = []

    def watch(self, name: str, real: Any, twin: Any = None) -> None:
        """The function works on the `twin`, if there is one. Errors call the object `name`."""
        self._holders.append(Holder(name, real, twin))

    def watch_randomness(self, x: object) -> None:
        """If x gives random numbers, `undo` rewinds it, so that a second trace draws the same."""
        if restore := _restorer(x):
            self._restorers.append(restore)

    def forbid_change(self, name: str, copy: Any) -> None:
        """For a container that the function has only a copy of, so that a write would be lost."""
        self._forbidden.append((name, same_items(copy)))

    def forbid_changes_to_arguments(self, arguments: Iterable[tuple[str, Any]]) -> None:
        for name, x in arguments:
            if type(x) in (list, dict):
                self.forbid_change(name, x)
            if type(x) in (list, dict, tuple):
                items = x.values() if type(x) is dict else x
                self.forbid_changes_to_arguments((name, item) for item in items)

    def forbidden_change(self) -> str | None:
        """The name of a container that has changed and should not have, if there is one."""
        return next((name for name, is_unchanged in self._forbidden if not is_unchanged()), None)

    def changed(self) -> list["Holder"]:
        return [holder for holder in self._holders if holder.changes()]

    def commit(self, changed: list["Holder"], original: Callable[[Any], Any]) -> str | None:
        """Copy the twins' changes to the real objects. `original` gives what a twin stands for.

        If a tracer has been stored, this undoes all changes instead, and says where it was put.
        """
        for holder in changed:
            if leak := holder.leak(original):
                self.undo()
                return leak
        for holder in changed:
            holder.commit(original)
        return None

    def undo(self) -> None:
        for holder in self._holders:
            holder.undo()
        for restore in reversed(self._restorers):
            restore()


class Holder:
    """A container, a closure's cell, a class or an object with slots, and what it held at first."""

    def __init__(self, name: str, real: Any, twin: Any = None) -> None:
        self._name, self._real = name, real
        self._used = real if twin is None else twin
        self._before = _entries(self._used)

    def changes(self) -> dict[Any, Any]:
        now = _entries(self._used)
        changed = {key: x for key, x in now.items() if x is not self._before.get(key, MISSING)}
        return changed | {key: MISSING for key in self._before if key not in now}

    def leak(self, original: Callable[[Any], Any]) -> str | None:
        """The name of what was given a traced value, if anything was."""
        for key, x in self.changes().items():
            if _holds_tracer([key, x if self._used is self._real else original(x)]):
                is_named = type(key) is str and key.isidentifier() and key != "cell_contents"
                return f"{key} of {self._name}" if is_named else self._name
        return None

    def commit(self, original: Callable[[Any], Any]) -> None:
        if self._used is not self._real and (changes := self.changes()):
            entries = _entries(self._used) if isinstance(self._real, _SEQUENCES) else changes
            _store(self._real, {key: original(x) for key, x in entries.items()})

    def undo(self) -> None:
        if self._used is self._real and (changes := self.changes()):
            earlier = {key: self._before.get(key, MISSING) for key in changes}
            _store(self._real, self._before if isinstance(self._real, _SEQUENCES) else earlier)


def _restorer(x: object) -> Callable[[], object] | None:
    x = getattr(x, "__self__", None) if callable(x) else x
    if isinstance(x, np.random.Generator):
        return functools.partial(setattr, x.bit_generator, "state", x.bit_generator.state)
    if isinstance(x, np.random.RandomState):
        return functools.partial(x.set_state, x.get_state())
    if isinstance(x, random.Random) and not isinstance(x, random.SystemRandom):
        return functools.partial(x.setstate, x.getstate())
    return None


def _entries(x: Any) -> dict[Any, Any]:
    if isinstance(x, _SEQUENCES):
        return dict(enumerate(x))
    if isinstance(x, dict | type):
        # `copy` and `warnings` add these entries to classes and modules for their own use.
        entries = dict(vars(x) if isinstance(x, type) else x)
        for note in ("__slotnames__", "__warningregistry__"):
            entries.pop(note, None)
        return {key: x for key, x in entries.items() if not is_stand_in(key, x)}
    found = {}
    for owner in type(x).__mro__:
        for name, slot in vars(owner).items():
            if isinstance(slot, types.MemberDescriptorType) or name == "cell_contents":
                with contextlib.suppress(AttributeError, ValueError):  # The slot is empty.
                    found[name] = slot.__get__(x)
    return found


def _store(x: Any, entries: dict[Any, Any]) -> None:
    if isinstance(x, _SEQUENCES):
        x.clear()
        (x.update if isinstance(x, set) else x.extend)(entries.values())
        return
    for key, value in entries.items():
        if isinstance(x, dict):
            x.pop(key, None) if value is MISSING else x.__setitem__(key, value)
        else:
            delattr(x, key) if value is MISSING else setattr(x, key, value)


def _holds_tracer(x: object) -> bool:
    waiting, visited = [x], set()
    while waiting:
        x = waiting.pop()
        if type(x) is Tracer:
            return True
        if id(x) not in visited and not isinstance(x, type | types.ModuleType):
            visited.add(id(x))
            is_function = isinstance(x, types.FunctionType)
            waiting += (
                (getattr(x, "__closure__", None) or ()) if is_function else gc.get_referents(x)
            )
    return False
