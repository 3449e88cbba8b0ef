"""Choosing the view, rank, lengthscales and ridge that the user left open.

Candidates are compared by Gaussian-process marginal likelihood on a bounded sample of the rows.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from mf_scale.embedding.vectors import Vectors
from mf_scale.learn.directions import leading
from mf_scale.learn.engine import Engine
from mf_scale.learn.options import ModelOptions
from mf_scale.learn.regression import Setting
from mf_scale.learn.search import Search
from mf_scale.learn.views import View, build_view, steered
from mf_scale.runtime.options import is_auto
from mf_scale.runtime.sampling import pick_rows
from mf_scale.solvers.kernel import Pairs

ROUNDS = 2
_ROWS_FOR_LIKELIHOOD = 512
# Both in log likelihood per row.
_PLAINNESS = {"moments": 0.03}  # Moments extrapolate best, so a rival must win clearly.
_HOPELESS = 0.3  # A view this far behind is not tuned again.


class Tuner:
    """Moves `setting` toward the best for targets on the sample `rows`."""

    def __init__(
        self,
        options: ModelOptions,
        vectors: Vectors,
        states: np.ndarray,
        actions: Tensor,
        engine: Engine,
        next_states: np.ndarray | None = None,
    ) -> None:
        self._options, self._vectors, self._budget = options, vectors, engine.budget
        self.rows = pick_rows(len(states), _ROWS_FOR_LIKELIHOOD, engine.seed)
        self._states, self._actions = states[self.rows], actions[self.rows]
        names, are_lone_agents = options.views, (vectors.sizes[states] == 1).all()
        if are_lone_agents and len(names) > 1:  # They have no sampling noise to remove.
            names = tuple(name for name in names if name != "denoised")
        self._searches = []
        for name in names:
            view = build_view(
                name, vectors, states, options.rank, not options.paper, actions.device
            )
            sample = Pairs(self._read(view, self._states), self._actions)
            if name == "moments" and are_lone_agents and next_states is not None:
                # A coordinate that seems not to matter is safe to drop only if no policy can push
                # it beyond the log.
                after = self._read(view, next_states[self.rows])
                view = view.tied(steered(sample.points, sample.classes, after))
            self._searches.append(
                Search(view, options, sample, int(actions.max()) + 1, len(states))
            )
        self._best, self._scores = self._searches[0], dict[str, float]()

    @property
    def has_choices(self) -> bool:
        return self._options.outer.lengthscale is None or self._options.ridge is None

    @property
    def setting(self) -> Setting:
        """The best so far, less the last denoised directions if the kernel barely sees them."""
        space, ridge = self._best.setting
        projection, lengthscale = space.projection, space.outer.lengthscale or ()
        is_open = is_auto(self._options.rank) and self._options.outer.lengthscale is None
        if projection.view != "denoised" or not is_open or len(lengthscale) == 1:
            return Setting(space, ridge)
        assert projection.basis is not None
        width = projection.summary_width
        points = space.points(self._read(self._best.view, self._states))
        rank = leading(points[:, :width].var(0, correction=0))
        outer = space.outer.with_lengthscale(lengthscale[:rank] + lengthscale[width:])
        trimmed = projection.onto(projection.basis[:, :rank])
        return Setting(replace(space, projection=trimmed, outer=outer), ridge)

    def improve(self, targets: Tensor) -> None:
        centred = targets if self._options.paper else targets - targets.mean()
        if centred.abs().max() <= 1e-12 * targets.abs().max():
            return  # Any setting fits a constant.
        centred = centred / centred.abs().max()
        centred = centred / centred.square().mean().sqrt()
        rivals = [
            search
            for search in self._searches
            if search.score >= self._best.score - _HOPELESS * len(targets)
        ]
        for search in rivals:
            search.climb(centred)
        self._best = max(
            rivals,
            key=lambda search: search.score + _PLAINNESS.get(_name(search), 0) * len(targets),
        )
        self._scores |= {_name(search): search.score - self._best.score for search in rivals}

    def reasons(self) -> dict[str, str]:
        """Why each setting is what it is, in plain words."""
        options, (space, _) = self._options, self.setting
        tuned = f"the best marginal likelihood on {len(self.rows):,} rows"
        if not self._scores:
            tuned = "a first guess, as the targets are constant"
        reasons = {
            "view": self._why_this_view() if len(self._searches) > 1 else "set by the options",
            "rank": "the directions that hold 99.9% of the variance that the kernel sees",
            "outer": f"lengthscales with {tuned}",
            "ridge": "at its floor, as the targets show little noise"
            if self._best.is_at_ridge_floor
            else tuned,
        }
        if not is_auto(options.rank) or space.projection.uses_moments:
            reasons["rank"] = (
                "given" if isinstance(options.rank, int) else "nothing is projected away"
            )
        if options.outer.lengthscale is not None:
            reasons["outer"] = "given"
        elif options.outer.name == "linear":
            reasons["outer"] = "lengthscales from the median distance"
        elif space.projection.uses_moments and self._scores:
            reasons["outer"] += f"; it leans on {self._weightiest_moments()}"
        return reasons | ({} if options.ridge is None else {"ridge": "given"})

    def _why_this_view(self) -> str:
        if not self._scores:
            return "any would do, as the targets are constant"
        rivals = {name: score for name, score in self._scores.items() if name != _name(self._best)}
        listed = ", ".join(f"{name} {score:+.0f}" for name, score in rivals.items())
        verdict = "the plainest, and no rival is clearly better"
        if max(rivals.values()) <= 0:
            verdict = "it explains the targets best"
        return f"{verdict} (log likelihood beside it: {listed})"

    def _weightiest_moments(self) -> str:
        space, _ = self._best.setting
        columns, context = space.projection.summary_width // 2, len(space.projection.context_centre)
        names = [f"the {kind} of column {k}" for kind in ("mean", "spread") for k in range(columns)]
        names += [f"context {k}" for k in range(context)]
        weights = space.points(self._read(self._best.view, self._states)).std(0, correction=0)
        order = torch.argsort(weights, descending=True, stable=True)[:4].tolist()
        return ", ".join(names[k] for k in order if weights[k] >= weights.max() / 4)

    def _read(self, view: View, numbers: np.ndarray) -> Tensor:
        return view.projection.read(self._vectors, numbers, self._budget)


def _name(search: Search) -> str:
    return search.view.projection.view
