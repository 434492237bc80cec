"""x * y + z rounded once, which NumPy lacks: a loop over the host's own instruction."""

import ctypes
import functools

import llvmlite.binding as llvm
import numpy as np

_LOOP = """
define void @fma_rows(ptr %x, i64 %count) {
entry:
  %y = getelementptr TYPE, ptr %x, i64 %count
  %z = getelementptr TYPE, ptr %y, i64 %count
  br label %loop
loop:
  %i = phi i64 [0, %entry], [%next, %loop]
  %xi = getelementptr TYPE, ptr %x, i64 %i
  %yi = getelementptr TYPE, ptr %y, i64 %i
  %zi = getelementptr TYPE, ptr %z, i64 %i
  %a = load TYPE, ptr %xi
  %b = load TYPE, ptr %yi
  %c = load TYPE, ptr %zi
  %sum = call TYPE @llvm.fma(TYPE %a, TYPE %b, TYPE %c)
  store TYPE %sum, ptr %zi
  %next = add i64 %i, 1
  %more = icmp ult i64 %next, %count
  br i1 %more, label %loop, label %done
done:
  ret void
}
"""


@functools.cache
def _loop(itemsize):
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    features = llvm.get_host_cpu_features().flatten()
    machine = llvm.Target.from_default_triple().create_target_machine(features=features)
    module = llvm.parse_assembly(_LOOP.replace("TYPE", "float" if itemsize == 4 else "double"))
    engine = llvm.create_mcjit_compiler(module, machine)
    signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)
    loop = signature(engine.get_function_address("fma_rows"))
    loop.owner = engine
    return loop


def fma(x, y, z):
    rows = np.empty((3, max(len(x), len(y), len(z))), x.dtype)
    rows[0], rows[1], rows[2] = x, y, z
    _loop(x.itemsize)(rows.ctypes.data, rows.shape[1])
    return rows[2].copy()
