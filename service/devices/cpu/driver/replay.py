"""The part of the driver that walks a table of launches.

A table is 64-bit words: a `Header`, and then values, of which the first are the buffers' sizes. The
header points to the launches, which the tables of one form share: for each, a `Launch` and its
arguments. A buffer is given as its position among the arrays, and any other number as its position
among the values. Repeats, loops and branches are `Jump`s, which have a launch's size and no kernel.
"""

from compiler.backends.cpu.serial import WATCH_OFFSET

# `drive` gives this in place of a status if an array is not of the size in the table.
WRONG_SIZE = -2

REPLAY = """
; A header has the number of buffers, the most arguments of any launch, the words that the launches
; take, the number of repeats, the position of the status word's buffer or -1, and the launches.
%Header = type {i64, i64, i64, i64, i64, ptr}
; A launch has its kernel; the positions of the values that count its tasks, the tasks in a slice,
; and its threads; and how many buffers and arguments it has.
%Launch = type {ptr, i64, i64, i64, i64, i64}
; A jump has null, a distance in words, a repeat's number and count, and a flag buffer's position.
; With a repeat, it is taken until it has been reached that often. With a flag, it is taken if the
; flag's first byte is 0. With -1 for both, it is always taken.
%Jump = type {ptr, i64, i64, i64, i64, i64}

declare void @PyBuffer_Release(ptr)
declare ptr @PyList_GetItem(ptr, i64)
declare i32 @PyObject_GetBuffer(ptr, ptr, i32)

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

define internal i64 @value(ptr %values, i64 %position) {
  %at = getelementptr i64, ptr %values, i64 %position
  %value = load i64, ptr %at
  ret i64 %value
}

; Writes a launch's arguments, with addresses and values in place of their positions.
define internal void @bind(
    ptr %from, i64 %buffers, i64 %words, ptr %addresses, ptr %values, ptr %to) {
entry:
  br label %each
each:
  %i = phi i64 [0, %entry], [%next, %replace]
  %more = icmp slt i64 %i, %words
  br i1 %more, label %replace, label %done
replace:
  %position_at = getelementptr i64, ptr %from, i64 %i
  %position = load i64, ptr %position_at
  %is_buffer = icmp slt i64 %i, %buffers
  %among = select i1 %is_buffer, ptr %addresses, ptr %values
  %word_at = getelementptr i64, ptr %among, i64 %position
  %word = load i64, ptr %word_at
  %at = getelementptr i64, ptr %to, i64 %i
  store i64 %word, ptr %at
  %next = add i64 %i, 1
  br label %each
done:
  ret void
}

; Runs the table to its end, or until the status word is set.
define internal void @replay(
    ptr %launches, i64 %length, ptr %addresses, ptr %values, ptr %arguments, ptr %counts,
    ptr %status, ptr %team, ptr %watch) {
entry:
  %is_watched = icmp ne ptr %watch, null
  br label %each
each:
  %offset = phi i64 [0, %entry], [%next_offset, %slice], [%target, %jump],
      [%following, %count_tasks]
  %first = phi i64 [0, %entry], [%next_task, %slice], [0, %jump], [0, %count_tasks]
  %word = load volatile i32, ptr %status
  %is_sound = icmp eq i32 %word, 0
  %remains = icmp slt i64 %offset, %length
  %more = and i1 %is_sound, %remains
  br i1 %more, label %read, label %done
read:
  %launch_at = getelementptr i64, ptr %launches, i64 %offset
  %launch = load %Launch, ptr %launch_at
  %kernel = extractvalue %Launch %launch, 0
  %tasks_position = extractvalue %Launch %launch, 1
  %step_position = extractvalue %Launch %launch, 2
  %threads_position = extractvalue %Launch %launch, 3
  %buffers = extractvalue %Launch %launch, 4
  %words = extractvalue %Launch %launch, 5
  %past_fields = add i64 %offset, 6
  %following = add i64 %past_fields, %words
  br i1 %is_watched, label %poll, label %choose
poll:
  call void @poll(ptr %watch)
  br label %choose
choose:
  %is_jump = icmp eq ptr %kernel, null
  br i1 %is_jump, label %decide, label %count_tasks
count_tasks:
  %tasks = call i64 @value(ptr %values, i64 %tasks_position)
  %step = call i64 @value(ptr %values, i64 %step_position)
  %threads = call i64 @value(ptr %values, i64 %threads_position)
  %has_tasks = icmp sgt i64 %tasks, 0
  br i1 %has_tasks, label %slice, label %each
decide:
  %fields = load %Jump, ptr %launch_at
  %distance = extractvalue %Jump %fields, 1
  %repeat = extractvalue %Jump %fields, 2
  %times = extractvalue %Jump %fields, 3
  %flag = extractvalue %Jump %fields, 4
  %is_repeat = icmp sge i64 %repeat, 0
  br i1 %is_repeat, label %count, label %flagged
count:
  %count_at = getelementptr i64, ptr %counts, i64 %repeat
  %so_far = load i64, ptr %count_at
  %counted = add i64 %so_far, 1
  %again = icmp slt i64 %counted, %times
  %next_count = select i1 %again, i64 %counted, i64 0
  store i64 %next_count, ptr %count_at
  br label %jump
flagged:
  %has_flag = icmp sge i64 %flag, 0
  br i1 %has_flag, label %test, label %jump
test:
  %flag_at = getelementptr ptr, ptr %addresses, i64 %flag
  %byte_at = load ptr, ptr %flag_at
  %byte = load i8, ptr %byte_at
  %is_zero = icmp eq i8 %byte, 0
  br label %jump
jump:
  %is_taken = phi i1 [%again, %count], [1, %flagged], [%is_zero, %test]
  %far = add i64 %following, %distance
  %target = select i1 %is_taken, i64 %far, i64 %following
  br label %each
slice:
  %template = getelementptr %Launch, ptr %launch_at, i64 1
  call void @bind(
      ptr %template, i64 %buffers, i64 %words, ptr %addresses, ptr %values, ptr %arguments)
  %wanted = add i64 %first, %step
  %end = call i64 @llvm.smin.i64(i64 %wanted, i64 %tasks)
  call void @run(
      ptr %team, ptr %kernel, ptr %arguments, i64 %first, i64 %end, i64 %threads, ptr %watch)
  %is_last = icmp eq i64 %end, %tasks
  %next_offset = select i1 %is_last, i64 %following, i64 %offset
  %next_task = select i1 %is_last, i64 0, i64 %end
  br label %each
done:
  ret void
}

; Python calls this with the interpreter's lock, and gets the status word. The time is the
; nanoseconds until the first poll. If it is negative, the work is brief: it keeps the lock, and
; never polls.
define i64 @drive(ptr %table, ptr %arrays, ptr %team, ptr %ask, i64 %time) {
entry:
  %watch = alloca %Watch
  %no_status = alloca [2 x i64]
  %header = load %Header, ptr %table
  %count = extractvalue %Header %header, 0
  %widest = extractvalue %Header %header, 1
  %length = extractvalue %Header %header, 2
  %repeats = extractvalue %Header %header, 3
  %status_position = extractvalue %Header %header, 4
  %addresses = alloca ptr, i64 %count
  %arguments = alloca i64, i64 %widest
  %counts = alloca i64, i64 %repeats
  %count_bytes = mul i64 %repeats, 8
  call void @llvm.memset.p0.i64(ptr %counts, i8 0, i64 %count_bytes, i1 0)
  %values = getelementptr %Header, ptr %table, i64 1
  %launches = extractvalue %Header %header, 5
  %found = call i1 @locate(ptr %arrays, i64 %count, ptr %values, ptr %addresses)
  br i1 %found, label %find_status, label %refuse
refuse:
  ret i64 WRONG_SIZE
find_status:
  %has_status = icmp sge i64 %status_position, 0
  br i1 %has_status, label %given, label %choose
given:
  %status_at = getelementptr ptr, ptr %addresses, i64 %status_position
  %given_status = load ptr, ptr %status_at
  br label %choose
choose:
  %status = phi ptr [%no_status, %find_status], [%given_status, %given]
  %watch_at = getelementptr i8, ptr %status, i64 WATCH_OFFSET
  store i32 0, ptr %status
  store ptr null, ptr %watch_at
  %is_brief = icmp slt i64 %time, 0
  br i1 %is_brief, label %brief, label %long
brief:
  call void @replay(
      ptr %launches, i64 %length, ptr %addresses, ptr %values, ptr %arguments, ptr %counts,
      ptr %status, ptr null, ptr null)
  br label %done
long:
  %now = call i64 @nanoseconds()
  %due = add i64 %now, %time
  %owner = call i64 @PyThread_get_thread_ident()
  %thread = call ptr @PyEval_SaveThread()
  %with_poll = insertvalue %Watch poison, ptr @poll, 0
  %with_status = insertvalue %Watch %with_poll, ptr %status, 1
  %with_due = insertvalue %Watch %with_status, i64 %due, 2
  %with_ask = insertvalue %Watch %with_due, ptr %ask, 3
  %with_thread = insertvalue %Watch %with_ask, ptr %thread, 4
  %fields = insertvalue %Watch %with_thread, i64 %owner, 5
  store %Watch %fields, ptr %watch
  store ptr %watch, ptr %watch_at
  call void @replay(
      ptr %launches, i64 %length, ptr %addresses, ptr %values, ptr %arguments, ptr %counts,
      ptr %status, ptr %team, ptr %watch)
  call void @PyEval_RestoreThread(ptr %thread)
  br label %done
done:
  %word = load volatile i32, ptr %status
  %result = sext i32 %word to i64
  ret i64 %result
}
""".replace("WATCH_OFFSET", str(WATCH_OFFSET)).replace("WRONG_SIZE", str(WRONG_SIZE))
