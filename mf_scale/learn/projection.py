"""From an embedding and its context to the few coordinates that the outer kernel sees."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from mf_scale.embedding.pilot import column_scales
from mf_scale.embedding.vectors import Vectors
from mf_scale.runtime.archive import Tree
from mf_scale.runtime.blocks import spans
from mf_scale.runtime.memory import Budget


@dataclass(frozen=True, eq=False)
class Projection:
    """[(embedding - mean) @ basis, standardised context]. Without a basis, every feature is kept."""

    mean: Tensor
    basis: Tensor | None
    context_centre: Tensor
    context_scale: Tensor

    @classmethod
    def fit(cls, embeddings: Tensor, context: Tensor, centred: bool) -> "Projection":
        """The projection that keeps every feature."""
        mean = embeddings.mean(0) if centred else embeddings.new_zeros(embeddings.shape[1])
        table = context.numpy(force=True)
        centre, scale = np.median(table, axis=0), column_scales(table)
        return cls(mean, None, context.new_tensor(centre), context.new_tensor(scale))

    @property
    def rank(self) -> int | None:
        return None if self.basis is None else self.basis.shape[1]

    @property
    def width(self) -> int:
        return (self.rank or len(self.mean)) + len(self.context_centre)

    def onto(self, basis: Tensor) -> "Projection":
        return replace(self, basis=basis.contiguous())

    def __call__(self, embeddings: Tensor, context: Tensor) -> Tensor:
        coordinates = embeddings - self.mean
        if self.basis is not None:
            coordinates = coordinates @ self.basis
        return torch.cat([coordinates, (context - self.context_centre) / self.context_scale], dim=1)

    def read(self, vectors: Vectors, numbers: np.ndarray, budget: Budget) -> Tensor:
        """The coordinates of some stored populations, a block at a time."""
        coordinates = self.mean.new_empty(len(numbers), self.width)
        for rows in spans(len(numbers), budget.block_rows(8 * len(self.mean))):
            coordinates[rows] = self(*vectors.read(numbers[rows], self.mean.device))
        return coordinates

    def to_tree(self) -> Tree:
        return dict(vars(self))


def principal_directions(centred: Tensor) -> tuple[Tensor, Tensor]:
    """The variances, largest first, and the (D, k) directions of centred (n, D) rows."""
    count, width = centred.shape
    if count < width:
        _, singular, directions = torch.linalg.svd(centred, full_matrices=False)
        return singular.square() / max(count - 1, 1), directions.T
    variances, directions = torch.linalg.eigh(centred.T @ centred / (count - 1))
    return variances.flip(0).clamp_min(0), directions.flip(1)
