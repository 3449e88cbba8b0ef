"""How far each transition has moved a value in fitted dynamics, to first order."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mf_scale.dynamics.learning.learn import Learned
from mf_scale.dynamics.planning.anchors import AnchorProblem
from mf_scale.evaluation.runs import Run
from mf_scale.runtime.blocks import spans

_ROWS_AT_ONCE = 4096


class Influence(NamedTuple):
    """In the dynamics' units.

    Attributes:
        of_rows: (runs, rows) that of each row's residuals on each run's value.
        of_prior: that of the prior's deviations on the first run's.
    """

    of_rows: np.ndarray
    of_prior: np.ndarray

    @classmethod
    def of(cls, learned: Learned, problem: AnchorProblem, runs: list[Run]) -> "Influence":
        dynamics, log = learned.model.dynamics, learned.log
        weights, blocks = _weights(learned, problem, runs), []
        for span in spans(len(log), _ROWS_AT_ONCE):
            rows = log.take(span)
            design = dynamics.features(rows.before, rows.taken)
            blocks.append((design @ weights * learned.scores[span]).sum(2))
        priors = [fit.priors[dynamics.features.numbers] for fit in dynamics.posteriors]
        of_prior = weights[0] / torch.column_stack(priors).sqrt()
        return cls(torch.cat(blocks, dim=1).numpy(), of_prior.numpy().ravel())


def _weights(learned: Learned, problem: AnchorProblem, runs: list[Run]) -> Tensor:
    """(runs, features, targets) they turn a row's features into the influence of its residuals."""
    dynamics, at_anchors = learned.model.dynamics, learned.log.design.at_each(problem.anchors)
    design, reached = dynamics.features(*at_anchors), dynamics(*at_anchors).draws.mean(0)
    pairs = torch.cat([run.pairs for run in runs], dim=2).flatten(0, 1)
    aheads = torch.cat([run.aheads for run in runs], dim=1)
    slopes = problem.slopes(aheads, reached, dynamics.layout.moving)
    sums = ((pairs * slope).unflatten(1, (len(runs), -1)).sum(2) for slope in slopes)
    weights = [
        torch.cholesky_solve(design.T @ each, fit.lower).T
        for each, fit in zip(sums, dynamics.posteriors, strict=False)
    ]
    return torch.stack(weights, dim=2)
