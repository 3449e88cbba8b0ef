"""A sample of the logged populations, with what a model decides for each."""

from dataclasses import dataclass

import numpy as np
import torch

from mf_scale.data.arrays import to_numpy
from mf_scale.data.populations import Populations, read_agents, span_of
from mf_scale.data.store import Store
from mf_scale.embedding.maps.moments import means_and_spreads
from mf_scale.evaluation.data import EvaluationData
from mf_scale.evaluation.learned import LearnedPolicy
from mf_scale.fqi.policy import Decisions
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
        statistics: each column's mean and spread, and the context, as `names` lists them.
    """

    labels: np.ndarray
    logged: np.ndarray
    decisions: Decisions
    places: np.ndarray
    names: list[str]
    statistics: np.ndarray

    @classmethod
    def of(cls, policy: LearnedPolicy, data: EvaluationData) -> "ReportSample":
        rows, greedy = pick_rows(len(data.steps), _MOST_POPULATIONS, data.seed), policy.greedy
        numbers, summaries, function = data.steps.state[rows], data.summaries, greedy.function
        device, allowed = function.coefficients.device, data.allowed_of(greedy.labels, numbers)
        embeddings, context = summaries.read(numbers, device)
        moments, _ = summaries.read(numbers, device, moments=True)
        points = function.spec.read(summaries, numbers, data.budget).cpu()
        points -= points.mean(0)
        places = points @ torch.linalg.svd(points, full_matrices=False)[2][:2].T
        if isinstance(store := data.matched, Store):
            statistics, unit = np.empty((len(numbers), 2 * store.width)), ""
            for place, (_, populations), row in store.find(numbers):
                statistics[place] = _means_and_spreads(populations, row)
        else:  # An embedded batch does not keep the data's own units.
            statistics, unit = means_and_spreads(moments).numpy(force=True), ", standardised"
        return cls(
            np.union1d(greedy.labels, data.labels),
            data.labels[data.action[rows]],
            greedy.decide_from(embeddings, moments, context, allowed),
            torch.nn.functional.pad(places, (0, 2 - places.shape[1])).numpy(),
            summaries.moment_names(unit),
            np.column_stack([statistics, summaries.context[numbers]]),
        )

    def chosen(self) -> list[tuple[object, np.ndarray]]:
        """Each action that is ever chosen, with flags for the populations that get it."""
        pairs = [(label, self.decisions.action == label) for label in self.labels.tolist()]
        return [(label, gets) for label, gets in pairs if gets.any()]

    def telling_statistics(self) -> np.ndarray:
        """The statistics that vary, by how much of their variance the chosen action explains."""
        ranks = np.column_stack(
            [np.searchsorted(np.sort(each), each) for each in self.statistics.T]
        )
        ranks = ranks - ranks.mean(axis=0)
        between = sum(gets.sum() * ranks[gets].mean(axis=0) ** 2 for _, gets in self.chosen())
        varies = np.flatnonzero(
            np.ptp(self.statistics, axis=0) > 1e-9 * np.abs(self.statistics).max(axis=0)
        )
        return varies[
            np.argsort(-np.asarray(between)[varies] / np.square(ranks[:, varies]).sum(axis=0))
        ]


def _means_and_spreads(populations: Populations, row: int) -> np.ndarray:
    span = span_of(populations, row)
    origin = to_numpy(read_agents(populations, slice(span.start, span.start + 1))[0]).astype(
        np.float64
    )
    total, sums = 0.0, np.zeros((2, populations.width))
    for run in spans(span.stop, 2**16, span.start):
        values, weights = read_agents(populations, run)
        shifted = to_numpy(values) - origin
        weights = np.ones(len(shifted)) if weights is None else weights
        total, sums = total + weights.sum(), sums + weights @ np.stack([shifted, shifted**2])
    means, squares = sums / total
    return np.concatenate([origin[0] + means, np.sqrt((squares - means**2).clip(min=0))])
