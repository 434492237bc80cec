"""How a scatter's update meets an element, the same way on both targets."""

from typing import NamedTuple

from compiler.codegen.emitter import Emitter
from compiler.codegen.memory import Parts
from compiler.codegen.reductions import Plain
from compiler.ir.hlo.ordering import Update
from compiler.ir.loops import Nest
from compiler.ir.machine import convert
from compiler.ir.rewrite import rewrite
from compiler.ir.value import Value


class ScatterOperands(NamedTuple):
    """A scatter's tensor, its number of rows, and each update's row and value."""

    tensor: Parts
    rows: Value
    position: Value
    update: Parts

    @classmethod
    def of(cls, nest: Nest) -> "ScatterOperands":
        anchor = nest.find("scatter")[0]
        args, parts = anchor.args, anchor.attr.parts
        return cls(args[:parts], args[parts], args[parts + 1], args[parts + 2 :])


def updated(out: Emitter, update: Update, element: Parts, term: Parts) -> Parts:
    """The element after one update. A half is rounded after every update, as it is in NumPy."""
    if update == "replace":
        return term
    assert update != "append"
    dtype = element[0].dtype
    x, y = ([convert(part, dtype.carrier) for part in parts] for parts in (element, term))
    results = [convert(part, dtype) for part in Plain(update, tuple(y)).merge(x, y)]
    return results if dtype is dtype.carrier else rewrite(results, out.legal)
