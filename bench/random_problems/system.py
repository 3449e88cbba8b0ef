"""The hidden dynamics, and their exact solution.

Two coordinates in [0, 1], the core, build up until an action relieves them. Up to three more are kinds
of wear. Wear and late rewards are linear, so they fold into the core's reward and need no grid.
"""

from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from scipy import sparse
from scipy.special import expit, ndtri

from bench.random_problems.traits import Traits

GAMMA = 0.95
NOTCHES = 6  # The dial acts as its nearest notch, which keeps the optimum exact.
_INCOME = 2.0  # For each step, so that an ending is a loss.
_SHOCK_CHANCE, _SHOCK = 0.02, 0.4
_WEATHER, _WEATHER_MEMORY = np.linspace(-2.5, 2.5, 9), 0.9
_WEATHER_NOISE = np.sqrt(1 - _WEATHER_MEMORY**2)
_MOST_BACKUPS, _TOLERANCE = 150, 1e-3


class State(NamedTuple):
    """A row for each run. The `queue`'s digits are the actions yet to work, the oldest first."""

    point: np.ndarray
    context: np.ndarray
    queue: np.ndarray

    def take(self, rows: np.ndarray) -> "State":
        return State(*(each[rows] for each in self))


class System:
    def __init__(self, traits: Traits, rng: Generator) -> None:
        self.traits, between = traits, rng.uniform
        self.inflow, self.contagion = between(0.015, 0.05, 2), between(0, 0.08, 2)
        self.coupling, cause = between(-0.12, 0.12, 2), between(0.2, 0.35)
        self.weights, self.cliff = between(0.5, 1.5, 2), between(0.45, 0.65)
        if traits.hidden:
            self.coupling[0], self.weights[1] = cause, 0
        self.has_cliff = rng.random() < 0.4
        self.peak, self.swing = rng.random(), rng.choice([0, 0.7])

        # Each action is a dose of two remedies, one for each coordinate.
        doses = np.array([[0, 0], [1, 0], [0, 1]])
        if traits.levers:
            doses = np.array([[d, s] for s in (0, 1) for d in np.linspace(0, 1, NOTCHES)])
        self.doses, self.actions = doses, len(doses)
        self.queues = self.actions**traits.delay
        remedies = np.where(np.eye(2), between(0.2, 0.45, 2), between(-0.08, 0.08, (2, 2)))
        self.relief = doses @ remedies
        self.costs = (0.4 * doses + 0.6 * doses**2) @ between(0.15, 0.45, 2)

        extra = traits.dimensions - 2
        self.noise = np.r_[between(0.02, 0.05, 2), between(0.04, 0.07, 3)[:extra]]
        self.decay, self.wear_costs = between(0.7, 0.9, 3)[:extra], between(0.3, 0.8, 3)[:extra]
        self.wear = doses @ between(-0.04, 0.04, (2, 3))[:, :extra]
        self.lateness = GAMMA**traits.late
        self.wear_values = self.lateness * self.wear_costs / (1 - GAMMA * self.decay)

        self.has_weather = traits.context == "weather"
        self.period = traits.period if "clock" in traits.context else 1
        self.contexts = _WEATHER if self.has_weather else np.arange(self.period, dtype=float)

    def start(self, runs: int, rng: Generator) -> State:
        point = np.c_[rng.uniform(0, 0.8, (runs, 2)), rng.normal(0, 0.12, (runs, len(self.decay)))]
        if self.has_weather:
            context = rng.standard_normal(runs).clip(*_WEATHER[[0, -1]])
        else:
            context = rng.integers(self.period, size=runs).astype(float)
        return State(point, context, np.zeros(runs, int))

    def demand(self, context: np.ndarray) -> np.ndarray:
        """About 1 on average. It scales the price of acting, and in some systems the inflow."""
        if self.has_weather:
            return np.exp(0.45 * context - 0.1)
        if self.period == 1:
            return np.ones_like(context)
        turn = (context / self.period - self.peak) % 1
        if self.traits.context == "sharp clock":
            return np.where(turn < 0.2, 2.5, 0.62)
        return 1 + 0.75 * np.cos(2 * np.pi * turn)

    def drift(self, core: np.ndarray, context: np.ndarray, working: np.ndarray) -> np.ndarray:
        inflow = self.inflow * (1 + self.swing * (self.demand(context)[:, None] - 1))
        growth = (
            inflow + self.contagion * core * (1 - core) + self.coupling * (core[:, ::-1] - 0.35)
        )
        return (core + growth - self.relief[working] * (0.1 + 0.9 * core)).clip(0, 1)

    def advance(self, state: State, actions: np.ndarray, rng: Generator, copies: int = 1) -> State:
        """With `copies`, that many equal blocks of runs all meet the same luck."""
        runs = len(actions) // copies
        working, queue = np.divmod(state.queue * self.actions + actions, self.queues)
        luck = rng.standard_normal((runs, len(self.noise) + 1))
        luck[:, :-1] *= self.noise
        luck[:, 0] += self.traits.shocks * _SHOCK * (rng.random(runs) < _SHOCK_CHANCE)
        luck = np.tile(luck, (copies, 1))
        core = (self.drift(state.point[:, :2], state.context, working) + luck[:, :2]).clip(0, 1)
        wear = self.decay * state.point[:, 2:] + self.wear[working] + luck[:, 2:-1]
        if self.has_weather:
            context = _WEATHER_MEMORY * state.context + _WEATHER_NOISE * luck[:, -1]
            context = context.clip(*_WEATHER[[0, -1]])
        else:
            context = (state.context + 1) % self.period
        return State(np.hstack([core, wear]), context, queue)

    def survival(self, point: np.ndarray) -> np.ndarray:
        """The chance that the episode goes on after reaching this point."""
        return 1 - self.traits.endings * 0.3 * expit(25 * (point[:, 0] - 0.8))

    def harm(self, point: np.ndarray) -> np.ndarray:
        core, wear = point[:, :2], point[:, 2:]
        harms = expit(10 * (core - self.cliff)) if self.has_cliff else core**2
        return harms @ self.weights + wear @ self.wear_costs[: wear.shape[1]]

    def income(self, context: np.ndarray) -> np.ndarray:
        """(runs, actions) what is left after paying for each action."""
        return _INCOME - self.demand(context)[:, None] * self.costs

    def settle(
        self,
        state: State,
        actions: np.ndarray,
        after: State,
        owed: np.ndarray,
        has_ended: np.ndarray,
    ) -> tuple[np.ndarray, np.ndarray]:
        """The rewards, and the harm that is still owed: (runs, late), the oldest first.

        An ending brings in all debts at their present value, or it would pay to end in debt.
        """
        owed = np.c_[owed, self.harm(state.point)]
        rewards = self.income(state.context)[np.arange(len(actions)), actions] - owed[:, 0]
        debts = owed[:, 1:] @ GAMMA ** np.arange(1, owed.shape[1])
        debts += GAMMA * after.point[:, 2:] @ self.wear_values
        return rewards - has_ended * debts, owed[:, 1:]


class Optimum:
    """Q*, up to a term that no action changes, by value iteration on a grid of `size` x `size`."""

    def __init__(self, system: System, size: int) -> None:
        self.system, self.size = system, size
        axis = np.linspace(0, 1, size)
        cells = np.stack(np.meshgrid(axis, axis, indexing="ij"), -1).reshape(-1, 2)
        count, actions, queues = len(system.contexts), system.actions, system.queues
        first, second = (_blur(axis, axis, noise) for noise in system.noise[:2])
        if system.traits.shocks:
            first += _SHOCK_CHANCE * (_blur(axis, axis + _SHOCK, system.noise[0]) - first)
        first = (first * system.survival(axis[:, None])).astype("f")
        follows = np.roll(np.eye(count, dtype="f"), 1, axis=1)
        if system.has_weather:
            follows = _blur(_WEATHER, _WEATHER_MEMORY * _WEATHER, _WEATHER_NOISE)

        moves = [self._moves(cells, context) for context in system.contexts]
        wear = GAMMA * system.wear @ system.wear_values
        losses = (system.lateness * system.harm(cells)[:, None] + wear).reshape(-1, 1).astype("f")
        income = system.income(system.contexts).astype("f")
        values = np.zeros((count, len(cells), queues), "f")
        self.table = np.empty((*values.shape, actions), "f")
        # Going backward round a clock, one sweep looks a whole turn ahead.
        for _ in range(_MOST_BACKUPS // system.period + 2):
            before = values.copy()
            for at in reversed(range(count)):
                ahead = first @ (follows[at] @ values.reshape(count, -1)).reshape(size, -1)
                ahead = (second @ ahead.reshape(size, size, queues)).reshape(-1, queues)
                self.table[at] = (moves[at] @ ahead - losses).reshape(-1, queues, actions)
                values[at] = self.table[at, ..., 0] + income[at, 0]
                for action in range(1, actions):
                    rival = self.table[at, ..., action] + income[at, action]
                    np.maximum(values[at], rival, out=values[at])
            # A change that is the same everywhere matters only if episodes can end.
            change = (values - before).reshape(count, -1)
            if (np.abs(change) if system.traits.endings else np.ptp(change, 1)).max() < _TOLERANCE:
                break

    def _moves(self, cells: np.ndarray, context: float) -> sparse.csr_array:
        """From each cell and working action, to the cells around where it drifts."""
        actions = self.system.actions
        core, working = cells.repeat(actions, 0), np.tile(np.arange(actions), len(cells))
        corners, shares = self._corners(self.system.drift(core, np.array([context]), working))
        parts = GAMMA * shares.ravel(), corners.ravel(), 4 * np.arange(len(core) + 1)
        return sparse.csr_array(parts, (len(core), len(cells)))

    def _corners(self, core: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        low, part = _locate(core * (self.size - 1), self.size)
        x, y = part.astype("f").T
        shares = np.stack([(1 - x) * (1 - y), (1 - x) * y, x * (1 - y), x * y], 1)
        first = low[:, :1] * self.size + low[:, 1:]
        return first + np.array([0, 1, self.size, self.size + 1]), shares

    def scores(self, state: State) -> np.ndarray:
        """(runs, actions)"""
        system, rows = self.system, self.table.reshape(-1, self.system.actions)
        corners, shares = self._corners(state.point[:, :2].clip(0, 1))

        def at(context: np.ndarray) -> np.ndarray:
            found = (context[:, None] * self.size**2 + corners) * system.queues
            return np.einsum("rc,rca->ra", shares, rows.take(found + state.queue[:, None], 0))

        if not system.has_weather:
            return system.income(state.context) + at(state.context.astype(int))
        low, part = _locate(np.interp(state.context, _WEATHER, range(len(_WEATHER))), len(_WEATHER))
        part = part[:, None]
        return system.income(state.context) + (1 - part) * at(low) + part * at(low + 1)


def _locate(position: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    low = np.minimum(position.astype(int), size - 2)
    return low, position - low


def _blur(axis: np.ndarray, centres: np.ndarray, noise: float) -> np.ndarray:
    """(centres, axis) the weights that average a function on the grid over Gaussian noise."""
    # Interpolating is a blur too, with this variance.
    noise = np.sqrt(max(noise**2 - (axis[1] - axis[0]) ** 2 / 6, 0))
    draws = ndtri((np.arange(64) + 0.5) / 64)
    reached = (centres[:, None] + noise * draws / draws.std()).clip(axis[0], axis[-1])
    distances = np.abs(reached[..., None] - axis) / (axis[1] - axis[0])
    return (1 - distances).clip(min=0).mean(1).astype("f")
