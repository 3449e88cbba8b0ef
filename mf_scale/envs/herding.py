"""Herding: keep a drifting crowd inside |x| < 1."""

from functools import cache

import numpy as np
import torch
from scipy.interpolate import RegularGridInterpolator
from scipy.sparse import csr_array
from scipy.special import ndtr
from torch import Tensor

from mf_scale.envs.simulator import Simulator

_GAMMA = 0.9
_DECAY, _SHARED_NOISE, _PRIVATE_NOISE = 0.95, 0.2, 0.3
_PULL = np.array([1.0, 1.0, 1.0, 0.6])
_PUSH = np.array([0.0, -0.4, 0.4, 0.0])
_COST = np.array([0.0, 0.05, 0.05, 0.25])

# Always pushing one way settles the mean at +-8.
_MEANS = np.linspace(-12, 12, 481)
_SPREADS = np.linspace(0.05, 3, 60)


class Herding(Simulator):
    """x' = 0.95 (m + k (x - m)) + u + 0.2 Z + 0.3 e, for population mean m.

    Z is a shared and e a private standard normal, and the action sets k, u and a cost. The reward
    is the share of agents with |x| < 1, minus the cost. A Gaussian population stays Gaussian, so the
    hidden parameters are (mean, spread). They start uniform on |m| <= 2 and 0.3 to 1.5.
    """

    gamma = _GAMMA
    action_names = ("wait", "push down", "push up", "gather")

    def optimal_q(self, hidden: np.ndarray) -> np.ndarray:
        return _optimal_q()(hidden)

    def _start(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return rng.uniform((-2, 0.3), (2, 1.5), size=(count, 2))

    def _advance(
        self, hidden: np.ndarray, actions: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        mean, spread = _drift(hidden[:, 0], hidden[:, 1], actions)
        return np.column_stack([mean + _SHARED_NOISE * rng.standard_normal(len(mean)), spread])

    def _observe(self, hidden: np.ndarray, agents: int, generator: torch.Generator) -> Tensor:
        shape, device = (len(hidden), agents, 1), generator.device
        mean, spread = torch.tensor(hidden.T, dtype=torch.float32, device=device)[:, :, None, None]
        noise = torch.randn(shape, generator=generator, dtype=torch.float32, device=device)
        return noise.mul_(spread).add_(mean)

    def _logged_reward(self, states: Tensor, actions: np.ndarray) -> np.ndarray:
        inside = ((states > -1) & (states < 1)).count_nonzero((1, 2))
        return inside.numpy(force=True) / states.shape[1] - _COST[actions]


def _drift(
    mean: np.ndarray, spread: np.ndarray, action: np.ndarray | int
) -> tuple[np.ndarray, np.ndarray]:
    """The next mean, before the shared noise, and the next spread."""
    return _DECAY * mean + _PUSH[action], np.hypot(_DECAY * _PULL[action] * spread, _PRIVATE_NOISE)


@cache
def _optimal_q() -> RegularGridInterpolator:
    """Value iteration on a grid. Mean and spread move independently, so each has its own matrix."""
    inside = ndtr((1 - _MEANS[:, None]) / _SPREADS) - ndtr((-1 - _MEANS[:, None]) / _SPREADS)
    moves = []
    for action in range(len(_COST)):
        mean, spread = _drift(_MEANS, _SPREADS, action)
        density = np.exp(-0.5 * ((_MEANS - mean[:, None]) / _SHARED_NOISE) ** 2)
        density[density < 1e-12] = 0
        interpolation = np.maximum(0, 1 - np.abs(_SPREADS - spread[:, None]) / np.diff(_SPREADS)[0])
        moves.append(
            (csr_array(density / density.sum(axis=1, keepdims=True)), csr_array(interpolation))
        )
    q = np.zeros((len(_COST), *inside.shape))
    for _ in range(130):  # Leaves an error of 1e-5.
        best = q.max(axis=0)
        future = np.stack([by_mean @ best @ by_spread.T for by_mean, by_spread in moves])
        q = inside - _COST[:, None, None] + _GAMMA * future
    return RegularGridInterpolator((_MEANS, _SPREADS), np.moveaxis(q, 0, -1))
