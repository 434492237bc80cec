"""The CUDA device and the GPU kernels, on the interpreter and on a real GPU if there is one."""
