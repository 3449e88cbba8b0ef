"""The mean embedding: random Fourier features, averaged over each population."""

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from mf_scale.backends.sums.choose import choose_sums
from mf_scale.embedding.maps.spectra import draw_frequencies
from mf_scale.embedding.pilot import Pilot
from mf_scale.kernels import Kernel
from mf_scale.runtime.devices import dtype_name
from mf_scale.runtime.transfers import send
from mf_scale.storage.archive import Tree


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
        cls, pilot: Pilot, kernel: Kernel, features: int, dtype: torch.dtype, seed: int
    ) -> "FourierEmbedder":
        centre = pilot.centre()
        angular = draw_frequencies(kernel.name, len(centre), features // 2, seed)
        turns = angular / (2 * math.pi * kernel.lengthscales(len(centre), "inner"))
        frequencies = torch.from_numpy(turns.T.copy())
        return cls(kernel, torch.from_numpy(centre), frequencies, dtype, seed)

    @property
    def features(self) -> int:
        return 2 * self.frequencies.shape[1]

    def sums(self, values: Tensor, offsets: np.ndarray, weights: Tensor | None) -> Tensor:
        waves = (send(each, values.device) for each in (self.centre, self.frequencies))
        sums = choose_sums(values, weights, self.dtype).features(values, offsets, weights, *waves)
        return sums.mul_(math.sqrt(2 * self.kernel.variance / self.features))

    def to_tree(self) -> Tree:
        return {
            "type": "fourier",
            "kernel": self.kernel.to_dict(),
            "centre": self.centre,
            "frequencies": self.frequencies,
            "dtype": dtype_name(self.dtype),
            "seed": self.seed,
        }
