"""Benchmarks of whole NumPy programs under `jit`."""
