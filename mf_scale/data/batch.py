"""What a log offers, whether or not its populations have been embedded."""

from collections.abc import Mapping
from copy import copy
from dataclasses import replace
from typing import Any, Self

import numpy as np

from mf_scale.data.arrays import as_column, require_finite, select_rows
from mf_scale.data.labels import as_rows
from mf_scale.data.outliers import far_rewards, refuse_far_values, screen_rewards
from mf_scale.data.steps import Steps


class Batch:
    """`batch[rows]` selects transitions by slice, integers or mask, and shares the populations."""

    _steps: Steps
    _episodes: np.ndarray | None = None  # The labels that `_steps.episode` indexes.
    _is_trajectories = False
    # Where a table has its farthest reward, by the number of that step's state and the reward.
    reward_sources: Mapping[tuple[int, float], str] = {}

    def __len__(self) -> int:
        return len(self._steps)

    def __getitem__(self, rows: Any) -> Self:
        return self._with(self._steps.take(select_rows(rows, len(self))))

    def with_rewards(self, rewards: Any) -> Self:
        """Set another goal, with one new reward for each transition.

        Returns:
            A new log that shares this one's populations.
        """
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

    @property
    def propensities(self) -> np.ndarray | None:
        """The logged chance of each transition's action, if the log has them."""
        return self._steps.propensity

    def _with(self, steps: Steps) -> Self:
        other = copy(self)
        other._steps = steps
        return other

    def _locate(self, row: int) -> str:
        state = int(self._steps.state[row])
        start = f", from population {state}," if self._is_trajectories else ""
        return self.reward_sources.get((state, self._steps.reward[row]), f"transition {row}{start}")

    def screen(self) -> list[str]:
        """Refuses glitched rewards and dials, and returns a warning's text for doubtful rewards."""
        steps, labels = self._steps, self._steps.labels
        if labels.dtype.names or (labels.dtype.kind == "f" and len(labels) ** 2 > 4 * len(steps)):
            # Numbers that seldom repeat are a dial, whose few levels would be spent on the gap.
            settings = as_rows(labels)[steps.action]
            refuse_far_values(settings, "action", lambda row, _: f"transition {row}")
        return screen_rewards(far_rewards(steps.reward, steps.terminal), self._locate)
