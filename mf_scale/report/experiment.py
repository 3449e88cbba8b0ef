"""The further logging that would probably settle a comparison, and what it would cost."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from mf_scale.evaluation.data import EvaluationData
from mf_scale.evaluation.learned import LearnedPolicy
from mf_scale.evaluation.results import MODEL, NOISE, Estimate, Evaluation
from mf_scale.evaluation.saving import MOST_ROWS, SEES_MORE, onward

_FOR_POWER = 2  # An interval must shrink by the root of this to exclude zero four times in five.
_LEAST_GROWTH, _MOST_GROWTH = 2, 10
_ENOUGH_EXPLORATION, _ADDED = 0.15, 0.15
_FEWEST_EPISODES = 5
_REALISED = 2 / 3  # Of an estimated gain. A model flatters the policy that was planned in it.
_ERRORS_APART = 3  # A trial's standard errors in the gain that it looks for.
_FEWEST_TRIED = 100


class Experiment(NamedTuple):
    """More of the logging policy with some actions taken at random, or a trial of the new policy.

    Attributes:
        episodes, steps: how many new episodes, and how long each is.
        exploration: the share of the actions to replace by random ones. It is 0 if the log explores
            enough, and in a trial.
        cost: the total reward that this gives up, against logging as before. For a trial, that is if
            the policy proves poor.
        handicap: by how much it lowers the logging policy's value, once the logs are joined. Give it
            to the next `assess`.
        is_trial: whether the new policy is to run half of the episodes.
    """

    episodes: int
    steps: int
    exploration: float
    cost: float
    handicap: float
    is_trial: bool = False

    @classmethod
    def of(
        cls,
        gain: Evaluation,
        data: EvaluationData,
        chances: np.ndarray,
        loss_at_random: float,
        handicap: float = 0.0,
    ) -> "Experiment":
        """`chances` are the logging policy's, and `loss_at_random` is its value less a random one's.

        `handicap` is the log's own, from earlier experiments.
        """
        rows, (_, count) = len(data.steps), chances.shape
        explored = min(float(count * chances.min(axis=1).mean()), 1.0)
        # Sampling noise can pass for exploration, and a doubt suggests that it has.
        added = _ADDED if explored < _ENOUGH_EXPLORATION or not gain.trusted else 0.0
        more, logged = (_realised_growth(gain) - 1) * rows, _episodes(data)
        steps = max(round(min(rows / logged, _ahead(data), more / _FEWEST_EPISODES)), 1)
        episodes = math.ceil(_rounded(more / steps))
        lowered = added and added * max(loss_at_random, 0.0)
        cost = lowered * (1 - data.endless_gamma) * episodes * steps
        # A value is a mean over the starts. Without labelled episodes, every row is one.
        old, new = (rows, episodes * steps) if data.steps.episode is None else (logged, episodes)
        return cls(episodes, steps, added, cost, handicap + lowered * new / (old + new))

    @classmethod
    def trial(
        cls,
        gain: Evaluation,
        data: EvaluationData,
        scatter: float,
        least_gain: float,
        loss_at_random: float,
        done: int = 0,
    ) -> "Experiment":
        """Enough to show the gain, or that it is under `least_gain`, beyond the episodes `done`.

        `scatter` is the standard deviation of an episode's return.
        """
        # Where a trial is needed, a model's estimate is often several times too large.
        sought = max(abs(gain.value) / 3, least_gain) or math.inf
        needed = (2 * _ERRORS_APART * scatter / sought) ** 2
        episodes = 2 * math.ceil(_rounded(max(needed - done, done / 2, _FEWEST_TRIED) / 2))
        steps, worst = round(_ahead(data)), max(-gain.low, loss_at_random, 0.0)
        lasting = min(steps, len(data.steps) / (data.steps.terminal.sum() or 1e-9))
        cost = float(worst * max((1 - data.endless_gamma) * lasting, 1) * episodes / 2)
        return cls(episodes, steps, 0.0, cost, 0.0, is_trial=True)

    def __str__(self) -> str:
        if self.is_trial:
            return (
                f"Run about {self.episodes:,} more episodes of up to {self.steps:,} steps, and let the "
                "learned policy steer a random half. Then assess this same model with trial=(all its "
                f"episodes, all the others). A poor policy could cost {_rounded(self.cost):,g} or more in "
                "total reward, so stop if it does clear harm."
            )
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


def needs_trial(gain: Evaluation, errors: Estimate) -> bool:
    """Whether more rows would leave too much of the `errors` behind this gain."""
    lasting = errors.share_of(MODEL) + errors.share_of(NOISE)
    may_be_biased = errors.widening > 1 or errors.harms.sum() > abs(gain.value) / 2
    return bool(SEES_MORE in gain.doubts or may_be_biased or lasting * _realised_growth(gain) >= 1)


def scatter_of_returns(policy: LearnedPolicy, data: EvaluationData) -> float:
    """Given the first population. A return less its value is a discounted sum of Bellman errors."""
    order, follows = (each[:MOST_ROWS] for each in data.timeline[:2])
    steps, gamma = data.steps.take(order), data.endless_gamma
    before, after = (policy.q_values(data, each).max(1) for each in (steps.state, steps.reached()))
    errors = steps.reward + gamma * ~steps.terminal * after - before
    sums, weights = (
        onward(torch.from_numpy(table), torch.from_numpy(follows), rate)
        for table, rate in ((errors - errors.mean(), gamma), (np.ones(len(order)), gamma**2))
    )
    # A sum stops with its episode, so it is scaled up to all the steps that count.
    return float((sums.square().sum() / weights.sum() / (1 - gamma**2)).sqrt())


def growth_for(gain: Evaluation) -> float:
    """How many times as much a log must tell to settle this comparison."""
    # What a doubted gain is worth is unknown, and the doubt needs a much better model.
    reach = (
        (gain.high - gain.low) / 2 / abs(gain.value) if gain.value and gain.trusted else math.inf
    )
    return float(np.clip(_FOR_POWER * reach**2, _LEAST_GROWTH, _MOST_GROWTH))


def _realised_growth(gain: Evaluation) -> float:
    return growth_for(replace(gain, value=_REALISED * gain.value))


def _ahead(data: EvaluationData) -> float:
    """The steps that a value counts. Later ones tell less than a new start does."""
    return data.horizon or 3 / (1 - data.endless_gamma)


def _episodes(data: EvaluationData) -> int:
    """Independent rows each count as one."""
    if (episode := data.steps.episode) is None:
        return int(np.count_nonzero(~data.timeline.follows))
    return len(np.unique(episode))


def _rounded(figure: float) -> float:
    return float(f"{figure:.2g}")
