"""An operand of a request, with the request's defaults applied."""

from typing import NamedTuple

from compiler.dtypes import DType
from compiler.errors import ValuesNeeded, quoted
from compiler.ir.value import Number
from compiler.request import NumberKind, Shape


class Input(NamedTuple):
    """A bare number is one sent with no dtype. It has a `number` kind, and a dtype only if bool."""

    position: int
    name: str
    dtype: DType | None
    shape: Shape | None
    number: NumberKind | None = None
    values: tuple[Number, ...] | None = None
    # Whether it is a weight, which is the same in every call.
    is_constant: bool = False

    def known(self) -> tuple[Number, ...]:
        """The elements, for a shape or a count. The plan is then valid only for these values."""
        if self.values is None:
            error = ValuesNeeded(
                f"input {quoted(self.name)} decides a shape, a count or a branch, so its value "
                "must be known when planning: to compile without data, write it into the program"
            )
            error.position = self.position
            raise error
        return self.values
