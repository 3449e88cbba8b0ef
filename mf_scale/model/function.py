"""A fitted function of populations: all that a saved model needs in order to predict."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from mf_scale.backends.products.choose import checked
from mf_scale.data.populations import Populations
from mf_scale.data.schema import Schema, schema_from_tree, schema_to_tree
from mf_scale.embedding.averages import AgentMap, averages
from mf_scale.embedding.maps.moments import Moments
from mf_scale.embedding.options import (
    Embedder,
    embedder_from_tree,
)
from mf_scale.embedding.summaries import Summaries
from mf_scale.errors import InputError
from mf_scale.fqi.pessimism import Pessimism
from mf_scale.ridge.operator import Evaluator
from mf_scale.ridge.pairs import Pairs
from mf_scale.ridge.prepare import Fit, ModelSpec, Regression
from mf_scale.runtime.memory import Budget
from mf_scale.runtime.progress import Advance, ignore
from mf_scale.storage.archive import Tree


@dataclass(frozen=True, eq=False)
class KernelFunction:
    """f(p, a) = intercept + sum_i coefficients_i K((p, a), pair_i) - amplitude * pessimism(p, a)."""

    agent_map: Embedder | Moments
    space: ModelSpec
    pairs: Pairs
    coefficients: Tensor
    intercept: float
    amplitude: float
    pessimism: Pessimism | None
    schema: Schema | None
    backend: str = "torch"

    @classmethod
    def of(cls, vectors: Summaries, regression: Regression, fit: Fit) -> "KernelFunction":
        coefficients, space = fit.solution.coefficients, regression.space
        return cls(
            vectors.moment_map if space.projection.uses_moments else vectors.embedder,
            space,
            regression.support,
            coefficients,
            fit.intercept,
            fit.amplitude,
            regression.pessimism,
            vectors.schema,
            # On a CPU, torch is faster whatever the fit was told to use.
            regression.backend if coefficients.is_cuda else "torch",
        )

    def __call__(
        self, batches: Sequence[Populations], memory: str | float, advance: Advance = ignore
    ) -> Tensor:
        """(m, A) values in float64, computed on the device that holds the coefficients."""
        space = self.space
        return torch.cat(
            [
                self.at(space.points(space.projection(means, context)))
                for _, (means,), context in self.blocks([self.agent_map], batches, memory, advance)
            ]
        )

    def blocks(
        self,
        maps: Sequence[AgentMap],
        batches: Sequence[Populations],
        memory: str | float,
        advance: Advance = ignore,
    ) -> Iterator[tuple[slice, list[Tensor], Tensor]]:
        """Some populations at a time: their rows, each map's float64 means, and their context."""
        context = torch.cat([self._context(batch) for batch in batches])
        budget, rows = Budget.for_blocks(memory, self.coefficients.device), slice(0)
        for means in averages(maps, [("populations", each) for each in batches], budget, advance):
            rows = slice(rows.stop, rows.stop + len(means[0]))
            yield rows, [each.double() for each in means], context[rows]

    def at(self, points: Tensor) -> Tensor:
        """(m, A) values at the kernel's inputs."""
        penalties = 0 if self.pessimism is None else self.amplitude * self.pessimism(points)
        return self.mean_at(points) - penalties

    def mean_at(self, points: Tensor) -> Tensor:
        """(m, A) values before any penalty, at the kernel's inputs."""
        return self.intercept + self._evaluator(points, self.coefficients)[:, :, 0]

    @cached_property
    def _evaluator(self) -> Evaluator:
        return Evaluator(self.space.kernel, self.pairs, checked(self.backend), torch.float64)

    def _context(self, populations: Populations) -> Tensor:
        context = self.coefficients.new_empty(len(populations), 0)
        if populations.context is not None:
            context = torch.as_tensor(populations.context, device=context.device)
        if context.shape[1] != (fitted := len(self.space.projection.context_centre)):
            raise InputError(
                f"context has {context.shape[1]} columns, but the model was fitted on {fitted}; "
                "give the same context as in training."
            )
        return context

    def to_tree(self) -> Tree:
        return {
            "agent_map": self.agent_map.to_tree(),
            "space": self.space.to_tree(),
            "points": self.pairs.points,
            "actions": self.pairs.classes,
            "coefficients": self.coefficients,
            "intercept": self.intercept,
            "amplitude": self.amplitude,
            "pessimism": None if self.pessimism is None else self.pessimism.to_tree(),
            "schema": schema_to_tree(self.schema),
        }

    @classmethod
    def from_tree(cls, tree: Tree) -> "KernelFunction":
        space, pessimism = ModelSpec.from_tree(tree["space"]), tree["pessimism"]
        read = Moments.from_tree if space.projection.uses_moments else embedder_from_tree
        return cls(
            read(tree["agent_map"]),
            space,
            Pairs(tree["points"], tree["actions"]),
            tree["coefficients"],
            tree["intercept"],
            tree["amplitude"],
            None if pessimism is None else Pessimism.from_tree(pessimism, space.kernel),
            schema_from_tree(tree["schema"]),
        )
