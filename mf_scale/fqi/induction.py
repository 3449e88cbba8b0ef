"""Backward induction: one regression for each number of steps that may be left."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from mf_scale.fqi.bellman import Horizon
from mf_scale.fqi.iteration import USELESS_RESIDUAL, FittedQ, QSystem, Stop, Supervisor
from mf_scale.fqi.problem import Problem
from mf_scale.model.function import Stages
from mf_scale.storage import Tree


def stage_bounds(problem: Problem) -> list[tuple[float, float]]:
    """The range of Q with 1, 2, ... steps left."""
    horizon = problem.options.horizon
    assert horizon
    shorter = (horizon._replace(steps=left + 1) for left in range(horizon.steps))
    return [problem.options.bounds(problem.steps, each.endless_gamma) for each in shorter]


def fit_to_horizon(system: QSystem, horizon: Horizon, supervise: Supervisor) -> FittedQ:
    induction = _Induction(system, horizon)
    with supervise(induction) as before_step:
        return induction.run(before_step)


class _Induction:
    """A `Loop`. It keeps each stage's coefficients, and its intercept, amplitude and residual."""

    def __init__(self, system: QSystem, horizon: Horizon) -> None:
        self._system, self._bellman = system, replace(system.bellman, gamma=horizon.gamma)
        self._partition, self._targets = system.bellman.partition, system.bellman.rewards
        self.ranks, self.total = self._partition.ranks, horizon.steps
        self._coefficients: list[Tensor] = []
        self._figures: list[list[float]] = []

    def run(self, before_step: Callable[[], None]) -> FittedQ:
        system, stop = self._system, Stop.STEPS_DONE
        for bounds in stage_bounds(system.problem)[self.steps_taken :]:
            before_step()
            fit = system.ridge.fit(self._targets)
            next_q = system.ridge.at_queries(fit).sub_(system.penalties, alpha=fit.amplitude)
            self._targets = self._bellman.targets(next_q.clamp(*bounds))
            self._coefficients.append(fit.solution.coefficients.clone())
            self._figures.append([fit.intercept, fit.amplitude, fit.solution.residual])
        figures = next_q.new_tensor(self._figures)
        if not figures.isfinite().all():
            stop = Stop.DIVERGED
        elif figures[:, 2].max() > USELESS_RESIDUAL:
            stop = Stop.SOLVER_FAILED
        stages = Stages(
            torch.stack(self._coefficients), figures[:, 0].clone(), figures[:, 1].clone()
        )
        errors = figures[:, 2].cummax(0).values.tolist()  # The solves make the only error.
        return FittedQ(system, fit, next_q, self._targets, errors, stop, stages)

    @property
    def steps_taken(self) -> int:
        return len(self._figures)

    def snapshot(self) -> Tree:
        return {
            "targets": self._partition.whole(self._targets),
            "coefficients": self._coefficients,
            "figures": self._figures,
            "regression": self._system.ridge.snapshot(),
        }

    def restore(self, snapshot: Tree) -> None:
        device = self._targets.device
        self._targets = snapshot["targets"][self._partition.own].to(device)
        self._coefficients = [each.to(device) for each in snapshot["coefficients"]]
        self._figures = snapshot["figures"]
        self._system.ridge.restore(snapshot["regression"])
