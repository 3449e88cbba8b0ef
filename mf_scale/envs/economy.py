"""A central bank and households, in the raw units of a survey."""

import math

import numpy as np
import torch
from scipy.special import ndtr
from torch import Tensor

from mf_scale.envs.process import Draws
from mf_scale.envs.simulator import Simulator

_USUAL_DEBT, _DEBT_SPREAD, _DEBT_LIMIT = 40_000, 0.9, 100_000
_BORROWING = np.array([0.0, 0.1, -0.25])
_LAYOFFS = np.array([0.0, -0.07, 0.02])
_COST = np.array([0.0, 0.15, 0.15])


class Economy(Simulator):
    """Columns: debt, an out-of-work flag, a constant, age, a postcode and a commute in metres.

    Only the first two matter. The hidden parameters are the log of the median debt over its usual
    level, the share out of work, and the region's mean age, which differs between episodes and has
    no effect. Debt creeps up and destroys jobs. The reward falls with each household that is
    out of work or deep in debt.
    """

    action_names = ("hold", "cut rates", "raise rates")
    _axes = (np.linspace(-1.5, 1.5, 101), np.linspace(0.02, 0.6, 59))
    _shocks = 2

    def _start(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return rng.uniform((-1.5, 0.02, 35), (1.5, 0.4, 55), size=(count, 3))

    def _move(self, hidden: np.ndarray, actions: np.ndarray, shocks: np.ndarray) -> np.ndarray:
        debt, jobless = hidden.T[:2]
        next_debt = 0.95 * debt + 0.03 + _BORROWING[actions] + 0.08 * shocks[:, 0]
        next_jobless = 0.92 * jobless + 0.018 + 0.015 * debt + _LAYOFFS[actions]
        next_jobless += 0.015 * shocks[:, 1]
        return np.column_stack([next_debt.clip(-1.5, 1.5), next_jobless.clip(0.02, 0.6)])

    def _reward(self, hidden: np.ndarray, actions: np.ndarray) -> np.ndarray:
        debt, jobless = hidden.T[:2]
        overdrawn = ndtr((debt - math.log(_DEBT_LIMIT / _USUAL_DEBT)) / _DEBT_SPREAD)
        return -2 * jobless - overdrawn - _COST[actions]

    def _observe(self, hidden: Tensor, draw: Draws) -> Tensor:
        debt = _USUAL_DEBT * (hidden[0] + _DEBT_SPREAD * draw.normal()).exp()
        columns = [
            debt,
            (draw.uniform() < hidden[1]).float(),
            torch.full_like(debt, 2020),
            hidden[2] + 12 * draw.normal(),
            (10_000 + 90_000 * draw.uniform()).floor(),
            -8000 * (1 - draw.uniform()).log(),
        ]
        return torch.stack(columns, dim=2)

    def _logged_reward(self, hidden: np.ndarray, states: Tensor, actions: np.ndarray) -> np.ndarray:
        burden = 2 * states[:, :, 1] + (states[:, :, 0] > _DEBT_LIMIT)
        return -burden.double().mean(1).numpy(force=True) - _COST[actions]
