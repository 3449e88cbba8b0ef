"""An epidemic with a lockdown switch."""

import numpy as np
import torch
from torch import Tensor

from mf_scale.envs.process import Draws
from mf_scale.envs.simulator import Simulator

_CONTACT = np.array([1.2, 0.2])
_COST = np.array([0.0, 0.3])
_RECOVERY, _WANING, _IMPORTED, _CAPACITY = 0.25, 0.06, 0.01, 0.2


class Epidemic(Simulator):
    """People are susceptible, infected or immune, and show a noisy viral load and antibody level.

    The hidden parameters are the infected and the immune share. A lockdown cuts contacts at a
    cost. Illness costs the infected share, and five times as much above the hospitals' capacity.
    """

    action_names = ("stay open", "lock down")
    _axes = (np.linspace(0, 1, 161) ** 2, np.linspace(0, 1, 81))
    _shocks, _nodes = 1, 9

    def _start(self, count: int, rng: np.random.Generator) -> np.ndarray:
        infected, immune = rng.uniform((0, 0), (0.6, 1), size=(count, 2)).T
        return np.column_stack([infected, immune * (1 - infected)])

    def _move(self, hidden: np.ndarray, actions: np.ndarray, shocks: np.ndarray) -> np.ndarray:
        return spread(hidden, _CONTACT[actions], shocks[:, 0])

    def _reward(self, hidden: np.ndarray, actions: np.ndarray) -> np.ndarray:
        return -illness(hidden) - _COST[actions]

    def _observe(self, hidden: Tensor, draw: Draws) -> Tensor:
        return surveyed(hidden, draw)


def spread(hidden: np.ndarray, contact: np.ndarray, shock: np.ndarray | float) -> np.ndarray:
    """The infected and the immune share, one step later."""
    infected, immune = hidden.T
    exposure = contact * np.exp(0.2 * shock) * (infected + _IMPORTED)
    caught = (1 - infected - immune).clip(min=0) * -np.expm1(-exposure)
    recovered = _RECOVERY * infected
    return np.column_stack([infected + caught - recovered, (1 - _WANING) * immune + recovered])


def illness(hidden: np.ndarray) -> np.ndarray:
    infected = hidden[:, 0]
    return infected + 4 * (infected - _CAPACITY).clip(min=0)


def surveyed(hidden: Tensor, draw: Draws) -> Tensor:
    status = draw.uniform()
    load = 0.5 * draw.normal() + 3 * (status < hidden[0])
    antibodies = 0.5 * draw.normal() + 2 * (status > 1 - hidden[1])
    return torch.stack([load, antibodies], dim=2)
