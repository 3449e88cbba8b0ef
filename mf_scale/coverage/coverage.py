"""What a model remembers of its log, in order to notice what is new and what it has seen."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from mf_scale.coverage.behaviour import BehaviourPolicy, deal
from mf_scale.coverage.descriptors import Descriptors, are_strays
from mf_scale.coverage.fingerprint import LogFingerprint
from mf_scale.coverage.neighbours import Neighbours
from mf_scale.data.steps import Steps
from mf_scale.embedding.maps.moments import Moments
from mf_scale.embedding.options import Embedder, embedder_from_tree
from mf_scale.embedding.summaries import Summaries
from mf_scale.ridge.pairs import Pairs
from mf_scale.runtime.devices import CPU
from mf_scale.runtime.sampling import pick_evenly, pick_rows
from mf_scale.storage.archive import Tree

_MOST_ROWS, _MOST_NUMBERS = 2048, 2**18  # In a sample, and in the references that are kept of it.
_BEYOND_RANGE = 0.25
_WITNESSES = 512
_RECORDS = {
    "traits": Descriptors,
    "summaries": Neighbours,
    "embeddings": Neighbours,
    "pairs": Neighbours,
    "witnesses": LogFingerprint,
}


@dataclass(frozen=True, eq=False)
class Coverage:
    """It looks at all columns, also those that the fitted kernel ignores.

    Attributes:
        extremes: the least and the most of each scaled summary, counting the strays.
        pairs: the kernel's inputs, with their actions.
    """

    embedder: Embedder
    moment_map: Moments
    traits: Descriptors
    extremes: Tensor
    summaries: Neighbours
    embeddings: Neighbours
    pairs: Neighbours
    habit: BehaviourPolicy
    witnesses: LogFingerprint

    @classmethod
    def of(cls, vectors: Summaries, steps: Steps, logged: Pairs, seed: int) -> "Coverage":
        runs, rows = steps.runs(), pick_rows(len(steps), _MOST_ROWS, seed)
        numbers, actions = steps.state[rows], logged.classes.numpy(force=True)
        traits, is_stray = Descriptors.fit(vectors, numbers), are_strays(vectors, numbers)
        summaries = traits.scaled(*vectors.read(numbers, CPU, moments=True))
        even = pick_evenly(actions, _references(logged.points.shape[1]), seed)
        both = np.union1d(rows, even)
        pairs = logged.take(torch.as_tensor(both, device=logged.points.device))

        def neighbours(points: Tensor) -> Neighbours:
            first, kept = slice(len(points)), np.arange(len(points))[: _references(points.shape[1])]
            return Neighbours.fit(points, runs[rows[first]], is_stray[first], kept)

        return cls(
            vectors.embedder,
            vectors.moment_map,
            traits,
            torch.stack(summaries.aminmax(dim=0)),
            neighbours(summaries),
            neighbours(vectors.read(numbers[:1024], CPU)[0]),
            Neighbours.fit(
                pairs.points.cpu(),
                runs[both],
                are_strays(vectors, steps.state[both]),
                np.searchsorted(both, even),
                pairs.classes.cpu(),
            ),
            BehaviourPolicy.fit(
                traits.read(vectors, numbers), actions, deal(runs, seed), rows, seed
            ),
            LogFingerprint.of(vectors, steps, rows[:_WITNESSES]),
        )

    def are_new(self, embeddings: Tensor, moments: Tensor, context: Tensor) -> np.ndarray:
        """Flags the populations that are unlike anything logged."""
        scaled, (least, most) = self.traits.scaled(moments, context), self.extremes
        is_beyond = (torch.maximum(least - scaled, scaled - most) > _BEYOND_RANGE).any(1).numpy()
        return (
            is_beyond | self.summaries.are_strange(scaled) | self.embeddings.are_strange(embeddings)
        )

    def are_untried(self, traits: np.ndarray, chosen: Pairs) -> np.ndarray:
        """Flags the actions that the log almost never took for such populations."""
        avoided = self.habit.are_untried(traits)
        is_avoided = avoided[np.arange(len(traits)), chosen.classes.numpy(force=True)]
        return is_avoided | self.pairs.are_strange(*chosen)

    def to_tree(self) -> Tree:
        nested = {
            name: getattr(self, name).to_tree() for name in ("embedder", "moment_map", "habit")
        }
        return vars(self) | nested | {name: dict(vars(getattr(self, name))) for name in _RECORDS}

    @classmethod
    def from_tree(cls, tree: Tree) -> "Coverage":
        nested: Tree = {name: kind(**tree[name]) for name, kind in _RECORDS.items()}
        nested["embedder"] = embedder_from_tree(tree["embedder"])
        nested["moment_map"] = Moments.from_tree(tree["moment_map"])
        nested["habit"] = BehaviourPolicy.from_tree(tree["habit"])
        return cls(**tree | nested)


def _references(width: int) -> int:
    return int(np.clip(_MOST_NUMBERS // width, 256, _MOST_ROWS // 2))
