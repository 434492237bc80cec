"""The part of the driver that shares a launch's tasks among a team of threads.

The calling thread has seat 0, and wakes the helper threads in the other seats if they sleep.
"""

from compiler.backends.cpu.team import CLAIMS_PER_THREAD

SHARING = """
; A helper's bell has a word that is 1 while it sleeps, and the lock that it sleeps on.
%Bell = type {i64, ptr}
; A team has a word that is 1 while it is busy, its `lead` function, its state, and the bells.
%Team = type {i64, ptr, ptr, [0 x %Bell]}

declare i32 @PyThread_acquire_lock(ptr, i32)
declare void @PyThread_release_lock(ptr)

; Runs some tasks: on the team, unless they are few or another caller has it.
define internal void @run(
    ptr %team, ptr %kernel, ptr %arguments, i64 %first, i64 %end, i64 %threads, ptr %watch) {
entry:
  %wants_team = icmp sgt i64 %threads, 1
  br i1 %wants_team, label %claim, label %alone
claim:
  %was_busy = atomicrmw xchg ptr %team, i64 1 acquire
  %is_ours = icmp eq i64 %was_busy, 0
  br i1 %is_ours, label %wake, label %alone
wake:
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
  br i1 %more, label %wake, label %share
share:
  %fields = load {i64, ptr, ptr}, ptr %team
  %lead = extractvalue {i64, ptr, ptr} %fields, 1
  %state = extractvalue {i64, ptr, ptr} %fields, 2
  ; Each thread claims its tasks in several small lots, so that the threads finish together.
  %tasks = sub i64 %end, %first
  %claims = mul i64 %threads, CLAIMS_PER_THREAD
  %part = udiv i64 %tasks, %claims
  %grain = call i64 @llvm.smax.i64(i64 %part, i64 1)
  call void %lead(
      ptr %state, ptr %kernel, ptr %arguments, i64 %first, i64 %end, i64 %threads, i64 %grain,
      ptr %watch)
  store atomic i64 0, ptr %team release, align 8
  ret void
alone:
  call void %kernel(ptr %arguments, i64 %first, i64 %end)
  ret void
}

; A helper thread never leaves this. It needs the interpreter's lock neither to wake nor to sleep.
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
""".replace("CLAIMS_PER_THREAD", str(CLAIMS_PER_THREAD))
