"""A fitted function of populations: all that a saved model needs in order to predict."""

from dataclasses import dataclass

import torch
from torch import Tensor

from mf_scale.backends.products import BACKENDS
from mf_scale.data.populations import Populations
from mf_scale.embedding.fourier import FourierEmbedder
from mf_scale.errors import InputError
from mf_scale.learn.regression import Fit, Regression, Space
from mf_scale.runtime.archive import Tree
from mf_scale.runtime.memory import Budget
from mf_scale.runtime.progress import Advance, ignore
from mf_scale.solvers.kernel import Pairs
from mf_scale.solvers.operator import Evaluator


@dataclass(frozen=True, eq=False)
class Function:
    """f(p, a) = intercept + sum_i coefficients_i K((mu_p, a), pair_i)."""

    embedder: FourierEmbedder
    space: Space
    pairs: Pairs
    coefficients: Tensor
    intercept: float
    backend: str = "torch"

    @classmethod
    def of(cls, embedder: FourierEmbedder, regression: Regression, fit: Fit) -> "Function":
        coefficients = fit.solution.coefficients
        # On a CPU, torch is faster whatever the fit was told to use.
        backend = regression.backend if coefficients.is_cuda else "torch"
        return cls(
            embedder, regression.space, regression.pairs, coefficients, fit.intercept, backend
        )

    def __call__(
        self, populations: Populations, memory: str | float, advance: Advance = ignore
    ) -> Tensor:
        """(m, A) values in float64, computed on the device that holds the coefficients."""
        device, kernel = self.coefficients.device, self.space.kernel
        context, budget = self._context(populations), Budget.parse(memory, device)
        values, done = [], 0
        for means in self.embedder.stream("populations", populations, budget, advance):
            points = self.space.points(
                self.space.projection(means, context[done : done + len(means)])
            )
            evaluate = Evaluator(kernel, points, self.pairs, BACKENDS[self.backend], torch.float64)
            values.append(evaluate(self.coefficients)[:, :, 0])
            done += len(means)
        return self.intercept + torch.cat(values)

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
            "embedder": self.embedder.to_tree(),
            "space": self.space.to_tree(),
            "points": self.pairs.points,
            "actions": self.pairs.classes,
            "coefficients": self.coefficients,
            "intercept": self.intercept,
        }

    @classmethod
    def from_tree(cls, tree: Tree) -> "Function":
        return cls(
            FourierEmbedder.from_tree(tree["embedder"]),
            Space.from_tree(tree["space"]),
            Pairs(tree["points"], tree["actions"]),
            tree["coefficients"],
            tree["intercept"],
        )
