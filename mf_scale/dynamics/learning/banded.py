"""The Gaussian posterior of a chain of states, whose precision matrix is block tridiagonal."""

from typing import NamedTuple

import torch
from torch import Tensor

from mf_scale.ridge.algebra import identity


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
        means, covariances, cross, logs = _by_cyclic_reduction(diagonal, below, pulls[:, :, None])
        return cls(means[:, :, 0], covariances, cross, 2 * float(logs))


def _by_cyclic_reduction(diagonal: Tensor, below: Tensor, pulls: Tensor) -> list[Tensor]:
    """Integrates out every other node, which leaves a chain of half the length.

    Each such node is `to_left` and `to_right` times its two neighbours, plus independent noise.
    """
    count = len(pulls)
    if count % 2:
        filler = identity(diagonal)[None], torch.zeros_like(below[:1]), torch.zeros_like(pulls[:1])
        diagonal, below, pulls = map(torch.cat, zip((diagonal, below, pulls), filler, strict=True))
    lower, left, right = torch.linalg.cholesky(diagonal[::2]), below[1::2].roll(1, 0), below[::2].mT
    inverse = torch.linalg.solve_triangular(lower, identity(lower), upper=False)
    noise, logs = inverse.mT @ inverse, lower.diagonal(dim1=1, dim2=2).log().sum()
    own = noise @ pulls[::2]
    if count == 1:
        return [own, noise, torch.zeros_like(noise), logs]

    # The last block below is zero, so whatever rolls around the end counts for nothing.
    to_left, to_right = -noise @ left, -noise @ right
    means, covariances, cross, other_logs = _by_cyclic_reduction(
        diagonal[1::2] + right.mT @ to_right + (left.mT @ to_left).roll(-1, 0),
        (right.mT @ to_left).roll(-1, 0),
        pulls[1::2] - right.mT @ own - (left.mT @ own).roll(-1, 0),
    )
    own += to_left @ means.roll(1, 0) + to_right @ means
    with_left = to_left @ covariances.roll(1, 0) + to_right @ cross.roll(1, 0).mT
    with_right = to_left @ cross.roll(1, 0) + to_right @ covariances
    noise += with_left @ to_left.mT + with_right @ to_right.mT
    pairs = (own, means), (noise, covariances), (with_right, with_left.roll(-1, 0).mT)
    return [*(torch.stack(pair, dim=1).flatten(0, 1)[:count] for pair in pairs), logs + other_logs]
