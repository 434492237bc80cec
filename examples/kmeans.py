"""One step of k-means: each point's nearest centroid, and then the centroids' new places."""

import os

import numpy as np

from kernelmill import Client

mill = Client(os.getenv("KERNELMILL_URL", "http://127.0.0.1:8000"))


@mill.jit
def step(points, centroids):
    distances = ((points[:, None, :] - centroids[None, :, :]) ** 2).sum(axis=-1)
    labels = distances.argmin(axis=1)
    sums = np.zeros_like(centroids)
    np.add.at(sums, labels, points)
    counts = np.bincount(labels, minlength=len(centroids))[:, None]
    # A centroid that no point chose stays where it is.
    return np.where(counts > 0, sums / np.maximum(counts, 1), centroids), labels


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    points = np.concatenate([rng.normal(at, 0.5, (1000, 2)) for at in ([0, 9], [4, 4], [9, 1])])
    centroids = points[[0, 1000, 2000]]
    for _ in range(5):
        plain, plain_labels = step.__wrapped__(points, centroids)
        centroids, labels = step(points, centroids)
        np.testing.assert_array_equal(labels, plain_labels)
        np.testing.assert_allclose(centroids, plain, rtol=1e-12, atol=1e-12)
    print(abs(centroids.round()).tolist(), np.bincount(labels))
