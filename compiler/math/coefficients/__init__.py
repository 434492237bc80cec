"""Constants by float type, written by `python -m tools.coefficients`."""
