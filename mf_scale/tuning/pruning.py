"""Replaces a view by one that needs only a few frequencies, so that the agents cost less to read."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from mf_scale.embedding.maps.fourier import FourierEmbedder
from mf_scale.embedding.repeats import find_originals
from mf_scale.embedding.summaries import Summaries
from mf_scale.embedding.views.base import MOST_SAMPLED, View
from mf_scale.model.spec import ModelSpec
from mf_scale.runtime.devices import CPU
from mf_scale.runtime.sampling import pick_rows
from mf_scale.tuning.result import Tuned

_COUNTS, _MOST_FEATURES = (32, 64, 128), 1024
_HELD_OUT = 512
_MOST_ERROR = 0.3  # In deviations of the sampling noise.
_RIDGE = 0.01  # Times a feature's sampling variance.


def pruned(tuned: Tuned, summaries: Summaries, states: np.ndarray) -> Tuned:
    """With the fewest frequencies that reproduce the view on held-out populations, if any do."""
    spec, embedder = tuned.spec.to(CPU), summaries.embedder
    is_possible = isinstance(embedder, FourierEmbedder) and embedder.features <= _MOST_FEATURES
    if not (is_possible and spec.view.may_be_pruned and spec.view.uses_embedding):
        return tuned
    numbers = states[pick_rows(len(states), MOST_SAMPLED, embedder.seed)]
    # A copy of a fitted population would pass the check whatever the features.
    numbers = numbers[np.unique(find_originals(summaries, [numbers], np.zeros(len(numbers))))]
    if len(numbers) < 4 * _HELD_OUT:
        return tuned
    held_out, others = np.split(numbers, [_HELD_OUT])

    def points(view: View) -> Tensor:
        return spec.points(view(*view.averages(summaries, held_out, CPU)))

    noise = spec.draw_errors(summaries, _HELD_OUT, embedder.seed).square().mean(0)
    # An error in a clean coordinate is harmless if it is small beside the others' noise.
    expected, noise = points(spec.view), noise.clamp_min(noise.mean() / 4)
    why = "all, as fewer would not reproduce the view"
    for view in _candidates(spec, summaries, others):
        error = float(((points(view) - expected).square().mean(0) / noise).max().sqrt())
        if error <= _MOST_ERROR:
            assert view.kept is not None
            why = f"{len(view.kept)} reproduce the view to {error:.0%} of its sampling noise"
            spec = replace(spec, view=view)
            break
    return replace(tuned, spec=spec, why=tuned.why | {"features": why})


def _candidates(spec: ModelSpec, summaries: Summaries, numbers: np.ndarray) -> Iterator[View]:
    """Views with more and more frequencies, each fitted to the whole one by least squares."""
    view, frequencies = spec.view, summaries.embedder.features // 2
    assert view.basis is not None
    averages, context = view.averages(summaries, numbers, CPU)
    table, width = view.centred(averages, context), len(view.mean)
    # This weighs each direction by its effect on the kernel's input.
    effects = torch.linalg.pinv(table @ view.basis) @ spec.points(view(averages, context))
    gram = table[:, :width].T @ table[:, :width] / len(table)
    cross, moments = gram @ view.basis[:width], width - 2 * frequencies
    variance = summaries.noise.factor.square().sum().item() / (2 * frequencies)
    gram.diagonal().add_(_RIDGE * variance + 1e-12)
    order = _forward_selection(gram.numpy(), (cross @ effects).numpy(), moments)
    chosen: list[int] = []
    for count in (each for each in _COUNTS if 2 * each <= frequencies):
        chosen += islice(order, count - len(chosen))
        cosines = np.sort(chosen)
        kept = torch.from_numpy(np.r_[cosines, frequencies + cosines])
        rows = torch.from_numpy(np.r_[:moments, moments + kept.numpy()])
        basis = torch.cat(
            [torch.linalg.solve(gram[rows][:, rows], cross[rows]), view.basis[width:]]
        )
        yield replace(view, mean=view.mean[rows], basis=basis, kept=kept)


def _forward_selection(gram: np.ndarray, cross: np.ndarray, given: int) -> Iterator[int]:
    """Frequencies, in the order in which they explain most of what the targets have left.

    The first `given` regressors are always in use. The others are cosines and then sines.
    """
    factor, left, cross = np.empty_like(gram), gram.diagonal().copy(), cross.copy()
    frequencies, columns, rank = (len(gram) - given) // 2, list(range(given)), 0
    while True:
        for column in columns:  # One step of a Cholesky factorisation each.
            row = (gram[column] - factor[:rank, column] @ factor[:rank]) / left[column] ** 0.5
            cross -= np.outer(row, cross[column] / left[column] ** 0.5)
            factor[rank], left, rank = row, left - row**2, rank + 1
            left[column] = -1  # It can never gain again.
        gains = np.where(left > 0, np.square(cross).sum(1) / left, -np.inf)
        yield (best := int(gains[given:].reshape(2, -1).sum(0).argmax()))
        columns = [given + best, given + frequencies + best]
