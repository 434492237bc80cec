"""Python's values as the text of a line."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from compiler.dtypes import INT64, parse_dtype
from compiler.errors import ProgramError
from compiler.frontend.arrays.cells import Cell
from compiler.ir.value import Value
from kernelmill.arrays import as_operand
from kernelmill.jit.text.lines import Literal, Slot
from kernelmill.jit.tracing.tracer import Tracer
from kernelmill.tensors import KeptTensor

if TYPE_CHECKING:
    from kernelmill.jit.tracing.trace import Trace


class Rendering:
    """The text of one line's arguments, with a slot for each tracer and number."""

    def __init__(self, trace: "Trace", writes_values: bool) -> None:
        """With `writes_values`, integers that are known are written out, for a shape or a bound."""
        self.trace, self._writes_values = trace, writes_values
        self._are_operands = False
        self.slots: list[Tracer | Literal] = []
        # The slots that stand in an index.
        self._indices: set[int] = set()

    def __call__(self, x: Any) -> str:
        if type(x) is not Tracer and isinstance(x, np.ndarray | KeptTensor):
            x = self.trace.inputs.snapshot(x)
        x = self.trace.revived(x)
        if type(x) is Tracer:
            if x.owner is not self.trace:
                raise self.trace.error(
                    "this array was left over from another call of a jit function"
                )
            if self._writes_values and self._is_known_count(x):
                return self(np.asarray(self.trace.value(x, "")).tolist())
            self.slots.append(x)
        elif isinstance(x, np.generic):
            return (
                self(x.item())
                if isinstance(x, np.str_)
                else f"np.{dtype_name(x.dtype, self.trace)}({self(x.item())})"
            )
        elif isinstance(x, int | float | complex) and not isinstance(x, bool):
            plain = x + 0 if isinstance(x, int) else x  # An enum becomes its number.
            self.slots.append(Literal(plain, self._are_operands or not isinstance(x, int)))
        else:
            return self._other(x)
        return f"{{{len(self.slots) - 1}}}"

    def _is_known_count(self, x: Tracer) -> bool:
        """Whether x is a known integer that may be written out.

        An array in the first slot may not: the line works on it, so it has to keep its dtype.
        """
        is_known = self.trace.has_value(x) and np.asarray(x.value).dtype.kind in "iu"
        return is_known and not self._are_operands and (bool(self.slots) or not x.traced_shape)

    def line_slots(self, contents: Sequence[object]) -> tuple[Slot, ...]:
        """The slots as a line keeps them. `contents` are the front end's values of its operands."""
        is_narrow = any(map(_is_narrow, contents))
        slots: list[Slot] = []
        for at, x in enumerate(self.slots):
            must_fit = is_narrow and at not in self._indices
            if type(x) is not Tracer:
                slots.append(x._replace(is_planned=must_fit))
            elif x.register is None or x.register < self.trace.inputs.argument_count:
                slots.append(x.name)
            else:
                is_planned = must_fit or x.register in self.trace.inputs.planned
                slots.append(Literal(x.value, False, x.register, is_planned))
        return tuple(slots)

    def operand(self, x: Any) -> str:
        """The text of a value that is only computed with, and decides no shape or axis."""
        self._are_operands = True
        text = self(x)
        self._are_operands = False
        return text

    def _other(self, x: Any) -> str:
        if isinstance(x, list | range):
            return f"[{', '.join(map(self, x))}]"
        if isinstance(x, tuple):
            return f"({''.join(f'{self(item)}, ' for item in x)})"
        if isinstance(x, slice):
            return f"slice({self(x.start)}, {self(x.stop)}, {self(x.step)})"
        if x is None or x is ... or isinstance(x, bool | str):
            return "..." if x is ... else repr(x).replace("{", "{{").replace("}", "}}")
        if isinstance(x, np.dtype | type):
            return f"np.{dtype_name(np.dtype(x), self.trace)}"
        if hasattr(x, "__array__"):
            self.trace.inputs.check_plain(x)
            return self(as_operand(x))
        raise self.trace.error(f"a {type(x).__name__} cannot be an operand under jit")

    def arguments(
        self, args: Sequence[Any], keywords: dict[str, Any], are_operands: bool = False
    ) -> str:
        out = keywords.get("out")
        keywords = keywords | {"out": out[0]} if isinstance(out, tuple) else keywords
        if keywords.get("out") is not None:
            self.trace.check_writable(keywords["out"])
        return ", ".join(
            [
                *map(self.operand if are_operands else self, args),
                *(f"{name}={self(x)}" for name, x in keywords.items()),
            ]
        )

    def key(self, key: Any) -> str:
        def part(x: Any) -> str:
            if not isinstance(x, slice):
                return self(x)
            bounds = ["" if end is None else self(end) for end in (x.start, x.stop, x.step)]
            return ":".join(bounds).removesuffix(":")

        first = len(self.slots)
        text = "".join(f"{part(x)}, " for x in key) if isinstance(key, tuple) and key else part(key)
        self._indices.update(range(first, len(self.slots)))
        return text


def _is_narrow(content: object) -> bool:
    """Whether it holds integers of a dtype that not every whole number fits."""
    x = content.content if isinstance(content, Cell) else content
    return isinstance(x, Value) and x.dtype.is_integer and x.dtype is not INT64


def dtype_name(dtype: np.dtype[Any], trace: "Trace") -> str:
    try:
        return parse_dtype(dtype.name).name
    except ProgramError as error:
        raise trace.error(error.cause) from None
