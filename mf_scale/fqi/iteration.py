"""Fitted Q-iteration: regress, truncate, back up, repeat."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from enum import StrEnum

import torch
from torch import Tensor

from mf_scale.coverage.habit import Habit
from mf_scale.coverage.pessimism import Pessimism, remoteness
from mf_scale.coverage.weights import weights_of_pairs
from mf_scale.embedding.summaries import Summaries
from mf_scale.fqi.anderson import Anderson
from mf_scale.fqi.bellman import Bellman, Horizon
from mf_scale.fqi.problem import Problem
from mf_scale.model.function import KernelFunction, Stages
from mf_scale.model.spec import Hyperparameters, ModelSpec, project
from mf_scale.parallel.job import Loop
from mf_scale.parallel.ranks import SOLO, Ranks
from mf_scale.ridge.pairs import Pairs
from mf_scale.ridge.plan import SolverPlan
from mf_scale.ridge.prepare import PreparedRidge, RidgeFit, prepare
from mf_scale.ridge.uncertainty import Uncertainty
from mf_scale.storage import Tree
from mf_scale.storage.records import from_tree, stored, to_tree

_CENTRAL_QUANTILE = 0.7
_USELESS_RESIDUAL = 0.01
_ROUNDING = 1e-15  # A change below this share of the targets says nothing.
_SLACK = 0.03  # While the targets still move, a solve may be off by this share of their change.


class Stop(StrEnum):
    """Why the iteration ended."""

    CONVERGED = "converged"
    STEPS_DONE = "steps done"
    STEP_LIMIT = "step limit"
    CYCLING = "cycling"
    DIVERGED = "diverged"
    SOLVER_FAILED = "solver failed"


@dataclass(frozen=True, eq=False)
class QSystem:
    """All that stays the same from step to step.

    Attributes:
        queries, penalties: the kernel's input for the next states, and the pessimism there.
        logged: the kernel's input for the log's populations and actions.
    """

    problem: Problem
    spec: ModelSpec
    ridge: PreparedRidge
    bellman: Bellman
    pessimism: Pessimism | None
    queries: Tensor
    penalties: Tensor
    logged: Pairs

    def uncertainty(self, fit: RidgeFit) -> Uncertainty:
        return self.ridge.solver.uncertainty()


@dataclass(frozen=True, eq=False)
class FittedQ:
    """The last step's fit, its Q at this rank's next states, and the `errors` of all steps."""

    system: QSystem
    fit: RidgeFit
    next_q: Tensor
    errors: list[float]
    stop: Stop
    stages: Stages | None = None

    def function(self, summaries: Summaries) -> KernelFunction:
        system, fit = self.system, self.fit
        mean = KernelFunction.of(
            summaries, system.spec, system.ridge, fit.solution.coefficients, fit.intercept
        )
        return replace(
            mean, amplitude=fit.amplitude, pessimism=system.pessimism, stages=self.stages
        )


@stored()
@dataclass(eq=False)
class State:
    """All that changes from step to step.

    Attributes:
        targets: what the next step will regress on.
        anderson: the history for accelerated steps, or None for plain ones.
        slack: the relative residual that is good enough for the next solve.
        errors: after each step, the estimated distance to the fixed point over the targets' spread.
        lowest_at: the place in `errors` of the last clear improvement.
        coefficients, figures: with a horizon, each stage's fit, and its intercept and amplitude.
    """

    targets: Tensor
    anderson: Anderson | None = None
    slack: float = 0.0
    errors: list[float] = field(default_factory=list)
    lowest_at: int = 0
    coefficients: list[Tensor] = field(default_factory=list)
    figures: list[list[float]] = field(default_factory=list)

    def map_rows(self, change: Callable[[Tensor], Tensor]) -> "State":
        """Apply `change` to each tensor that has a row for every transition."""
        anderson = self.anderson and self.anderson.map_rows(change)
        return replace(self, targets=change(self.targets), anderson=anderson)


class QIteration:
    """The loop of Algorithm 1. It is a `Loop`, so a job can save and resume it between steps.

    It takes `total` steps or, with None, goes on until the error is at most `tol`. With a
    `horizon` it is backward induction, and each step's fit is kept as a stage.
    """

    def __init__(
        self, system: QSystem, state: State, total: int | None, horizon: Horizon | None = None
    ) -> None:
        self._system, self._state, self._horizon = system, state, horizon
        self._partition = system.bellman.partition
        self.ranks, self.total = self._partition.ranks, total

    def run(self, before_step: Callable[[], None] = lambda: None) -> FittedQ:
        system, state, stop = self._system, self._state, None
        while stop is None:
            before_step()
            fit = system.ridge.fit(state.targets, state.slack)
            next_q = system.ridge.at_queries(fit).sub_(system.penalties, alpha=fit.amplitude)
            if self._horizon:
                self._add_stage(fit, next_q, self._horizon.gamma)
            else:
                self._back_up(next_q)
            stop = self._reason_to_stop(fit)
        stages = Stages.of(state.coefficients, state.figures, next_q) if self._horizon else None
        return FittedQ(system, fit, next_q, state.errors, stop, stages)

    def _add_stage(self, fit: RidgeFit, next_q: Tensor, gamma: float) -> None:
        state, bounds = self._state, self._system.problem.stage_bounds(self.steps_taken + 1)
        state.targets = replace(self._system.bellman, gamma=gamma).targets(next_q.clamp(*bounds))
        state.coefficients.append(fit.solution.coefficients.clone())
        state.figures.append([fit.intercept, fit.amplitude])
        # The solves make the only error.
        error = max([fit.solution.residual, *state.errors[-1:]])
        state.errors.append(error if math.isfinite(fit.intercept + fit.amplitude) else math.inf)

    def _back_up(self, next_q: Tensor) -> None:
        bellman, state, partition = self._system.bellman, self._state, self._partition
        targets = bellman.targets(next_q.clamp(*bellman.bounds))
        change = targets - state.targets
        # A contraction's remaining error is at most its last change over 1 - gamma.
        rounding = _ROUNDING * partition.max(targets.abs())
        remaining = (partition.max(change.abs()) - rounding).clamp_min(0) / (1 - bellman.gamma)
        spread = torch.maximum(partition.std(targets), rounding).clamp_min(1e-300)
        state.errors.append(float(remaining / spread))
        if state.anderson is not None and math.isfinite(state.errors[-1]):
            state.slack = _SLACK * min(float(partition.std(change) / spread), 1)
            slopes = bellman.slopes(next_q)
            targets = state.anderson.next_point(state.targets, targets, slopes, partition)
        state.targets = targets

    def _reason_to_stop(self, fit: RidgeFit) -> Stop | None:
        state, solution, taken = self._state, fit.solution, self.steps_taken
        error, horizon = state.errors[-1], 1 / (1 - self._system.bellman.gamma)
        if not math.isfinite(error):
            return Stop.DIVERGED
        if not solution.converged and solution.residual > _USELESS_RESIDUAL:
            return Stop.SOLVER_FAILED
        if self.total is not None:
            return Stop.STEPS_DONE if taken >= self.total else None
        if error <= self._system.problem.options.tol:
            tolerance = self._system.ridge.solver.system.tolerance
            if not solution.converged or solution.residual <= tolerance:
                return Stop.CONVERGED
            state.slack = 0.0  # That solve was a loose one, so confirm it with a full one.
        if error < 0.99 * state.errors[state.lowest_at]:
            state.lowest_at = taken - 1
        if taken - 1 - state.lowest_at > 25 + round(3 * horizon):
            if state.anderson is None:
                return Stop.CYCLING
            # Acceleration may be what stalls, so plain steps get a chance before giving up.
            state.anderson, state.slack, state.lowest_at = None, 0.0, taken
        return Stop.STEP_LIMIT if taken >= min(100 + round(50 * horizon), 100_000) else None

    @property
    def steps_taken(self) -> int:
        return len(self._state.errors)

    def snapshot(self) -> Tree:
        state = to_tree(self._state.map_rows(self._partition.whole))
        return {"state": state, "regression": self._system.ridge.snapshot()}

    def restore(self, snapshot: Tree) -> None:
        own, device = self._partition.own, self._state.targets.device
        state = from_tree(State, snapshot["state"])
        self._state = state.map_rows(lambda rows: rows[own].to(device))
        self._system.ridge.restore(snapshot["regression"])


# Wraps the loop, and yields the function to call before each of its steps.
Supervisor = Callable[[Loop], AbstractContextManager[Callable[[], None]]]


def unsupervised(_: Loop) -> AbstractContextManager[Callable[[], None]]:
    return nullcontext(lambda: None)


def prepare_q(
    problem: Problem,
    summaries: Summaries,
    hyperparameters: Hyperparameters,
    pessimism: float,
    plan: SolverPlan,
    ranks: Ranks = SOLO,
    is_final: bool = True,
) -> QSystem:
    """Set up the regression from the logged pairs to Q at the next states.

    Only in the final fit does pessimism favour the operator's habits, or guard a task of survival.
    Logged propensities weigh the rows, except in the paper's variants.
    """
    steps, spec = problem.steps, hyperparameters.spec
    partition = plan.partition(ranks, len(steps))
    points = project(spec, summaries, [steps.state, steps.next_state], plan.budget, ranks)
    pairs = Pairs(points(steps.state), problem.actions)
    queries = points(steps.next_state[partition.own])
    regression = hyperparameters.regression(pairs, summaries)
    actions, seed, is_wary = problem.action_set, regression.seed, pessimism and spec.actions > 1
    chances, habit = steps.propensity if spec.is_centred else None, None
    if (is_wary and is_final) or chances is not None:
        habit = Habit.fit(pairs, actions.in_region, seed)
    if chances is not None:
        weights = weights_of_pairs(pairs, chances, actions, habit, seed)
        regression = replace(regression, weights=partition.agreed(weights))
    ridge = prepare(regression, plan, partition, queries, problem.size().history)
    penalty, penalties = None, queries.new_zeros(())
    if is_wary:
        penalty = Pessimism.fit(pessimism, ridge.solver.uncertainty(), pairs, seed)
        penalty = replace(penalty, habit=habit if is_final else None)
        penalties = penalty(queries)
    bellman = problem.bellman(partition)
    if pessimism and is_final and problem.is_survival and not problem.options.iterations:
        # All safe actions tie, so the policy would drift toward dangers that the log never met.
        leaves = bellman.continues * remoteness(queries, pairs.points, _CENTRAL_QUANTILE, seed)
        bellman = replace(bellman, rewards=bellman.rewards * (1 - leaves))
    return QSystem(problem, spec, ridge, bellman, penalty, queries, penalties, pairs)


def fit_q(
    system: QSystem,
    supervise: Supervisor = unsupervised,
    warm_start: Callable[[QSystem], Tensor | None] = lambda _: None,
) -> FittedQ:
    """Iterate as the problem's options say. If they leave Q_0 open, `warm_start` may give targets."""
    options, bellman = system.problem.options, system.bellman
    horizon, is_plain = options.horizon, options.is_plain or options.horizon
    if options.initial_q is None:
        targets = bellman.constant_targets(0.0 if is_plain else None)
    else:
        initial_q = torch.tensor(options.initial_q, device=bellman.rewards.device)
        own = initial_q[bellman.partition.own] if initial_q.ndim == 2 else initial_q
        targets = bellman.targets(own.expand(len(system.queries), system.spec.actions))
    state = State(targets) if is_plain else State(targets, Anderson(), slack=1e-3)
    iteration = QIteration(system, state, horizon.steps if horizon else options.iterations, horizon)
    with supervise(iteration) as before_step:
        is_open = not is_plain and options.initial_q is None and not iteration.steps_taken
        if is_open and (nearly_final := warm_start(system)) is not None:
            state.targets, state.slack = nearly_final, 0.0
        return iteration.run(before_step)
