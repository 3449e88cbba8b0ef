"""Looks for a latent view of a log, and says how well its dynamics agree with that log."""

from typing import NamedTuple

import numpy as np
import torch

from mf_scale.dynamics.learning.reading import Units, observed, reward_units
from mf_scale.dynamics.model.chains import MOST_LAGS
from mf_scale.dynamics.planning.geometry import lengthscale
from mf_scale.dynamics.view.screening import Surroundings
from mf_scale.dynamics.view.search import Found, search
from mf_scale.embedding.repeats import distinct_rows
from mf_scale.embedding.summaries import Summaries
from mf_scale.embedding.timeline import Timeline
from mf_scale.embedding.views.base import MOST_SAMPLED
from mf_scale.fqi.problem import Problem
from mf_scale.kernels.base import Kernel
from mf_scale.model.spec import ModelSpec
from mf_scale.tuning.result import Tuned

_ROWS_PER_TERM = 16
_LATER_REWARDS, _STRETCH = 4, 4
_RIDGE = 1e-6


class LatentOptions(NamedTuple):
    """What the user gave. None leaves a choice open."""

    outer: Kernel
    rank: int | None
    ridge: float | None


class Attempt(NamedTuple):
    """`tuned` is None if no view was found.

    Attributes:
        obstacle, doubt: what to tell the user if the fit goes without the dynamics.
    """

    tuned: Tuned | None
    is_tolerable: bool
    obstacle: str
    doubt: str | None = None


def tune_latent(
    problem: Problem, summaries: Summaries, originals: np.ndarray, options: LatentOptions
) -> Attempt:
    seed = summaries.embedder.seed
    rows = distinct_rows(originals, MOST_SAMPLED, seed)
    terms = len(problem.labels) if problem.loadings is None else problem.loadings.shape[1] + 1
    if len(rows) < _ROWS_PER_TERM * terms:
        return Attempt(None, False, "the log has too few distinct transitions for its actions")
    steps, units = problem.steps.take(rows), reward_units(problem)
    log = observed(problem, rows, units)
    timeline = Timeline.of(summaries, problem.steps, distinct_rows(originals, len(originals), seed))
    gamma, around = problem.options.gamma, _surroundings(problem, timeline, rows, units)
    found = search(summaries, steps.state, steps.reached(), log, around, gamma, options.rank)
    if found is None:
        obstacle = "nothing that is measured clearly predicts the reward or the next population"
        return Attempt(None, False, obstacle)
    fault, doubt = found.verdict.fault, None
    obstacle, is_tolerable = f"fitted dynamics {fault}", fault is None or found.is_tolerable
    if not is_tolerable and found.has_operator():
        doubt = (
            f"The policy's loss cannot be estimated, as {obstacle}. The logged actions follow the "
            "populations, and a policy from such a log is often poor. More agents per population "
            "and more exploration would both help."
        )
    return Attempt(_tuned(found, options, problem), is_tolerable, obstacle, doubt)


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
    doubt = None
    if fault := found.verdict.fault:
        why["backup"] = f"in fitted dynamics, although they {fault}"
        doubt = (
            f"The fitted dynamics {fault}, so the policy and its expected loss may be far off. "
            "Compare with backup='log'."
        )
    spec = ModelSpec(view, outer, len(problem.labels), True, loadings=problem.loadings)
    return Tuned(spec, options.ridge or _RIDGE, why, found.verdict.explained, doubt)
