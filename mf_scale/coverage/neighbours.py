"""How far a point is from a sample of the log, beside how far logged points are from each other."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from mf_scale.runtime.blocks import spans
from mf_scale.runtime.devices import CPU

_USUAL_QUANTILE, _LEEWAY = 0.995, 1.2
_ROUNDING = 1e-3


@dataclass(frozen=True, eq=False)
class Neighbours:
    """A point is strange if no reference of its class is within `reach`. All is on the CPU."""

    references: Tensor
    classes: Tensor
    reach: float

    @classmethod
    def fit(
        cls,
        points: Tensor,
        runs: np.ndarray,
        is_stray: np.ndarray,
        kept: np.ndarray,
        classes: Tensor | None = None,
    ) -> "Neighbours":
        """Keep the rows `kept`. A row's own run does not count, as a new one will have none.

        Strays may be kept, but have no say in the reach.
        """
        classes = _one_class(points) if classes is None else classes
        unset = cls(points[kept].float(), classes[kept], 0.0)
        distances = unset.nearest(points, classes, torch.from_numpy(runs[:, None] == runs[kept]))
        distances = distances[distances.isfinite() & torch.from_numpy(~is_stray)]
        usual = (
            float(distances.quantile(_USUAL_QUANTILE, interpolation="higher"))
            if len(distances)
            else 0.0
        )
        return cls(unset.references, unset.classes, max(_LEEWAY * usual, _ROUNDING))

    def nearest(self, points: Tensor, classes: Tensor, is_barred: Tensor | None = None) -> Tensor:
        nearest, references = (
            torch.empty(len(points), dtype=torch.float64, device=CPU),
            self.references.double(),
        )
        for rows in spans(len(points), 512):
            distances = torch.cdist(points[rows].cpu(), references)
            distances.masked_fill_(classes[rows, None].cpu() != self.classes, torch.inf)
            if is_barred is not None:
                distances.masked_fill_(is_barred[rows], torch.inf)
            nearest[rows] = distances.amin(1)
        return nearest

    def are_strange(self, points: Tensor, classes: Tensor | None = None) -> np.ndarray:
        classes = _one_class(points) if classes is None else classes
        return ~(self.nearest(points, classes) <= self.reach).numpy()


def _one_class(points: Tensor) -> Tensor:
    return torch.zeros(len(points), dtype=torch.int64, device=CPU)
