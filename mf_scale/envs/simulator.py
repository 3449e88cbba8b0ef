"""A process with a few actions: its optimal Q, its logs, and the values of policies."""

from collections.abc import Callable
from functools import lru_cache, partial
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from mf_scale.data.arrays import Array
from mf_scale.data.labels import plain_action
from mf_scale.data.transitions import Transitions
from mf_scale.envs.acting import stepper
from mf_scale.envs.collecting import WEIGHT_LEFT_OUT
from mf_scale.envs.grid import interpolation, normal_quadrature, solve_q
from mf_scale.envs.process import Process
from mf_scale.errors import InputError
from mf_scale.runtime.devices import CPU, resolve_device
from mf_scale.runtime.memory import Budget
from mf_scale.runtime.options import checked_seed, whole_number

# A policy that sees the (m, k) hidden parameters and gives (m,) actions.
Chooser = Callable[[np.ndarray], np.ndarray]

_EPISODES_WITHOUT_AGENTS = 4096


class _Runs(NamedTuple):
    """One row per visited population, in episode order. An episode's last row has no action."""

    hidden: np.ndarray
    actions: np.ndarray
    is_step: np.ndarray
    terminals: np.ndarray


class Simulator(Process):
    """A process with infinitely many agents, of which a log or a policy sees only a sample.

    Attributes:
        action_names: what the actions 0, 1 and so on stand for.
    """

    _axes: tuple[np.ndarray, ...]  # Of the grid, one for each parameter that moves.
    _nodes = 5  # The number of quadrature points for each shock.

    def sample(
        self, n: int, agents: int, seed: int = 0, device: str | torch.device = "cpu"
    ) -> Transitions:
        """Log uniformly random actions, with `agents` seen in each population.

        Returns:
            `n` independent transitions.
        """
        n, agents = whole_number("n", n), whole_number("agents", agents)
        rng, generator = self._prepare_log(2 * n, agents, seed, device)
        hidden = self._start(n, rng)
        actions = rng.integers(len(self.action_names), size=n)
        states = self._agents(hidden, agents, generator)
        after = self._advance(hidden, actions, rng)
        next_states = self._agents(after, agents, generator)
        rewards = self._logged_reward(hidden, states, actions)
        ends = self._ends(after)
        return Transitions(_for_user(states), actions, rewards, _for_user(next_states), ends)

    def sample_trajectories(
        self,
        n: int,
        agents: int,
        seed: int = 0,
        device: str | torch.device = "cpu",
        *,
        explore: float = 0.1,
        length: int = 40,
    ) -> Transitions:
        """Log the operator.

        Unless a simulator has its own, the operator knows the hidden parameters and acts optimally.
        A share `explore` of the actions is uniformly random.

        Returns:
            `n` transitions, in episodes of up to `length` steps.
        """
        n, agents = whole_number("n", n), whole_number("agents", agents)
        length = whole_number("length", length)
        _require_share(explore)
        rng, generator = self._prepare_log(n + n // length, agents, seed, device)
        runs: list[_Runs] = []
        while (missing := n - sum(int(run.is_step.sum()) for run in runs)) > 0:
            runs.append(self._run_operator(missing, length, explore, rng))
        hidden, actions, is_step, terminals = map(np.concatenate, zip(*runs, strict=True))
        states = self._agents(hidden, agents, generator)
        return Transitions.from_trajectories(
            _for_user(states),
            actions[is_step],
            self._logged_reward(hidden, states, actions)[is_step],
            episodes=np.cumsum(~is_step) - ~is_step,
            terminals=terminals[is_step],
        )

    def optimal_q(self, hidden: np.ndarray) -> np.ndarray:
        """Look up Q* for (m, k) hidden parameters.

        Returns:
            An (m, A) array.
        """
        return interpolation(self._axes, np.asarray(hidden)) @ _q_on_grid(type(self), self.gamma)

    def optimal_value(self) -> float:
        """Score the best policy, which sees the hidden parameters.

        Returns:
            The mean of V* over the starting distribution.
        """
        starts = self._start(2**16, np.random.default_rng(0))
        return float(self.optimal_q(starts).max(axis=1).mean())

    def operator_value(self, *, explore: float = 0.1, seed: int = 0) -> float:
        """Score the operator of `sample_trajectories`.

        Returns:
            Its `value`.
        """
        _require_share(explore)
        rng = np.random.default_rng([checked_seed(seed), 2])
        choose = partial(self._exploring, explore=explore, rng=rng)
        return self.optimal_value() - self._shortfall(choose, _EPISODES_WITHOUT_AGENTS, seed)

    def value(
        self, policy: Any, *, episodes: int = 256, agents: int = 1000, seed: int = 0
    ) -> float:
        """Score a policy in closed loop.

        `policy` is a fitted model, a function from (m, agents, d) populations to m actions, or one
        action to take always. A model's controller acts in `episodes` runs, seeing `agents` agents
        at each step.

        Returns:
            The expected discounted return, from the starting distribution.
        """
        episodes, agents = whole_number("episodes", episodes), whole_number("agents", agents)
        seed = checked_seed(seed)
        decide = stepper(policy)
        if not callable(decide):
            always = np.full(_EPISODES_WITHOUT_AGENTS, plain_action(policy))
            return self.optimal_value() - self._shortfall(lambda _: always, len(always), seed)
        return float(self.returns(decide, episodes, agents, seed).mean())

    def regret(
        self, policy: Any, *, episodes: int = 256, agents: int = 1000, seed: int = 0
    ) -> float:
        """Compare a policy with the best. The arguments are those of `value`.

        Returns:
            The value lost, scaled to be 0 for the optimum and 1 for uniformly random actions.
        """
        value = self.value(policy, episodes=episodes, agents=agents, seed=seed)
        rng, runs = np.random.default_rng([seed, 2]), _EPISODES_WITHOUT_AGENTS
        actions = len(self.action_names)
        lost_at_random = self._shortfall(lambda _: rng.integers(actions, size=runs), runs, seed)
        return (self.optimal_value() - value) / lost_at_random

    def returns(
        self, decide: Callable[[np.ndarray], Any], episodes: int, agents: int, seed: int
    ) -> np.ndarray:
        """One estimate of `value` per episode, for a function from populations to actions."""
        generator = torch.Generator(CPU).manual_seed(seed)

        def choose(hidden: np.ndarray) -> np.ndarray:
            return np.asarray(decide(self._agents(hidden, agents, generator).numpy()))

        return self.optimal_value() - self._shortfalls(choose, episodes, seed)

    def _prepare_log(
        self, populations: int, agents: int, seed: int, device: str | torch.device
    ) -> tuple[np.random.Generator, torch.Generator]:
        """Check that the log fits in memory, and seed the hidden parameters and the agents."""
        rng, device = np.random.default_rng(checked_seed(seed)), resolve_device(device)
        one_agent = self._agents(self._start(1, np.random.default_rng(0)), 1, torch.Generator(CPU))
        if populations * agents * one_agent.nbytes > Budget.parse("auto", device).size:
            raise InputError(
                f"{populations:,} populations of {agents:,} agents do not fit in memory; ask for fewer."
            )
        return rng, torch.Generator(device).manual_seed(int(rng.integers(2**63)))

    def _operator(self, hidden: np.ndarray) -> np.ndarray:
        return self.optimal_q(hidden).argmax(axis=1)

    def _exploring(
        self, hidden: np.ndarray, explore: float, rng: np.random.Generator
    ) -> np.ndarray:
        at_random = rng.integers(len(self.action_names), size=len(hidden))
        return np.where(rng.random(len(hidden)) < explore, at_random, self._operator(hidden))

    def _run_operator(
        self, most: int, length: int, explore: float, rng: np.random.Generator
    ) -> _Runs:
        """Run the operator for `most` transitions, or for fewer if some episodes end early."""
        count, length = -(-most // length), min(length, most)
        hidden = [self._start(count, rng)]
        actions = np.zeros((count, length + 1), dtype=np.int64)
        ends = np.zeros_like(actions, dtype=bool)
        for step in range(length):
            actions[:, step] = self._exploring(hidden[-1], explore, rng)
            hidden.append(self._advance(hidden[-1], actions[:, step], rng))
            ends[:, step] = self._ends(hidden[-1])
        is_step = (ends.cumsum(axis=1) == ends) & (np.arange(length + 1) < length)
        is_step &= is_step.cumsum().reshape(is_step.shape) <= most
        is_seen = is_step | np.roll(is_step, 1, axis=1)
        return _Runs(*(table[is_seen] for table in (np.stack(hidden, 1), actions, is_step, ends)))

    def _shortfall(self, choose: Chooser, episodes: int, seed: int) -> float:
        return float(self._shortfalls(choose, episodes, seed).mean())

    def _shortfalls(self, choose: Chooser, episodes: int, seed: int) -> np.ndarray:
        """V* minus the policy's value, as the discounted sum of V* - Q* along its own runs.

        The two are equal in expectation, and this sum varies far less than a difference of returns.
        """
        rng = np.random.default_rng([seed, 1])  # Independent of the numbers that `sample` draws.
        hidden, last = self._start(episodes, rng), len(self.action_names) - 1
        lost, weights = np.zeros(episodes), np.ones(episodes)
        while weights.max() > WEIGHT_LEFT_OUT:
            actions = choose(hidden)
            if actions.shape != (episodes,) or not np.isin(actions, range(last + 1)).all():
                raise InputError(f"policy must give each population one action from 0 to {last}.")
            actions, q = actions.astype(np.int64), self.optimal_q(hidden)
            lost += weights * (q.max(axis=1) - q[np.arange(episodes), actions])
            hidden = self._advance(hidden, actions, rng)
            weights *= self.gamma * ~self._ends(hidden)
        return lost

    def _solve(self) -> np.ndarray:
        grid = np.stack(np.meshgrid(*self._axes, indexing="ij"), -1).reshape(-1, len(self._axes))
        rewards, moves = [], []
        for action in range(len(self.action_names)):
            actions, move = np.full(len(grid), action), csr_array((len(grid), len(grid)))
            for shock, weight in normal_quadrature(self._shocks, self._nodes):
                moved = self._move(grid, actions, np.tile(shock, (len(grid), 1)))
                move += interpolation(self._axes, moved) * (weight * ~self._ends(moved))[:, None]
            rewards.append(self._reward(grid, actions))
            moves.append(move)
        return solve_q(np.column_stack(rewards), moves, self.gamma)


@lru_cache(maxsize=16)
def _q_on_grid(kind: type[Simulator], gamma: float) -> np.ndarray:
    """The optimal Q on the grid. Solving takes seconds, so all instances share the result."""
    return kind(gamma)._solve()


def _require_share(explore: float) -> None:
    if not (isinstance(explore, Real) and 0 <= explore <= 1):
        raise InputError(f"explore is {explore!r}; give a share from 0 to 1.")


def _for_user(states: Tensor) -> Array:
    return states.numpy() if states.device == CPU else states
