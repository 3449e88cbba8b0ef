"""An estimate of the logging policy, and of the actions that it almost never took."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from mf_scale.coverage.forest import Forest
from mf_scale.storage.records import stored

FOLDS = 3
_RARITY_PER_ROOT, _MOST_RARITY = 2.25, 400
# If an action is expected this many times, chance alone makes it absent under 1% of the time.
_TELLING_ABSENCES = 5


def rarity(transitions: int) -> int:
    """An action counts as almost never taken below one time in this many: 100 for 2,000 rows."""
    return min(round(_RARITY_PER_ROOT * transitions**0.5), _MOST_RARITY, transitions)


def assign_folds(runs: np.ndarray, seed: int) -> np.ndarray:
    """Each transition's fold. All transitions of a run get the same one."""
    return np.random.default_rng([seed, 7]).permutation(runs.max() + 1)[runs] % FOLDS


@stored()
@dataclass(frozen=True, eq=False)
class BehaviourPolicy:
    """Forests that estimate each action's probability from populations' descriptors.

    Attributes:
        forests: one for each fold, fitted on the other folds.
        limits: for each action, the estimate up to which held-out rows almost never took it.
    """

    forests: list[Forest]
    limits: Tensor

    @classmethod
    def fit(
        cls,
        descriptors: np.ndarray,
        actions: np.ndarray,
        folds: np.ndarray,
        rows: np.ndarray,
        seed: int,
    ) -> "BehaviourPolicy":
        """`actions` and `folds` are a whole log's, and `descriptors` are those of its `rows`."""
        count, once_in = actions.max() + 1, rarity(len(actions))
        actions, folds, rng = actions[rows], folds[rows], np.random.default_rng([seed, 12])
        others = [(folds != fold) | (folds == fold).all() for fold in range(FOLDS)]
        forests = [Forest.fit(descriptors[each], actions[each], count, rng) for each in others]
        held_out = _held_out(forests, descriptors, folds)
        limits = [_limit(held_out[:, each], actions == each, once_in) for each in range(count)]
        return cls(forests, torch.from_numpy(np.array(limits, np.float32)))

    def shares(self, descriptors: np.ndarray, folds: np.ndarray) -> np.ndarray:
        """(m, A) probabilities for logged populations, each from the forest that did not see it."""
        return _held_out(self.forests, descriptors, folds)

    def are_untried(self, descriptors: np.ndarray) -> np.ndarray:
        """(m, A) flags, by the forests' majority."""
        if self.limits.max() < 0:  # The log avoided no action anywhere.
            return np.zeros((len(descriptors), len(self.limits)), bool)
        votes = np.array([forest(descriptors) for forest in self.forests]) <= self.limits.numpy()
        return 2 * votes.sum(0) > len(votes)


def _held_out(forests: list[Forest], descriptors: np.ndarray, folds: np.ndarray) -> np.ndarray:
    shares = np.empty((len(descriptors), forests[0].shares.shape[1]), np.float32)
    for fold, forest in enumerate(forests):
        shares[folds == fold] = forest(descriptors[folds == fold])
    return shares


def _limit(estimates: np.ndarray, is_taken: np.ndarray, once_in: int) -> float:
    """The estimate below which the action is rarer than one in `once_in`, or -1 if none is clear."""
    levels, level = np.unique(estimates, return_inverse=True)
    absences = np.bincount(level, 1 - once_in * is_taken).cumsum()
    most = absences.max()
    is_telling = most >= once_in / 2 and most * is_taken.mean() >= _TELLING_ABSENCES
    return float(levels[absences.argmax()]) if is_telling else -1.0
