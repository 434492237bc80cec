"""From loop nests to LLVM IR, and on to a cubin or host code."""
