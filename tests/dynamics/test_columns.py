"""Which of the agents' columns count, and what a context does."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.signal import lfilter

from mf_scale.dynamics.view.context import are_steered, fit_effects
from mf_scale.dynamics.view.screening import Surroundings, relevant_columns
from tests.dynamics.walks import observed, walk

HOURS = torch.arange(2401).double()[:, None] % 24


def standardised(hours):
    return (hours - HOURS.mean()) / HOURS.std()


@pytest.mark.parametrize("seed", range(3))
def test_screening_keeps_the_columns_that_matter_among_drifting_ones(seed):
    """Column 3 is pushed, 10 pushes it too, the spread of 17 pays, and 21 decides what an action pays."""
    rng, (count, steps, width) = np.random.default_rng(seed), (40, 50, 30)
    actions, x = rng.integers(2, size=(steps, count)), [rng.normal(size=(count, 2 * width))]
    for up in actions:
        x.append(0.95 * x[-1] + 0.3 * rng.normal(size=x[-1].shape))
        x[-1][:, 3] += 0.3 * up - 0.15 + 0.15 * x[-2][:, 10] - 0.15 * x[-2][:, 3]
    before, after = (np.concatenate(each) for each in (x[:-1], x[1:]))
    actions = actions.ravel()
    rewards = before[:, width + 17] - before[:, 3] ** 2 + (2 * actions - 1) * before[:, 21]
    log = observed(before, after, actions, rewards + 0.3 * rng.normal(size=len(actions)), 0.0)
    stretches = torch.arange(len(log)) % count
    around = Surroundings(
        log.action[:, None], log.rewards[:, None], stretches, np.zeros((len(log), 0))
    )
    kept = relevant_columns(log, log.before[:, :0], around)
    assert kept.nonzero()[:, 0].tolist() == [3, 10, 17, 21]


def test_a_price_at_two_hours_of_the_day_is_found():
    log, clock = walk(0.05, count=2400), (standardised(HOURS[:-1]), standardised(HOURS[1:]))
    luck = 0.3 * torch.tensor(np.random.default_rng(1).normal(size=2400))
    log = replace(log, rewards=log.rewards + luck)
    assert fit_effects(log, *clock) is None
    is_dear = np.isin(range(24), [7, 18])
    priced = replace(log, rewards=log.rewards - torch.tensor(is_dear).repeat(100) * log.action)
    effects = fit_effects(priced, *clock)(standardised(HOURS[:24]))
    assert abs(np.corrcoef(effects[:, 0], is_dear)[0, 1]) > 0.95
    # A later column tells that the price is about to rise.
    design, is_next = np.c_[effects, np.ones(24)], np.roll(is_dear, -1) * 1.0
    assert np.corrcoef(design @ np.linalg.lstsq(design, is_next)[0], is_next)[0, 1] > 0.8


def test_a_stock_is_steered_and_a_clock_is_not():
    log = walk(0.05, count=2400)
    stock = torch.tensor(np.random.default_rng(1).normal(size=2400))
    now = torch.column_stack([standardised(HOURS[:-1]), stock])
    following = torch.column_stack([standardised(HOURS[1:]), 0.9 * stock + 0.3 * log.action])
    unknown = now[:, None], torch.full((2400, 1), -1)
    assert are_steered(log, now, following, *unknown).tolist() == [False, True]


@pytest.mark.parametrize("delay", [1, 3])
def test_a_stock_that_moves_late_is_steered_and_weather_that_is_responded_to_is_not(delay):
    """The operator follows the weather, whose trend lasts, so earlier actions do predict it."""
    rng, count = np.random.default_rng(delay), 600
    weather = lfilter([0.1], [1, -1.8, 0.9], rng.normal(size=count + 1))
    up = np.where(rng.random(count + 1) < 0.2, rng.integers(2, size=count + 1), weather > 0)
    stock = lfilter(
        [0] * (1 + delay) + [0.3], [1, -0.8], 2 * up - 1 + 0.3 * rng.normal(size=len(up))
    )
    context = torch.column_stack(
        [standardised(HOURS[: count + 1]), torch.tensor(np.c_[weather, stock])]
    )
    log = replace(walk(0.05, count=count), action=torch.tensor(up[:-1]))
    rows = torch.arange(count)[:, None] - torch.arange(1, 7)
    past = context[rows], log.action[rows].where(rows >= 0, -1)
    assert are_steered(log, context[:-1], context[1:], *past).tolist() == [False, False, True]
