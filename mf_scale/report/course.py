"""A few logged episodes, beside runs of the fitted dynamics from the same starts."""

from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from mf_scale.dynamics.model.simulation import Step, simulate
from mf_scale.dynamics.model.state_space import StateSpace
from mf_scale.dynamics.planning.filtering import Filter
from mf_scale.embedding.views.polynomials import squashed_polynomial
from mf_scale.errors import InputError
from mf_scale.evaluation.data import EvaluationData
from mf_scale.evaluation.model_based import ModelEvaluation
from mf_scale.evaluation.walks import Choose, as_seen, normal, sampling_errors
from mf_scale.report.findings import Findings
from mf_scale.report.traits import Trait, traits_of
from mf_scale.ridge.algebra import least_squares

_EPISODES, _TRAITS, _RUNS = 3, 2, 200
_SHORT, _STEPS = 8, (20, 60)
_WARM_UP, _CALIBRATED = 16, 512
_MOST_UNEXPLAINED = 0.3  # Of a trait's variance. The dynamics say little about any other trait.


class Forecast(NamedTuple):
    """Simulated runs, with NaN and -1 after a run has ended.

    Attributes:
        values: (series, episodes, steps, runs) as they would be logged, with all their noise.
        regions: (episodes, steps, runs) those of the actions.
    """

    values: np.ndarray
    regions: np.ndarray


class Course(NamedTuple):
    """Tables are by episode and then by step, with NaN and -1 past an episode's end.

    Attributes:
        rows, ages: the transitions, and how many steps of its episode came before each first one.
        series: the reward, and then some traits.
        predicted, steered: under the logged actions and under the policy, if they can be simulated.
    """

    rows: np.ndarray
    ages: np.ndarray
    regions: np.ndarray
    series: list[Trait]
    predicted: Forecast | None = None
    steered: Forecast | None = None

    @classmethod
    def of(cls, assessment: Findings) -> "Course":
        places, ages, lengths = _stretches(data := assessment.data)
        model, sample = assessment.fitted.model, assessment.sample
        is_logged = np.arange(lengths.max()) < lengths[:, None]
        rows = data.timeline.order[places[:, None] + np.arange(lengths.max()) * is_logged]
        known = sample.rows[:_CALIBRATED]
        found = traits_of(data, data.steps.state[np.append(known, rows)])
        traits = [k for each in sample.telling_traits() for k in found if k.name == each.name]
        table = np.reshape([each.values for each in traits], (len(traits), len(known) + rows.size))
        reading = _Reading.fit(model.seen[0][known], table[:, : len(known)].T) if model else None
        shown = reading.traits if reading else range(len(traits))[:_TRAITS]
        series = [Trait("reward", data.steps.reward[rows])] + [
            traits[k]._replace(values=table[k, len(known) :].reshape(rows.shape)) for k in shown
        ]
        course = cls(
            np.where(is_logged, rows, -1),
            ages,
            np.where(is_logged, data.actions.regions[data.action[rows]], -1),
            [each._replace(values=np.where(is_logged, each.values, np.nan)) for each in series],
        )
        if not (model and reading):
            return course

        rng, steps = np.random.default_rng([data.seed, 17]), rows.shape[1]
        starts = torch.cat([_starts(model, data, *k, rng) for k in zip(places, ages, strict=True)])
        logged = iter(torch.from_numpy(data.action[rows].repeat(_RUNS, axis=0).T))

        def forecast(choose: Choose) -> Forecast:
            return _forecast(model.learned.model, data, reading, starts, choose, steps, rng)

        predicted, steered = forecast(lambda _: next(logged)), None
        predicted.values[:, ~is_logged] = np.nan
        if model.can_follow(policy := assessment.choices):
            steered = forecast(model.actor(policy, rng))
        return course._replace(predicted=predicted, steered=steered)


class _Reading(NamedTuple):
    """The first `traits` that the dynamics' coordinates show, as regressions on those."""

    traits: list[int]
    weights: Tensor
    misses: Tensor

    @classmethod
    def fit(cls, seen: Tensor, values: np.ndarray) -> "_Reading":
        design, targets = cls._design(seen), torch.from_numpy(values).to(seen)
        weights = least_squares(design, targets - targets.mean(0))
        misses = targets - design @ weights
        is_shown = misses.numpy().var(0) < _MOST_UNEXPLAINED * values.var(0)
        traits = np.flatnonzero(is_shown)[:_TRAITS].tolist()
        return cls(traits, weights[:, traits], misses[:, traits])

    def __call__(self, seen: Tensor, rng: np.random.Generator) -> Tensor:
        misses = self.misses[rng.integers(len(self.misses), size=len(seen))]
        return self._design(seen) @ self.weights + misses

    @staticmethod
    def _design(seen: Tensor) -> Tensor:
        return torch.cat([seen, squashed_polynomial(seen, 2)], dim=1)


def chains(data: EvaluationData) -> tuple[np.ndarray, np.ndarray]:
    """Where each run of successive steps begins in the timeline, and its length."""
    firsts = np.flatnonzero(~data.timeline.follows)
    return firsts, np.diff(firsts, append=len(data.steps))


def _stretches(data: EvaluationData) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Their places in the timeline, ages and lengths. How well they are predicted plays no part."""
    firsts, sizes = chains(data)
    if sizes.max() == 1:
        raise InputError(
            "the log has no successive steps, as no transition begins with the population that "
            "another ends with; log whole episodes to see their course."
        )
    most = data.horizon or max(round(3 / (1 - data.gamma)), _STEPS[0])
    most, rng = min(most, _STEPS[1]), np.random.default_rng([data.seed, 18])
    own = rng.permutation(np.flatnonzero(sizes >= min(sizes.max(), _SHORT)))[:_EPISODES]
    # Later stretches are used only if there are too few episodes.
    pairs = [(age, k) for age in range(0, _EPISODES * most, most) for k in own if age < sizes[k]]
    ages, own = np.transpose(pairs[:_EPISODES])
    return firsts[own] + ages, ages, np.minimum(sizes[own] - ages, most)


def _starts(
    model: ModelEvaluation, data: EvaluationData, place: int, age: int, rng: np.random.Generator
) -> Tensor:
    """Draws of the state at that place, from a filter. The smoothed state has seen what follows."""
    tracker = Filter.of(model.learned.model, model.problem.metric)
    belief, taken = model.seen[0].new_zeros(1, tracker.width), -1
    for row in data.timeline.order[place - min(age, _WARM_UP) : place + 1]:
        size = belief.new_tensor([data.summaries.sizes[data.steps.state[row]]])
        belief = tracker(belief, model.seen[0][row][None], size, torch.tensor([taken]))
        taken = data.action[row]
    errors = normal(tracker.covariances(belief)[0], _RUNS, rng)
    return tracker.states(belief) + pad(errors, (0, tracker.columns - errors.shape[1]))


def _forecast(
    model: StateSpace,
    data: EvaluationData,
    reading: _Reading,
    starts: Tensor,
    choose: Choose,
    steps: int,
    rng: np.random.Generator,
) -> Forecast:
    values, regions, is_on = [], [], np.ones(len(starts), bool)
    for step in islice(simulate(model.dynamics, starts, choose, rng), steps):
        rewards = data.units.origin + data.units.scale * _noisy_rewards(model, step, rng)
        traits = reading(as_seen(model, step.states, rng), rng)
        values.append(np.where(is_on, torch.column_stack([rewards, traits]).numpy().T, np.nan))
        regions.append(np.where(is_on, data.actions.regions[step.actions.numpy()], -1))
        is_on &= rng.random(len(is_on)) < step.outcomes.continues.numpy()
    tables = np.stack(values, axis=-1), np.stack(regions, axis=-1)
    return Forecast(*(k.reshape(*k.shape[:-2], -1, _RUNS, steps).swapaxes(-1, -2) for k in tables))


def _noisy_rewards(model: StateSpace, step: Step, rng: np.random.Generator) -> Tensor:
    """With their own noise, and with what they take from the agents before and after the step."""
    dynamics, states, count = model.dynamics, step.states, len(step.states)
    taken, layout = dynamics.sample.design.effects[step.actions], dynamics.layout
    shocks = normal(dynamics.shocks, count, rng)[:, : layout.seen]
    errors = sampling_errors(model, states, rng)
    shifts = model.on_sample.norm() * errors + model.on_sample[1] * shocks
    shifts = pad(shifts, (0, states.shape[1] - layout.seen))
    change = dynamics.surface(states + shifts, taken) - dynamics.surface(states - shifts, taken)
    luck = torch.from_numpy(rng.standard_normal((count, 1)))
    noise = change / 2 + luck * dynamics.variance.at(states, taken).sqrt()
    return step.outcomes.rewards + noise[:, layout.moving]
