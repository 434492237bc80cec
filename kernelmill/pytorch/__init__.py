"""From PyTorch's graphs of ATen ops to expressions. Only PyTorch's users import this."""
