"""Each target's schedules, and its way from LLVM's text to code."""

import functools
from collections.abc import Callable, Container, Sequence
from typing import Protocol

from compiler.codegen.kernel import Definition, LaunchConfig
from compiler.codegen.stopwatch import Stopwatch
from compiler.ir.hlo.attention import Attention
from compiler.ir.loops import Fusion
from compiler.ir.serial import SerialFusion
from compiler.ir.value import Value
from compiler.passes.legalise import Definitions
from compiler.passes.ordering import OrderingRules
from compiler.passes.serial.rules import SerialRules
from compiler.plan import Code
from compiler.request import HOST, Precision


class Backend(Protocol):
    """What the planner asks of a target. A rule that gives None leaves its node to the usual path.

    `packable` always has the tensors that are the same in every call, and so need be laid out only
    once.
    """

    # The versions and the processor that the code depends on, which are part of a kernel's id.
    toolchain: str
    # Loads of this many bytes from a multiple of it are the quickest. It is 0 if that does not
    # matter.
    alignment: int
    # The size of the buffer that starts with the status word.
    status_bytes: int
    # Whether it can look bytes up in a table of 256 in a few instructions.
    looks_up_bytes: bool
    # Whether a batch's sums may as well be split as one row's are, which keeps their bits.
    splits_by_row: bool
    ordering: OrderingRules
    serial: SerialRules

    def splits_for(self, results: int, terms: int, along_rows: bool, work: int) -> int:
        """Into how many ranges a reduction's terms are cut, if each term costs `work`."""

    def definitions(self, packable: Container[Value]) -> Definitions:
        """The target's own definitions of ops, which are tried before the usual ones."""

    def product(self, node: Value, packable: Container[Value]) -> Value | None:
        """A `dot` with its operands laid out for the target, or None to leave it as it is."""

    def attention(self, found: Attention) -> Value | None:
        """The attention as one node, or None if its separate ops are quicker."""

    def inexact_convolution(
        self,
        precision: Precision,
        packable: Container[Value],
        x: Value,
        filter: Value,
        **attrs: object,
    ) -> Value | None:
        """A quicker definition of Conv2D that the precision allows, if the backend has one."""

    def rewrite(self, value: Value) -> Value | None:
        """The last rule that `hlo` passes through before its reductions are split."""

    def can_share(
        self, fusions: Sequence[Fusion], schedule: Callable[[Fusion], LaunchConfig]
    ) -> bool:
        """Whether one launch can run these nests, which do not depend on each other."""

    def schedule(self, fusion: Fusion | SerialFusion) -> LaunchConfig:
        """The schedule of a nest's kernel, and its launch for these sizes."""

    def order(self, fusion: Fusion, config: LaunchConfig) -> tuple[object, ...] | None:
        """A key that is equal for two launches only if they add a result's terms in one order.

        It is None if that order may depend on anything about the launch.
        """

    def emit(self, kernels: Sequence[Definition]) -> str:
        """The text of an LLVM module with these kernels."""

    def assemble(self, module: str, stopwatch: Stopwatch) -> Code:
        """The machine code of an LLVM module."""


@functools.cache
def backend_for(target: str) -> Backend:
    """A target's backend. It is imported on first use, so CPU work never loads CUDA's libraries."""
    from compiler.codegen.llvm import TOOLCHAIN_LOCK

    with TOOLCHAIN_LOCK:  # A child forked during an import would wait for ever for its end.
        if not target.startswith("sm_"):
            from compiler.backends.cpu.backend import CpuBackend
            from compiler.backends.cpu.processor import detect, portable

            return CpuBackend(detect() if target == HOST else portable(target))
        from compiler.backends.nvptx.backend import PtxBackend

        return PtxBackend(target)
