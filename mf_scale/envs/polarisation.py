"""Polarisation: the state shows in a population's shape, and not in its mean or covariance."""

import numpy as np
import torch
from torch import Tensor

from mf_scale.envs.process import Draws
from mf_scale.envs.simulator import Simulator

_LEAN = np.array([0.0, -0.25, 0.25, 0.0])
_CALM = np.array([0.0, 0.0, 0.0, 0.3])
_COST = np.array([0.0, 0.1, 0.1, 0.4])


class Polarisation(Simulator):
    """Two camps, whose opinions on two topics always have mean 0 and covariance I.

    The hidden parameters are the tilt, from -1 to 1, which sets the camps' sizes, and the rift,
    from 0 to 1, which sets how cleanly they part on the first topic. A tilt grows by itself and
    widens the rift, and both lower the reward.
    """

    action_names = ("wait", "back the left", "back the right", "mediate")
    _axes = (np.linspace(-1, 1, 101), np.linspace(0, 1, 51))
    _shocks = 2

    def _start(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return rng.uniform((-1, 0), (1, 1), size=(count, 2))

    def _move(self, hidden: np.ndarray, actions: np.ndarray, shocks: np.ndarray) -> np.ndarray:
        tilt, rift = hidden.T
        next_tilt = 1.05 * tilt + _LEAN[actions] + 0.1 * shocks[:, 0]
        next_rift = rift + 0.04 + 0.06 * tilt**2 - _CALM[actions] + 0.04 * shocks[:, 1]
        return np.column_stack([next_tilt.clip(-1, 1), next_rift.clip(0, 1)])

    def _reward(self, hidden: np.ndarray, actions: np.ndarray) -> np.ndarray:
        tilt, rift = hidden.T
        return -0.6 * tilt**2 - 0.6 * rift**2 - _COST[actions]

    def _observe(self, hidden: Tensor, draw: Draws) -> Tensor:
        share, blur = 0.5 + 0.35 * hidden[0], 0.6 - 0.4 * hidden[1]
        camp = ((draw.uniform() < share).float() - share) / (share * (1 - share)).sqrt()
        opinion = (1 - blur**2).sqrt() * camp + blur * draw.normal()
        return torch.stack([opinion, draw.normal()], dim=2)
