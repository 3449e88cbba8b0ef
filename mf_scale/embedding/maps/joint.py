"""The moments and the embedding as one feature map."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from mf_scale.embedding.maps import Embedder
from mf_scale.embedding.maps.moments import Moments
from mf_scale.storage.records import stored


@stored(type="joint")
@dataclass(frozen=True, eq=False)
class Joint:
    moments: Moments
    embedder: Embedder
    needs_whole_populations: ClassVar[bool] = False

    @property
    def centre(self) -> Tensor:
        return self.moments.centre

    @property
    def dtype(self) -> torch.dtype:
        return self.moments.dtype

    @property
    def features(self) -> int:
        return self.moments.features + self.embedder.features

    def sums(self, values: Tensor, offsets: np.ndarray, weights: Tensor | None) -> Tensor:
        maps = self.moments, self.embedder
        return torch.cat([each.sums(values, offsets, weights) for each in maps], dim=1)
