"""Heating: keep a district's homes comfortable, when most of each action arrives two hours late."""

import numpy as np
from scipy.special import ndtr
from torch import Tensor

from mf_scale.envs.process import Draws
from mf_scale.envs.simulator import Simulator

_DECAY, _WEATHER, _SPREAD = 0.95, 0.2, 0.5
_AT_ONCE, _LATE = 0.1, 0.4
_PUSH = np.array([0.0, -1.0, 1.0])
_COST, _DEADBAND = 0.03, 0.4


class Heating(Simulator):
    """m' = 0.95 m + 0.1 u + 0.4 u'' + 0.2 Z, for the homes' mean distance m from their set point.

    u is this hour's push, and u'' that of two hours ago. The reward is the share of homes within 1
    of their set point, minus a cost. The hidden parameters are m and the last two pushes, which no
    population shows. The operator is a thermostat that ignores them, and so overshoots.
    """

    action_names = ("wait", "turn down", "turn up")
    _axes = (np.sinh(np.linspace(-3.2, 3.2, 257)), np.sort(_PUSH), np.sort(_PUSH))
    _shocks, _nodes = 1, 9

    def _start(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return np.column_stack([rng.uniform(-2, 2, count), np.zeros((count, 2))])

    def _move(self, hidden: np.ndarray, actions: np.ndarray, shocks: np.ndarray) -> np.ndarray:
        (mean, last, before), push = hidden.T, _PUSH[actions]
        mean = _DECAY * mean + _AT_ONCE * push + _LATE * before + _WEATHER * shocks[:, 0]
        return np.column_stack([mean, push, last])

    def _reward(self, hidden: np.ndarray, actions: np.ndarray) -> np.ndarray:
        mean = hidden[:, 0]
        return ndtr((1 - mean) / _SPREAD) - ndtr((-1 - mean) / _SPREAD) - _COST * (actions > 0)

    def _observe(self, hidden: Tensor, draw: Draws) -> Tensor:
        return draw.normal().mul_(_SPREAD).add_(hidden[0])[:, :, None]

    def _operator(self, hidden: np.ndarray) -> np.ndarray:
        return (hidden[:, 0] > _DEADBAND) + 2 * (hidden[:, 0] < -_DEADBAND)
