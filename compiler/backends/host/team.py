"""Native code that shares one launch's tasks among threads, with no Python between tasks.

The team is a block of `TEAM_WORDS` 64-bit words that starts zeroed. `lead` posts a job and works on
it; threads inside `help` join in. Tasks are claimed from a counter, so a late helper does no harm.
"""

from compiler.backends import llvm
from compiler.backends.host.processor import Processor

TEAM_WORDS = 48

# Words 0 to 3 hold the job. The counters sit on cache lines of their own.
_MODULE = """
declare i32 @sched_yield()

define internal i1 @work(ptr %team) nounwind {
entry:
  %arguments_at = getelementptr i64, ptr %team, i64 1
  %end_at = getelementptr i64, ptr %team, i64 2
  %grain_at = getelementptr i64, ptr %team, i64 3
  %next = getelementptr i64, ptr %team, i64 16
  %kernel = load ptr, ptr %team
  %arguments = load ptr, ptr %arguments_at
  %end = load i64, ptr %end_at
  %grain = load i64, ptr %grain_at
  br label %claim
claim:
  %worked = phi i1 [0, %entry], [1, %run]
  %first = atomicrmw add ptr %next, i64 %grain monotonic
  %remains = icmp slt i64 %first, %end
  br i1 %remains, label %run, label %done
run:
  %wanted = add i64 %first, %grain
  %last = call i64 @llvm.smin(i64 %wanted, i64 %end)
  call void %kernel(ptr %arguments, i64 %first, i64 %last)
  br label %claim
done:
  ret i1 %worked
}

define void @lead(ptr %team, ptr %kernel, ptr %arguments, i64 %first, i64 %end, i64 %grain) {
entry:
  %arguments_at = getelementptr i64, ptr %team, i64 1
  %end_at = getelementptr i64, ptr %team, i64 2
  %grain_at = getelementptr i64, ptr %team, i64 3
  %next = getelementptr i64, ptr %team, i64 16
  %open = getelementptr i64, ptr %team, i64 32
  %inside = getelementptr i64, ptr %team, i64 33
  store ptr %kernel, ptr %team
  store ptr %arguments, ptr %arguments_at
  store i64 %end, ptr %end_at
  store i64 %grain, ptr %grain_at
  store i64 %first, ptr %next
  store atomic i64 1, ptr %open seq_cst, align 8
  call i1 @work(ptr %team)
  store atomic i64 0, ptr %open seq_cst, align 8
  br label %check
check:
  %helpers = load atomic i64, ptr %inside seq_cst, align 8
  %alone = icmp eq i64 %helpers, 0
  br i1 %alone, label %done, label %wait
wait:
  call i32 @sched_yield()
  br label %check
done:
  ret void
}

; Returns after `patience` looks in a row have found no work.
define void @help(ptr %team, i64 %patience) nounwind {
entry:
  %open = getelementptr i64, ptr %team, i64 32
  %inside = getelementptr i64, ptr %team, i64 33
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
  %did = call i1 @work(ptr %team)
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


def team_object(processor: Processor) -> bytes:
    """An object file that exports `lead` and `help`."""
    text = llvm.module_text(processor.triple, [(_MODULE, {})])
    binary: bytes = llvm.generate(text, processor.machine, assembly=False)
    return binary
