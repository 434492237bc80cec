"""What this machine's CPU offers."""

import functools
from typing import NamedTuple

import llvmlite.binding as binding

from compiler.codegen.llvm import Machine
from compiler.errors import CompilerError

_X86_64_V3 = {"+avx2", "+fma", "+f16c", "+bmi2"}
_AVX_512 = {"+avx512f", "+avx512bw", "+avx512dq", "+avx512vl"}


class Processor(NamedTuple):
    triple: str
    name: str
    features: str
    has_avx512: bool
    vector_bytes: int
    vector_registers: int
    # Whether the code goes into an exported library. That holds a plan for every size beforehand,
    # and takes its callers' buffers, which need not start at a cache line as ours do.
    is_exported: bool = False

    @classmethod
    def of(cls, triple: str, name: str, features: str) -> "Processor":
        present = set(features.split(","))
        if triple.startswith(("aarch64", "arm64")):
            return cls(triple, name, features, False, 16, 32)
        if not present >= _X86_64_V3:
            raise CompilerError("CPU kernels need x86-64-v3 (AVX2, FMA and F16C) or AArch64")
        if present >= _AVX_512:
            return cls(triple, name, features, True, 64, 32)
        return cls(triple, name, features, False, 32, 16)

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def has_vnni(self) -> bool:
        """Whether one instruction adds four products of bytes to each 32-bit lane."""
        wanted = "+avx512vnni" if self.has_avx512 else "+avxvnni"
        return wanted in self.features.split(",")

    @property
    def has_bfloat16_products(self) -> bool:
        """Whether vdpbf16ps is faster than FMAs. It is only on AMD's, which alone have SSE4a."""
        return self.has_avx512 and {"+avx512bf16", "+sse4a"} <= set(self.features.split(","))

    @property
    def has_byte_permutes(self) -> bool:
        """Whether one instruction picks any bytes from two registers."""
        return self.has_avx512 and "+avx512vbmi" in self.features.split(",")

    @property
    def machine(self) -> Machine:
        return Machine(self.triple, self.name, self.features)


@functools.cache
def detect() -> Processor:
    triple = binding.get_process_triple()
    # LLVM cannot list the features of every AArch64 system, and its baseline is all we use.
    features = binding.get_host_cpu_features().flatten() if triple.startswith("x86_64") else ""
    return Processor.of(triple, binding.get_host_cpu_name(), features)


def portable(level: str) -> Processor:
    """Any processor of an x86-64 level, such as x86-64-v3, under Linux."""
    features = _X86_64_V3 | (_AVX_512 if level == "x86-64-v4" else set())
    processor = Processor.of("x86_64-unknown-linux-gnu", level, ",".join(sorted(features)))
    return processor._replace(is_exported=True)
