"""Replaces a view by one that needs only a few frequencies, so that the agents cost less to read."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from mf_scale.embedding.maps.fourier import FourierEmbedder
from mf_scale.embedding.repeats import find_originals
from mf_scale.embedding.summaries import Summaries
from mf_scale.embedding.views.base import MOST_SAMPLED, View
from mf_scale.runtime.devices import CPU
from mf_scale.runtime.sampling import pick_rows

_COUNTS, _MOST_FEATURES = (32, 64, 128), 1024
_HELD_OUT = 512
_MOST_ERROR = 0.3  # In deviations of the sampling noise.
_RIDGE = 0.01  # Times a feature's sampling variance.


def pruned(
    view: View, scaled: Callable[[Tensor], Tensor], summaries: Summaries, states: np.ndarray
) -> tuple[View, str]:
    """With the fewest frequencies that reproduce the view on held-out populations, and the reason.

    `scaled` turns the view's coordinates into the kernel's input.
    """
    embedder, whole = summaries.embedder, (view, "all, as fewer would not reproduce the view")
    is_possible = isinstance(embedder, FourierEmbedder) and embedder.features <= _MOST_FEATURES
    if not (is_possible and view.may_be_pruned and view.uses_embedding):
        return view, "the view cannot be pruned"
    numbers = states[pick_rows(len(states), MOST_SAMPLED, embedder.seed)]
    # A copy of a fitted population would pass the check whatever the features.
    numbers = numbers[np.unique(find_originals(summaries, [numbers], np.zeros(len(numbers))))]
    if len(numbers) < 4 * _HELD_OUT:
        return whole
    held_out, others = np.split(numbers, [_HELD_OUT])

    def points(view: View) -> Tensor:
        return scaled(view(*view.averages(summaries, held_out, CPU)))

    errors = view.draw_errors(summaries.noise, _HELD_OUT, embedder.seed)
    noise = (scaled(errors) - scaled(0 * errors)).square().mean(0)
    # An error in a clean coordinate is harmless if it is small beside the others' noise.
    expected, noise = points(view), noise.clamp_min(noise.mean() / 4)
    for each in _candidates(view, scaled, summaries, others):
        error = float(((points(each) - expected).square().mean(0) / noise).max().sqrt())
        if error <= _MOST_ERROR:
            assert each.kept is not None
            return each, f"{len(each.kept)} reproduce the view to {error:.0%} of its sampling noise"
    return whole


def _candidates(
    view: View, scaled: Callable[[Tensor], Tensor], summaries: Summaries, numbers: np.ndarray
) -> Iterator[View]:
    """Views with more and more frequencies, each fitted to the whole one by least squares."""
    frequencies = summaries.embedder.features // 2
    assert view.basis is not None
    averages, context = view.averages(summaries, numbers, CPU)
    table, width = view.centred(averages, context), len(view.mean)
    # This weighs each direction by its effect on the kernel's input.
    effects = torch.linalg.pinv(table @ view.basis) @ scaled(view(averages, context))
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
