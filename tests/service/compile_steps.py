"""What can go wrong inside a compile process."""

import resource
import time

import llvmlite.binding as llvm

_leaked = []


def abort_in_llvm(plan):
    """Asks the GPU back end for an instruction that it cannot select."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    module = llvm.parse_assembly("""
        declare void @llvm.x86.sse2.pause()
        define void @f() { call void @llvm.x86.sse2.pause()  ret void }""")
    llvm.Target.from_triple("nvptx64-nvidia-cuda").create_target_machine().emit_assembly(module)


def hang(plan):
    time.sleep(600)


def leak(plan):
    """Grows past any earlier peak, which a process inherits from its parent."""
    _leaked.append(b"x" * (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024))
    return "done"


def fail(plan):
    raise KeyError("private detail")
