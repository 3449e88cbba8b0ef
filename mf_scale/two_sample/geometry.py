"""Where the rows lie for a kernel: each column's centre and scale, and 0/1 flags for its labels."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from mf_scale.embedding.agent_sample import AgentSample, column_scales
from mf_scale.two_sample.cells import MISSING

FAR = 6  # In scales from the centre.
_MOST_FLAGS = 32  # For one column. Its rarer labels share one more flag.


@dataclass(frozen=True, eq=False)
class Geometry:
    """`centre` and `scales` describe the numbers. `labels` has the flagged codes of some columns."""

    centre: np.ndarray
    scales: np.ndarray
    labels: dict[int, np.ndarray]

    @classmethod
    def of(cls, pilot: np.ndarray, has_labels: np.ndarray) -> "Geometry":
        centre, scales = np.transpose([_centre_and_scale(each[each < MISSING]) for each in pilot.T])
        labels = {
            k: commonest(pilot[pilot[:, k] >= MISSING, k], _MOST_FLAGS)
            for k in np.flatnonzero(has_labels).tolist()
        }
        return cls(centre, scales, labels)

    @property
    def owners(self) -> np.ndarray:
        """The column that each coordinate of a point comes from."""
        flags = (np.full(len(codes) + 1, k) for k, codes in self.labels.items())
        return np.concatenate([np.arange(len(self.centre)), *flags])

    def with_flags(self, scales: np.ndarray) -> np.ndarray:
        """Extend one scale for each column to one for each coordinate."""
        return np.r_[scales, np.ones(len(self.owners) - len(scales))]

    def points(self, cells: Tensor) -> Tensor:
        """The numbers, with the centre in place of each label, and then the flags."""
        if not self.labels:
            return cells
        is_label = cells >= MISSING
        parts = [torch.where(is_label, cells.new_tensor(self.centre), cells)]
        for k, codes in self.labels.items():
            flags = cells[:, k, None] == cells.new_tensor(codes)
            parts += [flags.double(), (is_label[:, k] & ~flags.any(1))[:, None].double()]
        return torch.cat(parts, dim=1)

    def pilot(self, cells: np.ndarray) -> AgentSample:
        return AgentSample(self.points(torch.from_numpy(cells)).numpy()[None], np.ones(1))

    def lengthscales(self, pilot: AgentSample, seed: int) -> np.ndarray:
        return pilot.lengthscales(seed, self.with_flags(self.scales))


def commonest(values: np.ndarray, most: int) -> np.ndarray:
    """The values that occur most often, and at least three times."""
    distinct, counts = np.unique(values, return_counts=True)
    order = np.argsort(-counts, kind="stable")[:most]
    return distinct[order[counts[order] >= 3]]


def _centre_and_scale(numbers: np.ndarray) -> tuple[float, float]:
    """Far values are left out of the scale, even if they are a fifth of all."""
    if not len(numbers):
        return 0.0, 1.0
    centre = np.median(numbers)
    gaps = np.abs(numbers - centre)
    gaps[gaps <= 8 * np.spacing(abs(centre))] = 0
    if gaps.any():
        spread = np.quantile(gaps, 0.75, method="lower") or np.median(gaps[gaps > 0])
        numbers = numbers[gaps <= FAR * spread]
    return centre, column_scales(numbers[:, None])[0]
