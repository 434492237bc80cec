"""The part of the driver that lets Python stop a run, for a deadline or Ctrl-C.

The driver polls between slices of a launch. A kernel that is one long loop polls for itself,
through the `Watch` whose address lies after the status word.
"""

from compiler.plan import STOPPED

WATCH = """
; Its fields are the function that polls, the status word, the time of the next poll, the Python
; function that says whether to go on, and the state and identity of the thread that may call that.
%Watch = type {ptr, ptr, i64, ptr, ptr, i64}

declare void @PyEval_RestoreThread(ptr)
declare ptr @PyEval_SaveThread()
declare i64 @PyLong_AsLongLong(ptr)
declare ptr @PyObject_CallNoArgs(ptr)
declare i64 @PyThread_get_thread_ident()
declare void @Py_DecRef(ptr)

; When it is time, asks Python whether to go on. Python gives the nanoseconds until it must be asked
; again, or raises. The exception then stays set, to reach the caller once the run has stopped.
define internal void @poll(ptr %watch) {
entry:
  %fields = load %Watch, ptr %watch
  %status = extractvalue %Watch %fields, 1
  %due = extractvalue %Watch %fields, 2
  %ask = extractvalue %Watch %fields, 3
  %thread = extractvalue %Watch %fields, 4
  %owner = extractvalue %Watch %fields, 5
  %due_at = getelementptr %Watch, ptr %watch, i64 0, i32 2
  %now = call i64 @nanoseconds()
  %is_due = icmp sge i64 %now, %due
  br i1 %is_due, label %identify, label %done
identify:
  %caller = call i64 @PyThread_get_thread_ident()
  %is_owner = icmp eq i64 %caller, %owner
  br i1 %is_owner, label %call, label %done
call:
  call void @PyEval_RestoreThread(ptr %thread)
  %answer = call ptr @PyObject_CallNoArgs(ptr %ask)
  %raised = icmp eq ptr %answer, null
  br i1 %raised, label %stop, label %go_on
go_on:
  %wait = call i64 @PyLong_AsLongLong(ptr %answer)
  call void @Py_DecRef(ptr %answer)
  %later = add i64 %now, %wait
  br label %leave
stop:
  store volatile i32 STOPPED, ptr %status
  br label %leave
leave:
  %next = phi i64 [%later, %go_on], [9223372036854775807, %stop]
  store i64 %next, ptr %due_at
  call ptr @PyEval_SaveThread()
  br label %done
done:
  ret void
}
""".replace("STOPPED", str(STOPPED))
