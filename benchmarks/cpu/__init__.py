"""Benchmarks of single ops and fused expressions on the CPU."""
