"""`jit`: a NumPy function, traced into the expression language and run by a client or an engine.

A trace runs the function once on tracers, which record a line for each operation. The lines become
a text, which is a program in the expression language. A loop or a branch that is compiled from its
source is one line, called a block. Registers hold a call's arguments, and the numbers that Python
computes from them again at each call.
"""
