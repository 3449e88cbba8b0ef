"""Choosing the view, rank, lengthscales and ridge that the user left open, on a sample of rows."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from mf_scale.embedding.repeats import distinct_rows
from mf_scale.embedding.summaries import Summaries
from mf_scale.embedding.views.base import MOST_SAMPLED, Request
from mf_scale.embedding.views.denoised import FocusedView
from mf_scale.embedding.views.directions import leading
from mf_scale.model.spec import Hyperparameters
from mf_scale.ridge.pairs import Pairs
from mf_scale.runtime.memory import Budget
from mf_scale.tuning.options import ModelOptions
from mf_scale.tuning.search import Search, best_validated, likeliest, standardised

_ROUNDS, _ROWS = 2, 512
_HOPELESS = 0.3  # A view that is this far behind, in log likelihood per row, is dropped.
_RIDGE_FACTORS = 1, 20, 400  # Cross-validation tries the tuned ridge times each of these.
_WEIGHTED_FACTORS = 1, 3, 10, 30, 100
_CLEARLY_WORSE = 1.25


class Tuner:
    """Runs one `Search` for each view on the sample `rows`, and keeps the `best`.

    Attributes:
        candidates: a larger sample without copies, which begins with `rows`.
        distinct: the number of rows that are not copies. See `embedding.repeats`.
        rounds: how many times to call `improve`. It is 0 if the options leave nothing to tune.
        scores: each view's log likelihood, less the best one's. Empty if the targets were constant.
        was_overruled: whether leave-one-out error chose another setting than the likelihood did.
        explained: the share of the targets' variance within actions that left-out rows confirm.
    """

    def __init__(
        self,
        options: ModelOptions,
        summaries: Summaries,
        states: np.ndarray,
        actions: Tensor,
        originals: np.ndarray,
        budget: Budget,
        seed: int,
        weights: Tensor | None = None,
    ) -> None:
        self.options, self.summaries = options, summaries
        self.candidates = distinct_rows(originals, MOST_SAMPLED, seed)
        self.rows = rows = self.candidates[:_ROWS]
        self.distinct = int((originals == np.arange(len(states))).sum())
        self.rounds = _ROUNDS * (options.outer.lengthscale is None or options.ridge is None)
        kinds, are_lone_agents = options.views, (summaries.sizes[states] == 1).all()
        if are_lone_agents and len(kinds) > 1:  # One agent gives no estimate of sampling noise.
            kinds = tuple(kind for kind in kinds if not kind.removes_noise)
        if not summaries.embedder.kernel.focus and len(kinds) > 1:
            kinds = tuple(kind for kind in kinds if kind is not FocusedView)
        count = int(actions.max()) + 1
        request = Request(
            summaries, states, count, options.rank, options.is_centred, bool(options.uses_size)
        )
        self.searches = []
        for kind in kinds:
            scaled = kind.fit(request, actions.device)
            sample = Pairs(scaled.view.read(summaries, states[rows], budget), actions[rows])
            own = sample.points.new_ones(len(rows)) if weights is None else weights[rows]
            self.searches.append(Search.start(scaled, options, sample, own, count, self.distinct))
        self.best = self.searches[0]
        self.was_overruled = False
        self.scores: dict[str, float] = {}
        self.explained: float | None = None

    @property
    def hyperparameters(self) -> Hyperparameters:
        """The best so far, without the last denoised directions if the kernel barely sees them."""
        spec, ridge = self.best.hyperparameters
        view, lengthscale = spec.view, spec.outer.lengthscale or ()
        is_open = self.options.rank == "auto" and self.options.outer.lengthscale is None
        if not view.removes_noise or not is_open or len(lengthscale) == 1:
            return Hyperparameters(spec, ridge)
        assert view.basis is not None
        width = view.summary_width
        rank = leading(spec.points(self.best.sample.points)[:, :width].var(0, correction=0))
        outer = spec.outer.with_lengthscale(lengthscale[:rank] + lengthscale[width:])
        return Hyperparameters(replace(spec, view=view.onto(view.basis, rank), outer=outer), ridge)

    def improve(self, targets: Tensor) -> None:
        """`targets` are those of the sample `rows`."""
        if not (centred := standardised(targets, self.options.is_centred)).numel():
            return
        cutoff = self.best.score - _HOPELESS * centred.numel()
        self.searches = [each.maximised(centred) for each in self.searches if each.score >= cutoff]
        self.best = likeliest(self.searches, centred)
        self.scores |= {each.view.name: each.score - self.best.score for each in self.searches}
        error = self._cross_validate(centred)
        within = _variance_within(centred, self.best.sample.classes)
        self.explained = max(1 - error / within, 0) if within > 1e-12 else None

    def validate(self, targets: Tensor) -> None:
        """With few rows for many columns, choose by rows that the tuning has not seen."""
        if self.scores and any(each.may_overfit for each in self.searches):
            centred = standardised(targets, self.options.is_centred)
            self.best = best_validated(
                [self.best, *(s for s in self.searches if s.view is not self.best.view)], centred
            )
            self.was_overruled = True

    def reweigh(self, weights: Tensor, targets: Tensor) -> float:
        """Take the ridge with the least left-out error under these weights. Returns that error."""
        centred = standardised(targets, self.options.is_centred)
        search = replace(self.best, weights=weights)
        others = [search.with_ridge_times(factor) for factor in _WEIGHTED_FACTORS]
        errors = [each.left_out_error(centred) for each in others]
        self.best = others[int(np.argmin(errors))]
        return min(errors)

    def _cross_validate(self, targets: Tensor) -> float:
        """Switch to another setting if it predicts left-out rows clearly better. Returns the error.

        The likelihood assumes one noise level for all rows. If rare events make a few rows much
        noisier than the rest, it prefers to call the noise zero and to fit those rows exactly.
        """
        others = [each.with_ridge_times(k) for each in self.searches for k in _RIDGE_FACTORS]
        errors = [other.left_out_error(targets) for other in others]
        error = errors[self.searches.index(self.best) * len(_RIDGE_FACTORS)]
        self.was_overruled = error > _CLEARLY_WORSE * min(errors)
        if not self.was_overruled:
            return error
        self.best = others[int(np.argmin(errors))]
        return min(errors)


def _variance_within(targets: Tensor, actions: Tensor) -> float:
    taken = torch.nn.functional.one_hot(actions).to(targets)
    means = taken.T @ targets / taken.sum(0).clamp_min(1)[:, None]
    freedom = max(len(targets) - len(actions.unique()), 1) * targets.shape[1]
    return float((targets - means[actions]).square().sum()) / freedom
