"""Each action's effect on later rewards, by the fitted dynamics and by local projections."""

from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from scipy import stats
from torch import Tensor

from mf_scale.dynamics.model.simulation import simulate
from mf_scale.errors import InputError
from mf_scale.evaluation.data import EvaluationData
from mf_scale.evaluation.model_based import ModelEvaluation
from mf_scale.evaluation.policies import AS_LOGGED
from mf_scale.report.course import chains
from mf_scale.report.findings import Findings
from mf_scale.runtime.sampling import pick_rows

_MOST_ROWS, _MOST_ACTIONS = 2**13, 6
_LAGS, _RUNS, _SIMULATED_STEPS = (4, 30), (256, 2048), 2**16
_CONTROLS, _RECALLED = 6, 2
_LEAST_CHANCE, _ENOUGH_ROWS = 1e-3, 5


class Effect(NamedTuple):
    """What one `action` adds to the reward at each lag, if it replaces the `reference` once.

    The operator then carries on as usual. Both estimates count a state by how likely either action
    was there. Rewards after an ending are zero.

    Attributes:
        logged, margins: the estimate from the log alone, and half its 95% interval, or else NaN.
        modelled: None without fitted dynamics.
    """

    action: object
    reference: object
    logged: np.ndarray
    margins: np.ndarray
    modelled: np.ndarray | None


class _Windows(NamedTuple):
    """Sampled transitions, with the steps around them.

    Attributes:
        rewards, is_known: (m, lags) from each row's own on. A log that was cut off does not show them.
        past: a few earlier rows, latest first, or -1.
    """

    rows: np.ndarray
    rewards: np.ndarray
    is_known: np.ndarray
    past: np.ndarray

    @classmethod
    def of(cls, data: EvaluationData) -> "_Windows":
        count = int(np.clip(round(1 / (1 - data.endless_gamma)), *_LAGS)) + 1
        order, lags = data.timeline.order, np.arange(min(count, data.horizon or count))
        (firsts, sizes), places = chains(data), pick_rows(len(order), _MOST_ROWS, data.seed)
        own, places = firsts.searchsorted(places, side="right") - 1, places[:, None]
        first, size = firsts[own, None], sizes[own, None]
        ages, back = places - first + lags, places - 1 - np.arange(_RECALLED)
        rewards = data.rewards[order.take(places + lags, mode="clip")] * (ages < size)
        # An ended episode counts only for as long as one that went on would have been logged.
        reach = np.where(data.steps.terminal[order[first + size - 1]], sizes.max(), size)
        past = np.where(back >= first, order.take(back, mode="clip"), -1)
        return cls(order[places[:, 0]], rewards, ages < reach, past)


def effects_by_lag(assessment: Findings) -> list[Effect]:
    """Against the most logged action, for those that the log and the policy take most."""
    data, model, balancing = assessment.data, assessment.fitted.model, assessment.fitted.balancing
    windows, regions = _Windows.of(data), data.actions.in_region
    rows, numbers = windows.rows, data.steps.state[windows.rows]
    taken, labels = balancing.region[rows], data.actions.region_labels.tolist()
    counts = np.bincount(taken, minlength=len(labels))
    reference, chosen = counts.argmax(), assessment.choices.own[numbers].sum(0) @ regions
    others = [k for k in np.argsort(-counts - chosen, kind="stable") if k != reference]

    chances = balancing.shares[0][rows].astype(np.float64) + _LEAST_CHANCE
    is_free = np.ones_like(chances) if data.allowed is None else data.allowed[numbers] @ regions > 0
    own = chances[np.arange(len(rows)), taken]
    if data.steps.propensity is not None:
        own = data.steps.propensity[rows]
        is_free = is_free * ((own < 1) | bool(data.actions.levers))[:, None]
    earlier = windows.past
    known = _components(balancing.descriptors[0][rows]), data.rewards[earlier] * (earlier >= 0)

    effects, others = [], sorted(others[:_MOST_ACTIONS])
    for action in others:
        pair = [reference, action]
        # With these overlap weights, the regression is one on the action less its chance.
        overlap = is_free[:, pair].all(1) / (1 / chances[:, pair]).sum(1)
        arms = (taken[:, None] == pair) * (overlap / own)[:, None]
        if not arms.any(0).all():
            continue
        habits = [(balancing.region[earlier] == each) & (earlier >= 0) for each in pair]
        controls = np.column_stack([*known, *habits])
        found = [
            _projection(arms[has], controls[has], rewards[has], data.run[rows[has]])
            for rewards, has in zip(
                windows.rewards.T, windows.is_known.T & arms.any(1), strict=True
            )
        ]
        runs = int(np.clip(_SIMULATED_STEPS // (len(others) * len(found)), *_RUNS))
        modelled = _modelled(model, data, windows, arms, runs) if model else None
        logged, margins = np.transpose(found)
        if model or np.isfinite(logged).any():
            effects.append(Effect(labels[action], labels[reference], logged, margins, modelled))
    if not effects:
        raise InputError(
            "the log seldom or never takes two different actions for like populations, so no effect "
            "can be estimated; log more, with some actions at random."
        )
    return effects


def _components(table: np.ndarray) -> np.ndarray:
    """The leading principal components of the standardised columns."""
    table = stats.zscore(table[:, np.ptp(table, axis=0) > 0].astype(np.float64))
    return table @ np.linalg.eigh(table.T @ table)[1][:, -_CONTROLS:]


def _projection(
    arms: np.ndarray, controls: np.ndarray, rewards: np.ndarray, runs: np.ndarray
) -> tuple[float, float]:
    """The second arm less the first, by weighted least squares, with errors clustered by run."""
    effective = arms.sum(0) ** 2 / (np.square(arms).sum(0) + 1e-300)
    _, runs = np.unique(runs, return_inverse=True)
    if effective.min() < _ENOUGH_ROWS or runs.max() == 0:
        return np.nan, np.nan
    # Few rows cannot afford the controls.
    controls = controls[:, : int(effective.sum()) // _ENOUGH_ROWS]
    roots = np.sqrt(arms.sum(1))
    design = roots[:, None] * np.column_stack([arms > 0, controls])
    norms = np.linalg.norm(design, axis=0)
    design, norms = design[:, norms > 0], norms[norms > 0]
    inverse = np.linalg.pinv(design / norms, rcond=1e-8) / norms[:, None]
    errors = roots * rewards - design @ (inverse @ (roots * rewards))
    errors /= (1 - (design * inverse.T).sum(1)).clip(min=1e-3)  # As if each row were left out.
    contrast, freedom = inverse[1] - inverse[0], min(runs.max(), effective.min() - 1)
    deviation = np.linalg.norm(np.bincount(runs, contrast * errors)) * (1 + 1 / runs.max()) ** 0.5
    return contrast @ (roots * rewards), stats.t.ppf(0.975, freedom) * deviation


def _modelled(
    model: ModelEvaluation, data: EvaluationData, windows: _Windows, arms: np.ndarray, runs: int
) -> np.ndarray:
    """From pairs of runs that share their start and their luck."""
    rng, shares = np.random.default_rng([data.seed, 19]), arms / arms.sum(0)
    picks = rng.choice(len(arms), runs, p=shares.mean(1))
    starts, lags = model.states[0][windows.rows[picks]], windows.rewards.shape[1]

    def rewards(first: np.ndarray) -> np.ndarray:
        luck = np.random.default_rng([data.seed, 21])
        operator = model.actor(AS_LOGGED, luck)

        def choose(states: Tensor) -> Tensor:
            return torch.from_numpy(first) if states is starts else operator(states)

        found, alive = [], starts.new_ones(runs)
        for step in islice(simulate(model.learned.model.dynamics, starts, choose, luck), lags):
            found.append(alive * step.outcomes.rewards)
            alive = alive * step.outcomes.continues
        return torch.column_stack(found).numpy()

    usual, own = (rewards(data.action[rng.choice(windows.rows, runs, p=k)]) for k in shares.T)
    # Where the log shows a lag, the same starts count as there.
    weights = windows.is_known[picks] + 1e-9
    return data.units.scale * np.average(own - usual, axis=0, weights=weights)
