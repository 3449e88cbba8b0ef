"""The further logging that would probably settle a comparison, and what it would cost."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mf_scale.evaluation.data import EvaluationData
from mf_scale.evaluation.results import Evaluation

_FOR_POWER = 2  # An interval must shrink by the root of this to exclude zero four times in five.
_LEAST_GROWTH, _MOST_GROWTH = 2, 10
_ENOUGH_EXPLORATION, _ADDED = 0.15, 0.15
_FEWEST_EPISODES = 5
_REALISED = 2 / 3  # Of an estimated gain. A model flatters the policy that was planned in it.


class Experiment(NamedTuple):
    """More of the logging policy, with some actions taken at random.

    Attributes:
        episodes, steps: how many new episodes, and how long each is.
        exploration: the share of its actions to replace by random ones. It is 0 if it explores enough.
        cost: the total reward that this gives up, against logging as before.
        handicap: by how much it lowers the logging policy's value, once the logs are joined. Give it
            to the next `assess`.
        growth: how many times as much the joined log would tell.
    """

    episodes: int
    steps: int
    exploration: float
    cost: float
    handicap: float
    growth: float

    @classmethod
    def of(
        cls,
        gain: Evaluation,
        data: EvaluationData,
        chances: np.ndarray,
        loss_at_random: Callable[[], float],
        handicap: float = 0.0,
    ) -> "Experiment":
        """`chances` are the logging policy's, and `loss_at_random` gives its value less a random one's.

        `handicap` is the log's own, from earlier experiments.
        """
        rows, (_, count) = len(data.steps), chances.shape
        explored = min(float(count * chances.min(axis=1).mean()), 1.0)
        # Sampling noise can pass for exploration, and a doubt suggests that it has.
        added = _ADDED if explored < _ENOUGH_EXPLORATION or not gain.trusted else 0.0
        growth = growth_for(replace(gain, value=_REALISED * gain.value))
        more, logged = (growth - 1) * rows, _episodes(data)
        # Each start tells more than a late step does, so no episode outlasts what a value counts.
        ahead = data.horizon or 3 / (1 - data.endless_gamma)
        steps = max(round(min(rows / logged, ahead, more / _FEWEST_EPISODES)), 1)
        episodes = math.ceil(_rounded(more / steps))
        lowered = added and added * max(loss_at_random(), 0.0)
        cost = lowered * (1 - data.endless_gamma) * episodes * steps
        # A value is a mean over the starts. Without labelled episodes, every row is one.
        old, new = (rows, episodes * steps) if data.steps.episode is None else (logged, episodes)
        return cls(episodes, steps, added, cost, handicap + lowered * new / (old + new), growth)

    def __str__(self) -> str:
        unit = "transitions" if self.steps == 1 else f"episodes of {self.steps:,} steps"
        how = f"with {self.exploration:.0%} of the actions replaced by random ones"
        said = (
            f"Log about {self.episodes:,} more {unit}, {how if self.exploration else 'acting as before'}, "
            "and fit again."
        )
        price = "That should earn as much as the present policy does."
        if self.cost:
            price = f"The random actions would cost about {_rounded(self.cost):,g} in total reward."
        if not self.handicap:
            return f"{said} {price}"
        return (
            f"{said} {price} Random actions make the logging policy look worse, so assess with "
            f"handicap={_rounded(self.handicap):g}."
        )


def growth_for(gain: Evaluation) -> float:
    """How many times as much a log must tell to settle this comparison."""
    # What a doubted gain is worth is unknown, and the doubt needs a much better model.
    reach = (
        (gain.high - gain.low) / 2 / abs(gain.value) if gain.value and gain.trusted else math.inf
    )
    return float(np.clip(_FOR_POWER * reach**2, _LEAST_GROWTH, _MOST_GROWTH))


def _episodes(data: EvaluationData) -> int:
    """Independent rows each count as one."""
    if (episode := data.steps.episode) is None:
        return int(np.count_nonzero(~data.timeline.follows))
    return len(np.unique(episode))


def _rounded(figure: float) -> float:
    return float(f"{figure:.2g}")
