"""x * y + z rounded once, which NumPy lacks: a ufunc over the host's own instruction."""

import ctypes
import functools

import llvmlite.binding as llvm
import numpy as np
from numpy._core import _multiarray_umath

# NumPy calls this with the operands' addresses, the count, and the operands' strides in bytes.
_LOOP = """
define void @fma_TYPE(ptr %operands, ptr %sizes, ptr %strides, ptr %unused) {
entry:
  %starts = load [4 x ptr], ptr %operands
  %steps = load [4 x i64], ptr %strides
  %count = load i64, ptr %sizes
  br label %head
head:
  %i = phi i64 [0, %entry], [%next, %body]
  %more = icmp slt i64 %i, %count
  br i1 %more, label %body, label %done
body:
  ELEMENTS
  %sum = call TYPE @llvm.fma(TYPE %x0, TYPE %x1, TYPE %x2)
  store TYPE %sum, ptr %at3
  %next = add i64 %i, 1
  br label %head
done:
  ret void
}
"""
_ELEMENT = """
  %startN = extractvalue [4 x ptr] %starts, N
  %stepN = extractvalue [4 x i64] %steps, N
  %offsetN = mul i64 %stepN, %i
  %atN = getelementptr i8, ptr %startN, i64 %offsetN
  %xN = load TYPE, ptr %atN
"""
_TYPES = {"float": np.dtype("f4"), "double": np.dtype("f8")}
_FROM_FUNC_AND_DATA = 1  # Its place in NumPy's table of C functions for ufuncs.
_NO_IDENTITY = -1


def _from_func_and_data():
    pointer_of = ctypes.PYFUNCTYPE(
        ctypes.POINTER(ctypes.c_void_p), ctypes.py_object, ctypes.c_char_p
    )
    table = pointer_of(("PyCapsule_GetPointer", ctypes.pythonapi))(
        _multiarray_umath._UFUNC_API, None
    )
    arguments = [*[ctypes.c_void_p] * 3, *[ctypes.c_int] * 4, *[ctypes.c_char_p] * 2, ctypes.c_int]
    return ctypes.PYFUNCTYPE(ctypes.py_object, *arguments)(table[_FROM_FUNC_AND_DATA])


_in_use = []  # A ufunc only borrows its code and tables.


@functools.cache
def fma_ufunc():
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    features = llvm.get_host_cpu_features().flatten()
    machine = llvm.Target.from_default_triple().create_target_machine(features=features)
    loop = _LOOP.replace("ELEMENTS", "".join(_ELEMENT.replace("N", n) for n in "0123"))
    module = llvm.parse_assembly("".join(loop.replace("TYPE", name) for name in _TYPES))
    engine = llvm.create_mcjit_compiler(module, machine)
    loops = (ctypes.c_void_p * 2)(*(engine.get_function_address(f"fma_{x}") for x in _TYPES))
    signatures = bytes(dtype.num for dtype in _TYPES.values() for _ in range(4))
    _in_use.append((engine, loops, signatures))
    return _from_func_and_data()(loops, None, signatures, 2, 3, 1, _NO_IDENTITY, b"fma", b"", 0)
