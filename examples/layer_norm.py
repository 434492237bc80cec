"""Layer norm over the last axis. float16 is carried as float32, so d * d does not overflow."""

import os

import numpy as np

from kernelmill import Client

LAYER_NORM = """
d = x - mean(x, axis=-1, keepdims=True)
d * rsqrt(mean(d * d, axis=-1, keepdims=True) + epsilon) * gain + bias
"""


def layer_norm(mill, x, gain, bias, epsilon=1e-5):
    return mill.evaluate(LAYER_NORM, {"x": x, "gain": gain, "bias": bias, "epsilon": epsilon})


if __name__ == "__main__":
    x = np.float16([[-30000, 30000, -30000, 30000], [1, 2, 3, 4]])
    with Client(os.getenv("KERNELMILL_URL", "http://127.0.0.1:8000")) as mill:
        print(layer_norm(mill, x, np.ones(4, np.float16), np.zeros(4, np.float16)))
