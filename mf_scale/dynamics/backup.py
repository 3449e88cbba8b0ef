"""Sets up Q-iteration on anchor populations, with a backup through fitted dynamics."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor

from mf_scale.dynamics.learning.reading import fit_dynamics, reward_units
from mf_scale.dynamics.planning.anchors import AnchorProblem
from mf_scale.dynamics.planning.loss import Forecast
from mf_scale.dynamics.planning.plan import Plan, Review, make_plan
from mf_scale.embedding.repeats import distinct_rows
from mf_scale.embedding.summaries import Summaries
from mf_scale.embedding.timeline import Timeline
from mf_scale.embedding.views.base import MOST_SAMPLED
from mf_scale.embedding.views.latent import LatentView
from mf_scale.fqi.bellman import Bellman
from mf_scale.fqi.iteration import QSystem, prepare_q
from mf_scale.fqi.problem import Problem
from mf_scale.model.spec import Hyperparameters, project
from mf_scale.parallel.partition import UNSHARED
from mf_scale.parallel.ranks import SOLO, Ranks
from mf_scale.ridge.basis import Basis, Centres
from mf_scale.ridge.pairs import Pairs
from mf_scale.ridge.plan import SolverPlan, plan_solver
from mf_scale.ridge.prepare import RidgeFit, prepare
from mf_scale.ridge.uncertainty import MOST_CENTRES, Uncertainty
from mf_scale.runtime.devices import CPU, moved_to
from mf_scale.runtime.memory import Budget
from mf_scale.storage.records import from_tree, to_tree

_CENTRES_PER_COORDINATE = 128


@dataclass(frozen=True, eq=False, kw_only=True)
class AnchorSystem(QSystem):
    """Q-iteration on the anchors.

    Attributes:
        plan: all ranks have it on the CPU.
        review: gives the leader's review of the plan. All ranks must call it together.
        alone: gives the system for a lone population, if the policy has a memory.
        fresh_noise: the share of the sampling noise that is real. None is, in a whole system.
        sample: some of the log's distinct `rows`, as the kernel's input.
        forecast: what the policy may lose, once the plan has been reviewed.
    """

    plan: Plan
    review: Callable[[], Review]
    fresh_noise: float
    sample: Pairs
    rows: int
    alone: Callable[[], "AnchorSystem"] | None = None
    forecast: Forecast | None = None

    def uncertainty(self, fit: RidgeFit) -> Uncertainty:
        """That of a regression on the logged pairs. The anchors' targets would look certain."""
        sample, count = self.sample, len(self.sample.points)
        precision = min(fit.amplitude / self.plan.scatter, 1e4) ** 2 * self.rows / count
        centres = min(_CENTRES_PER_COORDINATE * sample.points.shape[1], MOST_CENTRES)
        if self.spec.loadings is None:
            basis = self.ridge.solver.system.basis(Centres(centres, centres))
        else:
            ridge, seed = self.ridge.regression.ridge, self.ridge.regression.seed
            basis = Basis.choose(self.spec.kernel, sample, Centres(centres, centres), ridge, seed)
        precisions = sample.points.new_full((count, 1), precision)
        return Uncertainty.of(basis, basis.gram(sample, precisions, UNSHARED))


def prepare_backup(
    problem: Problem,
    summaries: Summaries,
    originals: np.ndarray,
    hyperparameters: Hyperparameters,
    pessimism: float,
    plan: SolverPlan,
    ranks: Ranks = SOLO,
) -> QSystem:
    """Like `prepare_q`. With a latent view the leader fits the dynamics, and no rows are shared."""
    spec, steps, seed = hyperparameters.spec, problem.steps, summaries.embedder.seed
    if not isinstance(view := spec.view, LatentView):
        return prepare_q(problem, summaries, hyperparameters, pessimism, plan, ranks)
    unscaled = replace(spec, outer=spec.outer.with_lengthscale([1.0]))
    points = project(unscaled, summaries, [steps.state, steps.next_state], plan.budget, ranks)
    before = points(steps.state)[:, : view.width]
    rows = distinct_rows(originals, len(steps), seed)

    @cache
    def on_leader() -> tuple[Plan, Callable[[], Review]]:
        timeline = Timeline.of(summaries, steps, rows)
        seen = view.to(CPU), before.cpu(), points(steps.reached())[:, : view.width].cpu()
        learned = next(fit_dynamics(problem, *seen, summaries.sizes, rows, timeline, seed))
        is_first = np.isin(originals[rows], originals[steps.first_rows(timeline.order)])
        starts = learned.log.before[np.flatnonzero(is_first)[:MOST_SAMPLED]]
        return make_plan(learned, starts, problem.options, pessimism, reward_units(problem), seed)

    def review() -> Review:
        return from_tree(Review, ranks.broadcast(lambda: to_tree(on_leader()[1]())))

    planned = from_tree(Plan, ranks.broadcast(lambda: to_tree(on_leader()[0])))
    anchored, device = moved_to(planned.problem, before.device), before.device
    logged = Pairs(spec.points(before), problem.actions)
    sample = logged.take(problem.actions.new_tensor(rows[:MOST_SAMPLED]))

    def on(queries: Tensor, sample: Pairs) -> AnchorSystem:
        # Levers have too many cells for one regression on pairs, and the model has done the sharing.
        regressed = spec if spec.loadings is None else spec.by_column
        actions = torch.arange(regressed.actions, device=device)
        pairs = Pairs(queries.repeat_interleave(len(actions), dim=0), actions.repeat(len(queries)))
        regression = hyperparameters._replace(spec=regressed).regression(pairs, summaries)
        size = problem.size(queries.shape[1])._replace(rows=len(pairs.points))
        # Its size does not grow with the log, and it takes the place of the solver that was planned.
        solver = plan_solver(replace(plan.options, budget=Budget(math.inf, device)), size)
        return AnchorSystem(
            problem=problem,
            spec=spec,
            ridge=prepare(regression, solver, UNSHARED, queries),
            bellman=_bellman(anchored, problem.bounds),
            pessimism=None,
            queries=queries,
            penalties=queries.new_zeros(()),
            logged=logged,
            plan=planned,
            review=review,
            fresh_noise=min(planned.noise / (float(view.errors.square().sum()) + 1e-300), 1.0),
            sample=sample,
            rows=len(rows),
        )

    if planned.filter is None:
        return on(spec.points(anchored.anchors), sample)
    alone = partial(on, spec.points(planned.filter.layout.visible(anchored.anchors)), sample)
    metric = planned.problem.metric
    states = sample._replace(points=metric(planned.logged).to(device))
    return replace(on(metric(planned.problem.anchors).to(device), states), alone=alone)


def _bellman(anchored: AnchorProblem, bounds: tuple[float, float]) -> Bellman:
    def backup(q: Tensor) -> Tensor:
        return anchored.expected(anchored.best(q)[:, None])[:, 0]

    rewards, continues = anchored.rewards.flatten(), anchored.continues.flatten()
    return Bellman(rewards, continues, anchored.gamma, backup, bounds, is_penalised=True)
