"""Small kernels for the interpreter's own tests, written in PTX or compiled from LLVM IR."""

import llvmlite.binding as llvm
import numpy as np

from tests.ptx.machine import LoadedModule
from tests.ptx.memory import GlobalMemory


def ptx_kernel(body, declarations=""):
    """On entry %rd0 and %rd1 are the input and output, %r0 the thread and %r1 the block."""
    return f"""
.version 7.8
.target sm_90
.address_size 64
{declarations}
.visible .entry k(.param .u64 source, .param .u64 result)
{{
    .reg .pred %p<9>; .reg .b16 %rs<9>; .reg .b32 %r<19>; .reg .b64 %rd<9>;
    ld.param.b64 %rd0, [source]; ld.param.b64 %rd1, [result];
    mov.u32 %r0, %tid.x; mov.u32 %r1, %ctaid.x;
    {body}
    ret;
}}
"""


def llvm_kernel(source_type, result_type, body, target):
    """Each block computes %r from its own %a and %b."""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    module = llvm.parse_assembly(f"""
define ptx_kernel void @k(ptr addrspace(1) noalias readonly %in, ptr addrspace(1) noalias %out) {{
  %i = call i32 @llvm.nvvm.read.ptx.sreg.ctaid.x()
  %pa = getelementptr [2 x {source_type}], ptr addrspace(1) %in, i32 %i, i32 0
  %pb = getelementptr [2 x {source_type}], ptr addrspace(1) %in, i32 %i, i32 1
  %pr = getelementptr {result_type}, ptr addrspace(1) %out, i32 %i
  %a = load {source_type}, ptr addrspace(1) %pa
  %b = load {source_type}, ptr addrspace(1) %pb
  {body}
  store {result_type} %r, ptr addrspace(1) %pr
  ret void
}}""")
    machine = llvm.Target.from_triple("nvptx64-nvidia-cuda").create_target_machine(cpu=target)
    return machine.emit_assembly(module)


def run(ptx, source, dtype, count, blocks=1, threads=1):
    memory = GlobalMemory()
    buffers = memory.allocate(source.nbytes), memory.allocate(count * np.dtype(dtype).itemsize)
    buffers[0].write(source)
    addresses = [np.uint64(buffer.address) for buffer in buffers]
    LoadedModule(ptx, memory).launch("k", (blocks, 1, 1), (threads, 1, 1), addresses)
    return buffers[1].read(dtype, count)
