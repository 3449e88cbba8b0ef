"""The first primitive: weighted sums of Fourier features over ragged populations."""

from typing import Protocol

import numpy as np
import torch
from torch import Tensor


class FeatureSums(Protocol):
    def __call__(
        self,
        values: Tensor,
        offsets: np.ndarray,
        weights: Tensor | None,
        centre: Tensor,
        frequencies: Tensor,
    ) -> Tensor:
        """For each population, the sum over its agents of weight * [cos(2 pi t), sin(2 pi t)].

        The phase t = (value - centre) @ frequencies is in turns. A value that is NaN or infinite
        makes its population's sums NaN.

        Args:
            values: (M, d) float32 or float64, contiguous.
            offsets: (m + 1,) strictly rising, from 0 to M.
            weights: (M,) float64 of size one or less, or None for ones.
            centre: (d,) float64.
            frequencies: (d, F) float64.

        Returns:
            (m, 2 F) float64.
        """


def uses_numba(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type == "cpu" and dtype == torch.float32


def choose_feature_sums(device: torch.device, dtype: torch.dtype) -> tuple[str, FeatureSums]:
    """The fastest backend that reaches `dtype`'s accuracy on `device`, and its name."""
    if uses_numba(device, dtype):
        from mf_scale.backends import features_numba

        return "numba", features_numba.feature_sums
    from mf_scale.backends import features_torch

    return "torch", features_torch.feature_sums
