"""From a population's summaries and context to the few coordinates that the outer kernel sees."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from mf_scale.embedding.maps.moments import means_and_spreads
from mf_scale.embedding.noise import SamplingNoise
from mf_scale.embedding.pilot import column_scales
from mf_scale.embedding.summaries import Summaries
from mf_scale.runtime.memory import Budget, large_empty
from mf_scale.runtime.shrinking import Blocks
from mf_scale.storage.archive import Tree

VIEWS = ("moments", "denoised", "raw")
_FAR_CONTEXT = 20.0  # In robust standard deviations.


@dataclass(frozen=True, eq=False)
class Projection:
    """[(summary - mean) @ basis, standardised context]. Without a basis, the summary is kept whole.

    The summary is the columns' means and spreads in the "moments" view, and otherwise the embedding.
    The deep-sets form has a block of coordinates for each action, and the outer `gates` that see one.
    """

    view: str
    mean: Tensor
    basis: Tensor | None
    context_centre: Tensor
    context_scale: Tensor
    gates: Tensor | None = None

    @classmethod
    def fit(cls, view: str, stored: Tensor, context: Tensor, centred: bool) -> "Projection":
        """The projection without a basis."""
        summaries = means_and_spreads(stored) if view == "moments" else stored
        mean = summaries.mean(0) if centred else summaries.new_zeros(summaries.shape[1])
        table = context.numpy(force=True)
        centre, scale = np.median(table, axis=0), column_scales(table)
        return cls(view, mean, None, context.new_tensor(centre), context.new_tensor(scale))

    @property
    def uses_moments(self) -> bool:
        return self.view == "moments"

    @property
    def rank(self) -> int | None:
        return None if self.basis is None else self.basis.shape[1]

    @property
    def summary_width(self) -> int:
        return self.rank or len(self.mean)

    @property
    def width(self) -> int:
        return self.summary_width + len(self.context_centre)

    def onto(self, basis: Tensor) -> "Projection":
        return replace(self, basis=basis.contiguous())

    def __call__(self, stored: Tensor, context: Tensor) -> Tensor:
        coordinates = (means_and_spreads(stored) if self.uses_moments else stored) - self.mean
        if self.basis is not None:
            coordinates = coordinates @ self.basis
        if not len(self.context_centre):
            return coordinates
        context = _reined_in((context - self.context_centre) / self.context_scale)
        return torch.cat([coordinates, context], dim=1)

    def read(
        self,
        vectors: Summaries,
        numbers: np.ndarray,
        budget: Budget,
        then: Callable[[Tensor], Tensor] = lambda coordinates: coordinates,
    ) -> Tensor:
        """The coordinates of some stored populations, passed through `then` a block at a time."""
        device, width = self.mean.device, then(self.mean.new_empty(0, self.width)).shape[1]
        result = large_empty((len(numbers), width), self.mean.dtype, device)

        def project(rows: slice) -> Tensor:
            return then(self(*vectors.read(numbers[rows], device, self.uses_moments)))

        # A block is copied four times on its way.
        blocks = Blocks(budget.block_rows(4 * 8 * len(self.mean)))
        for rows, block in blocks.map(project, len(numbers)):
            result[rows] = block
        return result

    def draw_errors(self, noise: SamplingNoise, count: int, seed: int) -> Tensor:
        """(count, width) Gaussian draws of the coordinates' sampling error."""
        rng = np.random.default_rng([seed, 5])
        if self.uses_moments:
            errors = self.mean.new_tensor(rng.standard_normal((count, len(self.mean))))
            errors *= noise.moments.to(errors).sqrt()
        else:
            factor = noise.factor.to(self.mean)
            factor = factor if self.basis is None else factor @ self.basis
            errors = factor.new_tensor(rng.standard_normal((count, len(factor)))) @ factor
        return torch.nn.functional.pad(errors, (0, len(self.context_centre)))

    def to_tree(self) -> Tree:
        return dict(vars(self))


def _reined_in(context: Tensor) -> Tensor:
    """Logarithmic when far out. Beside a huge value, all distances would be lost to rounding."""
    near = context.clamp(-_FAR_CONTEXT, _FAR_CONTEXT)
    return near + (context - near).abs().nan_to_num().log1p() * context.sign()
