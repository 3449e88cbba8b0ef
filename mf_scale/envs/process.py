"""A decision process on the few hidden parameters that describe a population."""

from abc import abstractmethod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mf_scale.envs.environment import Environment
from mf_scale.runtime.options import whole_number


class Process(Environment):
    """The methods that define a problem, and its steps as an environment."""

    _shocks: int

    @abstractmethod
    def _start(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """(count, k) hidden parameters from the starting distribution."""

    @abstractmethod
    def _move(self, hidden: np.ndarray, actions: np.ndarray, shocks: np.ndarray) -> np.ndarray:
        """The first parameters one step later, given (m, `_shocks`) standard normals.

        Any others only change how the agents look, and stay constant during an episode.
        """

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

    def _begin(self, rng: np.random.Generator) -> np.ndarray:
        return self._enter(self._start(1, rng), rng)

    def _act(self, action: Any, rng: np.random.Generator) -> tuple[np.ndarray, float, bool]:
        actions = np.array([action])
        reward = float(self._logged_reward(self._hidden, self._seen, actions)[0])
        observation = self._enter(self._advance(self._hidden, actions, rng), rng)
        return observation, reward, bool(self._ends(self._hidden)[0])

    def _enter(self, hidden: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        self._hidden, self._seen = hidden, self._survey(hidden, self.agents, rng)
        return self._seen[0].numpy().copy()

    def _advance(
        self, hidden: np.ndarray, actions: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        moved = self._move(hidden, actions, rng.standard_normal((len(hidden), self._shocks)))
        return np.column_stack([moved, hidden[:, moved.shape[1] :]])

    def _survey(self, hidden: np.ndarray, agents: int, rng: np.random.Generator) -> Tensor:
        generator = torch.Generator("cpu").manual_seed(int(rng.integers(2**63)))
        return self._agents(hidden, whole_number("agents", agents), generator)

    def _agents(self, hidden: np.ndarray, agents: int, generator: torch.Generator) -> Tensor:
        parameters = torch.tensor(hidden.T, dtype=torch.float32, device=generator.device)
        return self._observe(parameters[:, :, None], Draws((len(hidden), agents), generator))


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
