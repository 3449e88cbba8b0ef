"""Agents for given hidden parameters: a random sample, or a stand-in for the whole population."""

from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from scipy.stats import qmc
from torch import Tensor

from mf_scale.envs.simulator import Simulator

# From (m, k) hidden parameters to (m, agents, d) populations.
Observer = Callable[[np.ndarray], np.ndarray]

WHOLE = 1024
_MOST_DRAWS = 8  # Random numbers that a simulator may ask for, per agent.


def sampled(env: Simulator, agents: int, seed: int) -> Observer:
    generator = torch.Generator().manual_seed(seed)
    return lambda hidden: env._agents(hidden, agents, generator).numpy()


def whole(env: Simulator, agents: int = WHOLE) -> Observer:
    """Agents at Sobol points, whose averages are far nearer the truth than a sample's."""

    def observe(hidden: np.ndarray) -> np.ndarray:
        parameters = torch.tensor(hidden.T, dtype=torch.float32)[:, :, None]
        return env._observe(parameters, _EvenDraws(len(hidden), agents)).numpy()

    return observe


class _EvenDraws:
    """Stands in for a simulator's `Draws`. Each draw takes the next coordinate of the points."""

    def __init__(self, populations: int, agents: int) -> None:
        self._populations, self._coordinates = populations, iter(_sobol_points(agents))

    def uniform(self) -> Tensor:
        return self._for_all(next(self._coordinates))

    def normal(self) -> Tensor:
        return self._for_all(torch.special.ndtri(next(self._coordinates)))

    def _for_all(self, values: Tensor) -> Tensor:
        return values.float().repeat(self._populations, 1)


@cache
def _sobol_points(count: int) -> Tensor:
    """Moved to the middles of their cells, since the first point is otherwise 0."""
    return torch.from_numpy(qmc.Sobol(_MOST_DRAWS, scramble=False).random(count).T + 0.5 / count)
