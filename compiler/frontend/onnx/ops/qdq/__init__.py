"""Integer arithmetic for graphs in QDQ form.

Such a graph computes in floats between pairs of QuantizeLinear and DequantizeLinear. These modules
declare no op. The ops call them to see whether their operands were dequantised, and if so to work
on the integers instead.
"""
