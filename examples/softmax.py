"""Softmax over the last axis, written out. The op `softmax(x)` is defined the same way."""

import os

import numpy as np

from kernelmill import Client

SOFTMAX = """
p = exp(x - max(x, axis=-1, keepdims=True))
p / sum(p, axis=-1, keepdims=True)
"""


def softmax(mill, x):
    return mill.evaluate(SOFTMAX, {"x": x})


if __name__ == "__main__":
    with Client(os.getenv("KERNELMILL_URL", "http://127.0.0.1:8000")) as mill:
        print(softmax(mill, np.float16([[0, 0, 0, 0], [1000, 1000, -np.inf, 0]])))
