"""Native code that shares one launch's tasks among threads, with no Python between tasks.

The team is a block of `team_words` 64-bit words that starts zeroed. `lead` posts a job and works on
it; threads inside `help` join in. The tasks are cut into a share for each seat, so that a thread
meets the same memory in each launch, while its own caches still hold it. A thread that has done its
share claims from the others, so a late helper does no harm.
"""

from compiler.backends.cpu.processor import Processor
from compiler.codegen import llvm

# In estimated instructions: the least that pays for waking a thread.
THREAD_WORK = 1 << 19
# A helper looks this many times for more work, about 0.2 ms in all, before it sleeps.
PATIENCE = 1000
# A thread claims its share in this many parts, so that the others can take what it has left.
CLAIMS_PER_THREAD = 16

# Words 0 to 3 hold the job. Each seat has two cache lines: its next task, and the end of its share.
_MODULE = """
declare i32 @sched_yield()

define internal i1 @work(ptr %team, i64 %own_seat) nounwind {
entry:
  %arguments_at = getelementptr i64, ptr %team, i64 1
  %seats_at = getelementptr i64, ptr %team, i64 2
  %grain_at = getelementptr i64, ptr %team, i64 3
  %kernel = load ptr, ptr %team
  %arguments = load ptr, ptr %arguments_at
  %seats = load i64, ptr %seats_at
  %grain = load i64, ptr %grain_at
  br label %share
share:
  %visited = phi i64 [0, %entry], [%visits, %move_on]
  %worked_before = phi i1 [0, %entry], [%worked, %move_on]
  %along = add i64 %own_seat, %visited
  %seat = urem i64 %along, %seats
  %next = getelementptr [16 x i64], ptr %team, i64 %seat, i64 32
  %end_at = getelementptr i64, ptr %next, i64 1
  %end = load i64, ptr %end_at
  br label %peek
peek:
  %worked = phi i1 [%worked_before, %share], [1, %run]
  %unclaimed = load atomic i64, ptr %next monotonic, align 8
  %may_remain = icmp slt i64 %unclaimed, %end
  br i1 %may_remain, label %claim, label %move_on
claim:
  %first = atomicrmw add ptr %next, i64 %grain monotonic
  %remains = icmp slt i64 %first, %end
  br i1 %remains, label %run, label %move_on
run:
  %wanted = add i64 %first, %grain
  %last = call i64 @llvm.smin(i64 %wanted, i64 %end)
  call void %kernel(ptr %arguments, i64 %first, i64 %last)
  br label %peek
move_on:
  %visits = add i64 %visited, 1
  %seen_all = icmp eq i64 %visits, %seats
  br i1 %seen_all, label %done, label %share
done:
  ret i1 %worked
}

define void @lead(
    ptr %team, ptr %kernel, ptr %arguments, i64 %first, i64 %end, i64 %seats, i64 %grain,
    ptr %watch) {
entry:
  %arguments_at = getelementptr i64, ptr %team, i64 1
  %seats_at = getelementptr i64, ptr %team, i64 2
  %grain_at = getelementptr i64, ptr %team, i64 3
  %open = getelementptr i64, ptr %team, i64 16
  %inside = getelementptr i64, ptr %team, i64 17
  store ptr %kernel, ptr %team
  store ptr %arguments, ptr %arguments_at
  store i64 %seats, ptr %seats_at
  store i64 %grain, ptr %grain_at
  br label %deal
deal:
  %seat = phi i64 [0, %entry], [%dealt, %deal]
  %start = phi i64 [%first, %entry], [%stop, %deal]
  %tasks_left = sub i64 %end, %start
  %seats_left = sub i64 %seats, %seat
  %length = udiv i64 %tasks_left, %seats_left
  %stop = add i64 %start, %length
  %next = getelementptr [16 x i64], ptr %team, i64 %seat, i64 32
  %end_at = getelementptr i64, ptr %next, i64 1
  store i64 %start, ptr %next
  store i64 %stop, ptr %end_at
  %dealt = add i64 %seat, 1
  %dealt_all = icmp eq i64 %dealt, %seats
  br i1 %dealt_all, label %post, label %deal
post:
  store atomic i64 1, ptr %open seq_cst, align 8
  call i1 @work(ptr %team, i64 0)
  store atomic i64 0, ptr %open seq_cst, align 8
  br label %check
check:
  %helpers = load atomic i64, ptr %inside seq_cst, align 8
  %alone = icmp eq i64 %helpers, 0
  br i1 %alone, label %done, label %wait
wait:
  call i32 @sched_yield()
  %is_watched = icmp ne ptr %watch, null
  br i1 %is_watched, label %look_up, label %check
look_up:
  ; A helper may be in a serial nest that ends only when the watch stops it.
  %look = load ptr, ptr %watch
  call void %look(ptr %watch)
  br label %check
done:
  ret void
}

; Returns after `patience` looks in a row have found no work.
define void @help(ptr %team, i64 %seat, i64 %patience) nounwind {
entry:
  %open = getelementptr i64, ptr %team, i64 16
  %inside = getelementptr i64, ptr %team, i64 17
  br label %look
look:
  %left = phi i64 [%patience, %entry], [%fewer, %rest]
  %seen = load atomic i64, ptr %open monotonic, align 8
  %may_join = icmp ne i64 %seen, 0
  br i1 %may_join, label %enter, label %rest
enter:
  atomicrmw add ptr %inside, i64 1 seq_cst
  %still = load atomic i64, ptr %open seq_cst, align 8
  %joined = icmp ne i64 %still, 0
  br i1 %joined, label %join, label %leave
join:
  %did = call i1 @work(ptr %team, i64 %seat)
  br label %leave
leave:
  %worked = phi i1 [0, %enter], [%did, %join]
  atomicrmw sub ptr %inside, i64 1 seq_cst
  %renewed = select i1 %worked, i64 %patience, i64 %left
  br label %rest
rest:
  %looks = phi i64 [%left, %look], [%renewed, %leave]
  call i32 @sched_yield()
  %fewer = sub i64 %looks, 1
  %bored = icmp eq i64 %fewer, 0
  br i1 %bored, label %done, label %look
done:
  ret void
}
"""


def team_words(seats: int) -> int:
    return 32 + 16 * seats


def team_object(processor: Processor, prefix: str = "") -> bytes:
    """An object file that exports `lead` and `help`, each after the prefix."""
    module = _MODULE.replace("define void @", f"define {'hidden ' * bool(prefix)}void @{prefix}")
    text = llvm.module_text(processor.triple, [(module, {})])
    binary: bytes = llvm.generate(text, processor.machine, assembly=False)
    return binary
