"""The mean embedding: random Fourier features, averaged over each population."""

import math
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import torch
from scipy import special
from scipy.stats import qmc
from torch import Tensor

from mf_scale.backends.sums.choose import choose_sums
from mf_scale.embedding.agent_sample import AgentSample
from mf_scale.errors import InputError
from mf_scale.kernels.base import Kernel
from mf_scale.kernels.stationary import Stationary
from mf_scale.runtime.transfers import send
from mf_scale.storage.records import stored


@stored(type="fourier")
@dataclass(frozen=True, eq=False)
class FourierEmbedder:
    """mu_p = the mean over p's agents of [cos(2 pi t), sin(2 pi t)] / sqrt(F).

    The phase is t = (s - centre) @ frequencies, with `frequencies` (d, F) in turns per unit.
    """

    kernel: Kernel
    centre: Tensor
    frequencies: Tensor
    dtype: torch.dtype
    seed: int
    needs_whole_populations: ClassVar[bool] = False

    @classmethod
    def fit(
        cls, sample: AgentSample, kernel: Kernel, features: int, dtype: torch.dtype, seed: int
    ) -> "FourierEmbedder":
        assert isinstance(kernel, Stationary)
        centre = sample.centre()
        angular = draw_frequencies(kernel, len(centre), features // 2, seed)
        turns = angular / (2 * math.pi * kernel.lengthscales(len(centre), "inner"))
        frequencies = torch.from_numpy(turns.T.copy()).clone()  # Aligned, as when it is loaded.
        return cls(kernel, torch.from_numpy(centre), frequencies, dtype, seed)

    @property
    def features(self) -> int:
        return 2 * self.frequencies.shape[1]

    @property
    def in_focus(self) -> Tensor:
        """The numbers of the features that see only the kernel's focus."""
        cosines = torch.arange(_focused(self.features // 2), device=self.frequencies.device)
        return torch.cat([cosines, cosines + self.features // 2])

    def only(self, kept: Tensor) -> "FourierEmbedder":
        """The map of just those features, which are some cosines and then their sines."""
        kernel = replace(self.kernel, variance=self.kernel.variance * len(kept) / self.features)
        return replace(self, kernel=kernel, frequencies=self.frequencies[:, kept[: len(kept) // 2]])

    def sums(self, values: Tensor, offsets: np.ndarray, weights: Tensor | None) -> Tensor:
        waves = (send(each, values.device) for each in (self.centre, self.frequencies))
        backend = choose_sums(values, weights, self.dtype, self.features // 2)
        sums = backend.features(values, offsets, weights, *waves)
        return sums.mul_(math.sqrt(2 * self.kernel.variance / self.features))


def _focused(frequencies: int) -> int:
    return (frequencies + 1) // 2


def draw_frequencies(kernel: Stationary, width: int, count: int, seed: int) -> np.ndarray:
    """(count, width) angular frequencies at unit lengthscale.

    Scrambled Sobol points cover the density more evenly than independent draws, and are unbiased.
    """
    if focus := kernel.focus:
        if focus[-1] >= width:
            raise InputError(
                f"inner's focus has column {focus[-1]}, but the agents have {width}; count them from 0."
            )
        plain, own, result = replace(kernel, focus=None), _focused(count), np.zeros((count, width))
        # Distances are shorter in fewer columns, so the frequencies must be higher.
        result[:own, focus] = (width / len(focus)) ** 0.5 * draw_frequencies(
            plain, len(focus), own, seed
        )
        result[own:] = draw_frequencies(plain, width, count - own, seed)
        return result
    rng = np.random.default_rng([seed, 2])
    if width < qmc.Sobol.MAXDIM:
        points = qmc.Sobol(width + 1, rng=rng).random_base2((count - 1).bit_length())[:count]
    else:
        points = rng.random((count, width + 1))
    points = points.clip(2**-32, 1 - 2**-32)
    return kernel.frequencies(special.ndtri(points[:, 1:]), points[:, :1], rng)
