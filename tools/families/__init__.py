"""One module per family of functions, from which `tools.coefficients` writes its constants.

A module has `def constants(dtype) -> dict[str, Constant]`, called for float32 and float64. One
that takes more than a few seconds sets `SLOW = True`, and is then checked by the sweep only.
"""
