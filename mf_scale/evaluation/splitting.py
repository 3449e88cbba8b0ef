"""Cross-validation folds that keep episodes whole."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from sklearn.model_selection import BaseCrossValidator, GroupKFold

from mf_scale.embedding.embedded import unpack
from mf_scale.errors import InputError
from mf_scale.runtime.options import checked_seed, whole_number


class EpisodeSplit(BaseCrossValidator):
    """Deals a log's episodes at random into `n_splits` folds, for scikit-learn's `cv=`.

    Fewer than ten episodes are first cut into stretches. Without episodes, each transition is one.

    Example:
        >>> log = mf.collect(mf.envs.make("epidemic", agents=20), episodes=12, length=5)
        >>> [len(set(log.episodes[held_out])) for _, held_out in mf.EpisodeSplit(3).split(log)]
        [4, 4, 4]
    """

    def __init__(self, n_splits: int = 3, *, seed: int = 0) -> None:
        self.n_splits, self.seed = whole_number("n_splits", n_splits, least=2), checked_seed(seed)

    def get_n_splits(self, X: Any = None, y: Any = None, groups: Any = None) -> int:
        return self.n_splits

    def split(
        self, X: Any, y: Any = None, groups: Any = None
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The rows to fit on, and those to score on, for each fold of the log `X`."""
        runs = unpack(X)[1].runs()
        if (count := runs.max() + 1) < self.n_splits:
            raise InputError(f"the log splits into only {count} parts; lower n_splits.")
        shuffle = np.random.RandomState(np.random.PCG64(self.seed))
        return GroupKFold(self.n_splits, shuffle=True, random_state=shuffle).split(
            runs, groups=runs
        )
