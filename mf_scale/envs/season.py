"""An epidemic season with a dial, a switch that may be used only a few times, and a deadline."""

from collections.abc import Callable, Iterator
from functools import cached_property, lru_cache
from itertools import product
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete, Tuple
from torch import Tensor

from mf_scale.data.labels import as_records
from mf_scale.data.populations import Populations
from mf_scale.data.spaces import to_row
from mf_scale.data.transitions import Transitions
from mf_scale.envs.acting import stepper
from mf_scale.envs.epidemic import illness, spread, surveyed
from mf_scale.envs.grid import interpolation, normal_quadrature
from mf_scale.envs.process import Draws, Process
from mf_scale.errors import InputError
from mf_scale.runtime.options import checked_seed, whole_number

_WEEKS, _BUDGET = 20, 4
_AXES = np.linspace(0, 1, 81) ** 2, np.linspace(0, 1, 41)
_SETTINGS = np.array([*product(np.linspace(0, 1, 41), (0, 1))])

# From (m, 3) hidden parameters and the steps left, to (m, 2) actions.
Chooser = Callable[[np.ndarray, int], np.ndarray]


class Season(Process):
    """The people of `Epidemic`, for 20 weeks. The levers are distancing, from 0 to 1, and a lockdown.

    Distancing costs its square. A lockdown is cheap, but a rule allows only four weeks of it. The
    context is how many of those are left, and the mask has a flag for each position of the switch.
    The hidden parameters are the infected share, the immune share, and that context.
    """

    horizon = _WEEKS
    lever_names = ("distancing", "lockdown")
    _shocks = 1

    def __init__(
        self, gamma: float = 1.0, agents: int = 500, length: int = _WEEKS, render_mode: None = None
    ) -> None:
        super().__init__(gamma, agents, length, render_mode)

    @cached_property
    def action_space(self) -> Any:  # type: ignore[override]
        return Tuple([Box(0, 1, (1,)), Discrete(2)])

    def sample(self, n: int, agents: int, seed: int = 0) -> Transitions:
        """`n` transitions of whole seasons, under random actions that ignore the rule."""
        return self.sample_trajectories(n, agents, seed, explore=1)

    def sample_trajectories(
        self, n: int, agents: int, seed: int = 0, *, explore: float = 0.1
    ) -> Transitions:
        """The same from an operator who is optimal under the rule, but for a share of random actions."""
        episodes = -(-whole_number("n", n) // _WEEKS)
        rng = np.random.default_rng(checked_seed(seed))

        def choose(hidden: np.ndarray, left: int) -> np.ndarray:
            q = np.column_stack([self._q(hidden, left, each[None]) for each in _SETTINGS])
            best = _SETTINGS[np.where(_SETTINGS[:, 1] > hidden[:, 2:], -np.inf, q).argmax(axis=1)]
            return np.where(rng.random((episodes, 1)) < explore, _at_random(episodes, rng), best)

        chooser = choose if explore < 1 else lambda *_: _at_random(episodes, rng)
        runs = zip(*self._run(chooser, episodes, rng), strict=True)
        hidden, actions = (np.concatenate(np.stack(each, 1)) for each in runs)
        seen = self._survey(hidden, agents, rng).numpy()
        return Transitions.from_trajectories(
            Populations(seen, context=hidden[:, 2:], allowed=_masks(hidden)),
            as_records(actions, self.lever_names),
            self._reward(hidden, actions),
            episodes=np.arange(episodes).repeat(_WEEKS + 1),
            allowed_binds="policy",
        )[:n]

    def optimal_value(self) -> float:
        return float(self._value(self._start(2**16, np.random.default_rng(0)), _WEEKS).mean())

    def value(self, model: Any, *, episodes: int = 256, agents: int = 1000, seed: int = 0) -> float:
        """The expected return of a model, which sees `agents` agents each week."""
        rng, step = np.random.default_rng([checked_seed(seed), 2]), stepper(model)

        def choose(hidden: np.ndarray, left: int) -> np.ndarray:
            deadline = {"steps_left": min(left, model.horizon)} if model.horizon else {}
            seen = self._survey(hidden, agents, rng).numpy()
            return step(seen, hidden[:, 2:], _masks(hidden), **deadline)

        lost = self._shortfall(choose, whole_number("episodes", episodes), seed)
        return self.optimal_value() - lost

    def regret(
        self, model: Any, *, episodes: int = 256, agents: int = 1000, seed: int = 0
    ) -> float:
        """The value lost: 0 for the optimum, 1 for random actions that keep the rule."""
        value = self.value(model, episodes=episodes, agents=agents, seed=seed)
        rng = np.random.default_rng(0)

        def choose(hidden: np.ndarray, left: int) -> np.ndarray:
            return np.where(_masks(hidden), _at_random(len(hidden), rng), 0)

        return (self.optimal_value() - value) / self._shortfall(choose, 1024, seed)

    def _start(self, count: int, rng: np.random.Generator) -> np.ndarray:
        shares = rng.uniform((0, 0), (0.3, 0.5), size=(count, 2))
        return np.column_stack([shares, np.full(count, _BUDGET)])

    def _move(self, hidden: np.ndarray, actions: np.ndarray, shocks: np.ndarray) -> np.ndarray:
        weeks = (hidden[:, 2] - actions[:, 1]).clip(min=0)
        return np.column_stack([_spread(hidden[:, :2], actions, shocks[:, 0]), weeks])

    def _reward(self, hidden: np.ndarray, actions: np.ndarray) -> np.ndarray:
        return -illness(hidden) - 0.3 * actions[:, 0] ** 2 - 0.05 * actions[:, 1]

    def _observe(self, hidden: Tensor, draw: Draws) -> Tensor:
        return surveyed(hidden, draw)

    def _checked(self, action: Any) -> np.ndarray:
        row = to_row(action)
        if row.shape != (2,) or not 0 <= row[0] <= 1 or row[1] not in (0, 1):
            raise InputError(f"action is {action!r}; give distancing from 0 to 1, and then 0 or 1.")
        # The rule holds here, so a lockdown past the budget does not happen.
        return np.where(_masks(self._hidden)[0], row, 0)

    def _info(self) -> dict[str, Any]:
        return {"context": self._hidden[:, 2].astype(int), "action_mask": _masks(self._hidden)[0]}

    def _run(
        self, choose: Chooser, episodes: int, rng: np.random.Generator
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Each week's hidden parameters and actions. The week after the last has no actions."""
        hidden = self._start(episodes, rng)
        for left in range(_WEEKS, 0, -1):
            yield hidden, (actions := choose(hidden, left))
            hidden = self._advance(hidden, actions, rng)
        yield hidden, np.full((episodes, 2), np.nan)

    def _shortfall(self, choose: Chooser, episodes: int, seed: int) -> float:
        """The discounted sum of V* - Q* along the runs."""
        *steps, _ = self._run(choose, episodes, np.random.default_rng([seed, 1]))
        lost = 0.0
        for week, (hidden, actions) in enumerate(steps):
            gaps = self._value(hidden, _WEEKS - week) - self._q(hidden, _WEEKS - week, actions)
            lost += self.gamma**week * gaps.mean()
        return float(lost)

    def _value(self, hidden: np.ndarray, left: int) -> np.ndarray:
        values = interpolation(_AXES, hidden) @ _values_on_grid(self.gamma)[left]
        return values[np.arange(len(hidden)), hidden[:, 2].astype(int)]

    def _q(self, hidden: np.ndarray, left: int, actions: np.ndarray) -> np.ndarray:
        later = sum(
            weight * self._value(self._move(hidden, actions, shock[None]), left - 1)
            for shock, weight in normal_quadrature(1, 5)
        )
        return self._reward(hidden, actions) + self.gamma * later

    def _solve(self) -> np.ndarray:
        """(steps left, grid, lockdown weeks left) V*, by backward induction."""
        grid, weeks = np.array([*product(*_AXES)]), np.arange(_BUDGET + 1)
        nodes, actions = normal_quadrature(1, 5), _SETTINGS[:, None]
        moves = [
            sum(weight * interpolation(_AXES, _spread(grid, each, z)) for z, weight in nodes)
            for each in actions
        ]
        values = np.full((_WEEKS + 1, len(grid), len(weeks)), -np.inf)
        values[0] = 0
        for left, (action, move) in product(range(_WEEKS), zip(actions, moves, strict=True)):
            after = weeks - int(action[0, 1])
            q = self._reward(grid, action)[:, None] + self.gamma * (move @ values[left][:, after])
            values[left + 1] = np.maximum(values[left + 1], np.where(after >= 0, q, -np.inf))
        return values


@lru_cache(maxsize=4)
def _values_on_grid(gamma: float) -> np.ndarray:
    return Season(gamma)._solve()


def _spread(shares: np.ndarray, actions: np.ndarray, shock: np.ndarray) -> np.ndarray:
    return spread(shares, 1.2 * (1 - 0.7 * actions[:, 0]) * (1 - 0.8 * actions[:, 1]), shock)


def _masks(hidden: np.ndarray) -> np.ndarray:
    return hidden[:, 2:] >= [0, 1]


def _at_random(count: int, rng: np.random.Generator) -> np.ndarray:
    return np.column_stack([rng.random(count), rng.random(count) < 0.25])
