"""The stages that every kernel model begins with, wrapped in a job's ranks and checkpoint."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mf_scale.config import DEEP_SETS, Config, options_to_tree
from mf_scale.coverage.coverage import coverage_bytes
from mf_scale.data.outliers import refuse_far_values
from mf_scale.data.shards import largest_share
from mf_scale.data.store import Store
from mf_scale.embedding.embedded import Source
from mf_scale.embedding.maps import Embedder, features_option
from mf_scale.embedding.maps.gated import GatedEmbedder
from mf_scale.embedding.sharding import SAMPLED, WHOLE, gather, has_begun
from mf_scale.embedding.summaries import Summaries
from mf_scale.embedding.summarise import projected, summarise
from mf_scale.embedding.views.base import MOST_SAMPLED, View, sample_bytes
from mf_scale.errors import InputError
from mf_scale.kernels.base import Linear
from mf_scale.parallel.job import Job
from mf_scale.ridge.plan import Size, SolverPlan, plan_solver
from mf_scale.runtime.blocks import spans
from mf_scale.runtime.devices import CPU
from mf_scale.runtime.options import is_auto
from mf_scale.runtime.sampling import pick_rows
from mf_scale.storage.checkpoint import Checkpoint
from mf_scale.storage.trees import digest
from mf_scale.tuning.options import ModelOptions
from mf_scale.tuning.pruning import pruned
from mf_scale.tuning.result import Tuned

_NOT_IN_THE_ANSWER = ("device", "memory", "progress", "outliers", "class_weight")
_LONG = 2 * MOST_SAMPLED  # In a log of this many rows, most lie outside the sample.


class FitPlan(NamedTuple):
    """`config` now includes the options that the data decides.

    A lean fit embeds only a sample, and after tuning computes only what the view needs.
    """

    config: Config
    job: Job
    solver: SolverPlan
    checkpoint: Checkpoint
    is_lean: bool


def plan_fit(source: Source, size: Size, config: Config, job: Job) -> FitPlan:
    """Refuse, before any agent is read, a fit that is too large or that is not the checkpoint's.

    The width and bytes in `size` are filled in here, for the largest model that tuning could choose.
    """
    embedding, ranks = config.embedding, job.ranks.size
    if isinstance(source, Store):
        embedding = embedding.on(source, size.classes)
    else:
        _require_same_embedding(source.embedder, config)
        embedding = replace(embedding, features=source.embedder.features)
    width = config.model.widest(size.rows, embedding.features, source.width, size.classes)
    shape = size.rows, embedding.features, source.width
    setup = max(
        sample_bytes(*shape), embedding.setup_bytes(source) if isinstance(source, Store) else 0
    )
    besides = coverage_bytes(*shape) if size.has_queries else 0
    size = size._replace(width=width + source.context.shape[1], setup=setup, besides=besides)
    plan = plan_solver(config.solver, size, ranks)
    is_lean = False
    if isinstance(source, Store):
        share = largest_share(source, ranks)
        whole, lean = embedding.result_bytes(source), embedding.lean_bytes(source, size.width)
        is_lean = _is_lean(size, config, job, plan.can_hold(int(whole * share), size))
        plan = plan.holding(int((lean if is_lean else whole) * share), size)
    checkpoint = fit_checkpoint(config, job)
    return FitPlan(replace(config, embedding=embedding), job, plan, checkpoint, is_lean)


def fit_checkpoint(config: Config, job: Job) -> Checkpoint:
    """Where a fit with these options keeps its work."""

    def brief(name: str, value: object) -> object:
        is_long = isinstance(value, Tensor) or name == "kernel"
        return f"checksum {digest({name: value})}" if is_long else value

    options = {"the type of device": config.budget.device.type} | {
        name: brief(name, value)
        for name, value in options_to_tree(config.given).items()
        if name not in _NOT_IN_THE_ANSWER
    }
    return job.checkpoint("fit", options)


def summaries_of(
    source: Source, columns: list[np.ndarray], plan: FitPlan
) -> tuple[Summaries, Summaries]:
    """This rank's summaries, and a sample that every rank has. In one process they are the same.

    `columns` hold the numbers of each row's populations, beginning with its state.
    """
    if isinstance(source, Summaries):
        return _screened(source, plan), source
    job, scratch = plan.job, plan.solver.scratch
    rows = pick_rows(len(columns[0]), MOST_SAMPLED, plan.config.seed)
    numbers = np.unique([column[rows] for column in columns])
    sample = numbers if plan.is_lean else None
    own = summarise(source, columns[0], plan.config.embedding, job, scratch, sample=sample)
    if job.ranks.size == 1:
        return own, _screened(own, plan)
    with job.stage("sample"):
        return own, _screened(gather(own, numbers, job.ranks, scratch), plan)


def _screened(summaries: Summaries, plan: FitPlan) -> Summaries:
    """Refuses far values where a kernel is unbounded. To the others, they are merely unusual."""
    if plan.config.keeps_outliers:
        return summaries
    if isinstance(plan.config.model.outer, Linear) and summaries.context.size:
        refuse_far_values(summaries.context, "context", lambda row, _: f"population {row}")
    if isinstance(summaries.embedder, GatedEmbedder):
        held = np.arange(len(summaries.sizes)) if summaries.held is None else summaries.held
        blocks = (summaries.read(held[rows], CPU)[0] for rows in spans(len(held), 1024))
        lengths = torch.cat([each.nan_to_num().abs().amax(1, keepdim=True) for each in blocks])
        refuse_far_values(lengths, "largest feature", lambda row, _: f"population {held[row]}")
    return summaries


def completed(source: Source, own: Summaries, view: View, plan: FitPlan) -> Summaries:
    """Summaries from which the ranks can read the view of every population between them."""
    if not (plan.is_lean and view.uses_embedding):
        return own
    assert isinstance(source, Store)
    return projected(source, own, view, plan.config.embedding, plan.job, plan.solver.scratch)


def tune_once(
    tune: Callable[[ModelOptions, SolverPlan, int], Tuned],
    sample: Summaries,
    states: np.ndarray,
    plan: FitPlan,
) -> Tuned:
    """The checkpoint's result, or else that of `tune` on the leader."""
    config, job, solver, checkpoint, _ = plan

    def stage() -> Tuned:
        tuned = tune(config.model, solver, config.seed)
        prunes = config.model.prunes and len(states) >= _LONG
        return pruned(tuned, sample, states) if prunes else tuned

    with job.stage("tune"):
        tuned = job.recall(checkpoint, "setting", Tuned)
        tuned = tuned or job.share(checkpoint, "setting", Tuned, stage)
    return replace(tuned, spec=tuned.spec.to(config.budget.device))


def _is_lean(size: Size, config: Config, job: Job, whole_fits: bool) -> bool:
    """Both routes give the same answer, so this is a matter of speed."""
    is_narrow = config.model.rank is not None and not config.variant.is_literal
    if size.rows < _LONG or not is_narrow or has_begun(job, WHOLE):
        return False
    # A GPU embeds agents faster than it can be sent them, so a second pass would only cost time.
    pays = has_begun(job, SAMPLED) or config.budget.device == CPU or not whole_fits
    return bool(job.ranks.reduce(torch.tensor([int(pays)], device=CPU)))


def _require_same_embedding(embedder: Embedder, config: Config) -> None:
    asked, inner = config.embedding, config.embedding.inner
    if inner.lengthscale is None:
        inner = inner.with_lengthscale(embedder.kernel.lengthscale)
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
