"""Numerical kernels in the styles that people write, each with arguments for a size `n`."""

import numpy as np

KERNELS = {}


def kernel(arguments):
    def declare(function):
        KERNELS[function.__name__] = function, arguments
        return function

    return declare


def uniform(*shape):
    return np.random.default_rng(len(shape) + shape[0]).uniform(0.1, 1, shape)


def dominant(n):
    return uniform(n, n) + n * np.eye(n)


@kernel(lambda n: (uniform(n, n), 4))
def alternating_sweeps(u, steps):
    n = len(u)
    v, p, q = np.zeros_like(u), np.zeros_like(u), np.zeros_like(u)
    for _ in range(steps):
        for j in range(1, n - 1):
            p[1:-1, j] = 0.3 / (2.0 - 0.3 * p[1:-1, j - 1])
            q[1:-1, j] = (u[j, :-2] + u[j, 1:-1] - u[j, 2:] + 0.3 * q[1:-1, j - 1]) / (
                2.0 - 0.3 * p[1:-1, j - 1]
            )
        for j in range(n - 2, 0, -1):
            v[j, 1:-1] = p[1:-1, j] * v[j + 1, 1:-1] + q[1:-1, j]
        for j in range(n - 2, 0, -1):
            u[1:-1, j] = p[1:-1, j] * u[1:-1, j + 1] + v[1:-1, j]


@kernel(lambda n: (uniform(n + 7, n),))
def orthogonalise(a):
    q, r = np.zeros_like(a), np.zeros((a.shape[1], a.shape[1]), dtype=a.dtype)
    for k in range(a.shape[1]):
        r[k, k] = np.sqrt(np.dot(a[:, k], a[:, k]))
        q[:, k] = a[:, k] / r[k, k]
        for j in range(k + 1, a.shape[1]):
            r[k, j] = np.dot(q[:, k], a[:, j])
            a[:, j] -= q[:, k] * r[k, j]
    return q, r


@kernel(lambda n: (dominant(n), uniform(n)))
def factor_and_solve(a, b):
    x, y = np.zeros_like(b), np.zeros_like(b)
    for i in range(len(a)):
        for j in range(i):
            a[i, j] = (a[i, j] - a[i, :j] @ a[:j, j]) / a[j, j]
        for j in range(i, len(a)):
            a[i, j] -= a[i, :i] @ a[:i, j]
    for i in range(len(a)):
        y[i] = b[i] - a[i, :i] @ y[:i]
    for i in range(len(a) - 1, -1, -1):
        x[i] = (y[i] - a[i, i + 1 :] @ x[i + 1 :]) / a[i, i]
    return x


@kernel(lambda n: (dominant(n), uniform(n), np.zeros(n)))
def forward_substitution(lower, b, x):
    for i in range(len(x)):
        x[i] = (b[i] - lower[i, :i] @ x[:i]) / lower[i, i]


@kernel(lambda n: (dominant(n),))
def eliminate(a):
    for k in range(len(a) - 1):
        pivot = k + np.argmax(np.abs(a[k:, k]))
        if pivot != k:
            a[[k, pivot]] = a[[pivot, k]]
        a[k + 1 :, k] /= a[k, k]
        a[k + 1 :, k + 1 :] -= np.outer(a[k + 1 :, k], a[k, k + 1 :])


@kernel(lambda n: (1.5, uniform(n, n), uniform(n, n + 9)))
def triangular_product(alpha, a, b):
    for i in range(b.shape[0]):
        for j in range(b.shape[1]):
            b[i, j] += np.dot(a[i + 1 :, i], b[i + 1 :, j])
    b *= alpha


@kernel(lambda n: (1.5, uniform(n, n), uniform(n, n - 1), uniform(n, n - 1) + 1))
def symmetric_update(alpha, c, a, b):
    for i in range(a.shape[0]):
        c[i, : i + 1] *= 0.5
        for k in range(a.shape[1]):
            c[i, : i + 1] += a[: i + 1, k] * alpha * b[i, k] + b[: i + 1, k] * alpha * a[i, k]


@kernel(lambda n: (uniform(n + 9, n),))
def covariances(data):
    m = data.shape[1]
    data -= np.mean(data, axis=0)
    cov = np.zeros((m, m), dtype=data.dtype)
    for i in range(m):
        cov[i:m, i] = cov[i, i:m] = data[:, i] @ data[:, i:m] / (len(data) - 1.0)
    return cov


def pairs(first, second):
    if first + second == 3:
        return 1
    return 0


@kernel(lambda n: ((uniform(n) * 4).astype(np.int32),))
def best_folding(bases):
    n = len(bases)
    table = np.zeros((n, n), np.int32)
    for i in range(n - 1, -1, -1):
        for j in range(i + 1, n):
            if j - 1 >= 0:
                table[i, j] = max(table[i, j], table[i, j - 1])
            if i + 1 < n and i < j - 1:
                table[i, j] = max(table[i, j], table[i + 1, j - 1] + pairs(bases[i], bases[j]))
            for k in range(i + 1, j):
                table[i, j] = max(table[i, j], table[i, k] + table[k + 1, j])
    return table


@kernel(lambda n: ((uniform(n) * 4).astype(np.int8), (uniform(n + 1) * 4).astype(np.int8)))
def edit_distance(s, t):
    d = np.zeros((len(s) + 1, len(t) + 1), np.int64)
    d[:, 0], d[0] = np.arange(len(s) + 1), np.arange(len(t) + 1)
    for i in range(1, len(s) + 1):
        for j in range(1, len(t) + 1):
            cost = 0 if s[i - 1] == t[j - 1] else 1
            d[i, j] = min(d[i - 1, j] + 1, d[i, j - 1] + 1, d[i - 1, j - 1] + cost)
    return d[-1, -1]


@kernel(lambda n: (uniform(n, n, n), uniform(n, n, n), 10))
def diffuse_3d(a, b, steps):
    def step(old, new):
        new[1:-1, 1:-1, 1:-1] = old[1:-1, 1:-1, 1:-1] * 0.25 + 0.125 * (
            old[2:, 1:-1, 1:-1]
            + old[:-2, 1:-1, 1:-1]
            + old[1:-1, 2:, 1:-1]
            + old[1:-1, :-2, 1:-1]
            + old[1:-1, 1:-1, 2:]
            + old[1:-1, 1:-1, :-2]
        )

    for _ in range(steps):
        step(a, b)
        step(b, a)


@kernel(lambda n: (uniform(n, n + 3), uniform(n, n + 3) + 1, uniform(n, n + 3) * 2, uniform(40)))
def wave_fields(ex, ey, hz, source):
    for t in range(len(source)):
        ey[0, :] = source[t]
        ey[1:, :] -= 0.5 * (hz[1:, :] - hz[:-1, :])
        ex[:, 1:] -= 0.5 * (hz[:, 1:] - hz[:, :-1])
        hz[:-1, :-1] -= 0.7 * (ex[:-1, 1:] - ex[:-1, :-1] + ey[1:, :-1] - ey[:-1, :-1])


@kernel(lambda n: (uniform(n, n), uniform(n, n) / 100))
def relax_until_steady(p, source):
    change, sweeps = 1, 0
    while change > 1e-3:
        old = p.copy()
        p[1:-1, 1:-1] = (old[2:, 1:-1] + old[:-2, 1:-1] + old[1:-1, 2:] + old[1:-1, :-2]) / 4
        p[1:-1, 0] = (old[2:, 0] + old[:-2, 0] + old[1:-1, 1] + old[1:-1, -1]) / 4 - source[1:-1, 0]
        p[1:-1, -1] = (old[2:, -1] + old[:-2, -1] + old[1:-1, 0] + old[1:-1, -2]) / 4
        p[-1, :] = p[-2, :]
        p[0, :] = p[1, :]
        change = np.abs(p - old).sum() / np.abs(p).sum()
        sweeps += 1
    return sweeps


@kernel(lambda n: (uniform(n, n), uniform(n, n), 25))
def swap_buffers(old, new, steps):
    for _ in range(steps):
        new[1:-1, 1:-1] = (old[2:, 1:-1] + old[:-2, 1:-1] + old[1:-1, 2:] + old[1:-1, :-2]) / 4
        old, new = new, old
    return old.sum()


@kernel(lambda n: (uniform(n, n), uniform(n, n)))
def swap_until_steady(old, new):
    change, sweeps = 1.0, 0
    while change > 2e-3:
        new[1:-1, 1:-1] = (old[2:, 1:-1] + old[:-2, 1:-1] + old[1:-1, 2:] + old[1:-1, :-2]) / 4
        change = np.abs(new - old).mean()
        old, new = new, old
        sweeps += 1
    return old * sweeps


@kernel(lambda n: (uniform(n, n), 31))
def leapfrog(u, steps):
    before, after = u.copy(), np.zeros_like(u)
    for t in range(steps):
        curve = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1]
        after[1:-1, 1:-1] = 2 * u[1:-1, 1:-1] - before[1:-1, 1:-1] + 0.1 * curve + 0.01 * t
        before, u, after = u, after, before
    return u


@kernel(lambda n: (uniform(n + 1, n, n), uniform(n, n, n), uniform(n, n, n) + 1))
def column_solver(wind, field, out):
    ni, nj, nk = field.shape
    upper, right = np.ndarray((ni, nj, nk)), np.ndarray((ni, nj, nk))
    for k in range(1):
        upper[:, :, k], right[:, :, k] = 0.25 * wind[1:, :, k], field[:, :, k]
    for k in range(1, nk - 1):
        below = -0.25 * (wind[1:, :, k] + wind[:-1, :, k])
        above = 0.25 * (wind[1:, :, k + 1] + wind[:-1, :, k + 1])
        divided = 1.0 / (3 - below - above - upper[:, :, k - 1] * below)
        upper[:, :, k] = above * divided
        right[:, :, k] = (
            field[:, :, k + 1] - field[:, :, k] - right[:, :, k - 1] * below
        ) * divided
    carried = field[:, :, -1].copy()
    for k in range(nk - 2, -1, -1):
        carried[:] = right[:, :, k] - upper[:, :, k] * carried
        out[:, :, k] = 3 * (carried - field[:, :, k])


def accelerations(position, mass):
    x, y, z = position[:, 0:1], position[:, 1:2], position[:, 2:3]
    dx, dy, dz = x.T - x, y.T - y, z.T - z
    weight = dx**2 + dy**2 + dz**2 + 0.01
    weight[weight > 0] = weight[weight > 0] ** -1.5
    return np.hstack(((dx * weight) @ mass, (dy * weight) @ mass, (dz * weight) @ mass))


@kernel(lambda n: (uniform(n, 3), uniform(n, 3) - 0.5, uniform(n, 1) / n, 50))
def orbits(position, velocity, mass, steps):
    energy = np.ndarray(steps, dtype=np.float64)
    pull = accelerations(position, mass)
    for i in range(steps):
        velocity += pull * 0.005
        position += velocity * 0.01
        pull = accelerations(position, mass)
        velocity += pull * 0.005
        x = position[:, 0:1]
        near = np.sqrt((x.T - x) ** 2)
        near[near > 0] = 1.0 / near[near > 0]
        energy[i] = np.sum(mass * velocity**2) - np.sum(np.sum(np.triu(mass * mass.T * near, 1)))
    return energy


def pooled(x):
    out = np.empty([x.shape[0], x.shape[1] // 2, x.shape[2] // 2, x.shape[3]], dtype=x.dtype)
    for i in range(x.shape[1] // 2):
        for j in range(x.shape[2] // 2):
            out[:, i, j, :] = np.max(x[:, 2 * i : 2 * i + 2, 2 * j : 2 * j + 2, :], axis=(1, 2))
    return out


def convolved(x, weights):
    k = weights.shape[0]
    out = np.empty((len(x), x.shape[1] - k + 1, x.shape[2] - k + 1, weights.shape[3]), np.float32)
    for i in range(out.shape[1]):
        for j in range(out.shape[2]):
            window = x[:, i : i + k, j : j + k, :, np.newaxis]
            out[:, i, j, :] = np.sum(window * weights[np.newaxis], axis=(1, 2, 3))
    return out


@kernel(
    lambda n: [
        uniform(*x).astype("f4") for x in ((8, n + 9, n + 9, 1), (5, 5, 1, 6), (3, 3, 6, 16))
    ]
)
def small_network(images, first, second):
    x = pooled(np.maximum(convolved(images, first), 0))
    x = pooled(np.maximum(convolved(x, second), 0))
    return np.reshape(x, (len(x), -1))


@kernel(
    lambda n: (
        (uniform(n, 4) * n * 0.99).astype(np.int32),
        uniform(n, 4, 3, 3, 3) * (1 + 2j),
        uniform(n + 2, n, 3, 3) * (1 - 1j),
        uniform(3, n, 4, 3, 3) * 1j,
        np.zeros((n + 2, n, 3, 3), complex),
    )
)
def couple_neighbours(neighbours, gradient, green, phonon, sigma):
    for e in range(green.shape[0]):
        for w in range(phonon.shape[0]):
            for a in range(neighbours.shape[0]):
                for b in range(neighbours.shape[1]):
                    for i in range(3):
                        for j in range(3):
                            if e - w >= 0:
                                left = green[e - w, neighbours[a, b]] @ gradient[a, b, i]
                                right = gradient[a, b, j] * phonon[w, a, b, i, j]
                                sigma[e, a] += left @ right


@kernel(lambda n: (uniform(n), uniform(n + 1)[1:], 100))
def ring_averages(data, radius, rings):
    counts = np.histogram(radius, rings)[0]
    return np.histogram(radius, rings, weights=data)[0] / (counts + 1)


@kernel(lambda n: (1.5, uniform(n, n), uniform(n), uniform(n) + 1, uniform(n) * 2, uniform(n) - 1))
def rank_two_update(alpha, a, u, v, x, w):
    a += np.outer(u, v) + np.outer(v, w)
    x += alpha * u @ a + v
    w += alpha * a @ x


@kernel(lambda n: (uniform(n),))
def insertion_sort(x):
    for i in range(1, len(x)):
        item, j = x[i], i - 1
        while j >= 0 and x[j] > item:
            x[j + 1] = x[j]
            j -= 1
        x[j + 1] = item


@kernel(lambda n: (np.linspace(-2, 0.5, n), np.linspace(-1, 1, n), 100))
def escape_counts(xs, ys, most):
    counts = np.zeros((len(ys), len(xs)), np.int32)
    for i in range(len(ys)):
        for j in range(len(xs)):
            c, z, count = complex(xs[j], ys[i]), 0j, 0
            while count < most and z.real * z.real + z.imag * z.imag <= 4:
                z = z * z + c
                count += 1
            counts[i, j] = count
    return counts


@kernel(lambda n: (uniform(n, 3), uniform(n + 1, 3)))
def distances(x, y):
    out = np.empty((len(x), len(y)))
    for i in range(len(x)):
        for j in range(len(y)):
            total = 0.0
            for k in range(x.shape[1]):
                total += (x[i, k] - y[j, k]) ** 2
            out[i, j] = np.sqrt(total)
    return out


@kernel(lambda n: (uniform(n, n), uniform(n, n) + 1))
def triple_loop(a, b):
    c = np.zeros((len(a), b.shape[1]))
    for i in range(len(a)):
        for j in range(b.shape[1]):
            for k in range(len(b)):
                c[i, j] += a[i, k] * b[k, j]
    return c


@kernel(lambda n: (uniform(n, n),))
def filter_rows(a):
    y = np.zeros_like(a)
    for j in range(1, a.shape[1]):
        y[:, j] = a[:, j] + 0.5 * y[:, j - 1]
    return y


@kernel(lambda n: (np.ones(n + 2, bool),))
def sieve(is_prime):
    is_prime[:2] = False
    for i in range(2, int(len(is_prime) ** 0.5) + 1):
        if is_prime[i]:
            is_prime[i * i :: i] = False
    return is_prime.sum()


@kernel(lambda n: (dominant(n) + dominant(n).T, uniform(n)))
def conjugate_gradient(a, b):
    x = np.zeros_like(b)
    r = b - a @ x
    p = r
    rs = r @ r
    for _ in range(len(b)):
        ap = a @ p
        alpha = rs / (p @ ap)
        x += alpha * p
        r = r - alpha * ap
        new = r @ r
        if np.sqrt(new) < 1e-10:
            break
        p = r + new / rs * p
        rs = new
    return x
