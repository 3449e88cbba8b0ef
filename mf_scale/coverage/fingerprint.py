"""A sample of the transitions that a model was fitted on, by which it recognises that log."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor

from mf_scale.data.steps import Steps
from mf_scale.embedding.summaries import Summaries
from mf_scale.runtime.blocks import spans
from mf_scale.runtime.devices import CPU
from mf_scale.storage.records import stored

_SAME = 2e-5
_ROWS_AT_ONCE = 2**14


class Recognition(NamedTuple):
    """What a model knows of a log.

    Attributes:
        share: about what share of the model's transitions are in it.
        has_rewards: whether they have the rewards that the model saw.
    """

    share: float
    has_rewards: bool


@stored()
@dataclass(frozen=True, eq=False)
class LogFingerprint:
    """`ends` are the moments before and after each of the log's `rows`."""

    rows: Tensor
    ends: Tensor
    actions: list[Any]
    rewards: Tensor

    @classmethod
    def of(cls, summaries: Summaries, steps: Steps, rows: np.ndarray) -> "LogFingerprint":
        return cls(
            torch.from_numpy(rows.copy()),
            torch.from_numpy(_ends(summaries, steps, rows)).float(),
            steps.labels[steps.action[rows]].tolist(),
            torch.from_numpy(steps.reward[rows]),
        )

    def recognise(self, summaries: Summaries, steps: Steps) -> Recognition:
        """Match transitions by populations and actions. `summaries` must use the model's own maps."""
        places = {label: place for place, label in enumerate(steps.labels.tolist())}
        # A file holds the tuples of several levers as lists.
        actions = [places.get(tuple(a) if isinstance(a, list) else a, -1) for a in self.actions]
        own, rewards = np.column_stack([self.ends.numpy(), actions]), self.rewards.numpy()

        def keys(rows: np.ndarray) -> np.ndarray:
            return np.column_stack([_ends(summaries, steps, rows), steps.action[rows]])

        unit = 1e-6 * np.abs(rewards).max() / _SAME or 1.0
        is_found, is_exact = np.zeros((2, len(own)), bool)
        for span in spans(len(steps), _ROWS_AT_ONCE):
            block = keys(rows := np.arange(span.start, span.stop))
            paid = (steps.reward[rows] / unit).clip(-1e6, 1e6)
            is_found |= _are_among(own, block)
            is_exact |= _are_among(np.c_[own, rewards / unit], np.c_[block, paid])

        rows = self.rows.numpy().clip(max=len(steps) - 1)
        is_in_place = np.abs(keys(rows) - own).max(axis=1) < _SAME
        if is_in_place.mean() <= 0.9:
            # If transitions repeat, any log from the same process holds some of them. Then only
            # the rewards can show that it is the same log.
            repeats = KDTree(own).query(own, 2, p=np.inf, distance_upper_bound=_SAME)[0][:, 1] < 1
            is_found &= ~repeats
            if is_found.sum() <= 3 * repeats.mean() * len(steps):
                is_found = is_exact
        if is_exact[is_found].sum() >= 0.9 * is_found.sum():
            return Recognition(float(is_exact.mean()), has_rewards=True)
        return Recognition(float(is_found.mean()), has_rewards=False)


def _ends(summaries: Summaries, steps: Steps, rows: np.ndarray) -> np.ndarray:
    numbers = steps.state[rows], steps.next_state[rows]
    return np.hstack([summaries.read(each, CPU, moments=True)[0].numpy() for each in numbers])


def _are_among(points: np.ndarray, among: np.ndarray) -> np.ndarray:
    """Up to rounding."""
    return np.isfinite(KDTree(among).query(points, p=np.inf, distance_upper_bound=_SAME)[0])
