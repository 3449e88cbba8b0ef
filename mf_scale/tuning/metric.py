"""Learning a lengthscale for each column, by stochastic descent on the left-out errors of blocks."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mf_scale.kernels.stationary import Radial
from mf_scale.ridge.algebra import squared_distances
from mf_scale.ridge.training import BLOCK, Adam, left_out_slope, neighbourhoods
from mf_scale.tuning.row_sample import RowSample
from mf_scale.tuning.search import GRID, GROUP_DEVIATION, crowding

_ROUNDS, _STEPS, _RATE = 10, 10, 0.2  # Each round finds its blocks by the lengthscales so far.
_FIRST_NOISE = 0.08
_NOISES, _SCALES, _FACTORS = (-14, 3), (-5, 3), (-7, 7)  # As logarithms.


class Metric(NamedTuple):
    """`position` has the logarithms of the noise, of a factor on all `units`, and of one on each."""

    kernel: Radial
    units: Tensor
    position: Tensor

    @classmethod
    def first(cls, kernel: Radial, units: Tensor) -> "Metric":
        return cls(
            kernel, units, units.new_tensor([math.log(_FIRST_NOISE)] + [0] * (1 + len(units)))
        )

    @property
    def lengthscales(self) -> Tensor:
        return self.units * (self.position[1] + self.position[2:]).exp()

    @property
    def tuned(self) -> Radial:
        return self.kernel.with_lengthscale(self.lengthscales.tolist())

    def trained(self, sample: RowSample, local: float, seed: int) -> "Metric":
        """On centred rows. The share `local` of the blocks are neighbours, and the rest are random.

        Neighbours show the fine detail that many rows can resolve, and random rows the broad shape.
        """
        rng, metric, adam = np.random.default_rng([seed, 31]), self, Adam(_ROUNDS * _STEPS, _RATE)
        bounds = self.units.new_tensor([_NOISES, _SCALES] + [_FACTORS] * len(self.units)).T
        count, apart = len(sample.rows), sample.independent
        pull = 2 * crowding(len(self.units), apart) / GROUP_DEVIATION**2 / apart
        for _ in range(_ROUNDS):
            drawn = [rng.choice(count, min(BLOCK, count), replace=False) for _ in range(_STEPS)]
            blocks = torch.as_tensor(np.stack(drawn), device=self.units.device)
            near = slice(None, None, round(1 / local))
            blocks[near] = neighbourhoods(sample.rows, 1 / metric.lengthscales, blocks[near, 0])
            for rows in blocks:
                slope = metric.slope(sample.take(rows))
                slope[2:] += pull * metric.position[2:]
                metric = metric._replace(
                    position=(metric.position + adam.move(slope)).clamp(*bounds)
                )
        return metric._replace(position=(metric.position * GRID).round() / GRID)

    def slope(self, block: RowSample) -> Tensor:
        """Of the logarithm of the block's squared left-out errors."""
        points, noise = block.rows / self.lengthscales, self.position[0].exp() / block.weights
        points -= points.median(0).values
        squares = squared_distances(points, points).fill_diagonal_(0).mul_(self.kernel.stretch)
        system = self.kernel.profile(squares.clone())
        system.diagonal().add_(noise)
        _, by_entry = left_out_slope(system, block.targets, block.weights, block.groups)
        by_noise, pulls = noise @ by_entry.diagonal(), self.kernel.slope(squares).mul_(by_entry)
        by_column = 2 * (pulls.sum(1) @ points.square() - (points * (pulls @ points)).sum(0))
        return torch.cat([torch.stack([by_noise, by_column.sum()]), by_column])
