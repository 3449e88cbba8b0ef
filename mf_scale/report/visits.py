"""Where a policy would spend its time among some logged populations, without a model of the dynamics."""

import numpy as np
from scipy.spatial import KDTree
from sklearn.utils.extmath import randomized_svd

_MOST_DIRECTIONS, _NEIGHBOURS, _STEPS = 6, 4, 40


class Visits:
    """From each of n transitions' states, an action moves as it did from the nearest that took it.

    Args:
        before, after, starts: the points of those states, of their next states, and of some starts.
        taken, discounts: each transition's action, and its gamma or 0 if it is terminal.
    """

    def __init__(
        self,
        before: np.ndarray,
        after: np.ndarray,
        starts: np.ndarray,
        taken: np.ndarray,
        discounts: np.ndarray,
    ) -> None:
        axes = np.eye(before.shape[1])
        if len(axes) > _MOST_DIRECTIONS:
            axes = randomized_svd(before - before.mean(0), _MOST_DIRECTIONS, random_state=0)[2].T
        self._points, self._moves = before @ axes, (after - before) @ axes
        self._tree, self._taken, self._discounts = KDTree(self._points), taken, discounts
        reached = self._tree.query(starts @ axes)[1]
        self._starts = np.bincount(reached, minlength=len(taken)) / len(starts)
        self._known: dict[int, tuple[np.ndarray, np.ndarray]] = {}

    def __call__(self, actions: np.ndarray) -> np.ndarray:
        """(n,) shares of the discounted time, for a policy that takes these actions there."""
        count = len(actions)
        reached, kept = np.zeros((count, _NEIGHBOURS), int), np.zeros((count, _NEIGHBOURS))
        for action in np.unique(actions).tolist():
            rows = np.flatnonzero(actions == action)
            reached[rows], kept[rows] = self._outcomes(action, rows)
        now = total = self._starts
        for _ in range(_STEPS):
            now = np.bincount(reached.ravel(), (now[:, None] * kept).ravel(), count) / _NEIGHBOURS
            total = total + now
        return total / total.sum()

    def _outcomes(self, action: int, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where the action leads from some rows, and the discounts. One never logged leads nowhere."""
        shape = len(self._taken), _NEIGHBOURS
        reached, kept = self._known.setdefault(action, (np.full(shape, -1), np.zeros(shape)))
        new, took = rows[reached[rows, 0] < 0], np.flatnonzero(self._taken == action)
        if len(new) and len(took):
            nearest = KDTree(self._points[took]).query(self._points[new], _NEIGHBOURS)[1]
            like = took[nearest % len(took)]  # A missing neighbour has the number len(took).
            reached[new] = self._tree.query(self._points[new, None] + self._moves[like], eps=1)[1]
            kept[new] = self._discounts[like]
        return reached[rows].clip(min=0), kept[rows]
