"""Choosing the lengthscales and the ridge for plain rows of numbers.

The marginal likelihood of a small sample sets the lengthscales. More rows resolve finer detail,
so leave-one-out errors on a large sample then adjust them, and set the ridge.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mf_scale.data.outliers import reined
from mf_scale.data.targets import Targets
from mf_scale.embedding.agent_sample import AgentSample
from mf_scale.embedding.views.base import ScaledView, View
from mf_scale.kernels.base import Kernel
from mf_scale.model.rows import Scaling, column_reach, row_kernel
from mf_scale.ridge.basis import Basis, Centres
from mf_scale.ridge.pairs import Pairs
from mf_scale.runtime import mapped
from mf_scale.runtime.sampling import pick_rows
from mf_scale.storage.records import stored
from mf_scale.tuning.options import ModelOptions
from mf_scale.tuning.search import CLEARLY_BETTER, Search, best_validated, likeliest, standardised
from mf_scale.tuning.specimens import as_bytes, find_specimens, group_means

_LIKELIHOOD_ROWS = 256, 512, 1024
_SAMPLE, _CENTRES = 2**14, 512
_NOISES = np.logspace(-6, 3, 28)  # n * ridge, over the kernel's mean diagonal.
_STARTS = 1, 1 / 8, 1 / 64  # From long lengthscales alone, a fast wave would pass for noise.
_STEP, _MOST_STEPS, _WORTH_A_STEP = 0.5, 6, 0.99
_PLAIN = 2  # In median distances.


class RowSample(NamedTuple):
    """Some rows in random order, whose weights have mean 1. All rows weigh `total` together.

    `specimens` are those of all rows.
    """

    rows: Tensor
    targets: Tensor
    weights: Tensor
    total: float
    specimens: np.ndarray | None

    @classmethod
    def draw(
        cls, rows: np.ndarray, targets: Targets, seed: int, device: torch.device
    ) -> "RowSample":
        """Copies and repeated measurements share noise, which would pass for a signal.

        So they are merged, unless a row that is seen with several targets recurs by nature.
        """
        picked = pick_rows(len(targets.values), _SAMPLE, seed)
        x = mapped.gather(rows, targets.rows_at(picked)).astype(np.float64)
        y = targets.values[picked]
        weights = np.ones(len(x)) if targets.weights is None else targets.weights[picked]
        _, first, alike = np.unique(as_bytes(x), return_index=True, return_inverse=True)
        varies = np.bincount(alike, (y != y[first][alike]).any(1)) > 0
        keys = np.where(varies[alike], len(x) + np.arange(len(x)), alike)
        if (specimens := find_specimens(x, picked, len(targets.values))) is not None:
            _, first, twins = np.unique(specimens[picked], return_index=True, return_inverse=True)
            keys = keys[first][twins]
        merged = np.unique(keys, return_inverse=True)[1]
        x, y = (group_means(each, merged, weights) for each in (x, y))
        order, weights = pick_rows(len(x), len(x), seed), np.bincount(merged, weights)
        arrays = x[order], y[order], weights[order] / weights.mean()
        inputs, outputs, shares = (torch.as_tensor(each, device=device) for each in arrays)
        return cls(inputs, outputs, shares, len(targets.values) / weights.mean(), specimens)


@stored()
class TunedRows(NamedTuple):
    """`kernel` is None if it was given whole."""

    kernel: Kernel | None
    ridge: float
    why: dict[str, str]


def tuning_bytes(rows: int, width: int) -> int:
    features = min(rows, _SAMPLE) * (3 * min(rows, _CENTRES) + 4 * width)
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
    if is_open:
        as_agents = AgentSample(sample.rows[None].numpy(force=True), np.ones(1))
        medians = sample.rows.new_tensor(as_agents.lengthscales(seed))
        best = trial(_likeliest(sample, kernels, medians, noise))
        if (sample.weights != sample.weights[0]).any():
            # A heavy row may be more precise, as the likelihood takes it, or only matter more.
            even = sample._replace(weights=torch.ones_like(sample.weights))
            other = trial(_likeliest(even, kernels, medians, noise))
            best = best if best.error < CLEARLY_BETTER * other.error else other
        why["kernel"] = "the best marginal likelihood"
        if len(sample.rows) > _LIKELIHOOD_ROWS[-1]:
            # The small sample can mislead, as when the noise is uneven or many columns matter faintly.
            plain = kernels[-1].with_lengthscale(
                _PLAIN * as_agents.lengthscales(seed, as_agents.wide_scales())
            )
            best = _rescaled(min(best, trial(plain), key=lambda each: each.error), trial)
            why["kernel"] += f" on {_LIKELIHOOD_ROWS[-1]:,} rows, adjusted by leave-one-out errors"
    else:
        best = trial(kernels[0])
    if ridge is None:
        why["ridge"] = f"the least leave-one-out error on {len(sample.rows):,} rows"
    return TunedRows(
        best.kernel if is_open else None, ridge or float(best.noise) / sample.total, why
    )


class _Trial(NamedTuple):
    error: float
    kernel: Kernel
    noise: float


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
    sample: RowSample, kernels: list[Kernel], first: Tensor, noise: float | None
) -> Kernel:
    """Several searches begin on a few rows, and only the best goes on to more."""
    rows, targets, weights = (each[: _LIKELIHOOD_ROWS[-1]] for each in sample[:3])
    rows = reined(rows - rows.median(0).values, column_reach(rows))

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
    """The least leave-one-out error of a Nystrom fit over the noises, from one decomposition."""
    scaling = Scaling.of(kernel, sample.rows, sample.weights, is_centred)
    pairs, pair_kernel = Pairs.of(scaling(sample.rows)), row_kernel(kernel)
    diagonal = float(pair_kernel.diagonal(pairs).mean()) or 1.0
    if not sample.targets.numel():
        return _Trial(0.0, kernel, noise or diagonal)
    noises = sample.rows.new_tensor(_NOISES * diagonal if noise is None else [noise])
    centres = _CENTRES * (2 if 4 * len(sample.rows) <= _SAMPLE else 1)
    basis = Basis.choose(pair_kernel, pairs, Centres(centres, centres), 0.0, seed)
    roots = sample.weights.sqrt()[:, None]
    features = basis.features(pairs)
    missed = diagonal - float(torch.linalg.vector_norm(features)) ** 2 / len(features)
    features *= roots
    strengths, directions = torch.linalg.eigh(features.T @ features)
    features, gains = features @ directions, 1 / (strengths.clamp_min(0)[:, None] + noises)
    targets = sample.targets * roots
    squares = sum(
        (column[:, None] - features @ (gains * moments[:, None])).square_()
        for column, moments in zip(targets.T, targets.T @ features, strict=True)
    )
    errors = (squares / (1 - features.square_() @ gains).square_()).mean(0).nan_to_num(np.inf)
    # A trial takes what its few centres miss for noise, whereas the whole fit can have more.
    best = float(noises[errors.argmin()])
    return _Trial(float(errors.min()), kernel, max(best - missed, best / 10, _NOISES[0] * diagonal))
