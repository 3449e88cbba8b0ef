"""How far each transition has moved a value in fitted dynamics, to first order."""

import numpy as np
import torch
from torch import Tensor

from mf_scale.dynamics.learning.learn import Learned
from mf_scale.dynamics.planning.anchors import AnchorProblem
from mf_scale.evaluation.runs import Run
from mf_scale.runtime.blocks import spans

_ROWS_AT_ONCE = 4096


class Influence:
    """It keeps what all policies share: the features and the next states at the anchors."""

    def __init__(self, learned: Learned, problem: AnchorProblem) -> None:
        self._learned, self._problem, self._dynamics = learned, problem, learned.model.dynamics
        at_anchors = learned.log.design.at_each(problem.anchors)
        self._design = self._dynamics.features(*at_anchors)
        self._reached = self._dynamics(*at_anchors).draws.mean(0)

    def on(self, runs: list[Run]) -> tuple[np.ndarray, np.ndarray]:
        """In the dynamics' units.

        Returns:
            The (runs, rows) influence of each row's residuals on each run's value, and that of the
            prior's deviations on the first run's.
        """
        dynamics, log = self._dynamics, self._learned.log
        weights, blocks = self._weights(runs), []
        for span in spans(len(log), _ROWS_AT_ONCE):
            rows = log.take(span)
            design = dynamics.features(rows.before, rows.taken)
            blocks.append((design @ weights * self._learned.scores[span]).sum(2))
        priors = [fit.priors[dynamics.features.numbers] for fit in dynamics.posteriors]
        of_prior = weights[0] / torch.column_stack(priors).sqrt()
        return torch.cat(blocks, dim=1).numpy(), of_prior.numpy().ravel()

    def _weights(self, runs: list[Run]) -> Tensor:
        """(runs, features, targets) they turn a row's features into the influence of its residuals."""
        pairs = torch.cat([run.pairs for run in runs], dim=2).flatten(0, 1)
        aheads = torch.cat([run.aheads for run in runs], dim=1)
        slopes = self._problem.slopes(aheads, self._reached, self._dynamics.layout.moving)
        sums = ((pairs * slope).unflatten(1, (len(runs), -1)).sum(2) for slope in slopes)
        weights = [
            torch.cholesky_solve(self._design.T @ each, fit.lower).T
            for each, fit in zip(sums, self._dynamics.posteriors, strict=False)
        ]
        return torch.stack(weights, dim=2)
