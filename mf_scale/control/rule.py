"""A rule that gives each agent its chances of each action, from its state and its population."""

from dataclasses import dataclass

import torch
from torch import Tensor

from mf_scale.storage.records import stored

_DIRECTIONS, _REACH = 6, 3.0


@stored()
@dataclass(frozen=True, eq=False)
class Outline:
    """A constant, and the few standardised directions in which logged populations differ most."""

    centre: Tensor
    directions: Tensor

    @classmethod
    def fit(cls, means: Tensor, smooth: slice) -> "Outline":
        centre = means.mean(0)
        _, strengths, axes = torch.linalg.svd((means - centre)[:, smooth], full_matrices=False)
        # The floor keeps a direction in which the log barely moved from being magnified.
        directions = (axes.T / (strengths / len(means) ** 0.5).clamp_min(0.1))[:, :_DIRECTIONS]
        rest = means.new_zeros(len(centre) - len(directions), directions.shape[1])
        return cls(centre, torch.cat([directions, rest]))

    def applied(self, weights: Tensor, means: Tensor) -> Tensor:
        """(m, A, D) weights on an agent's features, which give its logits in each population.

        Each direction scales one (A, D) slice of `weights`. The last slice weighs the population's own
        features instead, and shifts all its agents' logits alike, as a price would.
        """
        shifts = (means - self.centre) @ weights[-1].T
        own = torch.tensordot(self(means), weights[:-1], 1)
        return own + torch.nn.functional.pad(shifts[:, :, None], (0, own.shape[2] - 1))

    def __call__(self, means: Tensor) -> Tensor:
        along = ((means - self.centre) @ self.directions / _REACH).tanh()
        return torch.nn.functional.pad(along, (1, 0), value=1.0)
