"""Value iteration on a grid of hidden parameters."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
from scipy.sparse import csr_array

_ERROR_LEFT = 1e-6  # The error at which iteration stops, relative to the largest value.


def interpolation(axes: Sequence[np.ndarray], points: np.ndarray) -> csr_array:
    """The matrix that interpolates grid values at `points`. Outside the grid it uses the edge."""
    places = np.column_stack(
        [np.interp(points[:, k], axis, np.arange(len(axis))) for k, axis in enumerate(axes)]
    )
    shape = np.array([len(axis) for axis in axes])
    below = np.minimum(places.astype(np.int64), shape - 2)
    corners = below[:, None] + list(itertools.product((0, 1), repeat=len(axes)))
    weights = (1 - np.abs(places[:, None] - corners)).prod(axis=2)
    columns = np.ravel_multi_index(tuple(corners.reshape(-1, len(axes)).T), tuple(shape))
    starts = np.arange(len(points) + 1) * weights.shape[1]
    return csr_array((weights.ravel(), columns, starts), shape=(len(points), shape.prod()))


def normal_quadrature(width: int, nodes: int) -> list[tuple[np.ndarray, float]]:
    """Gauss-Hermite points and weights for `width` independent standard normals."""
    points, weights = np.polynomial.hermite_e.hermegauss(nodes)
    return [
        (points[list(picks)], float((weights[list(picks)] / weights.sum()).prod()))
        for picks in itertools.product(range(nodes), repeat=width)
    ]


def solve_q(rewards: np.ndarray, moves: Sequence[csr_array], gamma: float) -> np.ndarray:
    """(states, A) values of Q*, given (states, A) rewards and each action's transition matrix."""
    q = rewards
    for _ in range(math.ceil(math.log(_ERROR_LEFT) / math.log(gamma)) if gamma else 0):
        best = q.max(axis=1)
        q = rewards + gamma * np.column_stack([move @ best for move in moves])
    return q
