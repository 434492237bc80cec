"""Code for NVIDIA GPUs: PTX from LLVM, and a cubin from nvJitLink."""
