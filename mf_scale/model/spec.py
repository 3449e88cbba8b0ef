"""The space of functions that a model is fitted in."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from mf_scale.embedding.summaries import Summaries
from mf_scale.embedding.views.base import View
from mf_scale.kernels.base import Kernel, Linear
from mf_scale.parallel.ranks import Ranks
from mf_scale.ridge.factored import FactoredKernel
from mf_scale.ridge.pairs import PairKernel, Pairs
from mf_scale.ridge.prepare import Regression
from mf_scale.runtime.devices import moved_to
from mf_scale.runtime.memory import Budget
from mf_scale.runtime.sampling import distinct
from mf_scale.storage.records import stored

# From populations' numbers to the outer kernel's inputs for them.
Points = Callable[[np.ndarray], Tensor]


@stored()
@dataclass(frozen=True, eq=False)
class ModelSpec:
    """A view, and an outer kernel whose lengthscales are settled.

    Attributes:
        is_centred: whether the model centres its inputs and has an intercept. If not, it uses the
            paper's kernel, which depends on the origin.
        share: in a centred model, the prior correlation between two actions' values. At 0.9, their
            differences were smoothed too much on logs with little exploration.
        loadings: those of numeric actions, which then share the rest of the correlation by degrees.
    """

    view: View
    outer: Kernel
    actions: int
    is_centred: bool
    share: float = 0.8
    loadings: Tensor | None = None

    @cached_property
    def kernel(self) -> PairKernel:
        share, outer = self.share if self.is_centred else None, self.outer
        if self.loadings is not None:
            loadings = pad((1 - self.share) ** 0.5 * self.loadings, (1, 0), value=self.share**0.5)
            return FactoredKernel(
                outer.unscaled(), self.actions, share, outer.variance, loadings=loadings
            )
        return self.view.pair_kernel(outer, self.actions, share)

    @property
    def by_column(self) -> "ModelSpec":
        """For a regression that has a column of targets for each action."""
        return replace(self, actions=1, loadings=None)

    def points(self, coordinates: Tensor) -> Tensor:
        """The kernel's input for the view's output."""
        points = coordinates / self._lengthscales
        if isinstance(self.outer, Linear) and self.is_centred:
            # Without a constant, all actions would have the same value at the mean population.
            points = torch.column_stack([points, points.new_ones(len(points))])
        return points

    def read(self, summaries: Summaries, numbers: np.ndarray, budget: Budget) -> Tensor:
        """The kernel's input for some populations."""
        return self.view.read(summaries, numbers, budget, self.points)

    def draw_errors(self, summaries: Summaries, count: int, seed: int) -> Tensor:
        """Draws of how far sampling noise moves the kernel's input."""
        errors = self.view.draw_errors(summaries.noise, count, seed)
        return self.points(errors) - self.points(0 * errors)

    def to(self, device: torch.device) -> "ModelSpec":
        return moved_to(self, device)

    @cached_property
    def _lengthscales(self) -> Tensor:
        return self.view.mean.new_tensor(self.outer.lengthscales(self.view.width, "outer"))


class Hyperparameters(NamedTuple):
    spec: ModelSpec
    ridge: float

    def regression(self, pairs: Pairs, summaries: Summaries) -> Regression:
        # The centres follow the embedding's seed, which is the one that `settings_` keeps.
        seed = summaries.embedder.seed
        return Regression(self.spec.kernel, pairs, self.ridge, self.spec.is_centred, seed)


def project(
    spec: ModelSpec, own: Summaries, columns: list[np.ndarray], budget: Budget, ranks: Ranks
) -> Points:
    """Gives the points of the populations in `columns`, even if other ranks hold their embeddings."""
    if ranks.size == 1:
        return partial(spec.read, own, budget=budget)
    used = distinct(*columns)
    mine = used[ranks.part_of(len(used))]
    if own.held is not None and spec.view.uses_embedding:
        mine = used[np.isin(used, own.held, kind="table")]
    points = spec.read(own, mine, budget)

    def places(numbers: np.ndarray) -> Tensor:
        return torch.as_tensor(np.searchsorted(used, numbers), device=points.device)

    table = points.new_zeros(len(used), points.shape[1]).index_copy_(0, places(mine), points)
    table = ranks.reduce(table)
    return lambda numbers: table[places(numbers)]
