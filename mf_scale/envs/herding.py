"""Herding: keep a drifting crowd inside |x| < 1."""

import numpy as np
from scipy.special import ndtr
from torch import Tensor

from mf_scale.envs.process import Draws
from mf_scale.envs.simulator import Simulator

_DECAY, _SHARED_NOISE, _PRIVATE_NOISE = 0.95, 0.2, 0.3
_PULL = np.array([1.0, 1.0, 1.0, 0.6])
_PUSH = np.array([0.0, -0.4, 0.4, 0.0])
COST = np.array([0.0, 0.05, 0.05, 0.25])


class Herding(Simulator):
    """x' = 0.95 (m + k (x - m)) + u + 0.2 Z + 0.3 e, for population mean m.

    Z is a shared and e a private standard normal, and the action sets k, u and a cost. The reward
    is the share of agents with |x| < 1, minus the cost. A Gaussian population stays Gaussian, so the
    hidden parameters are (mean, spread).
    """

    action_names = ("wait", "push down", "push up", "gather")
    # Always pushing one way settles the mean at +-8.
    _axes = (np.sinh(np.linspace(-3.2, 3.2, 257)), np.linspace(0.25, 2, 71))
    _shocks, _nodes = 1, 9

    def _start(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return rng.uniform((-2, 0.3), (2, 1.5), size=(count, 2))

    def _move(self, hidden: np.ndarray, actions: np.ndarray, shocks: np.ndarray) -> np.ndarray:
        mean = _DECAY * hidden[:, 0] + _PUSH[actions] + _SHARED_NOISE * shocks[:, 0]
        spread = np.hypot(_DECAY * _PULL[actions] * hidden[:, 1], _PRIVATE_NOISE)
        return np.column_stack([mean, spread])

    def _reward(self, hidden: np.ndarray, actions: np.ndarray) -> np.ndarray:
        mean, spread = hidden.T[:2]
        return ndtr((1 - mean) / spread) - ndtr((-1 - mean) / spread) - COST[actions]

    def _observe(self, hidden: Tensor, draw: Draws) -> Tensor:
        return draw.normal().mul_(hidden[1]).add_(hidden[0])[:, :, None]

    def _logged_reward(self, hidden: np.ndarray, states: Tensor, actions: np.ndarray) -> np.ndarray:
        inside = ((states > -1) & (states < 1)).count_nonzero((1, 2))
        return inside.numpy(force=True) / states.shape[1] - COST[actions]
