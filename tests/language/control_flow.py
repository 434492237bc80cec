"""Random programs of nested loops, views, writes through views and rebinding.

Values are int64, whose arithmetic wraps alike everywhere, so any difference is a fault. Each name
keeps one shape, so every program is legal. To add a construct, add a form to a table or a method
to `Writer.BLOCKS`; to change how arguments are passed, change `arguments`.
"""

import random
import re

import numpy as np

# In a form, a capital letter stands for a variable of that shape, and I for a counter in reach.
VARIABLES = {"V": ("a", "b", "c"), "M": ("p", "q"), "H": ("g", "h"), "N": ("n", "m")}
FRESH = [
    *("V = V + V * 3", "V = V - I", "V = V.copy()", "V = V * 0", "V = V * 3 + V", "V = V + N"),
    *("V = np.where(V % 3 == 0, I, V)", "V = np.roll(V, 1) + 1", "V = M.sum(0)", "M = M + V"),
    *("M = M.T * 3 + I", "M = M.copy()", "H = H + V[2:]", "N = N + 1", "N = V[1] % 5", "N = N + I"),
]
VIEWS = [
    *("V = V", "V, V = V, V", "V, V, V = V, V, V", "M, M = M, M", "V = V[::-1]", "V = np.flip(V)"),
    *("V = M[1]", "V = M[:, I % 4]", "V = M[I % 4]", "V = np.einsum('ii->i', M)", "M = M.T"),
    *("M = M[::-1]", "H = V[:2]", "H = V[1::2]", "H = M[2, 1:3]", "H, H = np.split(V, 2)"),
    *(
        "V = np.asarray(V)",
        "V = V if I % 2 == 0 else V",
        "V = V[None][0]",
        "H = V.reshape(2, 2)[1]",
    ),
]
WRITES = [
    *("V += V", "V *= 3", "V -= I", "V[1:] = V[:-1] + 1", "V[I % 4] = V[0] + I", "V[0] = 9"),
    *("V[V % 2 == 0] -= 1", "H += V[2:]", "V[:2] += H", "H[0] = N", "bump(V)", "M += V", "H += 1"),
    *("M[I % 4] += V", "M[1:, 0] = V[:3]", "M.T[0] += 1", "np.add(V, I, out=V)", "bump(M)"),
]
PRELUDE = ["def bump(v):", "    v[0] += 7", "g, h, n, m = a[2:].copy(), b[:2] + 1, 0, 1"]
# The product of the counts of nested loops stays under this.
MOST_TRIPS = 64


class Writer:
    def __init__(self, seed):
        self.random = random.Random(seed)
        # Some programs mostly rebind, and others mostly write.
        self.weights = [self.random.choice([1, 2, 6]) for _ in range(3)]

    def filled(self, form, counters):
        choices = VARIABLES | {"I": counters or ("2",)}
        return re.sub(r"\b[VMHNI]\b", lambda x: self.random.choice(choices[x[0]]), form)

    def block(self, counters, trips, most=3):
        lines = []
        for _ in range(self.random.randint(1, most)):
            if len(counters) < 3 and trips * 2 <= MOST_TRIPS and self.random.random() < 0.25:
                lines += self.compound(counters, trips)
            else:
                (forms,) = self.random.choices([FRESH, VIEWS, WRITES], self.weights)
                lines.append(self.filled(self.random.choice(forms), counters))
        return lines

    def compound(self, counters, trips):
        blocks = self.BLOCKS if trips * 4 <= MOST_TRIPS else self.BLOCKS[:1]
        return self.random.choice(blocks)(self, counters, trips)

    def counted_loop(self, counters, trips):
        count = self.random.choice([x for x in (2, 3, 4, 5, 12, 26) if x * trips <= MOST_TRIPS])
        name = f"i{len(counters)}"
        over = self.random.choice([f"range({count})"] * 4 + [f"reversed(range({count}))"])
        return [f"for {name} in {over}:", *indented(self.block((*counters, name), trips * count))]

    def loop_over_array(self, counters, trips):
        name = f"i{len(counters)}"
        head, first = self.random.choice(
            [
                ("for item in V:", "V[3] += item"),
                ("for row in M:", "row += V"),
                ("for row in M:", "V = row"),
                (f"for {name}, item in enumerate(V[:-1]):", f"V[{name} + 1] += item"),
                ("for row, item in zip(M, reversed(V)):", "row -= item"),
            ]
        )
        inner = (*counters, name) if name in head else counters
        body = [self.filled(first, inner), *self.block(inner, trips * 4, 2)]
        return [self.filled(head, counters), *indented(body)]

    BLOCKS = (counted_loop, counted_loop, counted_loop, loop_over_array)

    def text(self):
        lines = [*PRELUDE, *self.block((), 1, 2), *self.compound((), 1), *self.block((), 1, 2)]
        results = self.random.sample([*"abcpqgh"], self.random.randint(1, 7))
        return "\n".join([*lines, f"{', '.join(results)}, a + n + m"])


def indented(lines):
    return [f"    {line}" for line in lines]


def arguments(seed):
    rng = np.random.default_rng(seed)
    vectors = {name: rng.integers(-9, 10, 4) for name in VARIABLES["V"]}
    return vectors | {name: rng.integers(-9, 10, (4, 4)) for name in VARIABLES["M"]}


def random_control_flow(seed):
    return Writer(seed).text(), arguments(seed)
