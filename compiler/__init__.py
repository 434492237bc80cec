"""A program in, code and a launch plan out. Knows nothing of HTTP, Redis or devices.

`compiler.pipeline` is the way in; `compiler.request` and `compiler.plan` hold its types.
"""
