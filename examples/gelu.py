"""GELU in one kernel, exact and with the tanh approximation."""

import os

import numpy as np

from kernelmill import Client

# With 1 + erf(x / sqrt(2)), the sum would cancel for negative x. The same goes for 1 + tanh(u),
# which is 2 * sigmoid(2 * u).
EXACT = "0.5 * x * erfc(-x / sqrt(2.0))"
APPROXIMATE = "x * sigmoid(2 * sqrt(2 / pi) * (x + 0.044715 * x**3))"


def gelu(mill, x, approximate=False):
    return mill.evaluate(APPROXIMATE if approximate else EXACT, {"x": x})


if __name__ == "__main__":
    with Client(os.getenv("KERNELMILL_URL", "http://127.0.0.1:8000")) as mill:
        print(gelu(mill, np.float16([-3, -1, 0, 1, 3])))
