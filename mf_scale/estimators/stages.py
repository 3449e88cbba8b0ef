"""The stages that every kernel model begins with, wrapped in a job's ranks and checkpoint."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mf_scale.config import DEEP_SETS, Config
from mf_scale.data.outliers import refuse_far_values
from mf_scale.data.store import Store
from mf_scale.data.targets import Targets
from mf_scale.embedding.embedded import Source
from mf_scale.embedding.maps import Embedder, features_option
from mf_scale.embedding.maps.gated import GatedEmbedder
from mf_scale.embedding.pruning import pruned
from mf_scale.embedding.sharding import gather
from mf_scale.embedding.summaries import Summaries
from mf_scale.embedding.summarise import projected, summarise
from mf_scale.embedding.views.base import MOST_SAMPLED, View
from mf_scale.errors import InputError
from mf_scale.estimators.saved_options import options_to_tree
from mf_scale.fqi.problem import Problem
from mf_scale.kernels.base import Linear
from mf_scale.parallel.job import Job
from mf_scale.ridge.footprint import Size
from mf_scale.route import Route, choose_route
from mf_scale.runtime.blocks import spans
from mf_scale.runtime.devices import CPU
from mf_scale.runtime.options import is_auto
from mf_scale.runtime.sampling import pick_rows
from mf_scale.storage.checkpoint import Checkpoint
from mf_scale.storage.trees import digest
from mf_scale.tuning.result import Tuned

_NOT_IN_SAVED_WORK = ("device", "memory", "progress", "outliers", "class_weight", "local")


class FitPlan(NamedTuple):
    config: Config
    route: Route
    job: Job
    checkpoint: Checkpoint


def plan_fit(
    config: Config, source: Source, size: Size, job: Job, goal: Problem | Targets
) -> FitPlan:
    """Refuse, before the pass over the agents, a fit that is too large or not the checkpoint's."""
    if isinstance(source, Summaries):
        _require_same_embedding(source.embedder, config)
    route = choose_route(config, source, size, job, goal)
    return FitPlan(config, route, job, fit_checkpoint(config, job))


def fit_checkpoint(config: Config, job: Job) -> Checkpoint:
    """Where a fit with these options keeps its work."""

    def brief(name: str, value: object) -> object:
        is_long = isinstance(value, Tensor) or name == "kernel"
        return f"checksum {digest({name: value})}" if is_long else value

    options = {"the type of device": config.budget.device.type} | {
        name: brief(name, value)
        for name, value in options_to_tree(config.given).items()
        if name not in _NOT_IN_SAVED_WORK
    }
    return job.checkpoint("fit", options)


def summaries_of(
    source: Source, columns: list[np.ndarray], targets: np.ndarray, plan: FitPlan
) -> tuple[Summaries, Summaries]:
    """This rank's summaries, and a sample that every rank has. In one process they are the same.

    `columns` hold the numbers of each row's populations, beginning with its state.
    """
    if isinstance(source, Summaries):
        return _screened(source, plan), source
    job, route, scratch = plan.job, plan.route, plan.route.solver.scratch
    rows = pick_rows(len(columns[0]), MOST_SAMPLED, plan.config.seed)
    numbers = np.unique([column[rows] for column in columns])
    only = numbers if route.is_sampled else None
    own = summarise(source, columns[0], targets, route.embedding, job, scratch, only=only)
    if job.ranks.size == 1:
        return own, _screened(own, plan)
    with job.stage("sample"):
        return own, _screened(gather(own, numbers, job.ranks, scratch), plan)


def _screened(summaries: Summaries, plan: FitPlan) -> Summaries:
    """Refuses far values where a kernel is unbounded. To the others, they are merely unusual."""
    if plan.config.keeps_outliers:
        return summaries
    if isinstance(plan.config.outer, Linear) and summaries.context.size:
        refuse_far_values(summaries.context, "context", lambda row, _: f"population {row}")
    if isinstance(summaries.embedder, GatedEmbedder):
        held = np.arange(len(summaries.sizes)) if summaries.held is None else summaries.held
        blocks = (summaries.read(held[rows], CPU)[0] for rows in spans(len(held), 1024))
        lengths = torch.cat([each.nan_to_num().abs().amax(1, keepdim=True) for each in blocks])
        refuse_far_values(lengths, "largest feature", lambda row, _: f"population {held[row]}")
    return summaries


def completed(source: Source, own: Summaries, view: View, plan: FitPlan) -> Summaries:
    """Summaries from which the ranks can read the view of every population between them."""
    route = plan.route
    if not (route.is_sampled and view.uses_embedding):
        return own
    assert isinstance(source, Store)
    return projected(source, own, view, route.embedding, plan.job, route.solver.scratch)


def tune_once(
    tune: Callable[[], Tuned], sample: Summaries, states: np.ndarray, plan: FitPlan
) -> Tuned:
    """The checkpoint's result, or else that of `tune` on the leader. A long log's view is pruned."""
    config, route, job, checkpoint = plan

    def stage() -> Tuned:
        tuned = tune()
        if not route.prunes:
            return tuned
        spec = tuned.spec.to(CPU)
        view, why = pruned(spec.view, spec.points, sample, states)
        return replace(tuned, spec=replace(spec, view=view), why=tuned.why | {"features": why})

    with job.stage("tune"):
        tuned = job.recall(checkpoint, "setting", Tuned)
        tuned = tuned or job.share(checkpoint, "setting", Tuned, stage)
    return replace(tuned, spec=tuned.spec.to(config.budget.device))


def _require_same_embedding(embedder: Embedder, config: Config) -> None:
    asked, inner = config.embedding, config.embedding.inner
    if inner.lengthscale is None:
        inner = inner.with_lengthscale(embedder.kernel.lengthscale)
    if asked.may_focus:
        inner = replace(inner, focus=embedder.kernel.focus)
    for name, wanted, found in (
        ("features", asked.identity()["features"], features_option(embedder)),
        ("inner", inner.to_tree(), embedder.kernel.to_tree()),
    ):
        is_implied = name == "inner" and config.variant is DEEP_SETS
        if (is_implied or not is_auto(config.given[name])) and wanted != found:
            raise InputError(
                f"{name} differs from the embedded batch's, which is {found}; leave it out, or "
                "embed again with it."
            )
