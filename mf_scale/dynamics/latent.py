"""Decides whether the backup will use fitted dynamics, and on which latent view."""

from dataclasses import replace

import numpy as np
import torch

from mf_scale.dynamics.chains import MOST_LAGS
from mf_scale.dynamics.geometry import lengthscale
from mf_scale.dynamics.reading import Units, observed, reward_units
from mf_scale.dynamics.screening import Surroundings
from mf_scale.dynamics.search import Found, search
from mf_scale.embedding.repeats import distinct_rows
from mf_scale.embedding.summaries import Summaries
from mf_scale.embedding.timeline import Timeline
from mf_scale.embedding.views.base import MOST_SAMPLED
from mf_scale.errors import InputError
from mf_scale.fqi.problem import Problem
from mf_scale.fqi.tune import tune_q
from mf_scale.model.spec import ModelSpec
from mf_scale.ridge.plan import SolverPlan
from mf_scale.tuning.options import LatentOptions, ModelOptions
from mf_scale.tuning.result import Tuned

_ROWS_PER_TERM = 16
_LATER_REWARDS, _STRETCH = 4, 4
_RIDGE = 1e-6


def choose_model(
    problem: Problem,
    summaries: Summaries,
    originals: np.ndarray,
    options: ModelOptions,
    plan: SolverPlan,
    seed: int,
) -> Tuned:
    """A latent view if its dynamics pass their check. Otherwise the result of `tune_q`."""
    rows = distinct_rows(originals, MOST_SAMPLED, summaries.embedder.seed)
    obstacle, doubt = _obstacle(problem, summaries, options, len(rows)), None
    if obstacle is None:
        assert options.latent is not None
        steps, units = problem.steps.take(rows), reward_units(problem)
        log = observed(problem, rows, units)
        distinct = distinct_rows(originals, len(originals), summaries.embedder.seed)
        timeline = Timeline.of(summaries, problem.steps, distinct)
        gamma, around = problem.options.gamma, _surroundings(problem, timeline, rows, units)
        found = search(
            summaries, steps.state, steps.reached(), log, around, gamma, options.latent.rank
        )
        if found is None:
            obstacle = "nothing that is measured clearly predicts the reward or the next population"
        elif found.verdict.fault is None:
            return _tuned(found, options.latent, problem)
        elif options.backup == "dynamics" or found.is_tolerable:
            return _unchecked(found, options.latent, problem)
        else:
            obstacle = f"fitted dynamics {found.verdict.fault}"
        if found and found.has_operator():
            doubt = (
                f"The policy's loss cannot be estimated, as {obstacle}. The logged actions follow the "
                "populations, and a policy from such a log is often poor. More agents per population "
                "and more exploration would both help."
            )
    if options.backup == "dynamics":
        raise InputError(
            f"the dynamics cannot be fitted, as {obstacle}; use backup='auto' or backup='log'."
        )
    if options.latent and options.latent.is_given:
        doubt = doubt or f"view='latent' was not used, as {obstacle}. The fit was tuned afresh."
    tuned = tune_q(problem, summaries, originals, options, plan, seed)
    why = tuned.why | {"backup": f"on the logged transitions, as {obstacle}"}
    return replace(tuned, why=why, doubt=doubt)


def _surroundings(
    problem: Problem, timeline: Timeline, rows: np.ndarray, units: Units
) -> Surroundings:
    """Rows that merely lie side by side are unrelated, and then these do no harm."""
    steps, order = problem.steps, timeline.order
    places = order.argsort()[rows, None]
    earlier = order.take(places - np.arange(1 + MOST_LAGS), mode="wrap")
    later = order.take(places + np.arange(_LATER_REWARDS), mode="wrap")
    is_known = timeline.follows.take(places - np.arange(MOST_LAGS), mode="wrap").cumprod(1)
    return Surroundings(
        problem.actions.cpu()[earlier],
        torch.from_numpy((steps.reward[later] - units.origin) / units.scale),
        torch.from_numpy(np.unique(places[:, 0] // _STRETCH, return_inverse=True)[1]),
        np.where(is_known, steps.state[earlier[:, 1:]], -1),
    )


def _obstacle(
    problem: Problem, summaries: Summaries, options: ModelOptions, rows: int
) -> str | None:
    steps = problem.steps
    terms = len(problem.labels) if problem.loadings is None else problem.loadings.shape[1] + 1
    obstacles = {
        options.why_log: options.backup == "log",
        "the future does not count": problem.options.gamma == 0 or steps.terminal.mean() > 0.5,
        "the reward is constant": not np.ptp(steps.reward) and not steps.terminal.any(),
        "one agent only has to survive, which the log's iteration guards better": (
            problem.keeps_to_log and summaries.sizes.max() == 1
        ),
        "there is only one action": terms == 1,
        "the log has too few distinct transitions for its actions": rows < _ROWS_PER_TERM * terms,
        "the embedding is exact, relu or too wide, so its noise has no joint estimate": (
            summaries.noise.joint is None
        ),
    }
    return next((reason for reason, holds in obstacles.items() if holds), None)


def _unchecked(found: Found, options: LatentOptions, problem: Problem) -> Tuned:
    """For dynamics that failed their check."""
    tuned, fault = _tuned(found, options, problem), found.verdict.fault
    doubt = (
        f"The fitted dynamics {fault}, so the policy and its expected loss may be far off. "
        "Compare with backup='log'."
    )
    why = tuned.why | {"backup": f"in fitted dynamics, although they {fault}"}
    return replace(tuned, why=why, doubt=doubt)


def _tuned(found: Found, options: LatentOptions, problem: Problem) -> Tuned:
    view, outer = found.view, options.outer
    if outer.lengthscale is None:
        outer = outer.with_lengthscale([lengthscale(view.width)])
    source = "the moments and the embedding" if view.uses_embedding else "the moments"
    why = {
        "view": f"the reward and the future follow from {view.width} coordinates, found in {source}",
        "rank": "given" if options.rank else "the view sets it",
        "outer": "given" if options.outer.lengthscale else "wide, to interpolate between anchors",
        "ridge": "given" if options.ridge else "small, as the model's targets have no noise",
        "backup": "in fitted dynamics, which agree with the log",
    }
    spec = ModelSpec(view, outer, len(problem.labels), True, loadings=problem.loadings)
    return Tuned(spec, options.ridge or _RIDGE, why, found.verdict.explained)
