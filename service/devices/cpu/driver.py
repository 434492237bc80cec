"""Native code that replays a plan's launches from a table, with no Python between them.

A table is 64-bit words: a `Header`, each buffer's size, and then for each launch a `Launch` and its
arguments. An argument that is a buffer is given as its position among the arrays. A loop's body is
followed by a `Launch` with no kernel, which jumps back.
"""

import array
import ctypes
import time
from collections.abc import Mapping
from ctypes import c_char_p, c_int64, c_void_p, py_object
from typing import Any

from compiler.backends.cpu.processor import detect
from compiler.backends.cpu.team import CLAIMS_PER_THREAD, THREAD_WORK
from compiler.codegen import llvm
from compiler.plan import Buffer, Launch, Plan
from service.devices.cpu.native import load_object
from service.devices.steps import Steps, each_launch

FINISHED, PAUSED, WRONG_SIZE = 0, 1, 2

# In estimated instructions: what a thread runs between looks at the clock, some tens of ms.
_SLICE_WORK = 1 << 27

_PYTHON_FUNCTIONS = """
    PyBuffer_Release PyEval_RestoreThread PyEval_SaveThread PyList_GetItem PyObject_GetBuffer
    PyThread_acquire_lock PyThread_release_lock
""".split()

_MODULE = """
; The number of buffers, the most arguments of any launch, and the words that the launches take.
%Header = type {i64, i64, i64}
; The kernel, its tasks, the tasks in a slice, the threads, and how many buffers and arguments.
; With no kernel: a loop's count, its body's length in words, and how deeply it is nested.
%Launch = type {ptr, i64, i64, i64, i64, i64}
; Where to go on: a launch's offset in words, its next task, and each open loop's count so far.
%Progress = type {i64, i64, [0 x i64]}
; A word that is 1 while a helper sleeps, and the lock that it sleeps on.
%Bell = type {i64, ptr}
; A word that is 1 while the team is busy, its `lead` function, its state, and each seat's bell.
%Team = type {i64, ptr, ptr, [0 x %Bell]}

declare void @PyBuffer_Release(ptr)
declare void @PyEval_RestoreThread(ptr)
declare ptr @PyEval_SaveThread()
declare ptr @PyList_GetItem(ptr, i64)
declare i32 @PyObject_GetBuffer(ptr, ptr, i32)
declare i32 @PyThread_acquire_lock(ptr, i32)
declare void @PyThread_release_lock(ptr)
declare i32 @clock_gettime(i32, ptr)

define internal i64 @nanoseconds() {
  %at = alloca {i64, i64}
  call i32 @clock_gettime(i32 MONOTONIC, ptr %at)
  %time = load {i64, i64}, ptr %at
  %seconds = extractvalue {i64, i64} %time, 0
  %rest = extractvalue {i64, i64} %time, 1
  %whole = mul i64 %seconds, 1000000000
  %now = add i64 %whole, %rest
  ret i64 %now
}

; Asks each array for its address. False if one is not dense, or not of the size in the table.
define internal i1 @locate(ptr %arrays, i64 %count, ptr %sizes, ptr %addresses) {
entry:
  %view = alloca [16 x i64]
  br label %each
each:
  %i = phi i64 [0, %entry], [%next, %read]
  %more = icmp slt i64 %i, %count
  br i1 %more, label %find, label %done
find:
  %array = call ptr @PyList_GetItem(ptr %arrays, i64 %i)
  %exists = icmp ne ptr %array, null
  br i1 %exists, label %ask, label %done
ask:
  %error = call i32 @PyObject_GetBuffer(ptr %array, ptr %view, i32 0)
  %is_dense = icmp eq i32 %error, 0
  br i1 %is_dense, label %read, label %done
read:
  %buffer = load {ptr, ptr, i64}, ptr %view
  call void @PyBuffer_Release(ptr %view)
  %address = extractvalue {ptr, ptr, i64} %buffer, 0
  %length = extractvalue {ptr, ptr, i64} %buffer, 2
  %address_at = getelementptr ptr, ptr %addresses, i64 %i
  store ptr %address, ptr %address_at
  %size_at = getelementptr i64, ptr %sizes, i64 %i
  %size = load i64, ptr %size_at
  %fits = icmp eq i64 %length, %size
  %next = add i64 %i, 1
  br i1 %fits, label %each, label %done
done:
  %found_all = phi i1 [1, %each], [0, %find], [0, %ask], [0, %read]
  ret i1 %found_all
}

; Copies a launch's arguments, with addresses in place of the buffers' positions.
define internal void @bind(ptr %from, i64 %buffers, i64 %words, ptr %addresses, ptr %to) {
entry:
  %bytes = mul i64 %words, 8
  call void @llvm.memcpy.p0.p0.i64(ptr %to, ptr %from, i64 %bytes, i1 0)
  br label %each
each:
  %i = phi i64 [0, %entry], [%next, %replace]
  %more = icmp slt i64 %i, %buffers
  br i1 %more, label %replace, label %done
replace:
  %at = getelementptr i64, ptr %to, i64 %i
  %position = load i64, ptr %at
  %address_at = getelementptr ptr, ptr %addresses, i64 %position
  %address = load ptr, ptr %address_at
  store ptr %address, ptr %at
  %next = add i64 %i, 1
  br label %each
done:
  ret void
}

; Runs some tasks: on the team, unless they are few or another caller has it.
define internal void @run(
    ptr %team, ptr %kernel, ptr %arguments, i64 %first, i64 %end, i64 %threads) {
entry:
  %wants_team = icmp sgt i64 %threads, 1
  br i1 %wants_team, label %claim, label %alone
claim:
  %was_busy = atomicrmw xchg ptr %team, i64 1 acquire
  %is_ours = icmp eq i64 %was_busy, 0
  br i1 %is_ours, label %look, label %alone
look:
  %seat = phi i64 [1, %claim], [%next, %move_on]
  %bell = getelementptr %Team, ptr %team, i64 0, i32 3, i64 %seat
  %slept = atomicrmw xchg ptr %bell, i64 0 seq_cst
  %sleeps = icmp ne i64 %slept, 0
  br i1 %sleeps, label %ring, label %move_on
ring:
  %lock_at = getelementptr %Bell, ptr %bell, i64 0, i32 1
  %lock = load ptr, ptr %lock_at
  call void @PyThread_release_lock(ptr %lock)
  br label %move_on
move_on:
  %next = add i64 %seat, 1
  %more = icmp slt i64 %next, %threads
  br i1 %more, label %look, label %share
share:
  %fields = load {i64, ptr, ptr}, ptr %team
  %lead = extractvalue {i64, ptr, ptr} %fields, 1
  %state = extractvalue {i64, ptr, ptr} %fields, 2
  ; Sixteen claims for each thread keep them even.
  %tasks = sub i64 %end, %first
  %claims = mul i64 %threads, CLAIMS_PER_THREAD
  %part = udiv i64 %tasks, %claims
  %grain = call i64 @llvm.smax.i64(i64 %part, i64 1)
  call void %lead(
      ptr %state, ptr %kernel, ptr %arguments, i64 %first, i64 %end, i64 %threads, i64 %grain)
  store atomic i64 0, ptr %team release, align 8
  ret void
alone:
  call void %kernel(ptr %arguments, i64 %first, i64 %end)
  ret void
}

; Runs slices from `progress` on. Gives 0 at the end of the table, or 1 once `time` has passed.
define internal i64 @replay(
    ptr %launches, i64 %length, ptr %addresses, ptr %arguments, ptr %progress, ptr %team,
    i64 %time) {
entry:
  %started = call i64 @nanoseconds()
  %task_at = getelementptr %Progress, ptr %progress, i64 0, i32 1
  br label %each
each:
  %offset = load i64, ptr %progress
  %more = icmp slt i64 %offset, %length
  br i1 %more, label %look, label %done
look:
  %now = call i64 @nanoseconds()
  %elapsed = sub i64 %now, %started
  %is_late = icmp sgt i64 %elapsed, %time
  br i1 %is_late, label %done, label %read
read:
  %launch_at = getelementptr i64, ptr %launches, i64 %offset
  %launch = load %Launch, ptr %launch_at
  %kernel = extractvalue %Launch %launch, 0
  %tasks = extractvalue %Launch %launch, 1
  %step = extractvalue %Launch %launch, 2
  %threads = extractvalue %Launch %launch, 3
  %buffers = extractvalue %Launch %launch, 4
  %words = extractvalue %Launch %launch, 5
  %past_fields = add i64 %offset, 6
  %following = add i64 %past_fields, %words
  %ends_loop = icmp eq ptr %kernel, null
  br i1 %ends_loop, label %repeat, label %slice
repeat:
  %count_at = getelementptr %Progress, ptr %progress, i64 0, i32 2, i64 %threads
  %count = load i64, ptr %count_at
  %counted = add i64 %count, 1
  %again = icmp slt i64 %counted, %tasks
  %next_count = select i1 %again, i64 %counted, i64 0
  store i64 %next_count, ptr %count_at
  %body = sub i64 %offset, %step
  %target = select i1 %again, i64 %body, i64 %following
  store i64 %target, ptr %progress
  br label %each
slice:
  %template = getelementptr %Launch, ptr %launch_at, i64 1
  call void @bind(ptr %template, i64 %buffers, i64 %words, ptr %addresses, ptr %arguments)
  %first = load i64, ptr %task_at
  %wanted = add i64 %first, %step
  %end = call i64 @llvm.smin.i64(i64 %wanted, i64 %tasks)
  call void @run(ptr %team, ptr %kernel, ptr %arguments, i64 %first, i64 %end, i64 %threads)
  %is_last = icmp eq i64 %end, %tasks
  %next_offset = select i1 %is_last, i64 %following, i64 %offset
  %next_task = select i1 %is_last, i64 0, i64 %end
  store i64 %next_offset, ptr %progress
  store i64 %next_task, ptr %task_at
  br label %each
done:
  %status = phi i64 [0, %each], [1, %look]
  ret i64 %status
}

; Called with the interpreter's lock. With no `progress` the work is brief and has no loop:
; it keeps the lock, and does not pause.
define i64 @drive(ptr %table, ptr %arrays, ptr %progress, ptr %team, i64 %time) {
entry:
  %from_the_start = alloca %Progress
  %header = load %Header, ptr %table
  %count = extractvalue %Header %header, 0
  %widest = extractvalue %Header %header, 1
  %length = extractvalue %Header %header, 2
  %addresses = alloca ptr, i64 %count
  %arguments = alloca i64, i64 %widest
  %sizes = getelementptr %Header, ptr %table, i64 1
  %launches = getelementptr i64, ptr %sizes, i64 %count
  %found = call i1 @locate(ptr %arrays, i64 %count, ptr %sizes, ptr %addresses)
  br i1 %found, label %choose, label %refuse
refuse:
  ret i64 2
choose:
  %is_brief = icmp eq ptr %progress, null
  br i1 %is_brief, label %brief, label %long
brief:
  store %Progress zeroinitializer, ptr %from_the_start
  call i64 @replay(
      ptr %launches, i64 %length, ptr %addresses, ptr %arguments, ptr %from_the_start, ptr null,
      i64 9223372036854775807)
  ret i64 0
long:
  %thread = call ptr @PyEval_SaveThread()
  %status = call i64 @replay(
      ptr %launches, i64 %length, ptr %addresses, ptr %arguments, ptr %progress, ptr %team,
      i64 %time)
  call void @PyEval_RestoreThread(ptr %thread)
  ret i64 %status
}

; A helper's whole life. It needs the interpreter's lock neither to wake nor to sleep.
define void @serve(ptr %help, ptr %state, i64 %seat, ptr %bell, i64 %patience) {
entry:
  %lock_at = getelementptr %Bell, ptr %bell, i64 0, i32 1
  %lock = load ptr, ptr %lock_at
  br label %wait
wait:
  call i32 @PyThread_acquire_lock(ptr %lock, i32 1)
  call void %help(ptr %state, i64 %seat, i64 %patience)
  store atomic i64 1, ptr %bell seq_cst, align 8
  br label %wait
}
""".replace("MONOTONIC", str(time.CLOCK_MONOTONIC))


class Driver:
    def __init__(self) -> None:
        processor = detect()
        module = _MODULE.replace("CLAIMS_PER_THREAD", str(CLAIMS_PER_THREAD))
        text = llvm.module_text(processor.triple, [(module, {})])
        imports = {
            name: ctypes.cast(ctypes.pythonapi[name], c_void_p).value or 0
            for name in _PYTHON_FUNCTIONS
        }
        binary = llvm.generate(text, processor.machine, assembly=False)
        self._library = load_object(binary, ["drive", "serve"], imports)
        drive = ctypes.PYFUNCTYPE(c_int64, c_char_p, py_object, c_void_p, c_void_p, c_int64)
        serve = ctypes.CFUNCTYPE(None, c_void_p, c_void_p, c_int64, c_void_p, c_int64)
        self.drive: Any = drive(self._library["drive"])
        self.serve: Any = serve(self._library["serve"])


_drivers: list[Driver] = []


def driver() -> Driver:
    """The one copy, which is never unloaded: helpers are still inside it when Python exits."""
    if not _drivers:
        with llvm.TOOLCHAIN_LOCK:
            if not _drivers:
                _drivers.append(Driver())
    return _drivers[0]


def threads_for(tasks: int, task_cost: int, most: int) -> int:
    return max(1, min(most, tasks, tasks * task_cost // THREAD_WORK))


def launch_table(plan: Plan, kernels: Mapping[str, int], most_threads: int) -> bytes:
    """For arrays in the order inputs, outputs, scratch. `kernels` has each entry's address."""
    sizes = [*(x.nbytes for x in (*plan.operands, *plan.outputs)), *plan.scratch_bytes]
    starts = {"input": 0, "output": len(plan.operands)}
    starts["scratch"] = starts["output"] + len(plan.outputs)

    def words_of(steps: Steps, depth: int) -> list[int]:
        words: list[int] = []
        for step in steps:
            if isinstance(step, Launch):
                words += row_of(step) if step.grid[0] else []
            elif step.times:
                body = words_of(step.steps, depth + 1)
                words += [*body, 0, step.times, len(body), depth, 0, 0]
        return words

    def row_of(launch: Launch) -> list[int]:
        buffers = [starts[x.kind] + x.position for x in launch.args if isinstance(x, Buffer)]
        scalars = [x.value for x in launch.args if not isinstance(x, Buffer)]
        arguments = [*buffers, *scalars, *(sizes[position] for position in buffers)]
        tasks, cost = launch.grid[0], max(1, launch.task_cost)
        threads = threads_for(tasks, cost, most_threads)
        step = threads * max(1, _SLICE_WORK // cost)
        return [
            kernels[launch.entry],
            tasks,
            step,
            threads,
            len(buffers),
            len(arguments),
            *arguments,
        ]

    words = words_of(plan.steps or (), 0)
    widest = max((2 * len(launch.args) for launch, _ in each_launch(plan.steps)), default=0)
    return array.array("q", [len(sizes), widest, len(words), *sizes, *words]).tobytes()


def progress_words(steps: Steps) -> int:
    """The size of a `Progress`, which starts zeroed."""
    return max((progress_words(x.steps) + 1 for x in steps if not isinstance(x, Launch)), default=2)
