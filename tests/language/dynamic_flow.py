"""Random functions in which data decides the loops, the branches, the slices and the sizes.

Values are int64, whose arithmetic wraps alike everywhere, so any difference is a fault. Every index
is in range and every loop ends. To add a construct, add a form to a table or a method to `BLOCKS`.
"""

import random
import re

import numpy as np

from tests.language.control_flow import indented

# In a form, V is a vector of length n and M an n by n matrix. S is a NumPy scalar, N a Python int
# and W a vector of any length. Each J is a position, but I is one position all through the form.
VARIABLES = {"V": "abc", "M": "pq", "S": "st", "N": "km", "W": "vw"}
POSITIONS = ["S % n", "N % n", "V[0] % n", "0", "n - 1", "1", "np.argmax(V)"]
CONDITIONS = [
    *("S > 0", "S % 2 == 0", "V[J] > V[J]", "M[J, J] % 3", "J < J", "N % 2", "(V > 5).any()"),
    *("V.sum() % 2 == 0", "not len(W)", "len(w) > 1 and w[1] > 0", "S < 0 or N > 2", "0 < J < 3"),
    *("J % 2 == 0", "k < n and V[k] > 0"),
]
ELEMENTS = [
    *("V[J] = V[J] + S", "V[J] += M[J, J]", "M[J, J] = M[J, J] * 3 - V[J]", "M[I, J] += V[I]"),
    *("S = S + V[J]", "S = V[J] * S + 1", "S = max(S, V[J])", "S = min(S, S, M[J, J])", "N += 1"),
    *("N = (N + J) % 7", "N = int(V[J] % 5)", "V[I], V[J] = V[J], V[I]", "S, S = S, S + 1"),
    *("S = V[J] if C else S", "V[I] = V[I - 1] + 1", "V[I] = V[I] * 3 + I", "N = len(W)"),
    *("M[I, J] = M[I - 1, J] + 1", "S = S + clipped(V[J], S)", "N = first_over(V, S)"),
    *("S = S + (V[k] if k < n else V[0])", "V[-1 - J] -= 2"),
]
SLICES = [
    *("V[:I] += V[:I]", "V[I:] = V[I:] * 3 + S", "S = S + V[:J].sum()", "S = V[:I] @ M[J, :I]"),
    *("M[I, :I] -= M[:I, I]", "M[I] = M[J] + V", "M[:, I] = V + M[:, I - 1]", "V[J:J] = S"),
    *("M[I:, I:] += 1", "V[:I] = V[:I][::-1]", "V[I + 1:] = V[I:-1]", "V[:I] = V[1:I + 1] + 1"),
    *("M[:I, :I] += np.outer(V[:I], V[:I])", "V[I:] += M[I:, :J].sum(1)", "S = V[:I + 1].max()"),
    *("V[:I] = M[:I, I:] @ V[I:]", "W = V[J:J] + 1", "W = V[J::2].copy()", "W = M[J, J::-1] * 2"),
    *("V[:I] = np.cumsum(V[:I])", "M[[I, J]] = M[[J, I]]", "M.T[I, :J] += 1", "M[I][J:] -= 1"),
    *(
        "N = int(np.argmin(V[I:]))",
        "V[I::2] += 1",
        "V[J::1 + J] = S",
        "W = M[J, :J:J * 2 - 3] + 1",
        "V[:I] = np.sort(V[:I])",
        "V[N - 4:] += 1",
        "S = V[J]",
        "N = int(J)",
    ),
    *("W = np.arange(J) * S", "W = np.zeros(J, np.int64) + S", "V[:len(w)] += w", "bump(M[J], J)"),
]
MASKS = [
    *("W = V[V > S % 5]", "W = w[w % 2 == 0]", "S = S + W.sum()", "V[V % 3 == 0] += S"),
    *("W = np.flatnonzero(V % 2)", "V[W % n] = S", "W = V[W % n]", "W += 1", "v = v[1:] - v[:-1]"),
    *("u = V > 0; V[u] = V[u] * 3", "S = M[M > 0].sum()", "M[V > 0] -= V", "W = W[::-1] * 3"),
    *("W = np.concatenate([W, V[:J]])[:n]", "W = np.sort(W)", "np.add.at(V, w % n, w)"),
    *("u = V > 0; V[u] = V[:u.sum()] + 1", "S = S + M[:, V < 0].sum()", "W = np.cumsum(W)"),
]
WHOLE = [
    *("V += V", "V = V * 3 + S", "V[1:] = V[:-1] + 1", "M += V", "V = M @ V", "M = M.T + N"),
    *("V, V = V.copy(), V.copy()", "V[:] = V[::-1]", "M[1:-1] = M[2:] + M[:-2]", "S = V.sum()"),
    *("M[:] = M @ M", "V[:] = np.where(V > S, V, J)", "V = np.roll(V, 1)", "V = V"),
    *("V, V = V, V", "M, M = M, M"),
]
LISTS = [
    *(
        "log.append(S)",
        "log.append(V[J] + log[-1])",
        "log += [S, M[J, J]]",
        "S = log[J % len(log)]",
    ),
    *("rows.append(V + 1)", "rows.append(M[J].copy())", "V = rows[-1] * 2", "S = S + sum(log)"),
    *("N = len(rows) % 5", "V[:] = rows[J % len(rows)]", "S = np.array(log[-3:]).sum()"),
    *("S = log.pop() if len(log) > 1 else S", "V = np.stack(rows).sum(0)", "rows.append(V)"),
]
PRELUDE = """
def clipped(x, top):
    if x > top:
        return top
    if x < -5:
        return x - x
    return x
def first_over(x, level):
    for i in range(len(x)):
        if x[i] > level:
            return i
    return len(x)
def bump(x, count):
    while count > 0:
        count -= 1
        x[count] += count
n = len(a)
"""
FIRST = "s, t, k, m, v, w = a[0], b[1], 0, 2, a[a > 0], b[b < 3]"
DEEPEST = 3
# Ways in which a caller's arrays share their memory.
OVERLAPS = [
    *(
        "b = a",
        "b = a[::-1]",
        "c = p[1]",
        "c = q[:, 0]",
        "q = p.T",
        "q = p",
        "a = p[0]; b = p[:, 2]",
    ),
    "u = np.concatenate([a, b]); a = u[:len(b)]; b = u[1:len(b) + 1]",
]


class Writer:
    def __init__(self, seed, size, has_lists):
        self.random = random.Random(seed)
        self.weights = [self.random.choice([0, 1, 1, 4]) + 0.01 for _ in range(4)]
        self.has_lists = has_lists
        # NumPy must make every trip too.
        self.deepest = DEEPEST if size < 10 else 2

    def filled(self, form, counters):
        def position():
            return f"({self.filled(self.random.choice([*POSITIONS, *counters * 8]), counters)})"

        def chosen(match):
            if match[0] == "C":
                return f"({self.filled(self.random.choice(CONDITIONS), counters)})"
            if match[0] in "IJ":
                return "at" if match[0] == "I" else position()
            return self.random.choice(VARIABLES[match[0]])

        line = re.sub(r"\b[VMSNWIJC]\b", chosen, form)
        return f"at = {position()}; {line}" if re.search(r"\bI\b", form) else line

    def block(self, counters, depth, most=3):
        lines = []
        for _ in range(self.random.randint(1, most)):
            if depth < self.deepest and self.random.random() < (0.35 if depth else 0.6):
                lines += self.random.choice(self.BLOCKS)(self, counters, depth + 1)
            elif self.has_lists and self.random.random() < 0.4:
                lines.append(self.filled(self.random.choice(LISTS), counters))
            else:
                (forms,) = self.random.choices([ELEMENTS, SLICES, MASKS, WHOLE], self.weights)
                lines.append(self.filled(self.random.choice(forms), counters))
        return lines

    def body(self, head, counters, depth, first=()):
        lines = self.block(counters, depth)
        if self.random.random() < 0.35:
            jump = self.random.choice(["break", "break", "continue", "continue", "return S, V, M"])
            lines = [*lines, self.filled(f"if C: {jump}", counters)]
            lines += self.block(counters, depth, 1) * self.random.randint(0, 1)
        other = ["else:", *indented(self.block(counters[:-1], depth, 1))]
        return [head, *indented([*first, *lines]), *other * (self.random.random() < 0.1)]

    def for_loop(self, counters, depth):
        name = f"i{depth}"
        ranges = ["n"] * 4 + ["1, n - 1", "J", "J, n", "n - 1, -1, -1", "J, J", "0, n, 2", "3"]
        head = self.filled(f"for {name} in range({self.random.choice(ranges)}):", counters)
        return self.body(head, (*counters, name), depth)

    def loop_over_items(self, counters, depth):
        name = f"i{depth}"
        head = self.filled(f"for {name}, item in enumerate({self.random.choice('VW')}):", counters)
        return self.body(head, (*counters, name), depth, [self.filled("S += item", counters)])

    def while_loop(self, counters, depth):
        name = f"i{depth}"
        test = self.filled(self.random.choice(["", " and C", " and (C or C)"]), counters)
        loop = self.body(f"while {name} > 0{test}:", (*counters, name), depth, [f"{name} -= 1"])
        return [
            self.filled(f"{name} = {self.random.choice(['n', '3', 'int(J)'])}", counters),
            *loop,
        ]

    def branch(self, counters, depth):
        heads = ["if C:", *self.random.choice([(), (), ("else:",), ("elif C:", "else:")])]
        arms = [
            [self.filled(x, counters), *indented(self.block(counters, depth, 2))] for x in heads
        ]
        if self.random.random() < 0.15:
            arms[0] += indented([self.filled("return S, V, M", counters)])
        return [line for arm in arms for line in arm]

    BLOCKS = (for_loop, for_loop, for_loop, loop_over_items, while_loop, branch, branch)

    def text(self):
        last = "return s + 3 * t + k - m + v.sum() + len(w) * w[:1].sum(), a + 0, p + 0"
        body = self.block((), 0)
        if self.has_lists:
            read = "s, a = s + np.cumsum(log).sum(), a + np.cumsum(rows, axis=0).sum(0)"
            body = ["log, rows = [a[1]], [b + 1]", *body, read]
        function = ["def main(a, b, c, p, q):", *indented([FIRST, *body, last])]
        results = "s0, r0 + 0, r1 + 0, a, b, c, p, q"
        return "\n".join([PRELUDE.strip(), *function, "s0, r0, r1 = main(a, b, c, p, q)", results])


def random_dynamic_flow(seed, has_lists=False):
    rng = np.random.default_rng(seed)
    n = int(rng.choice([4, 5, 7, 19, 37]))
    arrays = {name: rng.integers(-9, 10, n) for name in VARIABLES["V"]}
    arrays |= {name: rng.integers(-9, 10, (n, n)) for name in VARIABLES["M"]}
    return Writer(seed, n, has_lists).text(), arrays


def overlapping(seed, arrays):
    """Copies of the arrays, some of which share their memory for one seed in three."""
    names, chance = {name: x.copy() for name, x in arrays.items()}, random.Random(seed)
    if chance.random() < 1 / 3:
        exec(chance.choice(OVERLAPS), {"np": np}, names)
    return {name: names[name] for name in arrays}
