"""The host backend. Every entry point is `void (i64 *arguments, i64 first_task, i64 end_task)`.

The arguments are the buffers' addresses, the launch's scalars, and the buffers' sizes in bytes.
"""

import functools
from collections.abc import Callable, Container, Sequence

from compiler.backends.cpu import compaction, orders, scan, scatter, serial, sort
from compiler.backends.cpu.attention import schedule as attention
from compiler.backends.cpu.elementwise import schedule as elementwise
from compiler.backends.cpu.entry import PARAMETERS, entry_point
from compiler.backends.cpu.matmul import codes, convolutions, packing
from compiler.backends.cpu.matmul import schedule as matmul
from compiler.backends.cpu.processor import Processor
from compiler.backends.cpu.reduction import narrow
from compiler.backends.cpu.reduction import schedule as reduction
from compiler.backends.cpu.vectors.emitter import CpuEmitter
from compiler.backends.cpu.windows import lowering
from compiler.backends.cpu.windows import schedule as windows
from compiler.codegen import llvm
from compiler.codegen.kernel import Definition, LaunchConfig
from compiler.codegen.pointer import Pointer
from compiler.codegen.stopwatch import Stopwatch
from compiler.dtypes import INT64, DType
from compiler.ir.loops import Fusion
from compiler.ir.serial import SerialFusion, SerialNest
from compiler.ir.value import Value
from compiler.passes.legalise import Definitions
from compiler.passes.ordering import OrderingRules
from compiler.plan import Code
from compiler.request import Precision

_SCHEDULES = {
    "map": elementwise.schedule,
    "reduce": reduction.schedule,
    "scan": scan.schedule,
    "sort": sort.schedule,
    "merge": sort.schedule,
    "scatter": scatter.schedule,
    "dot": matmul.schedule,
    "attention": attention.schedule,
    "window": windows.schedule,
}


class CpuBackend:
    def __init__(self, processor: Processor) -> None:
        self.processor = processor
        self.toolchain = f"LLVM {llvm.VERSION} {processor}"
        self.serial = serial.rules(processor)
        self.looks_up_bytes = processor.has_byte_permutes

    # The host's unaligned loads cost no more than its aligned ones.
    alignment = 0
    status_bytes = serial.STATUS_BYTES
    splits_by_row = True
    splits_for = staticmethod(reduction.splits_for)
    order = staticmethod(orders.order_of)
    attention = staticmethod(attention.prepared)
    ordering = OrderingRules(scan.splits_for, sort.RUN_BYTES, scatters_in_order=True)

    def definitions(self, packable: Container[Value]) -> Definitions:
        return {
            "Conv2D": functools.partial(lowering.convolution, self.processor, packable),
            "QuantisedMatMul": functools.partial(codes.product, self.processor),
            "DepthwiseConv2dNative": functools.partial(
                lowering.depthwise, self.processor, packable
            ),
        }

    def product(self, node: Value, packable: Container[Value]) -> Value | None:
        return packing.prepared(node, packable, self.processor)

    def inexact_convolution(
        self,
        precision: Precision,
        packable: Container[Value],
        x: Value,
        filter: Value,
        **attrs: object,
    ) -> Value | None:
        return convolutions.inexact(self.processor, precision, packable, x, filter, **attrs)

    def rewrite(self, value: Value) -> Value | None:
        return narrow.with_lanes_outside(value)

    def can_share(
        self, fusions: Sequence[Fusion], schedule: Callable[[Fusion], LaunchConfig]
    ) -> bool:
        return False  # A launch costs the host too little to be worth a kernel of its own.

    def schedule(self, fusion: Fusion | SerialFusion) -> LaunchConfig:
        if isinstance(fusion, SerialFusion):
            return serial.schedule(fusion)
        if compaction.is_compaction(fusion.nest):
            return compaction.schedule(fusion, self.processor)
        return _SCHEDULES[fusion.nest.kind](fusion, self.processor)

    def emit(self, kernels: Sequence[Definition]) -> str:
        return llvm.module_text(self.processor.triple, map(self._function, kernels))

    def _function(self, kernel: Definition) -> tuple[str, dict[str, str]]:
        out = CpuEmitter(self.processor, kernel.nest)

        def argument(position: int, kind: str) -> str:
            word = out.assign(f"getelementptr i64, ptr %arguments, i64 {position}")
            return out.assign(f"load {kind}, ptr {word}")

        def pointer(slot: int, dtype: DType) -> Pointer:
            size = argument(len(kernel.nest.buffers) + len(kernel.scalars) + slot, "i64")
            elements = out.register(INT64, [size]) >> dtype.itemsize.bit_length() - 1
            constant = kernel.is_read_only(slot)
            return Pointer(argument(slot, "ptr"), dtype, constant=constant, elements=elements)

        pointers = [pointer(*buffer) for buffer in enumerate(kernel.nest.buffers)]
        for position, (name, dtype) in enumerate(kernel.scalars, len(pointers)):
            out.arguments[name] = out.register(dtype, [argument(position, "i64")])
        for name in ("first_task", "end_task"):
            out.arguments[name] = out.register(INT64, [f"%{name}"])
        kernel.schedule.emit(kernel.body(out, pointers))
        bits, inner = 8 * self.processor.vector_bytes, f"{kernel.name}.tasks"
        hot = "hot " * (isinstance(kernel.nest, SerialNest) and kernel.nest.has_scalar_loop)
        return (
            f"{entry_point(kernel.name, inner, self.processor)}\n\n"
            f"define internal void @{inner}({PARAMETERS}) nounwind noinline {hot}"
            f'"prefer-vector-width"="{bits}" "min-legal-vector-width"="{bits}" {{\n{out.body()}\n}}'
        ), out.globals

    def assemble(self, module: str, stopwatch: Stopwatch) -> Code:
        binary = llvm.generate(module, self.processor.machine, assembly=False)
        stopwatch.lap("llvm")
        return Code(binary, None, stopwatch.laps_ms)
