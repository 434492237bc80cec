"""Factorisations and triangular systems, written as the IR's loops over moving slices.

Their programs are of one length for every size. A small matrix is done a row at a time, in one
serial nest. A large one is cut into tiles, so that nearly all of the work is matrix products.
"""
