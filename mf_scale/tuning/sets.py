"""Tuning for a regression on populations, whose targets are fixed."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from mf_scale.data.targets import Targets
from mf_scale.embedding.repeats import find_originals
from mf_scale.embedding.summaries import Summaries
from mf_scale.runtime.memory import Budget
from mf_scale.tuning.options import ModelOptions
from mf_scale.tuning.result import Tuned
from mf_scale.tuning.search import CLEARLY_BETTER, Search, standardised
from mf_scale.tuning.specimens import group_means
from mf_scale.tuning.tuner import Tuner

_LEAST_SHARE, _BY_CHANCE = 0.05, 10  # Of the errors' variance. The latter is over the rows.


def tune_regression(
    summaries: Summaries,
    targets: Targets,
    specimens: np.ndarray | None,
    options: ModelOptions,
    budget: Budget,
    seed: int,
) -> Tuned:
    """Each specimen counts once, with its mean targets."""
    if specimens is None:
        originals = find_originals(summaries, [targets.rows], targets.values[:, 0])
    else:
        originals, groups = specimens, np.unique(specimens, return_inverse=True)[1]
        means = group_means(targets.values, groups, targets.weights)
        targets = targets._replace(values=means[groups])
    (values, weights), numbers = targets.on(budget.device), targets.rows
    one_action = torch.zeros_like(values[:, 0], dtype=torch.int64)

    def tuned(options: ModelOptions, weights: Tensor | None) -> Tuner:
        tuner = Tuner(options, summaries, numbers, one_action, originals, budget, seed, weights)
        for _ in range(tuner.rounds):
            tuner.improve(values[tuner.rows])
        tuner.validate(values[tuner.rows])
        return tuner

    def weighed(options: ModelOptions) -> Tuner:
        """A heavy row may be more precise, as the likelihood takes it, or only matter more."""
        tuner = tuned(options, weights)
        if weights is None or not tuner.scores or (weights == weights[0]).all():
            return tuner
        plain, own = tuned(options, None), values[tuner.rows]
        errors = [each.reweigh(weights[each.rows], own) for each in (tuner, plain)]
        return tuner if errors[0] < CLEARLY_BETTER * errors[1] else plain

    tuner = weighed(options)
    is_open = options.uses_size is None and options.outer.lengthscale is None and tuner.scores
    if is_open:
        own = standardised(values[tuner.rows], options.is_centred)
        if _errs_by_size(tuner.best, own, summaries.sizes[numbers[tuner.rows]]):
            sized = weighed(replace(options, uses_size=True))
            if sized.best.left_out_error(own) < CLEARLY_BETTER * tuner.best.left_out_error(own):
                tuner = sized
    return Tuned.of(tuner)


def _errs_by_size(search: Search, targets: Tensor, sizes: np.ndarray) -> bool:
    """Whether the populations' sizes explain a part of the left-out errors, as for a total."""
    if not np.ptp(sizes):
        return False
    errors, logs = search.left_out_errors(targets).numpy(force=True), np.log(sizes / sizes.mean())
    for error, target in zip(errors.T, targets.numpy(force=True).T, strict=True):
        design = np.column_stack([np.ones(len(logs)), logs, logs**2, logs * (target - error)])
        rest = error - design @ np.linalg.lstsq(design, error)[0]
        if rest.var() < (1 - max(_LEAST_SHARE, _BY_CHANCE / len(error))) * error.var():
            return True
    return False
