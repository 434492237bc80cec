"""Native code that hands a table of launches to NVIDIA's driver, with no Python for each.

A table is 64-bit words, a row for each launch: the row's length, the kernel, the grid, the block,
the bytes of dynamic shared memory, and the arguments. An argument of 32 bits is a word's low half.
"""

import ctypes
import functools
from ctypes import c_int32, c_int64, c_void_p
from typing import Any

from service.devices.cpu.native import load_functions

# A walk launches each row on a stream, adds it to a graph as a node, or updates that node in the
# graph's executable form if its words have changed.
LAUNCH, ADD, UPDATE = range(3)
HEAD_WORDS = 9

_MODULE = """
%Row = type {i64, ptr, i64, i64, i64, i64, i64, i64, i64, [0 x i64]}
; The driver's CUDA_KERNEL_NODE_PARAMS_v2.
%Node = type {ptr, [7 x i32], ptr, ptr, ptr, ptr}

declare i32 @memcmp(ptr, ptr, i64)

; Does one action with one row, through the driver's function for it. Gives the driver's status.
define internal i32 @send(i32 %action, ptr %call, ptr %target, ptr %row, i64 %words, ptr %node) {
entry:
  %fields = alloca %Node
  %pointers = alloca ptr, i64 %words
  br label %point
point:
  %i = phi i64 [0, %entry], [%next, %point]
  %argument = getelementptr %Row, ptr %row, i64 0, i32 9, i64 %i
  %pointer_at = getelementptr ptr, ptr %pointers, i64 %i
  store ptr %argument, ptr %pointer_at
  %next = add i64 %i, 1
  %more = icmp slt i64 %next, %words
  br i1 %more, label %point, label %describe
describe:
  %kernel_at = getelementptr %Row, ptr %row, i64 0, i32 1
  %kernel = load ptr, ptr %kernel_at
  %wide_at = getelementptr %Row, ptr %row, i64 0, i32 2
  %wide = load <7 x i64>, ptr %wide_at, align 8
  %sizes = trunc <7 x i64> %wide to <7 x i32>
  store %Node zeroinitializer, ptr %fields
  store ptr %kernel, ptr %fields
  %sizes_at = getelementptr %Node, ptr %fields, i64 0, i32 1
  store <7 x i32> %sizes, ptr %sizes_at, align 4
  %pointers_at = getelementptr %Node, ptr %fields, i64 0, i32 2
  store ptr %pointers, ptr %pointers_at
  switch i32 %action, label %launch [i32 1, label %add i32 2, label %update]
launch:
  %grid_x = extractelement <7 x i32> %sizes, i32 0
  %grid_y = extractelement <7 x i32> %sizes, i32 1
  %grid_z = extractelement <7 x i32> %sizes, i32 2
  %block_x = extractelement <7 x i32> %sizes, i32 3
  %block_y = extractelement <7 x i32> %sizes, i32 4
  %block_z = extractelement <7 x i32> %sizes, i32 5
  %shared = extractelement <7 x i32> %sizes, i32 6
  %launched = call i32 %call(
      ptr %kernel, i32 %grid_x, i32 %grid_y, i32 %grid_z, i32 %block_x, i32 %block_y, i32 %block_z,
      i32 %shared, ptr %target, ptr %pointers, ptr null)
  ret i32 %launched
add:
  %added = call i32 %call(ptr %node, ptr %target, ptr null, i64 0, ptr %fields)
  ret i32 %added
update:
  %known = load ptr, ptr %node
  %updated = call i32 %call(ptr %target, ptr %known, ptr %fields)
  ret i32 %updated
}

; Stops at the first error, and gives it. `sent` is the table as the graph has it.
define i32 @walk(
    i32 %action, ptr %call, ptr %target, ptr %table, i64 %length, ptr %nodes, ptr %sent) {
entry:
  %updates = icmp eq i32 %action, 2
  br label %each
each:
  %offset = phi i64 [0, %entry], [%next_offset, %go_on]
  %node = phi ptr [%nodes, %entry], [%next_node, %go_on]
  %more = icmp slt i64 %offset, %length
  br i1 %more, label %read, label %done
read:
  %row = getelementptr i64, ptr %table, i64 %offset
  %old = getelementptr i64, ptr %sent, i64 %offset
  %words = load i64, ptr %row
  %bytes = mul i64 %words, 8
  br i1 %updates, label %compare, label %act
compare:
  %order = call i32 @memcmp(ptr %row, ptr %old, i64 %bytes)
  %is_same = icmp eq i32 %order, 0
  br i1 %is_same, label %go_on, label %act
act:
  %status = call i32 @send(i32 %action, ptr %call, ptr %target, ptr %row, i64 %words, ptr %node)
  %is_sound = icmp eq i32 %status, 0
  br i1 %is_sound, label %acted, label %done
acted:
  br i1 %updates, label %note, label %go_on
note:
  call void @llvm.memcpy.p0.p0.i64(ptr %old, ptr %row, i64 %bytes, i1 0)
  br label %go_on
go_on:
  %next_offset = add i64 %offset, %words
  %next_node = getelementptr ptr, ptr %node, i64 1
  br label %each
done:
  %result = phi i32 [0, %each], [%status, %act]
  ret i32 %result
}
"""
_WALK = ctypes.CFUNCTYPE(
    c_int32, c_int32, c_void_p, c_void_p, c_void_p, c_int64, c_void_p, c_void_p
)


@functools.cache
def walker() -> Any:
    library = load_functions(_MODULE, ["walk"])
    walk: Any = _WALK(library["walk"])
    walk.library = library  # The code stays loaded for as long as it can be called.
    return walk
