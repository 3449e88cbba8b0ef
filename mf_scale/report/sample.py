"""A sample of the logged populations, with what a model decides for each."""

from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np
from scipy.spatial import KDTree
from scipy.stats import rankdata

from mf_scale.evaluation.data import EvaluationData
from mf_scale.evaluation.learned import LearnedPolicy, recall
from mf_scale.policy.greedy import Decisions
from mf_scale.report.traits import Trait, traits_of
from mf_scale.runtime.sampling import pick_rows

_MOST_POPULATIONS = 2000
_CANDIDATES, _NEIGHBOURS = 8, 8


def sampled_rows(data: EvaluationData) -> np.ndarray:
    return pick_rows(len(data.steps), _MOST_POPULATIONS, data.seed)


@dataclass(frozen=True, eq=False)
class ReportSample:
    """Each array has one entry per sampled population, except `labels` and `counts`.

    Attributes:
        labels, counts: the model's actions and the log's, sorted, and how often the log took each.
            For levers, these and the other actions here are whole regions.
        rows: the numbers of the transitions.
        logged: the action that the log took.
    """

    labels: np.ndarray
    counts: np.ndarray
    rows: np.ndarray
    logged: np.ndarray
    decisions: Decisions
    traits: list[Trait]

    @classmethod
    def of(cls, policy: LearnedPolicy, data: EvaluationData) -> "ReportSample":
        rows, greedy = sampled_rows(data), policy.greedy
        numbers, device = data.steps.state[rows], greedy.function.coefficients.device
        embeddings, context = data.summaries.read(numbers, device)
        moments, _ = data.summaries.read(numbers, device, moments=True)
        allowed, actions = data.allowed_of(greedy.labels, numbers), data.actions
        recalled = None
        if memory := greedy.memory:
            view = greedy.function.spec.view
            recalled = recall(memory.filter, view, greedy.labels, data.summaries, data).take(rows)
        decisions = greedy.decide_from(embeddings, moments, context, allowed, recalled=recalled)
        known, logged = greedy.labels, actions.region_labels[actions.regions]
        if actions.levers:
            named = np.append(logged, "another setting")
            decisions = replace(decisions, action=named[actions.places(decisions.action)])
            known = decisions.action
        labels = np.union1d(known, logged)
        counts = (labels[:, None] == logged) @ np.bincount(data.action)
        return cls(
            labels, counts, rows, logged[data.action[rows]], decisions, traits_of(data, numbers)
        )

    def chosen(self) -> list[tuple[object, np.ndarray]]:
        """Each action that is ever chosen, with flags for the populations that get it."""
        pairs = [(label, self.decisions.action == label) for label in self.labels.tolist()]
        return [(label, gets) for label, gets in pairs if gets.any()]

    def telling_traits(self) -> list[Trait]:
        """Those that vary, by how much of their variance the chosen action explains."""
        groups = [gets for _, gets in self.chosen()]

        def explained(trait: Trait) -> float:
            ranks = _ranks(trait)
            return sum(gets.sum() * ranks[gets].mean() ** 2 for gets in groups) / (ranks @ ranks)

        return sorted((each for each in self.traits if each.varies), key=explained, reverse=True)

    def axes(self) -> tuple[Trait, Trait]:
        """The two traits in which neighbouring populations most often get the same action."""
        traits, actions = self.telling_traits()[:_CANDIDATES], self.decisions.action
        if len(traits) < 2:
            return (traits or self.traits)[0], Trait("number of the transition", self.rows)

        def agreement(pair: tuple[Trait, Trait]) -> float:
            points = np.column_stack(list(map(_ranks, pair)))
            return (
                actions[KDTree(points).query(points, _NEIGHBOURS)[1]] == actions[:, None]
            ).mean()

        return max(combinations(traits, 2), key=agreement)


def _ranks(trait: Trait) -> np.ndarray:
    ranks = rankdata(trait.values)
    return ranks - ranks.mean()
