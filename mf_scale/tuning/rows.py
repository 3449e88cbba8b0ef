"""Choosing the lengthscales and the ridge for plain rows of numbers.

Lengthscales are learned in a few ways. Left-out errors on a large sample then choose among those, adjust
the overall width, and set the ridge.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mf_scale.data.outliers import reined
from mf_scale.embedding.agent_sample import AgentSample
from mf_scale.embedding.views.base import ScaledView, View
from mf_scale.kernels.base import Kernel
from mf_scale.kernels.stationary import Radial
from mf_scale.model.rows import Scaling, column_reach, row_kernel
from mf_scale.parallel.partition import RowPartition
from mf_scale.ridge.basis import Basis, Centres
from mf_scale.ridge.pairs import Pairs
from mf_scale.storage.records import stored
from mf_scale.tuning.metric import Metric
from mf_scale.tuning.options import ModelOptions
from mf_scale.tuning.row_sample import MOST_ROWS, RowSample
from mf_scale.tuning.search import CLEARLY_BETTER, Search, best_validated, likeliest, standardised

_LIKELIHOOD_ROWS = 256, 512, 1024
_CENTRES, _MOST_LEFT_OUT, _FOLDS = 512, 4096, 5
_NOISES = np.logspace(-6, 3, 28)  # n * ridge, over the kernel's mean diagonal.
_STARTS = 1, 1 / 8, 1 / 64  # From long lengthscales alone, a fast wave would pass for noise.
_STEP, _MOST_STEPS, _WORTH_A_STEP = 0.5, 6, 0.99
_QUIET = 0.05  # A left-out error, over the targets' variance.
_EVEN = 0.1  # A variance of the weights.


@stored()
class TunedRows(NamedTuple):
    """`kernel` is None if it was given whole."""

    kernel: Kernel | None
    ridge: float
    why: dict[str, str]


def tuning_bytes(rows: int, width: int) -> int:
    features = min(rows, MOST_ROWS) * (3 * min(rows, _CENTRES) + 4 * width)
    return 8 * (features + 6 * min(rows, 2 * _CENTRES) ** 2)


def tune_rows(
    sample: RowSample, kernels: list[Kernel], ridge: float | None, is_centred: bool, seed: int
) -> TunedRows:
    """Pick one of the `kernels`, and fill in what it and `ridge` leave open."""
    is_open, why = kernels[0].lengthscale is None, {"kernel": "given", "ridge": "given"}
    if not is_open and ridge is not None:
        return TunedRows(None, ridge, why)
    sample = sample._replace(targets=standardised(sample.targets, is_centred))
    noise = None if ridge is None else ridge * sample.total
    trial = partial(_trial, sample, noise, is_centred, seed)
    held_out = f"{len(sample.rows):,} rows" if sample.groups is None else "whole groups"
    if is_open:
        radial = [each for each in kernels if isinstance(each, Radial)]
        learn = partial(_learned, radial, noise, trial, seed)
        best = learn(sample)
        if sample.weights.var(correction=0) > _EVEN:
            # A heavy row may be more precise, as the training takes it, or only matter more.
            other = learn(sample._replace(weights=torch.ones_like(sample.weights)))
            best = best if best.error < CLEARLY_BETTER * other.error else other
        why["kernel"] = "the best marginal likelihood"
        if not _is_small(sample):
            best, why["kernel"] = _rescaled(best, trial), f"the least left-out error on {held_out}"
    else:
        best = trial(kernels[0])
    if ridge is None:
        why["ridge"] = f"the least left-out error on {held_out}"
    return TunedRows(
        best.kernel if is_open else None, ridge or float(best.noise) / sample.total, why
    )


class _Trial(NamedTuple):
    error: float
    kernel: Kernel
    noise: float


def _is_small(sample: RowSample) -> bool:
    return len(sample.rows) <= _LIKELIHOOD_ROWS[-1] and sample.groups is None


def _learned(
    kernels: list[Radial],
    noise: float | None,
    trial: Callable[[Kernel], _Trial],
    seed: int,
    sample: RowSample,
) -> _Trial:
    """Training on blocks wins on many rows. The likelihood wins on few, and if there is little noise."""
    agents = AgentSample(sample.rows[None].numpy(force=True), np.ones(1))
    tamed = reined(sample.rows - sample.rows.median(0).values, column_reach(sample.rows))
    sample = sample._replace(rows=tamed)
    if _is_small(sample) or not sample.targets.numel():
        return trial(
            _likeliest(sample, kernels, tamed.new_tensor(agents.lengthscales(seed)), noise)
        )
    first = Metric.first(
        kernels[0], tamed.new_tensor(agents.lengthscales(seed, agents.wide_scales()))
    )
    found = [trial(first.trained(sample, local, seed).tuned) for local in (0.5, 1)]
    if (best := min(found, key=lambda each: each.error)).error > _QUIET:
        return best
    start = tamed.new_tensor(found[0].kernel.lengthscale) / 4  # An RBF kernel's are shorter.
    smooth = trial(_likeliest(sample, kernels[-1:], start, noise))
    return smooth if smooth.error < CLEARLY_BETTER * best.error else best


def _rescaled(start: _Trial, trial: Callable[[Kernel], _Trial]) -> _Trial:
    """Move all lengthscales together, for as long as that lowers the error."""
    best = start
    for factor in (1 / _STEP, _STEP):
        for _ in range(_MOST_STEPS):
            moved = trial(best.kernel.with_lengthscale(factor * np.array(best.kernel.lengthscale)))
            if not moved.error < _WORTH_A_STEP * best.error:
                break
            best = moved
        if best is not start:
            break
    return best


def _likeliest(
    sample: RowSample, kernels: list[Radial], first: Tensor, noise: float | None
) -> Kernel:
    """Several searches begin on a few rows, and only the best goes on to more."""
    rows, targets, weights = sample.take(slice(_LIKELIHOOD_ROWS[-1]))[:3]

    def start(kernel: Kernel, factor: float) -> Search:
        # A row is its own summary. With a count of one, the search's ridge is the noise.
        view = View(rows[0], None, rows[0, :0], rows[0, :0])
        scaled = ScaledView(view, factor * first, torch.arange(len(first), device=rows.device))
        options = ModelOptions((), kernel, None, noise, is_centred=True, pessimism=0)
        return Search.start(scaled, options, Pairs.of(rows), weights)

    def best_on(count: int, searches: list[Search]) -> Search:
        if not (part := standardised(targets[:count], is_centred=False)).numel():
            return searches[0]
        return likeliest([each.maximised(part, slice(count)) for each in searches], part)

    few, more, most = _LIKELIHOOD_ROWS
    leaders = [best_on(few, [start(kernel, factor) for factor in _STARTS]) for kernel in kernels]
    search = best_on(most, [best_on(more, leaders)])
    if search.may_overfit and (varied := standardised(targets, is_centred=False)).numel():
        search = best_validated([search], varied)
    tuned = search.hyperparameters.spec.outer
    return tuned.with_lengthscale(tuned.lengthscales(len(first), "kernel"))


def _trial(
    sample: RowSample, noise: float | None, is_centred: bool, seed: int, kernel: Kernel
) -> _Trial:
    """The least left-out error of a Nystrom fit, over the noises."""
    scaling = Scaling.of(kernel, sample.rows, sample.weights, is_centred)
    pairs, pair_kernel = Pairs.of(scaling(sample.rows)), row_kernel(kernel)
    diagonal = float(pair_kernel.diagonal(pairs).mean()) or 1.0
    if not sample.targets.numel():
        return _Trial(0.0, kernel, noise or diagonal)
    noises = sample.rows.new_tensor(_NOISES * diagonal if noise is None else [noise])
    centres = _CENTRES * (2 if 4 * len(sample.rows) <= MOST_ROWS else 1)
    basis = Basis.choose(pair_kernel, pairs, Centres(centres, centres), 0.0, seed)
    features, weights = noises.new_empty(len(sample.rows), len(basis)), sample.weights[:, None]
    gram = basis.gram(pairs, weights, RowPartition(), features)
    targets = sample.targets * weights.sqrt()
    missed = diagonal - float(gram.trace()) / len(features)
    moments = features.T @ targets
    if sample.groups is None:
        rows = slice(_MOST_LEFT_OUT)
        squares, leverages = _errors(gram, moments, features[rows], targets[rows], noises)
        squares /= (1 - leverages).square_()
    else:
        folds = (sample.groups % _FOLDS == fold for fold in range(_FOLDS))
        parts = ((features[rows], targets[rows]) for rows in folds)
        squares = torch.cat(
            [_errors(gram - x.T @ x, moments - x.T @ y, x, y, noises)[0] for x, y in parts]
        )
    errors = squares.mean(0).nan_to_num(np.inf)
    # A trial takes what its few centres miss for noise, whereas the whole fit can have more.
    best = float(noises[errors.argmin()])
    return _Trial(float(errors.min()), kernel, max(best - missed, best / 10, _NOISES[0] * diagonal))


def _errors(
    gram: Tensor, moments: Tensor, features: Tensor, targets: Tensor, noises: Tensor
) -> tuple[Tensor, Tensor]:
    """(rows, noises) the squared errors and leverages of some rows, from one decomposition."""
    strengths, directions = torch.linalg.eigh(gram)
    features, gains = features @ directions, 1 / (strengths.clamp_min(0)[:, None] + noises)
    squares = gains.new_zeros(len(features), len(noises))
    for column, own in zip(targets.T, moments.T @ directions, strict=True):
        squares += (column[:, None] - features @ (gains * own[:, None])).square_()
    return squares, features.square_() @ gains
