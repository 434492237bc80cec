"""The GPU backend, for one architecture."""

import re
from collections.abc import Callable, Container, Sequence

from compiler.backends.nvptx import cubin, elementwise, entry, orders, scan, scatter, serial, sort
from compiler.backends.nvptx.attention import schedule as attention
from compiler.backends.nvptx.matmul import codes
from compiler.backends.nvptx.matmul import schedule as matmul
from compiler.backends.nvptx.reduction import schedule as reduction
from compiler.codegen import llvm
from compiler.codegen.kernel import Definition, LaunchConfig
from compiler.codegen.stopwatch import Stopwatch
from compiler.errors import LimitError
from compiler.ir.hlo.attention import Attention
from compiler.ir.loops import Fusion
from compiler.ir.serial import SerialFusion
from compiler.ir.value import Value
from compiler.passes.legalise import Definitions
from compiler.passes.ordering import OrderingRules
from compiler.passes.split import split_softmax
from compiler.plan import ALIGNMENT, Code
from compiler.request import Precision
from compiler.targets import capability

_TRIPLE = "nvptx64-nvidia-cuda"
_PTX_HEADER = re.compile(r"(\.address_size 64\n)")
_MOST_BLOCKS = 2**31 - 1
_SCHEDULES = {
    "map": elementwise.schedule,
    "reduce": reduction.schedule,
    "scan": scan.schedule,
    "sort": sort.schedule,
    "merge": sort.schedule,
    "fold": scatter.schedule,
}


class PtxBackend:
    def __init__(self, target: str) -> None:
        self.target, self.capability = target, capability(target)
        self.toolchain = f"LLVM {llvm.VERSION} nvJitLink {cubin.version()}"

    alignment = ALIGNMENT
    status_bytes = 4
    looks_up_bytes = False
    serial = serial.RULES
    splits_by_row = False
    splits_for = staticmethod(reduction.splits_for)
    order = staticmethod(orders.order_of)
    ordering = OrderingRules(scan.splits_for, sort.RUN_BYTES, scatters_in_order=False)

    def definitions(self, packable: Container[Value]) -> Definitions:
        return {"QuantisedMatMul": codes.product}

    def product(self, node: Value, packable: Container[Value]) -> Value | None:
        return matmul.prepared(node, packable, self.capability)

    def attention(self, found: Attention) -> Value | None:
        return attention.prepared(found, self.capability)

    def inexact_convolution(
        self,
        precision: Precision,
        packable: Container[Value],
        x: Value,
        filter: Value,
        **attrs: object,
    ) -> Value | None:
        return None

    def rewrite(self, value: Value) -> Value | None:
        if value.op == "dot":
            return matmul.rewrite(value, self.capability)
        return split_softmax(value, self.splits_for)

    def can_share(
        self, fusions: Sequence[Fusion], schedule: Callable[[Fusion], LaunchConfig]
    ) -> bool:
        return entry.can_share(fusions, schedule)

    def schedule(self, fusion: Fusion | SerialFusion) -> LaunchConfig:
        if isinstance(fusion, SerialFusion):
            config = serial.schedule(fusion)
        elif fusion.nest.kind == "dot":
            config = matmul.schedule(fusion, self.capability)
        elif fusion.nest.kind == "attention":
            config = attention.schedule(fusion, self.target)
        else:
            config = _SCHEDULES[fusion.nest.kind](fusion)
        if config.grid[0] > _MOST_BLOCKS:
            raise LimitError(
                f"these shapes need {config.grid[0]:,} blocks in one launch, and a GPU runs at "
                f"most {_MOST_BLOCKS:,}: send the tensors in parts"
            )
        return config

    def emit(self, kernels: Sequence[Definition]) -> str:
        return llvm.module_text(_TRIPLE, (entry.function(x, self.capability) for x in kernels))

    def ptx(self, module: str) -> str:
        # With no features named, LLVM picks the oldest PTX version, which old drivers can load.
        # But up to sm_87 that is too old for our forms of `ldmatrix`, `mma` and `cp.async`.
        features = "+ptx75" if self.capability <= 87 and "mma.sync" in module else ""
        machine = llvm.Machine(_TRIPLE, self.target, features)
        text: str = llvm.generate(module, machine, assembly=True)
        return text

    def assemble(self, module: str, stopwatch: Stopwatch) -> Code:
        ptx = self.ptx(module)
        stopwatch.lap("llvm")
        return self.assemble_ptx([ptx], stopwatch)

    def assemble_ptx(self, texts: Sequence[str], stopwatch: Stopwatch) -> Code:
        """One module of these kernels, as a cubin and as PTX."""
        texts = texts or [self.ptx(self.emit([]))]
        with llvm.TOOLCHAIN_LOCK:
            binary = cubin.assemble(texts, self.target)
        stopwatch.lap("assemble")
        return Code(binary, _joined(texts), stopwatch.laps_ms)


def _joined(texts: Sequence[str]) -> str:
    parts = [_PTX_HEADER.split(text, maxsplit=1) for text in texts]
    # The headers differ only in the version, and the newest one covers them all.
    header = max((head + last for head, last, _ in parts), key=_ptx_version)
    return header + "".join(body for _, _, body in parts)


def _ptx_version(header: str) -> list[int]:
    return [int(part) for part in header.partition(".version")[2].split()[0].split(".")]
