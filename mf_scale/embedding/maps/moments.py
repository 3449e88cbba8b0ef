"""A plain summary of a population: each column's mean and spread, with the effect of outliers bounded."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from mf_scale.backends.sums import moments_torch
from mf_scale.backends.sums.choose import choose_sums
from mf_scale.embedding.agent_sample import AgentSample
from mf_scale.runtime.transfers import send
from mf_scale.storage.records import stored

LEAST_VARIANCE = 1e-3  # The square root would magnify the rounding error of a smaller one.


@stored(type="moments")
@dataclass(frozen=True, eq=False)
class Moments:
    """Maps an agent to [u, u^2], where u is its standardised and squashed columns."""

    centre: Tensor
    scales: Tensor
    dtype: torch.dtype
    needs_whole_populations: ClassVar[bool] = False

    @classmethod
    def fit(cls, sample: AgentSample, dtype: torch.dtype) -> "Moments":
        return cls(torch.from_numpy(sample.centre()), torch.from_numpy(sample.scales()), dtype)

    @property
    def features(self) -> int:
        return 2 * len(self.centre)

    def sums(self, values: Tensor, offsets: np.ndarray, weights: Tensor | None) -> Tensor:
        scaling = (send(each, values.device) for each in (self.centre, self.scales))
        return choose_sums(values, weights, self.dtype).moments(values, offsets, weights, *scaling)

    def sampling_variances(self, sample: AgentSample) -> Tensor:
        """(2 d,) the variance of `means_and_spreads` that comes from having N agents only."""
        degrees = torch.from_numpy(sample.sizes - 1).clamp_min(1)[:, None]
        result = self.centre.new_empty(2, len(self.centre))
        for columns in sample.column_blocks():
            centred = torch.from_numpy(sample.agents[..., columns]) - self.centre[columns]
            squashed = moments_torch.squash(centred / self.scales[columns])
            squares = (squashed - squashed.mean(1, keepdim=True)).square()
            variances = squares.mean(1)
            of_spreads = squares.var(1, correction=0) / (4 * (variances + LEAST_VARIANCE))
            result[:, columns] = (torch.stack([variances, of_spreads]) / degrees).mean(1)
        return result.flatten()

    def levels(self, sample: AgentSample) -> Tensor:
        """(p, 2, d) the means and the spreads of the sample's populations."""
        result = self.centre.new_empty(len(sample.agents), 2, len(self.centre))
        for columns in sample.column_blocks():
            centred = torch.from_numpy(sample.agents[..., columns]) - self.centre[columns]
            variances, means = torch.var_mean(
                moments_torch.squash(centred / self.scales[columns]), 1, correction=0
            )
            result[:, :, columns] = torch.stack([means, (variances + LEAST_VARIANCE).sqrt()], dim=1)
        return result

    def influences(self, agents: np.ndarray, levels: Tensor) -> Tensor:
        """(p, k, 2 d) what each of (p, k, d) agents adds to its population's `levels`, to first order."""
        squashed = moments_torch.squash((torch.from_numpy(agents) - self.centre) / self.scales)
        means, spreads = levels.chunk(2, dim=1)
        return torch.cat([squashed, (squashed - means).square() / (2 * spreads)], dim=2)


def means_and_spreads(averaged: Tensor) -> Tensor:
    """(m, 2 d): all the means, then all the spreads, from populations' averages of `Moments`."""
    means, squares = averaged.chunk(2, dim=1)
    spreads = (squares - means * means).relu_().add_(LEAST_VARIANCE).sqrt_()
    return torch.cat([means, spreads], dim=1)
