"""A copy that several threads share. One thread cannot keep a GPU's link busy."""

import functools

from compiler.backends.cpu.team import THREAD_WORK
from compiler.steps import Buffer, Launch
from service.devices.cpu.driver import driver
from service.devices.cpu.native import load_functions
from service.devices.cpu.table import TableLayout
from service.devices.cpu.threads import team_of
from service.system.resources import usable_cores

_TASK_BYTES = 64 * 1024
# A thread is worth waking only for this many bytes.
_THREAD_BYTES = 256 * 1024
# More threads would add nothing to the memory's bandwidth.
_MOST_THREADS = 8
# A copy is short and is never called off, so the driver's first poll is this many ns away.
_AN_HOUR = 3600 * 10**9

# As for any kernel, the arguments are the buffers and then their sizes.
_MODULE = f"""
define void @copy(ptr %arguments, i64 %first_task, i64 %end_task) {{
  %fields = load {{ptr, ptr, i64}}, ptr %arguments
  %source = extractvalue {{ptr, ptr, i64}} %fields, 0
  %target = extractvalue {{ptr, ptr, i64}} %fields, 1
  %size = extractvalue {{ptr, ptr, i64}} %fields, 2
  %start = mul i64 %first_task, {_TASK_BYTES}
  %reach = mul i64 %end_task, {_TASK_BYTES}
  %end = call i64 @llvm.umin.i64(i64 %reach, i64 %size)
  %length = sub i64 %end, %start
  %from = getelementptr i8, ptr %source, i64 %start
  %to = getelementptr i8, ptr %target, i64 %start
  call void @llvm.memcpy.p0.p0.i64(ptr %to, ptr %from, i64 %length, i1 0)
  ret void
}}
"""


class _Copier:
    def __init__(self) -> None:
        self._library, self._cores = load_functions(_MODULE, ["copy"]), usable_cores()
        self._table_for = functools.lru_cache(64)(self._table)

    def __call__(self, target: memoryview, source: memoryview) -> None:
        (table, _layout), team = self._table_for(len(source)), team_of(self._cores).words
        if driver().drive(table, [source, target], team, lambda: _AN_HOUR, _AN_HOUR):
            raise ValueError("a copy's source and target differ in length")

    def _table(self, nbytes: int) -> tuple[bytes, TableLayout]:
        tasks, buffers = -(-nbytes // _TASK_BYTES), (Buffer("input", 0), Buffer("output", 0))
        cost = THREAD_WORK * _TASK_BYTES // _THREAD_BYTES
        launch = Launch("copy", (tasks, 1, 1), (1, 1, 1), buffers, task_cost=cost)
        # Idle helpers spin, and must leave a core to the process that drives the GPU.
        threads = min(self._cores // 2, _MOST_THREADS)
        layout = TableLayout((launch,), {"input": 1, "output": 1}, None, self._library, threads)
        return layout.filled([nbytes, nbytes]).words, layout


_copier = functools.cache(_Copier)


def copy_bytes(target: memoryview, source: memoryview) -> None:
    """Copy between two views that are of one length and do not overlap."""
    if len(source) < 2 * _THREAD_BYTES:
        target[:] = source
    else:
        _copier()(target, source)
