"""The one place that chooses how a model of populations is fitted.

`choose_route` decides from the options and the shape of the data, before the pass over the agents.
One choice has to wait for that pass: whether fitted dynamics agree with the log. `choose_model`
makes it.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from mf_scale.config import Config
from mf_scale.data.shards import largest_share
from mf_scale.data.store import Store
from mf_scale.data.targets import Targets
from mf_scale.dynamics.latent import LatentOptions, tune_latent
from mf_scale.embedding.agent_sample import AgentSample
from mf_scale.embedding.embedded import Source
from mf_scale.embedding.maps.exact import MOST_POPULATIONS
from mf_scale.embedding.noise import is_joint
from mf_scale.embedding.options import EmbeddingOptions
from mf_scale.embedding.relevance import relevant_columns
from mf_scale.embedding.sharding import SAMPLED, WHOLE, began_exactly, has_begun
from mf_scale.embedding.summaries import Summaries
from mf_scale.embedding.views.base import MOST_SAMPLED, View
from mf_scale.embedding.views.moments import MomentsView
from mf_scale.embedding.views.raw import RawView
from mf_scale.errors import InputError
from mf_scale.fqi.problem import Problem
from mf_scale.fqi.tune import tune_q
from mf_scale.kernels.base import Linear, ReLU
from mf_scale.kernels.stationary import RBF, Multiscale, Radial
from mf_scale.model.footprint import fit_size
from mf_scale.parallel.job import Job
from mf_scale.ridge.footprint import Size
from mf_scale.ridge.plan import SolverPlan, plan_solver
from mf_scale.runtime.devices import CPU
from mf_scale.runtime.options import is_auto
from mf_scale.tuning.options import ModelOptions
from mf_scale.tuning.result import Tuned

LONG = 2 * MOST_SAMPLED  # In a log of this many rows, most lie outside the sample.
# Random features approximate a kernel on more columns poorly, so small data gets the kernel itself.
_WIDE, _MOST_EXACT_AGENTS, _MOST_EXACT_WORK = 16, 2**15, 2**35


class Route(NamedTuple):
    """How a fit will go.

    Attributes:
        is_sampled: whether only a sample is embedded whole, and the rest as far as the view needs.
        prunes: whether the tuned view may drop most of the embedding's features.
        obstacle: why no dynamics will be fitted, if none will.
        model, solver: for a regression on the logged rows.
        why_pass: the reason for the kind of pass, in words.
    """

    embedding: EmbeddingOptions
    is_sampled: bool
    prunes: bool
    obstacle: str | None
    model: ModelOptions
    solver: SolverPlan
    why_pass: str


def choose_route(
    config: Config, source: Source, size: Size, job: Job, goal: Problem | Targets
) -> Route:
    """With targets as its `goal`, the fit is a regression. One that memory cannot hold is refused."""
    embedding, model = config.embedding, model_options(config)
    if isinstance(source, Summaries):
        embedding = embedding.like(source.embedder)
    elif (
        isinstance(goal, Targets)
        and _is_small_and_wide(config, source)
        and not _has_focus(source, goal, config.seed, job)
    ):
        embedding = _exact(embedding, source).on(source)
        model = replace(model, views=(MomentsView, RawView), rank=None)
    else:
        embedding = embedding.on(source, size.classes)

    obstacle: str | None = "a regression has no dynamics"
    if isinstance(goal, Problem):
        obstacle = _option_for_the_log(config) or _lack_of_dynamics(goal, source, embedding)
    if config.backup == "dynamics" and obstacle:
        raise _refusal(obstacle)

    width = model.widest(size.rows, embedding.features, source.width, size.classes)
    size = fit_size(size, width, source, embedding)
    solver = plan_solver(config.solver, size, job.ranks.size)
    is_sampled, why_pass = False, "none, as the batch is embedded already"
    if isinstance(source, Store):
        share = largest_share(source, job.ranks.size)
        whole = int(share * embedding.result_bytes(source))
        reason = _reason_to_embed_all(config, model, size, job, solver.can_hold(whole, size))
        is_sampled = reason is None
        why_pass = f"whole, as {reason}" if reason else "sampled, as the log is long"
        sampled = int(share * embedding.sampled_bytes(source, size.width))
        solver = solver.holding(sampled if is_sampled else whole, size)
    prunes = size.rows >= LONG and config.given.get("view") != "denoised"
    return Route(embedding, is_sampled, prunes, obstacle, model, solver, why_pass)


def choose_model(
    config: Config, route: Route, problem: Problem, summaries: Summaries, originals: np.ndarray
) -> Tuned:
    """A latent view if its dynamics are good enough, and otherwise a view for the logged rows."""
    obstacle, doubt = route.obstacle, None
    if obstacle is None:
        rank = config.rank if isinstance(config.rank, int) else None
        options = LatentOptions(config.outer, rank, config.ridge)
        attempt = tune_latent(problem, summaries, originals, options)
        if attempt.tuned and (attempt.is_tolerable or config.backup == "dynamics"):
            return attempt.tuned
        obstacle, doubt = attempt.obstacle, attempt.doubt
    if config.backup == "dynamics":
        raise _refusal(obstacle)
    if config.view == "latent":
        doubt = doubt or f"view='latent' was not used, as {obstacle}. The fit was tuned afresh."
    tuned = tune_q(problem, summaries, originals, route.model, route.solver, config.seed)
    why = tuned.why | {"backup": f"on the logged transitions, as {obstacle}"}
    return replace(tuned, why=why, doubt=doubt)


def model_options(config: Config) -> ModelOptions:
    """For a regression on the logged rows. If several views suit the options, tuning picks one."""
    variant, outer, rank, ridge = config.variant, config.outer, config.rank, config.ridge
    views: tuple[type[View], ...] = variant.views
    if config.view == "latent" or config.backup == "dynamics":
        # Values that were given for the latent view mean nothing on another.
        outer = outer.unscaled() if isinstance(outer, Linear) else variant.outer()
        rank, ridge = "auto", None
    elif config.view != "auto":
        views = tuple(view for view in views if view.name == config.view)
    elif rank != "auto" or outer.lengthscale is not None:
        views = views[-1:]  # A given rank or lengthscale refers to the embedding as it is.
    elif replace(config.embedding.inner, focus=None) != Multiscale() or isinstance(outer, Linear):
        views = tuple(view for view in views if not view.uses_moments)  # They ignore these options.
    if rank == "auto":
        rank = None if views == (RawView,) and outer.lengthscale is not None else variant.rank
    return ModelOptions(
        views=views,
        outer=outer,
        rank=rank,
        ridge=ridge,
        is_centred=not variant.is_literal,
        pessimism=config.pessimism,
        uses_size=config.uses_size,
    )


def _option_for_the_log(config: Config) -> str | None:
    if config.backup == "log":
        return "backup='log' was given"
    # With view="latent", the rank and the lengthscales refer to that view's own coordinates.
    is_latent, outer, initial_q = config.view == "latent", config.outer, config.iteration.initial_q
    options = {
        f"variant={config.variant.name!r}": config.variant.is_literal,
        f"view={config.view!r}": config.view not in ("auto", "latent"),
        f"outer={outer.name!r}": not isinstance(outer, Radial),
        "rank=None": config.rank is None and not is_latent,
        "an outer lengthscale for each direction": (
            len(outer.lengthscale or ()) > 1 and not is_latent
        ),
        "an initial_q for each row": initial_q is not None and initial_q.ndim == 2,
    }
    option = _first(options)
    return option and f"{option} cannot apply in fitted dynamics"


def _lack_of_dynamics(problem: Problem, source: Source, embedding: EmbeddingOptions) -> str | None:
    steps = problem.steps
    is_fourier = not (embedding.is_exact or isinstance(embedding.inner, ReLU))
    has_joint_noise = is_fourier and is_joint(embedding.features, source.width)
    if isinstance(source, Summaries):
        has_joint_noise = source.noise.joint is not None
    return _first(
        {
            "the future does not count": problem.options.gamma == 0 or steps.terminal.mean() > 0.5,
            "the reward is constant": not np.ptp(steps.reward) and not steps.terminal.any(),
            "one agent only has to survive, which the log's iteration guards better": (
                problem.is_survival and source.sizes.max() == 1
            ),
            "there is only one action": len(problem.labels) == 1,
            "the embedding is exact, relu or too wide, so its noise has no joint estimate": (
                not has_joint_noise
            ),
        }
    )


def _reason_to_embed_all(
    config: Config, model: ModelOptions, size: Size, job: Job, whole_fits: bool
) -> str | None:
    """Both passes give the same answer, so this is a matter of speed."""
    reasons = {
        "the log is short": size.rows < LONG,
        "the view keeps every feature": model.rank is None or config.variant.is_literal,
    }
    if reason := _first(reasons):
        return reason
    if has_begun(job, WHOLE):
        return "the checkpoint began so"
    pays = has_begun(job, SAMPLED) or config.budget.device == CPU or not whole_fits
    if job.ranks.reduce(torch.tensor([int(pays)], device=CPU)):
        return None
    return "a GPU embeds agents faster than it can be sent them again"


def _is_small_and_wide(config: Config, store: Store) -> bool:
    """Whether a regression gets the exact inner kernel, which the options must leave open."""
    agents = int(store.sizes.sum())
    is_open = (
        all(is_auto(config.given[name]) for name in ("features", "inner", "view", "rank"))
        and not config.variant.is_literal
        and config.outer == config.variant.outer()
    )
    is_small = len(store) <= MOST_POPULATIONS and agents <= _MOST_EXACT_AGENTS
    return is_open and is_small and _WIDE < store.width <= _MOST_EXACT_WORK / agents**2


def _has_focus(store: Store, targets: Targets, seed: int, job: Job) -> bool:
    """Random features suit a few columns. But a checkpoint keeps an exact embedding that it has begun."""
    if began_exactly(job):
        return False
    return bool(relevant_columns(AgentSample.draw(store, targets.rows, seed), targets.values, seed))


def _exact(embedding: EmbeddingOptions, store: Store) -> EmbeddingOptions:
    sample = AgentSample.draw(store, np.arange(len(store)), embedding.seed)
    lengthscales = sample.lengthscales(embedding.seed, sample.wide_scales()) / 2
    return replace(
        embedding, is_exact=True, may_focus=False, inner=RBF().with_lengthscale(lengthscales)
    )


def _refusal(obstacle: str) -> InputError:
    return InputError(
        f"the dynamics cannot be fitted, as {obstacle}; use backup='auto' or backup='log'."
    )


def _first(reasons: dict[str, bool]) -> str | None:
    return next((reason for reason, holds in reasons.items() if holds), None)
