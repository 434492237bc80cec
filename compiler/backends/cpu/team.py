"""Native code that shares one launch's tasks among threads, with no Python between tasks.

The team is a block of `team_words` 64-bit words that starts zeroed. `lead` posts a job and works on
it; threads inside `help` join in. The tasks are cut into a share for each seat, and a thread keeps
its seat. So it meets the same memory in each launch, while its own caches still hold it. A thread
that has done its share claims from the others, so a late helper does no harm.
"""

from compiler.backends.cpu.processor import Processor
from compiler.codegen import llvm

# Waking a thread pays only for at least this many estimated instructions.
THREAD_WORK = 1 << 19
# A helper polls this many times for more work, about 0.2 ms in all, before it sleeps.
PATIENCE = 12_000
# A thread that waits offers its core to others once in this many polls, a power of two. Most waits
# are shorter, and on a busy machine an offer costs a whole time slice.
_POLLS_PER_YIELD = 4096
# A thread claims its share in this many parts, so that the others can take what it has left.
CLAIMS_PER_THREAD = 16

# Words 0 to 4 hold the job: its kernel, arguments, seats, tasks in a claim, and number. Word 16
# repeats the number while helpers may join, which each does once, and word 17 counts those that
# have. From word 32 on, each seat has two cache lines, with its next task and the end of its share.
_MODULE = """
declare i32 @sched_yield()

; Passes the time between two polls, and says whether it offered the core to other threads.
define internal i1 @rest(i64 %polls) nounwind {
entry:
  %phase = urem i64 %polls, POLLS_PER_YIELD
  %is_due = icmp eq i64 %phase, 0
  br i1 %is_due, label %yield, label %spin
yield:
  call i32 @sched_yield()
  ret i1 1
spin:
  SPIN_HINT
  ret i1 0
}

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
  %jobs_at = getelementptr i64, ptr %team, i64 4
  %earlier = load i64, ptr %jobs_at
  %job = add i64 %earlier, 1
  store i64 %job, ptr %jobs_at
  store atomic i64 %job, ptr %open seq_cst, align 8
  call i1 @work(ptr %team, i64 0)
  store atomic i64 0, ptr %open seq_cst, align 8
  br label %check
check:
  %polls = phi i64 [1, %post], [%more, %wait], [%more, %call_watch]
  %helpers = load atomic i64, ptr %inside seq_cst, align 8
  %alone = icmp eq i64 %helpers, 0
  br i1 %alone, label %done, label %wait
wait:
  %more = add i64 %polls, 1
  %yielded = call i1 @rest(i64 %polls)
  %is_watched = icmp ne ptr %watch, null
  %is_due = and i1 %yielded, %is_watched
  br i1 %is_due, label %call_watch, label %check
call_watch:
  ; A helper may be in a serial nest that ends only when the watch stops it.
  %watcher = load ptr, ptr %watch
  call void %watcher(ptr %watch)
  br label %check
done:
  ret void
}

; Returns after `patience` polls in a row have found no work.
define void @help(ptr %team, i64 %seat, i64 %patience) nounwind {
entry:
  %open = getelementptr i64, ptr %team, i64 16
  %inside = getelementptr i64, ptr %team, i64 17
  br label %poll
poll:
  %left = phi i64 [%patience, %entry], [%fewer, %rest]
  %last_job = phi i64 [0, %entry], [%job, %rest]
  %seen = load atomic i64, ptr %open monotonic, align 8
  %is_open = icmp ne i64 %seen, 0
  %is_new = icmp ne i64 %seen, %last_job
  %may_join = and i1 %is_open, %is_new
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
  %polls = phi i64 [%left, %poll], [%renewed, %leave]
  %job = phi i64 [%last_job, %poll], [%still, %leave]
  call i1 @rest(i64 %polls)
  %fewer = sub i64 %polls, 1
  %bored = icmp eq i64 %fewer, 0
  br i1 %bored, label %done, label %poll
done:
  ret void
}
"""


def team_words(seats: int) -> int:
    return 32 + 16 * seats


def team_module(processor: Processor, prefix: str = "") -> str:
    """The functions `lead` and `help`, each named after the prefix."""
    module = _MODULE.replace("define void @", f"define {'hidden ' * bool(prefix)}void @{prefix}")
    hint = "x86.sse2.pause()" if processor.is_x86 else "aarch64.isb(i32 15)"
    module = module.replace("SPIN_HINT", f"call void @llvm.{hint}")
    return module.replace("POLLS_PER_YIELD", str(_POLLS_PER_YIELD))


def team_object(processor: Processor, prefix: str) -> bytes:
    text = llvm.module_text(processor.triple, [(team_module(processor, prefix), {})])
    binary: bytes = llvm.generate(text, processor.machine, assembly=False)
    return binary
