"""From `hlo` to `lhlo`: which values share a kernel, its loops, and the buffers between kernels."""
