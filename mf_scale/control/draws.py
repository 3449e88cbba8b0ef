"""Drawing the agents' actions from their chances, so that no draw exceeds a budget.

Each agent is first left with two actions, and a chance of the dearer that keeps its expected cost.
The pivotal method (Deville and Tille, 1998) then lets two agents at a time trade chances, at no change
in their total cost, until one of them is certain. Every trade is fair, so each agent keeps its chances.
The last one alone loses its dearer action, if that does not fit.
"""

from itertools import pairwise

import numpy as np

_ROUNDING = 1e-12  # Of the largest cost. In floating point, 29 shares of 0.01 exceed 0.29.


def independent_draws(chances: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return (rng.random((len(chances), 1)) >= chances.cumsum(axis=1)[:, :-1]).sum(axis=1)


def draws_within(
    budgets: np.ndarray,
    costs: np.ndarray,
    chances: np.ndarray,
    shares: np.ndarray,
    sizes: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """An action for each agent, where the (N, A) chances and costs keep each population's budget."""
    cheap, dear, chance = _pairs(costs, chances, rng)
    low, high = np.take_along_axis(costs, np.column_stack([cheap, dear]), axis=1).T
    steps, draws = shares * (high - low), rng.random(len(chance))
    is_dear = draws < chance  # This stands for the agents whose choice costs nothing.
    limits = budgets + _ROUNDING * np.abs(costs).max()
    for limit, (start, stop) in zip(limits, pairwise(np.r_[0, sizes.cumsum()]), strict=True):
        rows = rng.permutation(start + np.flatnonzero(steps[start:stop]))
        if not len(rows):
            continue
        # Large steps go first, so that small ones can make up for them.
        rows = rows[np.argsort(-steps[rows], kind="stable")]
        is_dear[rows], last, left = _pivotal(
            *(each[rows].tolist() for each in (steps, chance, draws))
        )
        own = slice(start, stop)
        spent = (shares[own] * np.where(is_dear[own], high[own], low[own])).sum()
        is_dear[rows[last]] = draws[rows[0]] < left and spent + steps[rows[last]] <= limit
    return np.where(is_dear, dear, cheap)


def _pairs(
    costs: np.ndarray, chances: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each agent, an action on either side of its expected cost, and the chance of the dearer."""
    rows, first = np.arange(len(chances)), independent_draws(chances, rng)
    costs = costs - costs.min(axis=1, keepdims=True)
    excess = costs - (chances * costs).sum(axis=1, keepdims=True)
    pulls = chances * (excess * -np.sign(excess[rows, first, None])).clip(min=0)
    pulls[rows, first] = ~pulls.any(axis=1)  # It has nothing on the other side.
    second = independent_draws(pulls / pulls.sum(axis=1, keepdims=True), rng)
    cheap, dear = np.where(
        costs[rows, first] <= costs[rows, second], [first, second], [second, first]
    )
    gaps = costs[rows, dear] - costs[rows, cheap]
    return cheap, dear, -excess[rows, cheap] / np.where(gaps, gaps, np.inf)


def _pivotal(
    steps: list[float], chances: list[float], draws: list[float]
) -> tuple[list[bool], int, float]:
    """Who takes the step, and the one agent who is undecided with its chance. draws[0] is unused."""
    taken, held, cost = [False] * len(steps), 0, steps[0] * chances[0]
    for new in range(1, len(steps)):
        offer, need = steps[new] * chances[new], steps[new] * (1 - chances[new])
        room = steps[held] - cost
        # The held agent's expected cost goes up or down until one of the two is certain.
        up, down = min(offer, room), min(need, cost)
        if draws[new] * (up + down) < down:
            if offer <= room:
                cost += offer
            else:
                taken[held], held, cost = True, new, offer - room
        elif need <= cost:
            taken[new], cost = True, cost - need
        else:
            held, cost = new, cost + offer
    return taken, held, cost / steps[held]
