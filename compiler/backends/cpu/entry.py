"""A host kernel's entry point, which shields the kernel from its thread's floating-point mode.

LLVM moves arithmetic freely across a change of mode, so the kernel is a function of its own.
"""

from compiler.backends.cpu.processor import Processor

PARAMETERS = "ptr %arguments, i64 %first_task, i64 %end_task"

# MXCSR with every exception masked, rounding to nearest and no flushing. Its low bits are flags.
_DEFAULT_MXCSR, _MXCSR_FLAGS = 0x1F80, 0x3F

_X86_64 = f"""entry:
  %callers = alloca i32
  %default = alloca i32
  call void @llvm.x86.sse.stmxcsr(ptr %callers)
  %word = load i32, ptr %callers
  %mode = and i32 %word, {~_MXCSR_FLAGS}
  %is_default = icmp eq i32 %mode, {_DEFAULT_MXCSR}
  br i1 %is_default, label %plain, label %guarded
guarded:
  store i32 {_DEFAULT_MXCSR}, ptr %default
  call void @llvm.x86.sse.ldmxcsr(ptr %default)
  {{call}}
  call void @llvm.x86.sse.ldmxcsr(ptr %callers)"""

_AARCH64 = """entry:
  %mode = call i64 @llvm.aarch64.get.fpcr()
  %is_default = icmp eq i64 %mode, 0
  br i1 %is_default, label %plain, label %guarded
guarded:
  call void @llvm.aarch64.set.fpcr(i64 0)
  {call}
  call void @llvm.aarch64.set.fpcr(i64 %mode)"""


def entry_point(name: str, kernel: str, processor: Processor) -> str:
    """The function `name`, which calls `kernel` with IEEE 754's defaults in force."""
    call = f"call void @{kernel}({PARAMETERS})"
    guard = (_X86_64 if processor.is_x86 else _AARCH64).format(call=call)
    body = f"{guard}\n  ret void\nplain:\n  tail {call}\n  ret void"
    return f"define void @{name}({PARAMETERS}) nounwind {{\n{body}\n}}"
