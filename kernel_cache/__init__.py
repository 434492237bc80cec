"""The shared store of compiled kernels."""
