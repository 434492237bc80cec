"""What the rest asks of the operating system: processes, clocks, limits, logs and metrics."""
