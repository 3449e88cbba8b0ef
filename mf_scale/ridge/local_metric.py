"""A kernel for what a smooth fit misses, trained on leave-one-out errors among neighbouring rows."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from mf_scale.kernels.stationary import LOG2_E
from mf_scale.ridge.algebra import squared_distances
from mf_scale.ridge.training import Adam, left_out_slope, neighbourhoods
from mf_scale.storage.records import stored

_ROUNDS, _STEPS, _RATE = 8, 20, 0.15  # Each round finds its blocks by the metric so far.
_FIRST_SHAPE = -1.0, 1.0, -1.0
_HOPELESS = 0.99  # Of the squared residuals, once half of the rounds are done.
_LEAST_NOISE = 1e-4


@stored()
@dataclass(frozen=True, eq=False)
class LocalMetric:
    """A Matern 3/2 kernel plus an exponential one, on columns whose tails are drawn in.

    Attributes:
        rates: the logarithm of one over each column's lengthscale.
        shape: the logarithms of the exponential kernel's variance and rate, and of the noise's variance.
    """

    centre: Tensor
    scales: Tensor
    rates: Tensor
    shape: Tensor

    @classmethod
    def first(cls, sample: Tensor) -> "LocalMetric":
        """A rare flag must not look far away, so no scale is under a sixth of most values' range."""
        low, centre, high = sample.quantile(sample.new_tensor([0.001, 0.5, 0.999]), dim=0)
        scales = sample.clamp(low, high).std(0).maximum((high - low) / 6)
        scales = scales.where(scales > 0, sample.new_tensor(math.inf))
        rates = torch.full_like(centre, 1 - math.log(max(int(scales.isfinite().sum()), 1)) / 2)
        return cls(centre, scales, rates, sample.new_tensor(_FIRST_SHAPE))

    @property
    def prior(self) -> Tensor:
        return 1 + self.shape[0].exp()

    @property
    def noise(self) -> Tensor:
        return self.shape[2].exp() + _LEAST_NOISE * self.prior

    def standardised(self, points: Tensor) -> Tensor:
        standard = (points - self.centre) / self.scales
        return standard / (1 + standard * standard / 4).sqrt().sqrt()

    def scaled(self, standard: Tensor) -> Tensor:
        return standard.double() * self.rates.exp()

    def kernel(self, squares: Tensor) -> Tensor:
        """From the squared distances between scaled points."""
        r, (rough, rate, _) = squares.clamp(1e-12, 2500).sqrt(), self.shape.exp()
        smooth = (1 + r) * (-LOG2_E * r).exp2()
        return smooth + rough * (-LOG2_E * rate * r).clamp_min(-100).exp2()

    def system(self, scaled: Tensor, weights: Tensor) -> Tensor:
        return self.kernel(squared_distances(scaled, scaled)) + (self.noise / weights).diag()

    def trained(
        self, standard: Tensor, residuals: Tensor, weights: Tensor, seed: int
    ) -> "LocalMetric | None":
        """By Adam. It gives up if the neighbours of a row seem to say nothing about its residual."""
        rng, metric = np.random.default_rng([seed, 30]), self
        adam = Adam(_ROUNDS * _STEPS, _RATE)
        for done in range(1, 1 + _ROUNDS):
            middles = torch.from_numpy(rng.integers(len(standard), size=_STEPS))
            blocks, left = neighbourhoods(standard, metric.rates.exp(), middles), 0.0
            for rows in blocks:
                loss, slope = metric._slope(standard[rows], residuals[rows], weights[rows])
                rates, shape = adam.move(slope).tensor_split([len(self.rates)])
                metric = replace(self, rates=metric.rates + rates, shape=metric.shape + shape)
                left += loss
            before = (weights[blocks] * residuals[blocks].square().sum(2)).sum()
            if done >= _ROUNDS // 2 and not left < _HOPELESS * before:
                return None
        return metric

    @torch.inference_mode(False)
    @torch.enable_grad()
    def _slope(self, standard: Tensor, residuals: Tensor, weights: Tensor) -> tuple[float, Tensor]:
        """A block's sum of squared leave-one-out errors, and the gradient of its logarithm."""
        tried = [each.clone().requires_grad_() for each in (self.rates, self.shape)]
        metric, weights = replace(self, rates=tried[0], shape=tried[1]), weights.clone()
        system = metric.system(metric.scaled(standard.clone()), weights)
        loss, by_entry = left_out_slope(system.detach(), residuals, weights)
        return loss, torch.cat(torch.autograd.grad((system * by_entry).sum(), tried))
