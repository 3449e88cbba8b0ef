"""A decision process on the few hidden parameters that describe a population."""

from abc import abstractmethod
from functools import lru_cache

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from mf_scale.envs.environment import Environment
from mf_scale.envs.grid import interpolation, normal_quadrature, solve_q


class Process(Environment):
    """The methods that define a problem, and the optimal Q that follows from them.

    The first hidden parameters have one grid axis each. Any others only change how the agents look,
    and stay constant during an episode.
    """

    _axes: tuple[np.ndarray, ...]
    _shocks: int
    _nodes = 5  # The number of quadrature points for each shock.

    @abstractmethod
    def _start(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """(count, k) hidden parameters from the starting distribution."""

    @abstractmethod
    def _move(self, hidden: np.ndarray, actions: np.ndarray, shocks: np.ndarray) -> np.ndarray:
        """The gridded parameters one step later, given (m, `_shocks`) standard normals."""

    @abstractmethod
    def _reward(self, hidden: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """The reward of the whole population."""

    @abstractmethod
    def _observe(self, hidden: Tensor, draw: "Draws") -> Tensor:
        """(m, agents, d) independent agents, given float32 parameters as (k, m, 1)."""

    def _logged_reward(self, hidden: np.ndarray, states: Tensor, actions: np.ndarray) -> np.ndarray:
        """The reward that goes in the log, which may be measured on the observed agents."""
        return self._reward(hidden, actions)

    def _ends(self, hidden: np.ndarray) -> np.ndarray:
        """Whether reaching these parameters ends the episode."""
        return np.zeros(len(hidden), dtype=bool)

    def optimal_q(self, hidden: np.ndarray) -> np.ndarray:
        """(m, A) values of Q* for (m, k) hidden parameters."""
        return interpolation(self._axes, np.asarray(hidden)) @ _q_on_grid(type(self), self.gamma)

    def _begin(self, rng: np.random.Generator) -> np.ndarray:
        return self._enter(self._start(1, rng), rng)

    def _act(self, action: int, rng: np.random.Generator) -> tuple[np.ndarray, float, bool]:
        actions = np.array([action])
        reward = float(self._logged_reward(self._hidden, self._seen, actions)[0])
        observation = self._enter(self._advance(self._hidden, actions, rng), rng)
        return observation, reward, bool(self._ends(self._hidden)[0])

    def _enter(self, hidden: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        generator = torch.Generator("cpu").manual_seed(int(rng.integers(2**63)))
        self._hidden, self._seen = hidden, self._agents(hidden, self.agents, generator)
        return self._seen[0].numpy().copy()

    def _advance(
        self, hidden: np.ndarray, actions: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        moved = self._move(hidden, actions, rng.standard_normal((len(hidden), self._shocks)))
        return np.column_stack([moved, hidden[:, len(self._axes) :]])

    def _agents(self, hidden: np.ndarray, agents: int, generator: torch.Generator) -> Tensor:
        parameters = torch.tensor(hidden.T, dtype=torch.float32, device=generator.device)
        return self._observe(parameters[:, :, None], Draws((len(hidden), agents), generator))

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
def _q_on_grid(kind: type[Process], gamma: float) -> np.ndarray:
    """The optimal Q on the grid. Solving takes seconds, so all instances share the result."""
    return kind(gamma)._solve()


class Draws:
    """Fresh float32 random numbers, one for each agent of each population."""

    def __init__(self, shape: tuple[int, int], generator: torch.Generator) -> None:
        self._shape, self._generator = shape, generator

    def normal(self) -> Tensor:
        return self._empty().normal_(generator=self._generator)

    def uniform(self) -> Tensor:
        return self._empty().uniform_(generator=self._generator)

    def _empty(self) -> Tensor:
        return torch.empty(self._shape, dtype=torch.float32, device=self._generator.device)
