"""Fits the state-space model: its shape on a sample, and then its weights on all rows."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from mf_scale.dynamics.learning.clues import Clues
from mf_scale.dynamics.learning.confounding import (
    is_confounded,
    restarted,
    reweighted,
    unheeded,
    weighted,
)
from mf_scale.dynamics.learning.em import ChainFit
from mf_scale.dynamics.learning.independent import corrected, shrunk
from mf_scale.dynamics.learning.smoothing import smooth
from mf_scale.dynamics.learning.structure import structures
from mf_scale.dynamics.learning.updates import Residuals, Sums, weighted_grams, with_weights
from mf_scale.dynamics.model.chains import Chains
from mf_scale.dynamics.model.features import Features
from mf_scale.dynamics.model.local_noise import LocalNoise
from mf_scale.dynamics.model.observed import Observed
from mf_scale.dynamics.model.state_space import StateSpace
from mf_scale.embedding.views.base import MOST_SAMPLED
from mf_scale.ridge.evidence import LEAST_VARIANCE
from mf_scale.runtime.devices import CPU, moved_to

_STRETCH = 32  # A long log is sampled in runs of so many rows.
_ROUNDS = 3
_Finished = tuple[StateSpace, Observed, Tensor]


class Learned(NamedTuple):
    """`log` has the rows' smoothed states, and `scores` their errors over the variances.

    Rivals have the `clues` of the best model.
    """

    model: StateSpace
    log: Observed
    scores: Tensor
    clues: Clues

    def take(self, rows: Tensor) -> "Learned":
        return self._replace(log=self.log.take(rows), scores=self.scores[rows])


def learn(
    chains: Chains, noise: LocalNoise, seed: int, device: torch.device = CPU
) -> Iterator[Learned]:
    """The best model, and then its rivals, which are fitted on demand.

    The passes over a long log's rows run on `device`. A sample is too small to gain from one.
    """
    rng, rows = np.random.default_rng([seed, 14]), chains.at.argsort()
    if is_long := len(chains) > MOST_SAMPLED:
        order = rng.permutation(len(chains) // _STRETCH + 1)
        rows = rows.new_tensor(order)[rows // _STRETCH].argsort(stable=True)
    split = rows.tensor_split(-(-len(rows) // MOST_SAMPLED))
    parts = [chains.take(each) for each in split]
    spread = chains.log.before[
        rng.integers(len(chains), size=len(parts[0])), : chains.log.layout.seen
    ]

    def finer(fit: ChainFit) -> ChainFit:
        states = fit.states(fit.layout)
        if fit.is_independent:
            states = replace(states, noise=noise.covariance)
        if is_long:  # Rows from all over the log give better centres than a few runs do.
            states.before[:, : spread.shape[1]] = spread
        return fit.with_features(fit.layout, Features.fit(states, len(chains)))

    def plainly(fit: ChainFit) -> _Finished:
        return _last_pass(fit, parts, device)

    def with_chances(fit: ChainFit) -> _Finished:
        heavy = list(map(weighted(chains).take, split))
        if fit.layout.hidden:  # Without one, a lasting cause would still bias the fit.
            fit = finer(reweighted(restarted(fit, heavy[0]), heavy[0]))
        fit = reweighted(fit, heavy[0])
        model, log, scores = _last_pass(fit._replace(model=unheeded(fit.model)), heavy, device)
        return replace(model, operator=fit.model.operator), log, scores

    rivals = structures(parts[0], noise, lambda fit: finer(fit).improved(_ROUNDS))
    best, finish = next(rivals), plainly
    model, log, scores = finish(best)
    if chains.log.weights is not None and is_confounded(model, parts, log):
        finish = with_chances
        model, log, scores = finish(best)
    clues = Clues.of(parts[0], log.take(slice(len(parts[0]))))
    if log.is_weighted and log.layout.hidden:  # The model has then found what the operator knew.
        clues = clues._replace(knows_more=False, blindness=0.0)
    for each in chain([(model, log, scores)], map(finish, rivals)):
        yield Learned(*each, clues).take(rows.argsort())


def _last_pass(fit: ChainFit, parts: list[Chains], device: torch.device) -> _Finished:
    fit, parts = moved_to((fit, parts), device if len(parts) > 1 else CPU)
    return moved_to((_as_seen if fit.is_independent else _on_all_rows)(fit, parts), CPU)


def _as_seen(fit: ChainFit, parts: list[Chains]) -> _Finished:
    """Plain regressions on the logged coordinates, with targets that are corrected for their noise."""
    model, features, logs = fit.model, fit.model.dynamics.features, []
    grams = moments = squares = fit.path.means.new_zeros(())
    for chains in parts:
        near, biases = corrected(model, chains)
        weights = chains.log.weighed(near.weights)
        design = features(near.rows.before, near.rows.taken)
        grams = grams + weighted_grams(design, weights)
        moments = moments + (weights * (model.dynamics.targets(near.rows) - biases)).T @ design
        counts = chains.log.weighed((weights > 0).to(weights))
        squares = squares + torch.stack([(weights * near.errors**2).sum(0), counts.sum(0)])
        logs.append((near.rows, weights))
    precisions = 1 / (squares[0] / squares[1] + LEAST_VARIANCE)
    grams, moments = grams * precisions[:, None, None], moments * precisions[:, None]
    model = with_weights(model, grams, moments, steps=6)
    dynamics = model.dynamics
    scores = [
        weights * precisions * (dynamics.targets(rows) - dynamics.surface(rows.before, rows.taken))
        for rows, weights in logs
    ]
    log = shrunk(model, Observed.joined([rows for rows, _ in logs]))
    return model, log, torch.cat(scores)


def _on_all_rows(fit: ChainFit, parts: list[Chains]) -> _Finished:
    """One pass. Each part adds its normal equations, which are solved whenever the rows have doubled."""
    model, hidden, logs, scores = fit.model, fit.layout.hidden, list[Observed](), []
    grams = information = moments = fit.path.means.new_zeros(())
    for count, chains in enumerate(parts, start=1):
        path = fit.path._replace(means=pad(chains.seen, (0, hidden))) if logs else fit.path
        for _ in range(2 if logs and hidden else 1):
            path = smooth(model, chains, path.means, refits=False).path
        found = Residuals.of(model, chains, path)
        sums = Sums.of(model, chains, found)
        left, right = sums.equations(model)
        grams, information, moments = grams + sums.grams, information + left, moments + right
        if count == len(parts) or count.bit_count() == 1:
            model = with_weights(model, information, moments)
        logs.append(found.near.rows)
        scores.append(chains.log.weighed(found.near.errors * found.near.weights))
    revealed = replace(sums, grams=grams).revealed(model)
    model = replace(model, dynamics=replace(model.dynamics, posteriors=revealed))
    log = replace(Observed.joined(logs), noise=path.covariances.mean(0))
    return model, log, torch.cat(scores)
