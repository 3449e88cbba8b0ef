"""Choosing the view, rank, lengthscales and ridge that the user left open, on a sample of rows."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from mf_scale.embedding.summaries import Summaries
from mf_scale.embedding.views.directions import leading
from mf_scale.embedding.views.raw import build_view, steered
from mf_scale.ridge.pairs import Pairs
from mf_scale.ridge.plan import SolverPlan
from mf_scale.ridge.prepare import Hyperparameters
from mf_scale.runtime.options import is_auto
from mf_scale.runtime.sampling import pick_rows
from mf_scale.tuning.options import ModelOptions
from mf_scale.tuning.search import Search

ROUNDS = 2
_ROWS = 512
# Both in log likelihood per row.
_PLAINNESS = {"moments": 0.03}  # Moments extrapolate best, so a rival must win clearly.
_HOPELESS = 0.3  # A view this far behind is not tuned again.
_STIFFENINGS = 1, 20, 400  # Factors on the ridge to cross-check. The first leaves it be.
_CLEARLY_WORSE = 1.25


class Tuner:
    """Moves `setting` toward the best for targets on the sample `rows`.

    Attributes:
        scores: each view's log likelihood beside the winner's. Empty until some targets have varied.
        was_overruled: whether leave-one-out error set that winner aside.
        explained: the share of the targets' variance within actions that left-out rows confirm.
    """

    def __init__(
        self,
        options: ModelOptions,
        vectors: Summaries,
        states: np.ndarray,
        actions: Tensor,
        engine: SolverPlan,
        next_states: np.ndarray | None = None,
    ) -> None:
        self.options, self.rows = options, pick_rows(len(states), _ROWS, engine.seed)
        self.schema = vectors.schema
        names, are_lone_agents = options.views, (vectors.sizes[states] == 1).all()
        if are_lone_agents and len(names) > 1:  # They have no sampling noise to remove.
            names = tuple(name for name in names if name != "denoised")
        self.searches, classes = [], int(actions.max()) + 1
        gated = classes if options.is_gated else 0
        for name in names:
            view = build_view(
                name, vectors, states, options.rank, not options.paper, actions.device, gated
            )
            before = view.projection.read(vectors, states[self.rows], engine.budget)
            if name == "moments" and are_lone_agents and next_states is not None:
                # A coordinate that seems not to matter is safe to drop only if no policy can push
                # it beyond the log.
                after = view.projection.read(vectors, next_states[self.rows], engine.budget)
                view = view.tied(steered(before, actions[self.rows], after))
            sample = Pairs(before, actions[self.rows])
            self.searches.append(Search(view, options, sample, classes, len(states)))
        self.best = self.searches[0]
        self.was_overruled = False
        self.scores: dict[str, float] = {}
        self.explained: float | None = None

    @property
    def has_choices(self) -> bool:
        return self.options.outer.lengthscale is None or self.options.ridge is None

    @property
    def setting(self) -> Hyperparameters:
        """The best so far, less the last denoised directions if the kernel barely sees them."""
        space, ridge = self.best.setting
        projection, lengthscale = space.projection, space.outer.lengthscale or ()
        is_open = is_auto(self.options.rank) and self.options.outer.lengthscale is None
        if projection.view != "denoised" or not is_open or len(lengthscale) == 1:
            return Hyperparameters(space, ridge)
        assert projection.basis is not None
        width = projection.summary_width
        rank = leading(space.points(self.best.sample.points)[:, :width].var(0, correction=0))
        outer = space.outer.with_lengthscale(lengthscale[:rank] + lengthscale[width:])
        trimmed = projection.onto(projection.basis[:, :rank])
        return Hyperparameters(replace(space, projection=trimmed, outer=outer), ridge)

    def improve(self, targets: Tensor) -> None:
        centred = targets if self.options.paper else targets - targets.mean()
        if centred.abs().max() <= 1e-12 * targets.abs().max():
            return  # Any setting fits a constant.
        centred = centred / centred.abs().max()
        cutoff = self.best.score - _HOPELESS * len(targets)
        for search in self.searches:
            if search.score >= cutoff:
                search.climb(centred)
            else:
                search.score = -math.inf
        self.best = max(
            self.searches, key=lambda s: s.score + _PLAINNESS.get(s.name, 0) * len(targets)
        )
        rivals = [search for search in self.searches if search.score > -math.inf]
        self.scores |= {search.name: search.score - self.best.score for search in rivals}
        error = self._cross_check(centred)
        within = _variance_within(centred, self.best.sample.classes)
        self.explained = max(1 - error / within, 0) if within > 1e-12 else None

    def _cross_check(self, targets: Tensor) -> float:
        """Overrule the likelihood if left-out rows clearly do, and return the error on those.

        The likelihood assumes one noise level. Given many calm rows and a few wild ones, as rare
        events make, it gains most by calling the noise zero and fitting the wild ones exactly.
        """
        others = [search.stiffened(factor) for search in self.searches for factor in _STIFFENINGS]
        errors = [other.left_out_error(targets) for other in others]
        error = errors[self.searches.index(self.best) * len(_STIFFENINGS)]
        self.was_overruled = error > _CLEARLY_WORSE * min(errors)
        if not self.was_overruled:
            return error
        self.best = others[int(np.argmin(errors))]
        return min(errors)


def _variance_within(targets: Tensor, actions: Tensor) -> float:
    taken = torch.nn.functional.one_hot(actions).to(targets)
    means = targets @ taken / taken.sum(0).clamp_min(1)
    freedom = max(len(targets) - len(actions.unique()), 1)
    return float((targets - means[actions]).square().sum()) / freedom
