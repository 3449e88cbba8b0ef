"""Sets up Q-iteration on anchor populations, with a backup through fitted dynamics."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from mf_scale.dynamics.anchors import AnchorProblem
from mf_scale.dynamics.loss import Forecast
from mf_scale.dynamics.planning import Plan, Tracking, make_plan
from mf_scale.dynamics.reading import Units, fit_dynamics, reward_units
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
        forecast: what the policy may lose, if that is known.
        fresh_noise: the share of the sampling noise that is real. None is, in a whole system.
        sample: some of the log's distinct `rows`, as the kernel's input.
        scatter: the deviation of their targets.
        tracking, lone: for a policy with memory, its filter and the system for a lone population.
    """

    forecast: Forecast | None
    fresh_noise: float
    sample: Pairs
    rows: int
    scatter: float
    tracking: Tracking | None = None
    lone: "AnchorSystem | None" = None

    def uncertainty(self, fit: RidgeFit) -> Uncertainty:
        """That of a regression on the logged pairs. The anchors' targets would look certain."""
        sample, count = self.sample, len(self.sample.points)
        precision = min(fit.amplitude / self.scatter, 1e4) ** 2 * self.rows / count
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
    only_decides: bool = False,
) -> QSystem:
    """Like `prepare_q`. With a latent view the leader fits the dynamics, and no rows are shared.

    A system that `only_decides` has no forecast, and no Q for a lone population.
    """
    spec, steps, seed = hyperparameters.spec, problem.steps, summaries.embedder.seed
    if not isinstance(view := spec.view, LatentView):
        return prepare_q(problem, summaries, hyperparameters, pessimism, plan, ranks)
    unscaled = replace(spec, outer=spec.outer.with_lengthscale([1.0]))
    points = project(unscaled, summaries, [steps.state, steps.next_state], plan.budget, ranks)
    before = points(steps.state)[:, : view.width]
    rows, units = distinct_rows(originals, len(steps), seed), reward_units(problem)

    def plan_on_leader() -> Plan:
        after, timeline = (
            points(steps.reached())[:, : view.width],
            Timeline.of(summaries, steps, rows),
        )
        sizes, first = summaries.sizes, steps.first_rows(timeline.order)
        seen = view.to(CPU), before.cpu(), after.cpu()
        learned = next(fit_dynamics(problem, *seen, sizes, rows, timeline, seed))
        places = np.flatnonzero(np.isin(originals[rows], originals[first]))[:MOST_SAMPLED]
        starts = None if only_decides else learned.log.before[places]
        options = problem.options
        return make_plan(learned, starts, options.gamma, pessimism, not options.horizon, seed)

    planned = from_tree(Plan, ranks.broadcast(lambda: to_tree(plan_on_leader())))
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
            problem,
            spec,
            prepare(regression, solver, UNSHARED, queries),
            _bellman(anchored, units, problem.bounds),
            None,
            queries,
            queries.new_zeros(()),
            logged,
            forecast=planned.forecast,
            fresh_noise=min(planned.noise / (float(view.errors.square().sum()) + 1e-300), 1.0),
            sample=sample,
            rows=len(rows),
            scatter=max(units.scale * planned.scatter, 1e-300),
        )

    if not (tracking := planned.tracking):
        return on(spec.points(anchored.anchors), sample)
    visible = tracking.filter.layout.visible(anchored.anchors)
    lone = None if only_decides else on(spec.points(visible), sample)
    metric = planned.problem.metric
    sample = sample._replace(points=metric(tracking.logged).to(device))
    return replace(
        on(metric(planned.problem.anchors).to(device), sample), tracking=tracking, lone=lone
    )


def _bellman(anchored: AnchorProblem, units: Units, bounds: tuple[float, float]) -> Bellman:
    def backup(q: Tensor) -> Tensor:
        return anchored.expected(anchored.best(q)[:, None])[:, 0]

    rewards = units.origin + units.scale * anchored.rewards.flatten()
    continues = anchored.continues.flatten()
    return Bellman(rewards, continues, anchored.gamma, backup, bounds, is_penalised=True)
