"""Logged agents who, reweighted, stand for any population. They are people, so none is ever saved."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from mf_scale.control.features import AgentFeatures
from mf_scale.data.arrays import to_floats
from mf_scale.ridge.algebra import identity

_ROWS, _PARTICLES = 2**14, 512


@dataclass(frozen=True, eq=False)
class Particles:
    """Distinct agents, their (M, D) features, and the (M,) share of the log that each is."""

    states: np.ndarray
    agents: Tensor
    shares: Tensor

    @classmethod
    def of(cls, sample: np.ndarray, features: AgentFeatures) -> "Particles":
        """Those with unusual features are drawn more often."""
        states, counts = np.unique(sample[:_ROWS], axis=0, return_counts=True)
        agents, shares = features(to_floats(states)), torch.from_numpy(counts / counts.sum())
        if len(agents) <= _PARTICLES:
            return cls(states, agents, shares)
        weights = shares * agents.square().sum(1)
        ends = (weights / weights.sum()).cumsum(0) * _PARTICLES + 0.5
        copies = ends.floor().diff(prepend=ends.new_zeros(1))
        shares, kept = copies * shares / weights, copies > 0
        return cls(states[kept.numpy()], agents[kept], (shares / shares.sum())[kept])

    def masses(self, means: Tensor, masses: Tensor, sweeps: int) -> Tensor:
        """Weights near `masses` that nearly give these embeddings. None is negative, so no run diverges."""
        for _ in range(sweeps):
            masses = torch.addmm(masses, means - masses @ self.agents, self._spread).relu()
        return masses / masses.sum(1, keepdim=True).clamp_min(1e-6)

    @cached_property
    def _spread(self) -> Tensor:
        """(D, M) the least change of the weights that moves each feature's mean by one."""
        weighted = self.agents.T * self.shares
        gram = weighted @ self.agents
        return torch.linalg.solve(gram + 1e-4 * identity(gram), weighted)
