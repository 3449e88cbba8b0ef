"""Whether the log has tried what a policy would do, where the policy would be."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from mf_scale.coverage.behaviour import rarity
from mf_scale.coverage.descriptors import are_outliers
from mf_scale.coverage.neighbours import Neighbours
from mf_scale.evaluation.balancing import Balancing
from mf_scale.evaluation.data import EvaluationData
from mf_scale.evaluation.policies import Choices
from mf_scale.evaluation.results import Terms, exceeds
from mf_scale.evaluation.returns import weight_beyond
from mf_scale.runtime.blocks import spans
from mf_scale.runtime.sampling import pick_rows

_MOST_PROBES, _MOST_REFERENCES = 2048, 2**15
_MOST_UNTRIED, _MOST_OUTSIDE = 0.1, 0.1
_MOST_BEYOND, _MOST_REPEATS = 0.25, 0.25


class Support:
    """Finds the actions that the log avoided, at some starts and some next states.

    An action is rare nearby if the neighbours that should hold more than `tries` of it do not.
    """

    def __init__(
        self, data: EvaluationData, balancing: Balancing, points: list[Tensor], tries: int
    ) -> None:
        self._data, self._balancing, self._tries = data, balancing, tries
        self._before, self._after = points
        self._references = pick_rows(len(data.steps), _MOST_REFERENCES, data.seed)
        self._starts = data.starts[pick_rows(len(data.starts), _MOST_PROBES // 2, data.seed)]
        going_on = np.flatnonzero(~data.steps.terminal)
        self._later = going_on[pick_rows(len(going_on), _MOST_PROBES, data.seed)]

    @cached_property
    def _is_untried(self) -> np.ndarray:
        """(probes, regions), with the starts first."""
        before, after = self._balancing.descriptors
        descriptors = np.concatenate([before[self._starts], after[self._later]])
        return self._balancing.behaviour.are_untried(descriptors) | self._is_rare_nearby()

    def _is_rare_nearby(self) -> np.ndarray:
        """Flags the actions that are rare among each probe's nearest neighbours under the kernel."""
        rows, data = self._references, self._data
        probes = torch.cat([self._before[self._starts], self._after[self._later]])
        references, actions = self._before[rows], self._balancing.region[rows]
        count = min(self._tries * rarity(len(rows)), len(rows))
        counts = np.zeros((len(probes), len(data.actions.region_labels)))
        for span in spans(len(probes), 128):
            distances = torch.cdist(probes[span], references)
            # All tied rows are included, or the neighbours in a discrete log would be arbitrary.
            reach = distances.topk(count, largest=False, sorted=False)[0].amax(1, keepdim=True)
            probe, neighbour = (distances <= reach).nonzero().numpy(force=True).T
            np.add.at(counts, (span.start + probe, actions[neighbour]), 1)
        return counts <= self._tries

    @cached_property
    def _is_outside(self) -> np.ndarray:
        if not len(self._later):
            return np.zeros(0, bool)
        rows = self._references[:_MOST_PROBES]
        # A row and its copies count as a run, as a next state within an episode is itself logged.
        each, data = np.arange(len(rows)), self._data
        is_outlier = are_outliers(data.summaries, data.steps.state[rows])
        known = Neighbours.fit(self._before[rows].cpu(), data.originals[rows], is_outlier, each)
        return known.are_novel(self._after[self._later])

    def _repeats_itself(self) -> bool:
        """As in a trial that gives each episode one action."""
        steps, action = self._data.steps, self._balancing.region
        order = steps.in_time_order()
        assert steps.episode is not None
        earlier, later = np.stack([order[:-1], order[1:]])[:, np.diff(steps.episode[order]) == 0]
        expected = self._balancing.shares[0][later, action[earlier]]
        return bool(np.mean((action[earlier] == action[later]) - expected) > _MOST_REPEATS)

    def doubts(self, name: str, policy: Choices, terms: Terms) -> list[str]:
        data, doubts = self._data, []
        visits = terms.visits[self._later].clip(min=0)
        visits /= visits.sum() or 1
        if policy.tables:
            starts = policy.at(data.steps.state[self._starts], data.fold[self._starts])
            reached = data.steps.next_state[self._later], data.fold[self._later]
            stages = policy.later or [policy]
            after = sum(each.at(*reached) / len(stages) for each in stages)
            shares = np.concatenate([starts, after]) @ data.actions.in_region
            untried = np.column_stack([shares * self._is_untried, 1 - shares.sum(axis=1)])
            first, later = np.split(untried, [len(self._starts)])
            when, by_action = max(
                ("first", first.mean(axis=0)),
                ("later", visits @ later),
                key=lambda each: each[1].sum(),
            )
            if exceeds(by_action.sum(), _MOST_UNTRIED):
                labels = [
                    *map(repr, data.actions.region_labels.tolist()),
                    "one that it lacks altogether",
                ]
                doubts.append(
                    f"In {by_action.sum():.0%} of its {when} decisions, {name} takes an action that "
                    f"the log almost never took for such populations, mostly {labels[by_action.argmax()]}."
                )
        elif (beyond := weight_beyond(data)) > _MOST_BEYOND and self._repeats_itself():
            doubts.append(
                f"The logged actions repeat more often than the populations explain, so what {name} "
                f"does after the episodes stop is a guess, and that carries {beyond:.0%} of the weight."
            )
        outside = visits @ self._is_outside if terms.outside is None else terms.outside
        if exceeds(outside, _MOST_OUTSIDE):
            doubts.append(
                f"In {outside:.0%} of its steps, {name} leads to populations unlike those that the "
                "log acted on, and what follows there is a guess."
            )
        return doubts
