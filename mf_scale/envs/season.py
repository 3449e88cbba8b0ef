"""An epidemic season with a dial, a switch that may be used only a few times, and a deadline."""

from collections.abc import Callable, Iterator
from functools import cached_property, lru_cache
from itertools import product
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete, Tuple

from mf_scale.data.labels import as_records
from mf_scale.data.populations import Populations
from mf_scale.data.spaces import to_row
from mf_scale.data.transitions import Transitions
from mf_scale.envs.acting import stepper
from mf_scale.envs.environment import Environment
from mf_scale.envs.epidemic import illness, spread, surveyed
from mf_scale.envs.grid import interpolation, normal_quadrature
from mf_scale.envs.process import Draws
from mf_scale.errors import InputError
from mf_scale.runtime.options import checked_seed, whole_number

_WEEKS, _BUDGET = 20, 4
_AXES = np.linspace(0, 1, 81) ** 2, np.linspace(0, 1, 41)
_SETTINGS = np.array([*product(np.linspace(0, 1, 41), (0, 1))])

# From (m, 2) shares, the lockdown weeks that are left and the steps left, to (m, 2) actions.
Chooser = Callable[[np.ndarray, np.ndarray, int], np.ndarray]


class Season(Environment):
    """The people of `Epidemic`, for 20 weeks. The levers are distancing, from 0 to 1, and a lockdown.

    Distancing costs its square. A lockdown is cheap, but a rule allows only four weeks of it. The
    context is how many of those are left, and the mask has a flag for each position of the switch.
    """

    horizon = _WEEKS
    lever_names = ("distancing", "lockdown")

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

        def choose(hidden: np.ndarray, weeks: np.ndarray, left: int) -> np.ndarray:
            q = np.column_stack([self._q(hidden, weeks, left, each[None]) for each in _SETTINGS])
            best = _SETTINGS[np.where(_SETTINGS[:, 1] > weeks[:, None], -np.inf, q).argmax(axis=1)]
            return np.where(rng.random((episodes, 1)) < explore, _at_random(episodes, rng), best)

        chooser = choose if explore < 1 else lambda *_: _at_random(episodes, rng)
        runs = zip(*_run(chooser, episodes, rng), strict=True)
        hidden, weeks, actions = (
            np.stack(each, 1).reshape(episodes * (_WEEKS + 1), -1) for each in runs
        )
        populations = Populations(
            _survey(hidden, agents, rng), context=weeks, allowed=weeks >= [0, 1]
        )
        return Transitions.from_trajectories(
            populations,
            as_records(actions, self.lever_names),
            _reward(hidden, actions),
            episodes=np.arange(episodes).repeat(_WEEKS + 1),
            allowed_binds="policy",
        )[:n]

    def optimal_value(self) -> float:
        starts = _start(2**16, np.random.default_rng(0))
        return float(
            (interpolation(_AXES, starts) @ _values(self.gamma)[_WEEKS, :, _BUDGET]).mean()
        )

    def value(self, model: Any, *, episodes: int = 256, agents: int = 1000, seed: int = 0) -> float:
        """The expected return of a model, which sees `agents` agents each week."""
        rng, step = np.random.default_rng([checked_seed(seed), 2]), stepper(model)

        def choose(hidden: np.ndarray, weeks: np.ndarray, left: int) -> np.ndarray:
            deadline = {"steps_left": min(left, model.horizon)} if model.horizon else {}
            seen, weeks = _survey(hidden, agents, rng), weeks[:, None]
            return step(seen, weeks, weeks >= [0, 1], **deadline)

        return self.optimal_value() - self._shortfall(
            choose, whole_number("episodes", episodes), seed
        )

    def regret(
        self, model: Any, *, episodes: int = 256, agents: int = 1000, seed: int = 0
    ) -> float:
        """The value lost: 0 for the optimum, 1 for random actions that keep the rule."""
        value = self.value(model, episodes=episodes, agents=agents, seed=seed)
        rng = np.random.default_rng(0)

        def choose(hidden: np.ndarray, weeks: np.ndarray, left: int) -> np.ndarray:
            return _at_random(len(hidden), rng) * (weeks[:, None] >= [0, 1])

        return (self.optimal_value() - value) / self._shortfall(choose, 1024, seed)

    def _shortfall(self, choose: Chooser, episodes: int, seed: int) -> float:
        """The discounted sum of V* - Q* along the runs."""
        *steps, _ = _run(choose, episodes, np.random.default_rng([seed, 1]))
        lost = 0.0
        for week, (hidden, weeks, actions) in enumerate(steps):
            best = _look_up(_values(self.gamma)[_WEEKS - week], hidden, weeks)
            lost += (
                self.gamma**week * (best - self._q(hidden, weeks, _WEEKS - week, actions)).mean()
            )
        return float(lost)

    def _q(
        self, hidden: np.ndarray, weeks: np.ndarray, left: int, actions: np.ndarray
    ) -> np.ndarray:
        values, weeks = _values(self.gamma)[left - 1], _spent(weeks, actions)
        later = sum(
            weight * _look_up(values, _move(hidden, actions, shock), weeks)
            for shock, weight in normal_quadrature(1, 5)
        )
        return _reward(hidden, actions) + self.gamma * later

    def _begin(self, rng: np.random.Generator) -> np.ndarray:
        self._hidden, self._weeks = _start(1, rng), np.array([_BUDGET])
        return _survey(self._hidden, self.agents, rng)[0]

    def _checked(self, action: Any) -> np.ndarray:
        row = to_row(action)
        if row.shape != (2,) or not 0 <= row[0] <= 1 or row[1] not in (0, 1):
            raise InputError(f"action is {action!r}; give distancing from 0 to 1, and then 0 or 1.")
        # The rule holds here, so a lockdown past the budget does not happen.
        return np.minimum(row, [1, self._weeks[0]])[None]

    def _act(self, action: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, float, bool]:
        reward = float(_reward(self._hidden, action)[0])
        self._hidden = _move(self._hidden, action, rng.standard_normal(1))
        self._weeks = _spent(self._weeks, action)
        return _survey(self._hidden, self.agents, rng)[0], reward, False

    def _info(self) -> dict[str, Any]:
        return {"context": self._weeks.copy(), "action_mask": self._weeks >= [0, 1]}


def _start(count: int, rng: np.random.Generator) -> np.ndarray:
    return rng.uniform((0, 0), (0.3, 0.5), size=(count, 2))


def _move(hidden: np.ndarray, actions: np.ndarray, shock: np.ndarray) -> np.ndarray:
    return spread(hidden, 1.2 * (1 - 0.7 * actions[:, 0]) * (1 - 0.8 * actions[:, 1]), shock)


def _reward(hidden: np.ndarray, actions: np.ndarray) -> np.ndarray:
    return -illness(hidden) - 0.3 * actions[:, 0] ** 2 - 0.05 * actions[:, 1]


def _spent(weeks: np.ndarray, actions: np.ndarray) -> np.ndarray:
    return (weeks - actions[:, 1].astype(int)).clip(min=0)


def _at_random(count: int, rng: np.random.Generator) -> np.ndarray:
    return np.column_stack([rng.random(count), rng.random(count) < 0.25])


def _survey(hidden: np.ndarray, agents: int, rng: np.random.Generator) -> np.ndarray:
    generator = torch.Generator("cpu").manual_seed(int(rng.integers(2**63)))
    draws = Draws((len(hidden), whole_number("agents", agents)), generator)
    return surveyed(torch.from_numpy(hidden.T[:, :, None].astype(np.float32)), draws).numpy()


def _run(
    choose: Chooser, episodes: int, rng: np.random.Generator
) -> Iterator[tuple[np.ndarray, ...]]:
    """Each week's shares, lockdown weeks left and actions. The week after the last has no actions."""
    hidden, weeks = _start(episodes, rng), np.full(episodes, _BUDGET)
    for left in range(_WEEKS, 0, -1):
        yield hidden, weeks, (actions := choose(hidden, weeks, left))
        hidden = _move(hidden, actions, rng.standard_normal(episodes))
        weeks = _spent(weeks, actions)
    yield hidden, weeks, np.full_like(hidden, np.nan)


def _look_up(values: np.ndarray, hidden: np.ndarray, weeks: np.ndarray) -> np.ndarray:
    return (interpolation(_AXES, hidden) @ values)[np.arange(len(hidden)), weeks]


@lru_cache(maxsize=4)
def _values(gamma: float) -> np.ndarray:
    """(steps left, grid, lockdown weeks left) V*, by backward induction."""
    grid, weeks = np.array([*product(*_AXES)]), np.arange(_BUDGET + 1)
    moves = [
        sum(
            w * interpolation(_AXES, _move(grid, each[None], z)) for z, w in normal_quadrature(1, 5)
        )
        for each in _SETTINGS
    ]
    values = np.full((_WEEKS + 1, len(grid), len(weeks)), -np.inf)
    values[0] = 0
    for left, (action, move) in product(range(_WEEKS), zip(_SETTINGS[:, None], moves, strict=True)):
        q = _reward(grid, action)[:, None] + gamma * (move @ values[left][:, _spent(weeks, action)])
        values[left + 1] = np.maximum(values[left + 1], np.where(weeks >= action[0, 1], q, -np.inf))
    return values
