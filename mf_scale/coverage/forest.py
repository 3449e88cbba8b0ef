"""A small classifier of the logged action, held as tensors."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mf_scale.coverage.descriptors import deviations
from mf_scale.storage.records import stored

_TREES, _MOST_LEAVES, _LEAST_IN_LEAF = 5, 32, 8
_MOST_DESCRIPTORS, _MOST_SCORES = 32, 6
_RIDGE = 1e-3


@stored()
@dataclass(frozen=True, eq=False)
class Forest:
    """Randomised trees on the most telling descriptors, and on linear scores for slanted boundaries.

    Attributes:
        kept, slopes: those descriptors, and the scores' weights on them.
        column, threshold, children, shares: one entry per node. A leaf is its own child.
    """

    kept: Tensor
    slopes: Tensor
    roots: Tensor
    column: Tensor
    threshold: Tensor
    children: Tensor
    shares: Tensor

    @classmethod
    def fit(
        cls, descriptors: np.ndarray, actions: np.ndarray, count: int, rng: np.random.Generator
    ) -> "Forest":
        """The `actions` are numbered below `count`."""
        kept, slopes = _scores(descriptors, actions)
        inputs = _inputs(descriptors, kept, slopes)
        trees = [_grow(inputs, actions, int(seed)) for seed in rng.integers(2**31, size=_TREES)]
        *roots, size = np.cumsum([0, *(tree.node_count for tree in trees)])
        children = np.concatenate(
            [np.column_stack([tree.children_left, tree.children_right]) for tree in trees]
        )
        first = np.repeat(roots, [tree.node_count for tree in trees])[:, None]
        shares = np.zeros((size, count), np.float32)
        shares[:, np.unique(actions)] = np.concatenate([tree.value[:, 0] for tree in trees])
        arrays = (
            kept,
            slopes,
            np.array(roots),
            np.concatenate([tree.feature for tree in trees]).clip(min=0),
            np.concatenate([tree.threshold for tree in trees]),
            np.where(children < 0, np.arange(size)[:, None], first + children),
            shares,
        )
        return cls(*map(torch.from_numpy, arrays))

    def __call__(self, descriptors: np.ndarray) -> np.ndarray:
        """(m, count) probabilities."""
        kept, slopes, roots, column, threshold, children, shares = (
            each.numpy() for each in vars(self).values()
        )
        inputs, count = _inputs(descriptors, kept, slopes).T.ravel(), len(descriptors)
        rows, starts, nodes = np.arange(count), column * count, roots[:, None].repeat(count, axis=1)
        while True:
            goes_right = inputs.take(starts.take(nodes) + rows) > threshold.take(nodes)
            nodes, parents = children.take(nodes + nodes + goes_right), nodes
            if nodes.tobytes() == parents.tobytes():
                return shares.take(nodes, axis=0).sum(0) / len(roots)


def _scores(descriptors: np.ndarray, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The descriptors that differ most between actions, and a linear fit of the commonest actions."""
    scales, counts = deviations(descriptors), np.bincount(actions)
    standard = (descriptors - descriptors.mean(0, dtype=np.float64)) / scales
    sums = np.column_stack([np.bincount(actions, each) for each in standard.T])
    between = (sums**2 / counts.clip(min=1)[:, None]).sum(0)
    kept = np.sort(np.argsort(-between, kind="stable")[:_MOST_DESCRIPTORS])
    common = np.argsort(-counts, kind="stable")[:_MOST_SCORES]
    gram = standard[:, kept].T @ standard[:, kept] + _RIDGE * len(descriptors) * np.eye(len(kept))
    return kept, np.linalg.solve(gram, sums[common][:, kept].T) / scales[kept, None]


def _inputs(descriptors: np.ndarray, kept: np.ndarray, slopes: np.ndarray) -> np.ndarray:
    own = descriptors.take(kept, axis=1)
    return np.concatenate([own, own @ slopes], axis=1).astype(np.float32, "F")


def _grow(inputs: np.ndarray, actions: np.ndarray, seed: int) -> Any:
    from sklearn.tree import ExtraTreeClassifier  # Slow to load, and predicting needs none.

    tree = ExtraTreeClassifier(
        max_features=None,
        max_leaf_nodes=_MOST_LEAVES,
        min_samples_leaf=_LEAST_IN_LEAF,
        random_state=seed,
    )
    with warnings.catch_warnings(action="ignore"):  # It warns if there are many classes.
        return tree.fit(inputs, actions, check_input=False).tree_
