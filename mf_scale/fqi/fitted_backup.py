"""Sets up Q-iteration on anchor populations, with a backup through fitted dynamics."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mf_scale.dynamics.anchors import AnchorProblem
from mf_scale.dynamics.freshness import Successions
from mf_scale.dynamics.model import Dynamics
from mf_scale.dynamics.observed import Design, Observed
from mf_scale.dynamics.planning import Plan, make_plan
from mf_scale.embedding.repeats import distinct_rows
from mf_scale.embedding.summaries import Summaries
from mf_scale.embedding.views.base import MOST_SAMPLED
from mf_scale.embedding.views.latent import LatentView
from mf_scale.fqi.bellman import Bellman
from mf_scale.fqi.iteration import QSystem, keep_to_log, prepare_q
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
from mf_scale.runtime.sampling import pick_rows
from mf_scale.storage.records import from_tree, to_tree

_MOST_PAIRS, _CENTRES_PER_COORDINATE = 2**14, 128


class Units(NamedTuple):
    """A reward is origin + scale times the one that the dynamics are fitted to."""

    origin: float
    scale: float


@dataclass(frozen=True, eq=False, kw_only=True)
class AnchorSystem(QSystem):
    """`rows` are the log's distinct ones, and `scatter` is the deviation of their targets."""

    rows: np.ndarray
    scatter: float

    def uncertainty(self, fit: RidgeFit) -> Uncertainty:
        """That of a regression on the logged pairs. The anchors' targets would look certain."""
        sample = self.logged.take(self.logged.classes.new_tensor(self.rows[:MOST_SAMPLED]))
        count = len(sample.points)
        precision = min(fit.amplitude / self.scatter, 1e4) ** 2 * len(self.rows) / count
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
        system = prepare_q(problem, summaries, hyperparameters, pessimism, plan, ranks)
        return keep_to_log(system) if problem.keeps_to_log else system
    unscaled = replace(spec, outer=spec.outer.with_lengthscale([1.0]))
    points = project(unscaled, summaries, [steps.state, steps.next_state], plan.budget, ranks)
    before = points(steps.state)[:, : view.width]
    rows, units = distinct_rows(originals, len(steps), seed), reward_units(problem)

    def plan_on_leader() -> Plan:
        after, first = points(steps.reached())[:, : view.width], steps.first_rows()
        fitted = fit_dynamics(problem, view.to(CPU), before.cpu(), after.cpu(), rows, seed)
        starts = before[first[pick_rows(len(first), MOST_SAMPLED, seed)]].cpu()
        return make_plan(*fitted, starts, problem.options.gamma, pessimism, seed)

    planned = from_tree(Plan, ranks.broadcast(lambda: to_tree(plan_on_leader())))
    anchored = moved_to(planned.problem, before.device)
    queries, count = spec.points(anchored.anchors), len(anchored.anchors)
    # Levers have too many cells for one regression on pairs, and the model has done the sharing.
    regressed = spec if spec.loadings is None else spec.by_column
    actions = torch.arange(regressed.actions, device=before.device)
    pairs = Pairs(queries.repeat_interleave(len(actions), dim=0), actions.repeat(count))
    regression = hyperparameters._replace(spec=regressed).regression(pairs, summaries)
    size = problem.size(view.width)._replace(rows=len(pairs.points))
    # Its size does not grow with the log, and it takes the place of the solver that was planned.
    solver = plan_solver(replace(plan.options, budget=Budget(math.inf, before.device)), size)
    return AnchorSystem(
        problem,
        spec,
        prepare(regression, solver, UNSHARED, queries),
        _bellman(anchored, units, problem.bounds),
        None,
        queries,
        queries.new_zeros(()),
        Pairs(spec.points(before), problem.actions),
        planned.forecast,
        rows=rows,
        scatter=max(units.scale * planned.scatter, 1e-300),
    )


def reward_units(problem: Problem) -> Units:
    rewards = problem.steps.reward
    # If episodes can end, a shift of the rewards changes the best policy.
    origin = 0.0 if problem.steps.terminal.any() else float(rewards.mean())
    return Units(origin, float(np.sqrt(np.square(rewards - origin).mean())) or 1.0)


def observed(problem: Problem, rows: np.ndarray, units: Units) -> Observed:
    """Those rows, still without any coordinates."""
    steps, design = problem.steps.take(rows), Design.of(problem.action_set)
    rewards = torch.from_numpy((steps.reward - units.origin) / units.scale)
    action, ends = problem.actions.cpu()[rows], torch.from_numpy(steps.terminal)
    allowed = ends.new_ones(len(rows), len(problem.labels))
    if problem.next_allowed is not None:
        allowed = problem.next_allowed.cpu()[rows] | ends[:, None]
    none = rewards.new_empty(len(rows), 0)
    return Observed(none, none, action, rewards, (~ends).to(rewards), allowed, none[:0], design)


def fit_dynamics(
    problem: Problem, view: LatentView, before: Tensor, after: Tensor, rows: np.ndarray, seed: int
) -> tuple[Observed, Dynamics]:
    """`before` and `after` are all transitions' coordinates, and `rows` the distinct ones."""
    units, noise = reward_units(problem), view.errors.T @ view.errors

    def log(rows: np.ndarray) -> Observed:
        bare = observed(problem, rows, units)
        return replace(bare, before=before[rows], after=after[rows], noise=noise)

    order = problem.steps.in_time_order()
    places = pick_rows(len(order) - 1, _MOST_PAIRS, seed)
    whole, pairs = log(rows), Successions.of(log(order[places]), log(order[places + 1]))
    return whole, Dynamics.fit(whole, view.local_noise, problem.actions.device, pairs)


def _bellman(anchored: AnchorProblem, units: Units, bounds: tuple[float, float]) -> Bellman:
    def backup(q: Tensor) -> Tensor:
        return anchored.expected(anchored.best(q)[:, None])[:, 0]

    rewards = units.origin + units.scale * anchored.rewards.flatten()
    return Bellman(rewards, anchored.continues.flatten(), anchored.gamma, backup, bounds)
