"""The GPU benchmark. Benchmarks that need no GPU share some of its cases and peers."""
