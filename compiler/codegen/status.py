"""The plan's status word, which tells the host of a fault and tells a serial nest to stop."""

from compiler.codegen.emitter import Emitter
from compiler.codegen.pointer import Pointer
from compiler.dtypes import INT32
from compiler.ir.machine import convert, eq, select
from compiler.ir.value import Value


def read_status(out: Emitter, status: Pointer) -> Value:
    """Load the status word afresh, as another thread may set it at any time."""
    return out.register(INT32, [out.assign(f"load volatile i32, ptr {status.space} {status.name}")])


def set_status(out: Emitter, status: Pointer, code: Value) -> None:
    """Record a fault, unless there is an earlier one, which may be its cause."""
    earlier = read_status(out, status)
    word = select(eq(earlier, 0), convert(code, INT32), earlier)
    out.do(f"store volatile {out.typed(word)}, ptr {status.space} {status.name}")
