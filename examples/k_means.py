"""k-means clustering, with no array of the distances from every point to every centre."""

import numpy as np
from common import check, normal, place

import gemmsmith as gs


def nearest(points, centres):
    """|x - c|² is |x|² + 2 (|c|² / 2 - x·c), and a point's own norm doesn't change which centre wins."""
    half_norms = (centres * centres).sum(1) / 2
    return gs.linear(points, centres, epilogue=lambda dot: gs.argmin(half_norms - dot, axis=-1))


def k_means(points, centres, steps):
    """Lloyd's algorithm. A centre that no point chooses stays where it is."""
    for _ in range(steps):
        labels = nearest(points, centres)
        for i in range(len(centres)):
            if len(members := points[labels == i]):
                centres[i] = members.mean(0)
    return nearest(points, centres), centres


def main():
    labels = np.arange(300) % 6
    points = normal(6, 20, scale=3)[labels] + normal(300, 20)
    found, centres = k_means(place(points), place(points[:6].copy()), steps=2)
    check("labels", found, labels)
    check("centres", centres, points.reshape(50, 6, 20).mean(0, np.float64), tolerance=1e-5)


if __name__ == "__main__":
    main()
