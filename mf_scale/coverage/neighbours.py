"""Finding points that are further from the log than logged points are from each other."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from mf_scale.runtime.blocks import joined, spans
from mf_scale.runtime.devices import CPU
from mf_scale.storage.records import stored

_USUAL_QUANTILE, _LEEWAY = 0.995, 1.2
_ROUNDING, _FOR_CENTRE = 1e-3, 15


@stored()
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
        own = (
            torch.zeros(len(kept), dtype=torch.int64, device=CPU)
            if classes is None
            else classes[kept]
        )
        unset = cls(points[kept].float(), own, 0.0)
        distances = unset.nearest(points, classes, torch.from_numpy(runs[:, None] == runs[kept]))
        distances = distances[distances.isfinite() & torch.from_numpy(~is_outlier)]
        usual = np.quantile(distances, _USUAL_QUANTILE, method="higher") if len(distances) else 0
        return replace(unset, radius=max(_LEEWAY * float(usual), _ROUNDING))

    def nearest(
        self, points: Tensor, classes: Tensor | None, is_barred: Tensor | None = None
    ) -> Tensor:
        """The distance to the nearest reference of the same class."""
        (centre, references, norms), blocks = self._centred, []
        for rows in spans(points.shape[0], 512):
            centred = points[rows].cpu() - centre
            squares = torch.addmm(norms, centred, references, alpha=-2)
            if classes is not None:
                squares.masked_fill_(classes[rows, None].cpu() != self.classes, torch.inf)
            if is_barred is not None:
                squares.masked_fill_(is_barred[rows], torch.inf)
            blocks.append(squares.amin(1).add_((centred * centred).sum(1)))
        return joined(blocks).relu_().sqrt_()

    def are_novel(self, points: Tensor, classes: Tensor | None = None) -> np.ndarray:
        return ~(self.nearest(points, classes).numpy() <= self.radius)

    @cached_property
    def _centred(self) -> tuple[Tensor, Tensor, Tensor]:
        """A typical reference, their differences from it as columns, and those squared norms."""
        centre = self.references[:_FOR_CENTRE].double().median(0).values
        centred = self.references - centre
        return centre, centred.T, centred.square().sum(1)
