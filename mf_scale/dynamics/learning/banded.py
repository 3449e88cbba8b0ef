"""The Gaussian posterior of a chain of states, whose precision matrix is block tridiagonal."""

from typing import NamedTuple

import torch
from scipy.linalg import cho_solve_banded, cholesky_banded
from torch import Tensor
from torch.nn.functional import pad

from mf_scale.ridge.algebra import identity

_DOUBLINGS, _NEGLIGIBLE = 10, 1e-3


class ChainPosterior(NamedTuple):
    """Of N nodes with d columns.

    Attributes:
        covariances: (N, d, d) of each node.
        cross: (N, d, d) of each node with the next.
        log_determinant: that of the precision.
    """

    means: Tensor
    covariances: Tensor
    cross: Tensor
    log_determinant: float

    @classmethod
    def of(cls, diagonal: Tensor, below: Tensor, pulls: Tensor) -> "ChainPosterior":
        """From the precision's (N, d, d) blocks, and its (N, d) product with the means."""
        count, width = pulls.shape
        columns = pulls.new_tensor(range(width)).long()
        rows = (columns + columns.new_tensor(range(2 * width))[:, None]).expand(count, -1, -1)
        stacked = pad(torch.cat([diagonal, below], dim=1), (0, 0, 0, width))
        band = cholesky_banded(
            stacked.gather(1, rows).movedim(1, 0).flatten(1).numpy(), lower=True, check_finite=False
        )
        means = cho_solve_banded((band, True), pulls.flatten().numpy(), check_finite=False)

        factor = torch.from_numpy(band).unflatten(1, (count, width)).movedim(0, 1)
        lower, under, _ = torch.zeros_like(stacked).scatter_(1, rows, factor).split(width, dim=1)
        inverse = torch.linalg.solve_triangular(lower, identity(pulls), upper=False)
        # Each node is gains @ (the next node) + independent noise. Doubling sums that series.
        covariances = inverse.mT @ inverse
        gains = reach = -(under @ inverse).mT
        for span in (2**each for each in range(_DOUBLINGS)):
            if reach.abs().max() < _NEGLIGIBLE:
                break
            covariances = covariances + reach @ covariances.roll(-span, 0) @ reach.mT
            reach = reach @ reach.roll(-span, 0)
        return cls(
            torch.from_numpy(means).view_as(pulls),
            covariances,
            gains @ covariances.roll(-1, 0),
            2 * float(factor[:, 0].log().sum()),
        )
