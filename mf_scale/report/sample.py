"""A sample of the logged populations, with what a model decides for each."""

from dataclasses import dataclass

import numpy as np
import torch

from mf_scale.data.arrays import to_numpy
from mf_scale.data.populations import Populations
from mf_scale.embedding.maps.moments import means_and_spreads
from mf_scale.estimators.mffqi import MFFQI
from mf_scale.evaluation.data import EvaluationData
from mf_scale.fqi.decisions import Decisions
from mf_scale.runtime.blocks import spans
from mf_scale.runtime.sampling import pick_rows

_MOST_POPULATIONS = 2000


@dataclass(frozen=True, eq=False)
class ReportSample:
    """Each array has one row per sampled population, except `labels`.

    Attributes:
        labels: the model's actions and the log's, sorted.
        logged: the action that the log took.
        places: the two main directions of the model's view.
        traits: each column's mean and spread, and the context, as `names` lists them.
    """

    labels: np.ndarray
    logged: np.ndarray
    decisions: Decisions
    places: np.ndarray
    names: list[str]
    traits: np.ndarray

    @classmethod
    def of(cls, model: MFFQI, book: EvaluationData) -> "ReportSample":
        rows = pick_rows(len(book.steps), _MOST_POPULATIONS, book.seed)
        numbers, vectors, function = book.steps.state[rows], book.vectors, model._function
        device, allowed = function.coefficients.device, book.allowed_of(model.actions_, numbers)
        (embeddings, context), (moments, _) = (
            vectors.read(numbers, device, each) for each in (False, True)
        )
        points = function.space.read(vectors, numbers, book.budget).cpu()
        points -= points.mean(0)
        places = points @ torch.linalg.svd(points, full_matrices=False)[2][:2].T
        schema, columns = function.schema, moments.shape[1] // 2
        state = schema.state_features if schema else [f"column {k}" for k in range(columns)]
        traits, unit = _agents_traits(book, numbers), ""
        if traits is None:
            traits, unit = means_and_spreads(moments).numpy(force=True), ", standardised"
        names = [f"{kind} of {name}{unit}" for kind in ("mean", "spread") for name in state]
        names += (
            schema.context_features if schema else [f"context {k}" for k in range(context.shape[1])]
        )
        return cls(
            np.union1d(model.actions_, book.labels),
            book.labels[book.action[rows]],
            model._decider()(embeddings, moments, context, allowed),
            torch.nn.functional.pad(places, (0, 2 - places.shape[1])).numpy(),
            names,
            np.column_stack([traits, vectors.context[numbers]]),
        )

    def chosen(self) -> list[tuple[object, np.ndarray]]:
        """Each action that is ever chosen, with flags for the populations that get it."""
        pairs = [(label, self.decisions.action == label) for label in self.labels.tolist()]
        return [(label, gets) for label, gets in pairs if gets.any()]

    def telling_traits(self) -> np.ndarray:
        """The traits that vary, by how much of their variance the chosen action explains."""
        ranks = np.column_stack([np.searchsorted(np.sort(each), each) for each in self.traits.T])
        ranks = ranks - ranks.mean(axis=0)
        between = sum(gets.sum() * ranks[gets].mean(axis=0) ** 2 for _, gets in self.chosen())
        varies = np.flatnonzero(
            np.ptp(self.traits, axis=0) > 1e-9 * np.abs(self.traits).max(axis=0)
        )
        return varies[
            np.argsort(-np.asarray(between)[varies] / np.square(ranks[:, varies]).sum(axis=0))
        ]


def _agents_traits(book: EvaluationData, numbers: np.ndarray) -> np.ndarray | None:
    """Means and spreads in the data's own units, which an embedded batch does not keep."""
    if book.store is None:
        return None
    traits = np.empty((len(numbers), 2 * book.store.width))
    for place, (_, populations), row in book.store.find(numbers):
        traits[place] = _means_and_spreads(populations, row)
    return traits


def _means_and_spreads(populations: Populations, row: int) -> np.ndarray:
    span = populations._span(row)
    origin = to_numpy(populations._read(slice(span.start, span.start + 1))[0]).astype(np.float64)
    total, sums = 0.0, np.zeros((2, populations.width))
    for run in spans(span.stop - span.start, 2**16):
        values, weights = populations._read(slice(span.start + run.start, span.start + run.stop))
        shifted = to_numpy(values) - origin
        weights = np.ones(len(shifted)) if weights is None else weights
        total, sums = total + weights.sum(), sums + weights @ np.stack([shifted, shifted**2])
    means, squares = sums / total
    return np.concatenate([origin[0] + means, np.sqrt((squares - means**2).clip(min=0))])
