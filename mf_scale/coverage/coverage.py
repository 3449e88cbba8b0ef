"""What a model remembers of its log, so that it can flag unfamiliar populations and actions."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from scipy.spatial.distance import cdist
from torch import Tensor

from mf_scale.coverage.behaviour import BehaviourPolicy, assign_folds
from mf_scale.coverage.descriptors import Descriptors, are_outliers
from mf_scale.coverage.fingerprint import LogFingerprint
from mf_scale.coverage.neighbours import Neighbours
from mf_scale.data.steps import Steps
from mf_scale.embedding.maps import Embedder
from mf_scale.embedding.maps.moments import LEAST_VARIANCE, Moments
from mf_scale.embedding.repeats import independent_runs
from mf_scale.embedding.summaries import Summaries
from mf_scale.ridge.pairs import Pairs
from mf_scale.runtime.devices import CPU
from mf_scale.runtime.sampling import pick_evenly, pick_rows
from mf_scale.storage.records import stored

_MOST_ROWS, _MOST_NUMBERS = 2048, 2**18  # In a sample, and in the references that are kept of it.
_BEYOND_RANGE, _STUCK = 0.25, 4
_FINGERPRINTED, _EMBEDDED = 512, 1024


@stored()
@dataclass(frozen=True, eq=False)
class Coverage:
    """A record of the log. It looks at all columns, also those that the fitted kernel ignores.

    Attributes:
        extremes: the least and the most of each scaled statistic, outliers included.
        statistics, embeddings, pairs: samples of the log in three spaces, for finding near
            neighbours. The last is that of the kernel's inputs, with their actions.
    """

    embedder: Embedder
    moment_map: Moments
    descriptors: Descriptors
    extremes: Tensor
    statistics: Neighbours
    embeddings: Neighbours
    pairs: Neighbours
    behaviour: BehaviourPolicy
    fingerprint: LogFingerprint

    @classmethod
    def of(
        cls, summaries: Summaries, steps: Steps, originals: np.ndarray, logged: Pairs, seed: int
    ) -> "Coverage":
        runs, rows = independent_runs(steps, originals), pick_rows(len(steps), _MOST_ROWS, seed)
        numbers, actions = steps.state[rows], logged.classes.numpy(force=True)
        descriptors = Descriptors.fit(summaries, numbers)
        is_outlier, folds = are_outliers(summaries, numbers), assign_folds(runs, seed)
        statistics = descriptors.scaled(*summaries.read(numbers, CPU, moments=True))
        even = pick_evenly(actions, _references(logged.points.shape[1]), seed)
        both = np.union1d(rows, even)
        pairs = logged.take(torch.as_tensor(both, device=logged.points.device))

        def neighbours(points: Tensor) -> Neighbours:
            first, kept = slice(len(points)), np.arange(len(points))[: _references(points.shape[1])]
            return Neighbours.fit(points, runs[rows[first]], is_outlier[first], kept)

        return cls(
            summaries.embedder,
            summaries.moment_map,
            descriptors,
            torch.stack(statistics.aminmax(dim=0)),
            neighbours(statistics),
            neighbours(summaries.read(numbers[:_EMBEDDED], CPU)[0]),
            Neighbours.fit(
                pairs.points.cpu(),
                runs[both],
                are_outliers(summaries, steps.state[both]),
                np.searchsorted(both, even),
                pairs.classes.cpu(),
            ),
            BehaviourPolicy.fit(descriptors.read(summaries, numbers), actions, folds, rows, seed),
            LogFingerprint.of(summaries, steps, rows[:_FINGERPRINTED]),
        )

    def are_new(
        self, embeddings: Tensor, moments: Tensor, context: Tensor
    ) -> tuple[np.ndarray, np.ndarray]:
        """Flags the populations that are unlike anything logged, and gives each one's oddest statistic.

        That is -1 if the statistics are all usual, as when only the population's shape is new.
        """
        scaled, (least, most) = self.descriptors.scaled(moments, context).numpy(), self._limits
        excess = np.maximum(least - scaled, scaled - most)
        is_beyond, oddest = excess.max(1) > 0, excess.argmax(1)
        is_odd = is_beyond | self.statistics.are_novel(torch.from_numpy(scaled))
        if len(rows := np.flatnonzero(is_odd & ~is_beyond)):
            references = self.statistics.references.numpy()
            nearest = cdist(scaled[rows], references, "cityblock").argmin(1)
            oddest[rows] = np.abs(scaled[rows] - references[nearest]).argmax(1)
        return is_odd | self.embeddings.are_novel(embeddings), np.where(is_odd, oddest, -1)

    def sampled_statistics(self) -> Tensor:
        """Some logged populations' means, spreads and context."""
        return self.descriptors.low + self.descriptors.span * self.statistics.references

    @cached_property
    def _limits(self) -> tuple[np.ndarray, np.ndarray]:
        """The least and the most of each scaled statistic that count as usual."""
        (least, most), width = self.extremes.numpy(), len(self.moment_map.centre)
        spreads = slice(width, 2 * width)
        low, span = (
            each[spreads].numpy() for each in (self.descriptors.low, self.descriptors.span)
        )
        # A spread cannot fall far below a wide range, so a stuck column is judged by a ratio.
        variances = (low + span * least[spreads]) ** 2 - LEAST_VARIANCE
        stuck = (np.sqrt(variances / _STUCK**2 + LEAST_VARIANCE) - low) / span
        least = least - _BEYOND_RANGE
        least[spreads] = np.where(
            variances > LEAST_VARIANCE / 10, np.maximum(stuck, least[spreads]), least[spreads]
        )
        return least, most + _BEYOND_RANGE

    def are_untried(self, descriptors: np.ndarray, chosen: Pairs) -> np.ndarray:
        """Flags the actions that the log almost never took for such populations."""
        avoided = self.behaviour.are_untried(descriptors)
        is_avoided = avoided[np.arange(len(descriptors)), chosen.classes.numpy(force=True)]
        return is_avoided | self.pairs.are_novel(*chosen)


def coverage_bytes(rows: int, features: int, columns: int) -> int:
    """The memory for `Coverage.of`, which makes several float64 copies of its samples."""
    return 8 * max(4 * features * min(rows, _EMBEDDED), 16 * columns * min(rows, _MOST_ROWS))


def _references(width: int) -> int:
    return int(np.clip(_MOST_NUMBERS // width, 256, _MOST_ROWS // 2))
