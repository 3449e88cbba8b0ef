"""Kernel products in matrix-product tiles, for any device."""

import math

import torch
from torch import Tensor

from mf_scale.runtime.blocks import spans
from mf_scale.runtime.devices import float32_products_are_exact


def kernel_matrix(name: str, x: Tensor, y: Tensor) -> Tensor:
    """The dense (m, n) matrix k(x_i, y_j), at unit lengthscale."""
    if name == "linear":
        return x @ y.T
    left, right = _distance_factors(name, x, y, x.dtype)
    return _profile(name, left @ right.T)


def kernel_slope(name: str, x: Tensor, y: Tensor) -> Tensor:
    """The dense matrix of -2 dk / d|x_i - y_j|^2, for a kernel that is not linear."""
    if name == "rbf":
        return kernel_matrix(name, x, y)
    left, right = _distance_factors(name, x, y, x.dtype)
    distance = (left @ right.T).clamp_(1e-10, 1e4).sqrt_()
    decay = distance.neg().exp_()
    if name == "matern12":
        return decay.div_(distance)
    return decay.mul_(3) if name == "matern32" else decay.addcmul_(decay, distance).mul_(5 / 3)


class TiledProduct:
    """See `Product`. A tile is formed, used and dropped while it is still in the cache."""

    def __init__(self, name: str, x: Tensor, y: Tensor, dtype: torch.dtype) -> None:
        # Matern 1/2 has a kink at zero, where float32 distances from a matrix product are too coarse.
        if name in ("linear", "matern12"):
            dtype = torch.float64
        self.name = name
        self.left, self.right = (x, y) if name == "linear" else _distance_factors(name, x, y, dtype)
        self.tile = (256, 512) if x.device.type == "cpu" else (4096, 8192)

    def __call__(self, vectors: Tensor) -> Tensor:
        left, right = self.left, self.right
        if self.name == "linear":
            return left @ (right.T @ vectors)
        if not float32_products_are_exact(left.device):
            left, right = left.double(), right.double()
        result = vectors.new_zeros(len(left), vectors.shape[1])
        vectors = vectors.to(left.dtype)
        height, width = self.tile
        for rows in spans(len(left), height):
            for columns in spans(len(right), width * height // (rows.stop - rows.start)):
                tile = _profile(self.name, left[rows] @ right[columns].T)
                result[rows] += tile @ vectors[columns]
        return result


# The profiles below take this multiple of the squared distance.
_STRETCH = {"rbf": -0.5, "matern12": 1.0, "matern32": 3.0, "matern52": 5.0}


def _distance_factors(name: str, x: Tensor, y: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Matrices whose product is the stretched squared distance, centred before they are cast."""
    centre = y.mean(0)
    x, y = x - centre, y - centre
    left = torch.column_stack([-2 * x, x.square().sum(1), x.new_ones(len(x))])
    right = torch.column_stack([y, y.new_ones(len(y)), y.square().sum(1)])
    return left.mul_(_STRETCH[name]).to(dtype), right.to(dtype)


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
