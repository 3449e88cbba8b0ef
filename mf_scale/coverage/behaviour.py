"""What the logging policy did for which populations, and what it never did."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from mf_scale.coverage.forest import Forest
from mf_scale.storage.archive import Tree

FOLDS = 3
_RARITY_PER_ROOT, _MOST_RARITY = 2.25, 400
_TELLING_ABSENCES = 5  # So many expected actions are all missing by chance under 1% of the time.


def rarity(transitions: int) -> int:
    """An action that is taken once in so many times is almost never taken: 100 in 2,000 rows."""
    return min(round(_RARITY_PER_ROOT * transitions**0.5), _MOST_RARITY, transitions)


def deal(runs: np.ndarray, seed: int) -> np.ndarray:
    """Each transition's fold. Runs stay whole."""
    return np.random.default_rng([seed, 7]).permutation(runs.max() + 1)[runs] % FOLDS


@dataclass(frozen=True, eq=False)
class BehaviourPolicy:
    """Forests that estimate each action's probability from populations' traits.

    Attributes:
        forests: each has not seen the fold of its number.
        limits: for each action, the estimate up to which held-out rows almost never took it.
    """

    forests: list[Forest]
    limits: Tensor

    @classmethod
    def fit(
        cls,
        traits: np.ndarray,
        actions: np.ndarray,
        folds: np.ndarray,
        rows: np.ndarray,
        seed: int,
    ) -> "BehaviourPolicy":
        """`actions` and `folds` are a whole log's, and `traits` are those of its `rows`."""
        count, once_in = actions.max() + 1, rarity(len(actions))
        actions, folds, rng = actions[rows], folds[rows], np.random.default_rng([seed, 12])
        others = [(folds != fold) | (folds == fold).all() for fold in range(FOLDS)]
        forests = [Forest.fit(traits[each], actions[each], count, rng) for each in others]
        held_out = _held_out(forests, traits, folds)
        limits = [_limit(held_out[:, each], actions == each, once_in) for each in range(count)]
        return cls(forests, torch.from_numpy(np.array(limits, np.float32)))

    def shares(self, traits: np.ndarray, folds: np.ndarray) -> np.ndarray:
        """(m, A) probabilities for logged populations, each from the forest that did not see it."""
        return _held_out(self.forests, traits, folds)

    def are_untried(self, traits: np.ndarray) -> np.ndarray:
        """(m, A) flags, by the forests' majority."""
        return np.median([forest(traits) for forest in self.forests], axis=0) <= self.limits.numpy()

    def to_tree(self) -> Tree:
        return {"forests": [dict(vars(forest)) for forest in self.forests], "limits": self.limits}

    @classmethod
    def from_tree(cls, tree: Tree) -> "BehaviourPolicy":
        return cls([Forest(**forest) for forest in tree["forests"]], tree["limits"])


def _held_out(forests: list[Forest], traits: np.ndarray, folds: np.ndarray) -> np.ndarray:
    shares = np.empty((len(traits), forests[0].shares.shape[1]), np.float32)
    for fold, forest in enumerate(forests):
        shares[folds == fold] = forest(traits[folds == fold])
    return shares


def _limit(estimates: np.ndarray, is_taken: np.ndarray, once_in: int) -> float:
    """Where the action stops being rarer than `once_in`, or -1 if that stretch could be chance."""
    levels, level = np.unique(estimates, return_inverse=True)
    absences = np.bincount(level, 1 - once_in * is_taken).cumsum()
    most = absences.max()
    is_telling = most >= once_in / 2 and most * is_taken.mean() >= _TELLING_ABSENCES
    return float(levels[absences.argmax()]) if is_telling else -1.0
