"""One try at tracing a call: where it is, why it has failed, and what the next can learn."""

import ast
import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from compiler.frontend.tracing import MustUnroll
from kernelmill.errors import JitError
from kernelmill.jit.text.lines import Place
from kernelmill.jit.text.names import with_users_names
from kernelmill.jit.tracing.hints import Hints, Unrolled, Untranslatable
from kernelmill.jit.tracing.tracer import Tracer

_NOT_THE_USERS = (
    f"{Path(__file__).parents[1]}{os.sep}",
    f"{Path(np.__file__).parent}{os.sep}",
    contextlib.__file__,
)
_BRANCH = (
    "this branches on an array's value in code that jit cannot compile, such as sorted() or a "
    "function whose source is not at hand: write np.where(condition, a, b), or an `if` in a file"
)


def _users_line() -> tuple[str, int]:
    frame: Any = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_NOT_THE_USERS):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno


class Attempt:
    def __init__(self, hints: Hints) -> None:
        self.hints = hints
        self.failure: JitError | None = None
        # The tracer whose value Python needed and could not have, if that is the failure.
        self.needed: Tracer | None = None
        # Whether the failure only asks for another try, with the hints as they now are.
        self.asks_again = False
        self._place: Place | None = None
        # The loops that Python is running now.
        self.unrolled: list[Unrolled] = []
        # How many trips Python has made of loops that work on its own numbers alone.
        self.plain_trips = 0
        # These say what the try has met, which the next one could treat in another way.
        self.has_short_loop = self.has_known_mask = self.has_growing_list = False
        # Whether a loop has been compiled, and whether one is in a function that has a `try`.
        self.has_compiled_loop = self.has_loop_near_try = False
        # The key in the hints for each loop and branch of a block.
        self.flows: dict[object, object] = {}
        # The compiled loops that leave values which Python would have known had it run them.
        # True means all of a loop's results, and False only those that are Python's numbers.
        self.hides_values: dict[object, bool] = {}

    def place(self) -> Place:
        return self._place or _users_line()

    @contextlib.contextmanager
    def at(self, place: Place) -> Iterator[None]:
        """Attribute the errors and lines within to `place`, a line that has run already."""
        self._place = place
        try:
            yield
        finally:
            self._place = None

    def error(
        self, cause: str, place: Place | None = None, needs: Tracer | None = None
    ) -> JitError:
        file, line = place or self.place()
        self.failure, self.needed = JitError(f"{file}, line {line}: {cause}", line=line), needs
        return self.failure

    def again(self) -> JitError:
        """What to raise once the hints have changed."""
        self.asks_again = True
        return self.error("the function is being traced again")

    def unknown_branch(self, condition: Tracer) -> JitError:
        if not (loops := [x for x in self.unrolled if x.place[0] == self.place()[0]]):
            return self.error(_BRANCH, needs=condition)
        loop = loops[-1]
        return self.error(
            f"an array's value decides how the loop at line {loop.place[1]} goes on, and jit "
            f"cannot compile that loop: {loop.reason}",
            loop.cause_place or loop.place,
            needs=condition,
        )

    def with_flow_unrolled(self, stop: MustUnroll) -> JitError:
        """What to raise when a block's result can be used only with its loop peeled or unrolled."""
        key, hints = self.flows[stop.flow], self.hints
        if stop.may_peel and isinstance(stop.flow, ast.For | ast.While) and key not in hints.peeled:
            hints.peeled.add(key)
        elif key not in hints.written_out:
            hints.written_out[key] = with_users_names(stop.reason)
        else:
            return self.error(with_users_names(stop.reason))
        return self.again()

    @contextlib.contextmanager
    def translating(self) -> Iterator[None]:
        """Turn errors into `Untranslatable`, since Python may still run what has no translation."""
        try:
            yield
        except JitError as error:
            if self.asks_again:
                raise
            self.failure = None
            raise Untranslatable(error.detail.partition(": ")[2]) from None
