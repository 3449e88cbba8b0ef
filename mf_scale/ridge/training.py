"""Training a kernel on the left-out errors of small blocks of rows."""

import torch
from torch import Tensor

from mf_scale.ridge.algebra import squared_distances
from mf_scale.ridge.basis import jittered_cholesky
from mf_scale.runtime.blocks import spans

BLOCK = 256
_AT_ONCE = 2**13


def left_out_slope(
    system: Tensor, targets: Tensor, weights: Tensor, groups: Tensor | None = None
) -> tuple[float, Tensor]:
    """The sum of squared left-out errors, and its logarithm's derivative by each entry of the system.

    With the logarithm, a block with huge errors cannot undo what all others have taught. Rows with
    the same number in `groups` are left out together.
    """
    inverse = torch.cholesky_inverse(jittered_cholesky(system.clone()))
    coefficients = inverse @ targets
    if groups is None:
        errors = coefficients / (diagonal := inverse.diagonal()[:, None])
        pulls = weights[:, None] * errors / diagonal
        left = inverse * (pulls * errors).sum(1)
    else:
        lower = jittered_cholesky(inverse * (together := groups[:, None] == groups))
        errors = torch.cholesky_solve(coefficients, lower)
        pulls = torch.cholesky_solve(weights[:, None] * errors, lower)
        left = inverse @ (pulls @ errors.T * together)
    half = torch.addmm(inverse @ pulls @ coefficients.T, left, inverse, beta=-1)
    loss = float(weights @ errors.square().sum(1))
    return loss, (half + half.T).div_(loss + 1e-300)


def neighbourhoods(points: Tensor, rates: Tensor, middles: Tensor) -> Tensor:
    """For each of those rows, a block of the nearest ones, once the columns are scaled by `rates`."""
    parts = (points[rows] * rates for rows in spans(len(points), _AT_ONCE))
    squares = torch.cat([squared_distances(points[middles] * rates, each) for each in parts], dim=1)
    # Equal distances are common, and rounding must not be what orders them.
    squares += torch.linspace(0, 1e-6, len(points), dtype=rates.dtype, device=rates.device)
    return squares.topk(min(BLOCK, len(points)), largest=False).indices


class Adam:
    """Its rate falls to zero over the second half of the `steps`."""

    def __init__(self, steps: int, rate: float) -> None:
        self._steps, self._rate, self._done = steps, rate, 0
        self._mean: Tensor | float = 0.0
        self._square: Tensor | float = 0.0

    def move(self, slope: Tensor) -> Tensor:
        """What to add to the position."""
        self._done = done = self._done + 1
        self._mean = mean = 0.8 * self._mean + 0.2 * slope
        self._square = square = 0.95 * self._square + 0.05 * slope.square()
        sizes = (square / (1 - 0.95**done)).sqrt() + 4e-4  # Flatter slopes are not worth following.
        return -self._rate * min(1, 2 - 2 * done / self._steps) * mean / (1 - 0.8**done) / sizes
