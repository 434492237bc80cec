"""NumPy arrays through a service: an op, a fused expression, and a GPU kernel."""

import os

import numpy as np

from kernelmill import Client

if __name__ == "__main__":
    x = np.arange(6, dtype=np.float32).reshape(2, 3)
    w = np.float32([1, -1, 0.5])
    with Client(os.getenv("KERNELMILL_URL", "http://127.0.0.1:8000")) as mill:
        print(mill.run("Maximum", x, 2.5))
        print(mill.run("Sum", x.T, axis=1))
        print(mill.evaluate("relu(x * w + b)", {"x": x, "w": w, "b": 1}))

        kernel = mill.compile("relu(x * w)", {"x": x, "w": w}, target="sm_90")
        print(kernel.id, f"is {len(kernel.cubin):,} bytes")
