"""Tuning for Q, whose targets themselves depend on the hyperparameters."""

from dataclasses import replace

import numpy as np

from mf_scale.embedding.summaries import Summaries
from mf_scale.fqi.iteration import QIteration, State, Stop, prepare_q
from mf_scale.fqi.problem import Problem
from mf_scale.model.spec import Hyperparameters
from mf_scale.parallel.partition import UNSHARED
from mf_scale.ridge.plan import SolverPlan
from mf_scale.tuning.options import ModelOptions
from mf_scale.tuning.result import Tuned
from mf_scale.tuning.tuner import Tuner

_ROWS = 2048
_MOST_STEPS = 60  # Bellman steps before each round of tuning.


def tune_q(
    problem: Problem,
    summaries: Summaries,
    originals: np.ndarray,
    options: ModelOptions,
    plan: SolverPlan,
    seed: int,
) -> Tuned:
    """Alternate Bellman steps on a sample with tuning, so the full system is built only once.

    The steps come first, because bare rewards are often too sparse or too exact to tune Q on.
    """
    steps = problem.steps
    tuner = Tuner(
        replace(options, loadings=problem.loadings),
        summaries,
        steps.state,
        problem.actions,
        originals,
        plan.budget,
        seed,
    )
    sample = problem.take(tuner.candidates[:_ROWS])
    targets, rows = sample.bellman(UNSHARED).constant_targets(), len(sample.steps)
    count = min(round(1.5 / (1 - problem.options.gamma)), _MOST_STEPS)
    if tuner.rounds and not options.is_centred:
        # Without an intercept, steps with a guessed ridge would drag Q toward zero.
        tuner.improve(targets[: len(tuner.rows)])
    for _ in range(tuner.rounds):
        spec, ridge = tuner.hyperparameters
        scaled = Hyperparameters(spec, ridge * (tuner.distinct / rows))  # This keeps n * ridge.
        small = plan.for_sample(rows)
        system = prepare_q(sample, summaries, scaled, options.pessimism, small, is_final=False)
        if QIteration(system, state := State(targets), count).run().stop is Stop.STEPS_DONE:
            targets = state.targets
        tuner.improve(targets[: len(tuner.rows)])
    return Tuned.of(tuner)
