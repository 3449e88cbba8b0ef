"""Regression calibration: the expected embedding of a whole population, given a sample's.

A regression on the sample's own embedding would use other features to cancel its noise, and the planner
would take those for causes.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from mf_scale.control.sums import StepSums
from mf_scale.ridge.algebra import identity, largest_ratios, second_moments
from mf_scale.storage.records import stored


@stored()
@dataclass(frozen=True, eq=False)
class Calibration:
    """In each of the `directions`, one agent has a variance of 1, and whole populations have `signal`."""

    centre: Tensor
    directions: Tensor
    back: Tensor
    signal: Tensor

    @classmethod
    def fit(cls, sums: StepSums) -> "Calibration":
        flat, inverse = sums.joint.flatten(1), 1 / sums.counts.clamp_min(1)
        # The Gram matrices are of those who stayed, so the means must be too.
        within = torch.block_diag(*sums.grams.mean(0)) - second_moments(
            sums.grams[:, :, 0].flatten(1)
        )
        within += 1e-3 * identity(within)
        ratios, directions = largest_ratios(flat.T.cov() / inverse.mean(), within)
        # Noise alone gives ratios up to the edge of Marchenko and Pastur's law, and inflates the rest.
        aspect = flat.shape[1] / len(flat)
        is_clear = ratios > (1 + aspect**0.5) ** 2
        half, directions = (ratios[is_clear] - 1 - aspect) / 2, directions[:, is_clear]
        signal = inverse.mean() * (half + (half.square() - aspect).relu().sqrt())
        return cls(flat.mean(0), directions, directions.T @ within, signal)

    @classmethod
    def none(cls, sums: StepSums) -> "Calibration":
        """Takes all populations to be alike."""
        centre = sums.joint.flatten(1).mean(0)
        directions = centre.new_zeros(len(centre), 0)
        return cls(centre, directions, directions.T, centre[:0])

    def __call__(self, sums: StepSums) -> StepSums:
        shares = self.signal / (self.signal + 1 / sums.counts.clamp_min(1)[:, None])
        along = (sums.joint.flatten(1) - self.centre) @ self.directions
        return sums._replace(joint=(self.centre + (shares * along) @ self.back).view_as(sums.joint))
