"""Finding points that are further from the log than logged points are from each other."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from mf_scale.runtime.blocks import spans
from mf_scale.runtime.devices import CPU
from mf_scale.storage.records import Key, stored

_USUAL_QUANTILE, _LEEWAY = 0.995, 1.2
_ROUNDING = 1e-3


@stored("references", "classes", Key("reach", "radius"))
@dataclass(frozen=True, eq=False)
class Neighbours:
    """A point is novel if no reference of its class is within `radius`. All is on the CPU."""

    references: Tensor
    classes: Tensor
    radius: float

    @classmethod
    def fit(
        cls,
        points: Tensor,
        runs: np.ndarray,
        is_outlier: np.ndarray,
        kept: np.ndarray,
        classes: Tensor | None = None,
    ) -> "Neighbours":
        """Keep the rows `kept` as references, and set the radius from their usual distances.

        A new point has no neighbours from its own run, so those are ignored here too. Outliers may
        be references, but do not affect the radius.
        """
        classes = _one_class(points) if classes is None else classes
        unset = cls(points[kept].float(), classes[kept], 0.0)
        distances = unset.nearest(points, classes, torch.from_numpy(runs[:, None] == runs[kept]))
        distances = distances[distances.isfinite() & torch.from_numpy(~is_outlier)]
        usual = np.quantile(distances, _USUAL_QUANTILE, method="higher") if len(distances) else 0
        return replace(unset, radius=max(_LEEWAY * float(usual), _ROUNDING))

    def nearest(self, points: Tensor, classes: Tensor, is_barred: Tensor | None = None) -> Tensor:
        references = self.references.double()
        nearest = references.new_empty(len(points))
        for rows in spans(len(points), 512):
            distances = torch.cdist(points[rows].cpu(), references)
            distances.masked_fill_(classes[rows, None].cpu() != self.classes, torch.inf)
            if is_barred is not None:
                distances.masked_fill_(is_barred[rows], torch.inf)
            nearest[rows] = distances.amin(1)
        return nearest

    def are_novel(self, points: Tensor, classes: Tensor | None = None) -> np.ndarray:
        classes = _one_class(points) if classes is None else classes
        return ~(self.nearest(points, classes) <= self.radius).numpy()


def _one_class(points: Tensor) -> Tensor:
    return torch.zeros(len(points), dtype=torch.int64, device=CPU)
