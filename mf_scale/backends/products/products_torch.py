"""Kernel products in matrix-product tiles, for any device."""

import math

import torch
from torch import Tensor

from mf_scale.runtime.blocks import spans
from mf_scale.runtime.devices import float32_products_are_safe
from mf_scale.runtime.shrinking import Blocks

# The profiles below take this multiple of the squared distance.
STRETCH = {"rbf": -0.5, "matern12": 1.0, "matern32": 3.0, "matern52": 5.0}


class TiledProduct:
    """See `Product`. A tile is formed, used and dropped while it is still in the cache."""

    def __init__(self, name: str, y: Tensor, dtype: torch.dtype = torch.float64) -> None:
        self.name, self._right = name, y
        height, self._width = (256, 512) if y.device.type == "cpu" else (4096, 8192)
        self._blocks = Blocks(height)
        if name != "linear":
            self._centre = y.mean(0)
            factor = _with_norms(y, self._centre)
            factor[:, :-2] *= -2
            factor[:, -2:] = factor[:, -2:].flip(1)
            # Matern 1/2 has a kink at zero, where float32 distances are too coarse.
            self._right = factor.mul_(STRETCH[name]).to(y.dtype if name == "matern12" else dtype)

    def __call__(self, x: Tensor, vectors: Tensor) -> Tensor:
        right = self._right
        if self.name == "linear":
            return x @ (right.T @ vectors)
        if right.dtype == torch.float32 and not float32_products_are_safe(x.device):
            right = right.double()
        result = vectors.new_empty(len(x), vectors.shape[1])
        rounded, sizes = normalised(vectors, right.dtype)

        def multiply(rows: slice) -> Tensor:
            left = _with_norms(x[rows], self._centre).to(right.dtype)
            sums = torch.zeros_like(result[rows])
            for columns in spans(len(right), self._width * self._blocks.size // len(left)):
                sums += _profile(self.name, left @ right[columns].T) @ rounded[columns]
            return sums

        for rows, sums in self._blocks.map(multiply, len(x)):
            result[rows] = sums
        return result.mul_(sizes)

    def matrix(self, x: Tensor) -> Tensor:
        """The dense (m, n) matrix k(x_i, y_j), for a product made in float64."""
        if self.name == "linear":
            return x @ self._right.T
        return _profile(self.name, _with_norms(x, self._centre) @ self._right.T)

    def slope(self, x: Tensor) -> Tensor:
        """Likewise, -2 dk / d|x_i - y_j|^2, for a kernel that is not linear."""
        if self.name == "rbf":
            return self.matrix(x)
        distance = (_with_norms(x, self._centre) @ self._right.T).clamp_(1e-10, 1e4).sqrt_()
        decay = distance.neg().exp_()
        if self.name == "matern12":
            return decay.div_(distance)
        if self.name == "matern32":
            return decay.mul_(3)
        return decay.addcmul_(decay, distance).mul_(5 / 3)


def normalised(vectors: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Each column over its size, and those sizes, so that any units fit float32's range."""
    sizes = vectors.abs().amax(0).clamp_min(1e-300)
    return (vectors / sizes).to(dtype), sizes


def _with_norms(points: Tensor, centre: Tensor) -> Tensor:
    """[x, |x|^2, 1] for centred x, which makes squared distances one matrix product."""
    centred = points - centre
    norms = torch.linalg.vecdot(centred, centred)[:, None]
    return torch.cat([centred, norms, torch.ones_like(norms)], dim=1)


def _profile(name: str, stretched: Tensor) -> Tensor:
    """Kernel values from stretched squared distances, which are overwritten."""
    # Far below rounding error, yet far enough above underflow to keep off the slow subnormal paths.
    cutoff = -2.5 * math.log(torch.finfo(stretched.dtype).eps)
    if name == "rbf":
        return stretched.clamp_(-cutoff, 0).exp_()
    distance = stretched.clamp_(torch.finfo(stretched.dtype).tiny, cutoff**2).sqrt_()
    decay = distance.neg().exp_()
    if name == "matern12":
        return decay
    if name == "matern52":
        distance.addcmul_(distance, distance, value=1 / 3)
    return decay.addcmul_(decay, distance)
