"""A fitted function of populations: all that a saved model needs in order to predict."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from mf_scale.backends.products.choose import for_predictions
from mf_scale.coverage.pessimism import Pessimism
from mf_scale.data.names import UNNAMED, ColumnNames
from mf_scale.data.populations import Populations
from mf_scale.data.schema import Schema
from mf_scale.embedding.averages import FeatureMap, averages
from mf_scale.embedding.maps import Embedder
from mf_scale.embedding.maps.joint import Joint
from mf_scale.embedding.maps.moments import Moments
from mf_scale.embedding.summaries import Summaries
from mf_scale.embedding.views.base import with_sizes
from mf_scale.errors import InputError
from mf_scale.model.spec import ModelSpec
from mf_scale.ridge.operator import Evaluator
from mf_scale.ridge.pairs import Pairs
from mf_scale.ridge.prepare import PreparedRidge
from mf_scale.runtime.blocks import joined
from mf_scale.runtime.devices import moved_to
from mf_scale.runtime.memory import Budget
from mf_scale.runtime.progress import Advance, ignore
from mf_scale.storage.records import stored


@stored()
@dataclass(frozen=True, eq=False)
class Stages:
    """A function's fitted numbers for 1, 2, ... steps left, stacked."""

    coefficients: Tensor
    intercepts: Tensor
    amplitudes: Tensor

    @classmethod
    def of(cls, coefficients: list[Tensor], figures: list[list[float]], like: Tensor) -> "Stages":
        """`figures` are each stage's intercept and amplitude."""
        stacked = torch.stack([each.to(like.device) for each in coefficients])
        return cls(stacked, *like.new_tensor(figures).T.contiguous())


@stored()
@dataclass(frozen=True, eq=False)
class KernelFunction:
    """f(p, a) = intercept + sum_i coefficients_i K((p, a), (points_i, actions_i)) - penalty(p, a).

    The penalty is `amplitude` times `pessimism`. A regression whose targets were given as a table
    has one action, and a column of coefficients and an intercept for each target.
    With `stages`, the function depends on the steps that are left. By default that is the most.
    """

    feature_map: Embedder | Moments | Joint
    spec: ModelSpec
    points: Tensor
    actions: Tensor
    coefficients: Tensor
    intercept: float | Tensor
    amplitude: float
    pessimism: Pessimism | None
    schema: Schema | None
    names: ColumnNames = UNNAMED
    stages: Stages | None = None

    @classmethod
    def of(
        cls,
        summaries: Summaries,
        spec: ModelSpec,
        ridge: PreparedRidge,
        coefficients: Tensor,
        intercept: float | Tensor,
    ) -> "KernelFunction":
        """Without a penalty."""
        return cls(
            feature_map=spec.view.feature_map(summaries),
            spec=spec,
            points=ridge.solver.support.points,
            actions=ridge.solver.support.classes,
            coefficients=coefficients,
            intercept=intercept,
            amplitude=0.0,
            pessimism=None,
            schema=summaries.schema,
            names=summaries.names,
        )

    def to(self, device: torch.device) -> "KernelFunction":
        """The feature map goes to each batch's own device."""
        return replace(moved_to(self, device), feature_map=self.feature_map)

    def __call__(
        self,
        batches: Sequence[Populations],
        memory: str | float,
        advance: Advance = ignore,
        stage: np.ndarray | None = None,
    ) -> Tensor:
        """(m, A) values in float64, computed on the device that holds the coefficients."""
        values, first = [], 0
        for points in self.inputs(batches, memory, advance):
            own = None if stage is None else stage[first : (first := first + len(points))]
            values.append(self.at(points, own))
        return joined(values)

    def inputs(
        self, batches: Sequence[Populations], memory: str | float, advance: Advance = ignore
    ) -> Iterator[Tensor]:
        """The kernel's inputs, for some populations at a time."""
        spec, blocks = self.spec, self.blocks([self.feature_map], batches, memory, advance)
        return (spec.points(spec.view(means, context)) for _, (means,), context in blocks)

    def blocks(
        self,
        maps: Sequence[FeatureMap],
        batches: Sequence[Populations],
        memory: str | float,
        advance: Advance = ignore,
    ) -> Iterator[tuple[slice, list[Tensor], Tensor]]:
        """Some populations at a time: their rows, each map's float64 means, and their context."""
        context = joined([self._context(batch) for batch in batches])
        budget, rows = Budget.for_blocks(memory, self.coefficients.device), slice(0)
        for means in averages(maps, [("populations", each) for each in batches], budget, advance):
            rows = slice(rows.stop, rows.stop + means[0].shape[0])
            yield rows, [each.double() for each in means], context[rows]

    def at(self, points: Tensor, stage: np.ndarray | None = None) -> Tensor:
        """(m, A) values at the kernel's inputs. Each point's `stage` is its steps left, less one."""
        if stage is None:
            values = self.mean_at(points)
            return values - self.amplitude * self.pessimism(points) if self.pessimism else values
        values = points.new_empty(len(points), self.spec.actions)
        for each in np.unique(stage)[:, None]:
            rows = np.flatnonzero(stage == each)
            values[rows] = next(self.in_stages(points[rows], [torch.from_numpy(each)]))
        return values

    def in_stages(self, points: Tensor, stages: Iterable[Tensor | slice]) -> Iterator[Tensor]:
        """(m, A) values for each of some stages, which are given as selections of one."""
        assert self.stages
        penalties = self.pessimism(points) if self.pessimism else 0.0
        for stage in stages:
            coefficients, intercept, amplitude = (v[stage][0] for v in vars(self.stages).values())
            sums = self._evaluator.from_coupled(points, self._evaluator.coupled(coefficients))
            yield intercept + sums - amplitude * penalties

    def mean_at(self, points: Tensor) -> Tensor:
        """(m, A) values before any penalty, at the kernel's inputs."""
        return self.intercept + self._evaluator.from_coupled(points, self._coupled)

    @cached_property
    def _coupled(self) -> list[Tensor]:
        return self._evaluator.coupled(self.coefficients)

    @cached_property
    def _evaluator(self) -> Evaluator:
        support = Pairs(self.points, self.actions)
        spec = self.spec if self.coefficients.shape[1] == 1 else self.spec.by_column
        return Evaluator(spec.kernel, support, for_predictions, torch.float64)

    def _context(self, populations: Populations) -> Tensor:
        context = self.coefficients.new_empty(len(populations), 0)
        if populations.context is not None:
            context = torch.as_tensor(populations.context, device=context.device)
        view = self.spec.view
        if context.shape[1] != (fitted := len(view.context_centre) - view.uses_size):
            raise InputError(
                f"context has {context.shape[1]} columns, but the model was fitted on {fitted}; "
                "give the same context as in training."
            )
        return with_sizes(context, populations.sizes, view.uses_size)
