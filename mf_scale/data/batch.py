"""What a log offers, whether or not its populations have been embedded."""

from copy import copy
from dataclasses import replace
from typing import Any, Self

import numpy as np

from mf_scale.data.arrays import as_column, require_finite, select_rows
from mf_scale.data.labels import as_rows
from mf_scale.data.steps import Steps


class Batch:
    """`batch[rows]` selects transitions by slice, integers or mask, and shares the populations."""

    _steps: Steps
    _episodes: np.ndarray | None = None  # The labels that `_steps.episode` indexes.

    def __len__(self) -> int:
        return len(self._steps)

    def __getitem__(self, rows: Any) -> Self:
        return self._with(self._steps.take(select_rows(rows, len(self))))

    def with_rewards(self, rewards: Any) -> Self:
        """The same log with another goal: one new reward for each transition."""
        column = as_column("rewards", rewards, len(self), "transition")
        require_finite("rewards", column)
        return self._with(replace(self._steps, reward=column))

    @property
    def shape(self) -> tuple[int]:
        """(n,), which lets scikit-learn split the log like an array."""
        return (len(self),)

    @property
    def actions(self) -> np.ndarray:
        """Labels, or with several levers a row for each transition."""
        labels = self._steps.labels
        return (as_rows(labels) if labels.dtype.names else labels)[self._steps.action]

    @property
    def rewards(self) -> np.ndarray:
        return self._steps.reward

    @rewards.setter
    def rewards(self, given: Any) -> None:
        if given is not self._steps.reward:  # With -=, they have already been changed in place.
            raise AttributeError(
                "a log's rewards cannot be replaced; use data.with_rewards(rewards)."
            )

    @property
    def terminals(self) -> np.ndarray:
        return self._steps.terminal

    @property
    def episodes(self) -> np.ndarray | None:
        """Each transition's episode. An embedded or joined log numbers them from 0."""
        episode = self._steps.episode
        return episode if episode is None or self._episodes is None else self._episodes[episode]

    def _with(self, steps: Steps) -> Self:
        other = copy(self)
        other._steps = steps
        return other
