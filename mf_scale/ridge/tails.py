"""Scaling error bars so that they hold 95% of the errors, whatever the shape of those."""

from typing import NamedTuple

import torch
from torch import Tensor

from mf_scale.storage.records import stored

_HELD, _ROWS_PER_KNOT = (0.935, 0.965), 500
_LEAST = 1e-300


def amplitudes_of(scores: Tensor) -> Tensor:
    """For each column of errors over their bars, the root mean square, as far as that holds enough.

    With heavy tails, it alone would hold far more than 95%.
    """
    least, most = scores.quantile(scores.new_tensor(_HELD), dim=0) / 1.96
    return scores.square().mean(0).sqrt().clamp(least, most)


@stored()
class Tails(NamedTuple):
    """A factor on each target's bars that depends on their width.

    The errors' shape can differ, as when a target is mostly zero in some rows and evenly split in others.

    Attributes:
        knots, shifts: (k, c) logarithms of some widths, and of the factors there.
    """

    knots: Tensor
    shifts: Tensor

    @classmethod
    def fit(cls, widths: Tensor, errors: Tensor) -> "Tails | None":
        """From (s, c) left-out rows' bars, and the sizes of their errors."""
        if (count := len(widths) // _ROWS_PER_KNOT) < 2:
            return None
        widths, order = widths.clamp_min(_LEAST).sort(dim=0, stable=True)
        scores = (errors.gather(0, order) / widths).tensor_split(count)
        knots = torch.stack([each.log().mean(0) for each in widths.tensor_split(count)])
        factors = torch.stack([each.quantile(0.95, dim=0) / 1.96 for each in scores]).clamp_min(
            1e-3
        )
        return cls(knots, factors.log())

    def __call__(self, widths: Tensor) -> Tensor:
        logs, (knots, shifts) = (widths + self.knots[0].exp() * 1e-6).log()[:, None], self
        ramps = ((logs - knots[:-1]) / (knots[1:] - knots[:-1] + 0.01)).clamp(0, 1)
        return widths * (shifts[0] + (ramps * (shifts[1:] - shifts[:-1])).sum(1)).exp()
