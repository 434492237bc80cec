"""An Adam step as one kernel with three outputs.

Python numbers are run-time arguments, so a new learning rate or step compiles nothing.
"""

import os

import numpy as np

from kernelmill import Client

# The moments are stored as float32 whatever the weights are: in float16, the square of any
# gradient under 0.005 would leave v at 0.
ADAM = """
g = cast(gradient, to="float32")
m = 0.9 * m + 0.1 * g
v = 0.999 * v + 0.001 * g * g
change = rate * (m / m_scale) / (sqrt(v / v_scale) + 1e-8)
cast(cast(w, to="float32") - change, to="{dtype}"), m, v
"""


def adam_step(mill, w, gradient, m, v, rate, step):
    """The execution, whose outputs are the new w, m and v. Steps count from 1."""
    arrays = {"w": w, "gradient": gradient, "m": m, "v": v}
    numbers = {"rate": rate, "m_scale": 1 - 0.9**step, "v_scale": 1 - 0.999**step}
    return mill.execute(ADAM.format(dtype=w.dtype), arrays | numbers)


if __name__ == "__main__":
    goal = np.float16([1, -2, 0.5])
    w, m, v = np.zeros(3, np.float16), np.zeros(3, np.float32), np.zeros(3, np.float32)
    compiles = 0
    with Client(os.getenv("KERNELMILL_URL", "http://127.0.0.1:8000")) as mill:
        for step in range(1, 201):
            done = adam_step(mill, w, w - goal, m, v, rate=0.3 * 0.98**step, step=step)
            w, m, v = done.outputs
            compiles += step > 1 and not done.cached
    print(f"w is {w.round(2)} after 200 learning rates, with {compiles} compiles after the first")
