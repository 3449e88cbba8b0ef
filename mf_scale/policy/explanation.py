"""Why a policy prefers one action to the next best, in the user's columns and units.

Each trait of the population is made typical of the log in turn, by changing its agents. The trait's
effect is how much of the gap between the two actions goes away.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import optimize

from mf_scale.backends.sums.moments_torch import squash
from mf_scale.data.arrays import to_numpy
from mf_scale.data.populations import Populations, read_agents
from mf_scale.data.schema import Column
from mf_scale.embedding.maps.moments import LEAST_VARIANCE
from mf_scale.errors import InputError
from mf_scale.policy.greedy import GreedyPolicy
from mf_scale.runtime.text import on_one_line

_SHOWN, _LEAST_SHOWN = 5, 0.05  # The latter is a share of the largest effect.


class Driver(NamedTuple):
    """One trait of a population: a column's "level", "spread" or "share", or a "context" column.

    Attributes:
        value, typical: the mean, standard deviation, share or value, here and in a typical population.
        effect: how much smaller the gap would be if this trait were typical.
    """

    column: str
    trait: str
    value: float
    typical: float
    effect: float


@dataclass(frozen=True, eq=False)
class Explanation:
    """Why one action beats the next best. It prints in words.

    Attributes:
        action: the best action.
        runner_up: the second best, as in `Decisions.margin`.
        margin: the difference in their Q.
        drivers: the traits, largest effect first. Each has a `column`, a `trait` such as "spread", its
            `value`, the `typical` value, and its `effect`, which favours `action` if it is positive.
    """

    action: Any
    runner_up: Any
    margin: float
    drivers: list[Driver]
    levers: tuple[str, ...] = ()

    def __repr__(self) -> str:
        best, second = (
            ", ".join(map("{}={:g}".format, self.levers, each)) if self.levers else repr(each)
            for each in (self.action, self.runner_up)
        )
        lines = [f"{best} is better than {second} by {self.margin:.3g}."]
        for column, trait, value, typical, effect in self.drivers[:_SHOWN]:
            if abs(effect) > _LEAST_SHOWN * abs(self.drivers[0].effect):
                name = on_one_line(column if trait == "context" else f"the {trait} of {column}")
                side = best if effect > 0 else second
                lines.append(
                    f"  {name} is {value:.4g}, where {typical:.4g} is typical. That favours "
                    f"{side} by {abs(effect):.3g}."
                )
        return "\n".join(lines)


class _Population(NamedTuple):
    """`weights` add up to one."""

    agents: np.ndarray
    weights: np.ndarray
    context: np.ndarray

    def mean(self, column: int) -> float:
        return float(self.weights @ self.agents[:, column])

    def spread(self, column: int) -> float:
        return float(self.weights @ (self.agents[:, column] - self.mean(column)) ** 2) ** 0.5

    def with_column(self, column: int, values: np.ndarray) -> "_Population":
        agents = self.agents.copy()
        agents[:, column] = values
        return self._replace(agents=agents)


_Change = tuple[str, str, float, float, _Population]


def explain(
    policy: GreedyPolicy, batches: list[Populations], allowed: Any, memory: Any, steps_left: Any
) -> Explanation:
    if (count := sum(map(len, batches))) != 1:
        raise InputError(f"explain takes one population, and got {count:,}; select one.")
    (given,), masks = batches, policy.masks(batches, allowed)
    agents, weights = read_agents(given, slice(0, given.offsets[-1]))
    weights = np.ones(len(agents)) if weights is None else weights
    context = np.empty(0) if given.context is None else given.context[0]
    own = _Population(to_numpy(agents).astype(np.float64), weights / weights.sum(), context)

    stage = policy.stages(batches, steps_left)

    def q(each: _Population) -> np.ndarray:
        extras = {"weights": each.weights, "context": each.context[None] if context.size else None}
        population = Populations(each.agents[None], **extras)
        return to_numpy(policy.function([population], memory, stage=stage))[0]

    values = np.where(True if masks is None else masks[0], q(own), -np.inf)
    (best,), (second,) = policy.best_two(values[None])
    if best == second:
        raise InputError("only one action is allowed, so there is no choice to explain.")
    margin, drivers = float(values[best] - values[second]), []
    for column, trait, value, typical, changed in _changes(policy, own):
        other = q(changed)
        effect = float(margin - other[best] + other[second])
        drivers.append(Driver(column, trait, value, typical, effect))
    drivers.sort(key=lambda each: -abs(each.effect))
    action, runner_up = policy.labels[[best, second]].tolist()
    return Explanation(action, runner_up, margin, drivers, policy.labels.dtype.names or ())


def _changes(policy: GreedyPolicy, own: _Population) -> Iterator[_Change]:
    (state, context), schema = policy.column_names(), policy.schema
    logged, moments = policy.coverage.sampled_statistics().numpy(), policy.coverage.moment_map
    means, spreads, contexts = np.split(logged, [len(state), 2 * len(state)], axis=1)
    for k, siblings in enumerate(_categories(schema.state if schema else (), len(state))):
        scaling = float(moments.centre[k]), float(moments.scales[k])
        column = _Logged(*scaling, means[:, k], spreads[:, k] ** 2 - LEAST_VARIANCE)
        mean, spread = own.mean(k), own.spread(k)
        if (share := column.typical_share()) is not None:
            yield state[k], "share", mean, share, _with_share(own, k, share, siblings)
            continue
        values = own.agents[:, k]
        # A column without any spread is given a Gaussian one.
        is_stuck = spread < 1e-9 * column.scale
        shape = np.random.default_rng(0).normal(size=len(values)) if is_stuck else values
        shape = shape - own.weights @ shape
        shape /= (own.weights @ shape**2) ** 0.5 or 1
        level, width = column.typical_moments(shape, own.weights)
        yield state[k], "level", mean, level, own.with_column(k, values - mean + level)
        if len(values) > 1:
            yield state[k], "spread", spread, width, own.with_column(k, mean + width * shape)
    for k, siblings in enumerate(_categories(schema.context if schema else (), len(context))):
        if own.context[k] or not siblings:
            usual = own.context.copy()
            usual[siblings or k] = (
                contexts[:, siblings].mean(0) if siblings else np.median(contexts[:, k])
            )
            yield (
                context[k],
                "context",
                float(own.context[k]),
                float(usual[k]),
                own._replace(context=usual),
            )


class _Logged(NamedTuple):
    """One column of some logged populations. A model keeps only the moments of its squashed values."""

    centre: float
    scale: float
    means: np.ndarray
    variances: np.ndarray

    def squashed(self, values: np.ndarray) -> np.ndarray:
        return squash(torch.from_numpy((values - self.centre) / self.scale)).numpy()

    def typical_share(self) -> float | None:
        """None unless it holds only zeros and ones, in which case the mean fixes the variance."""
        zero, one = self.squashed(np.array([0.0, 1.0]))
        implied = (self.means - zero) * (one - self.means)
        if zero == one or not np.allclose(self.variances, implied, atol=1e-4):
            return None
        return float(np.clip((np.median(self.means) - zero) / (one - zero), 0, 1))

    def typical_moments(self, shape: np.ndarray, weights: np.ndarray) -> tuple[float, float]:
        """The raw mean and deviation that give values of this standardised shape the median moments."""
        wanted = np.median(self.means), max(np.median(self.variances), 0) ** 0.5

        def misses(position: np.ndarray) -> np.ndarray:
            values = self.squashed(self.centre + self.scale * (position[0] + position[1] * shape))
            mean = weights @ values
            return np.r_[mean, (weights @ (values - mean) ** 2) ** 0.5] - wanted

        level, width = self.scale * optimize.least_squares(misses, wanted).x
        return float(self.centre + level), float(abs(width))


def _categories(columns: tuple[Column, ...], count: int) -> list[list[int]]:
    """For each of `count` features, all those of its column if it is a category."""
    groups: list[list[int]] = []
    for column in columns:
        own = list(range(len(groups), len(groups) + len(column.features)))
        groups += [own if column.levels else []] * len(own)
    return groups + [[]] * (count - len(groups))


def _with_share(own: _Population, column: int, share: float, siblings: list[int]) -> _Population:
    """A part of every agent changes sides. In a category, it joins the others in their proportions."""
    mean, switched = own.mean(column), own.agents.copy()
    is_raised, others = share > mean, [k for k in siblings if k != column]
    if is_raised:
        switched[:, others] = 0
    elif others:
        shares = own.weights @ own.agents[:, others] + 1e-9
        rows = np.flatnonzero(switched[:, column])
        switched[
            rows, np.random.default_rng(0).choice(others, len(rows), p=shares / shares.sum())
        ] = 1
    switched[:, column] = is_raised
    part = (share - mean) / (is_raised - mean) if share != mean else 0.0
    weights = np.r_[(1 - part) * own.weights, part * own.weights]
    return own._replace(agents=np.concatenate([own.agents, switched]), weights=weights)
