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
_LEAST_CORRELATION = 0.95
_ROWS_AT_ONCE = 2**14


class Recognition(NamedTuple):
    """What a model knows of a log.

    Attributes:
        share: about what share of the model's transitions are in it.
        rewards: the log's, in the units that the model saw. None if it saw other rewards.
    """

    share: float
    rewards: np.ndarray | None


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
        found, is_exact = np.full(len(own), -1), np.zeros(len(own), bool)
        for span in spans(len(steps), _ROWS_AT_ONCE):
            block = keys(rows := np.arange(span.start, span.stop))
            found = np.where((match := _matches(own, block)) < 0, found, rows[match])
            paid = (steps.reward[rows] / unit).clip(-1e6, 1e6)
            is_exact |= _matches(np.c_[own, rewards / unit], np.c_[block, paid]) >= 0

        rows = self.rows.numpy().clip(max=len(steps) - 1)
        if (is_in_place := np.abs(keys(rows) - own).max(axis=1) < _SAME).mean() > 0.9:
            found = np.where(is_in_place, rows, -1)
        else:
            # If transitions repeat, any log from the same process holds some of them. Then only
            # the rewards can show that it is the same log.
            repeats = KDTree(own).query(own, 2, p=np.inf, distance_upper_bound=_SAME)[0][:, 1] < 1
            found[repeats] = -1
            if (found >= 0).sum() <= 3 * repeats.mean() * len(steps):
                return Recognition(float(is_exact.mean()), steps.reward)
        is_found = found >= 0
        if is_exact[is_found].mean() > 0.9:
            return Recognition(float(is_exact.mean()), steps.reward)
        restored = _restored(steps.reward, found[is_found], rewards[is_found])
        return Recognition(float(is_found.mean()), restored)


def _ends(summaries: Summaries, steps: Steps, rows: np.ndarray) -> np.ndarray:
    numbers = steps.state[rows], steps.next_state[rows]
    return np.hstack([summaries.read(each, CPU, moments=True)[0].numpy() for each in numbers])


def _matches(points: np.ndarray, among: np.ndarray) -> np.ndarray:
    """For each point, a row that is the same up to rounding, or -1."""
    distances, rows = KDTree(among).query(points, p=np.inf, distance_upper_bound=_SAME)
    return np.where(np.isfinite(distances), rows, -1)


def _restored(rewards: np.ndarray, rows: np.ndarray, remembered: np.ndarray) -> np.ndarray | None:
    """The `rewards` in the model's units, if at `rows` they differ from its own only in units."""
    now, then = rewards[rows] - rewards[rows].mean(), remembered - remembered.mean()
    if abs(now @ then) <= _LEAST_CORRELATION * np.linalg.norm(now) * np.linalg.norm(then):
        return None
    return remembered.mean() + (rewards - rewards[rows].mean()) * (now @ then / (now @ now))
