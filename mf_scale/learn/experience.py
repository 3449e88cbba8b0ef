"""What a model remembers of its log, in order to notice what is new and what it has seen."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mf_scale.data.steps import Steps
from mf_scale.embedding.moments import Moments, means_and_spreads
from mf_scale.embedding.options import (
    Embedder,
    embedder_from_tree,
)
from mf_scale.embedding.vectors import Vectors
from mf_scale.learn.neighbours import Neighbours
from mf_scale.runtime.archive import Tree
from mf_scale.runtime.blocks import spans
from mf_scale.runtime.devices import CPU
from mf_scale.runtime.sampling import pick_evenly, pick_rows
from mf_scale.solvers.kernel import Pairs

_MOST_ROWS, _MOST_NUMBERS = 2048, 2**18  # In a sample, and in the references that are kept of it.
_LEAST_RANGES = 1e-5, 1e-3  # Of a mean and of a spread: well above their rounding errors.
_BEYOND_RANGE = 0.25
_WITNESSES, _SAME = 512, 2e-5
_NEIGHBOURS = ("summaries", "embeddings", "pairs")


@dataclass(frozen=True, eq=False)
class Experience:
    """It looks at all columns, also those that the fitted kernel ignores.

    Attributes:
        low, span: the logged range of each column's mean and spread, and of the context.
        summaries: those, scaled by their range.
        pairs: the kernel's inputs, with their actions.
        witnesses: some transitions' moments before and after, with their `actions` and `rewards`.
    """

    embedder: Embedder
    moment_map: Moments
    low: Tensor
    span: Tensor
    summaries: Neighbours
    embeddings: Neighbours
    pairs: Neighbours
    witnesses: Tensor
    actions: list[Any]
    rewards: Tensor

    @classmethod
    def of(cls, vectors: Vectors, steps: Steps, logged: Pairs, seed: int) -> "Experience":
        runs, rows = steps.runs(), pick_rows(len(steps), _MOST_ROWS, seed)
        summaries = _summaries(*vectors.read(steps.state[rows], CPU, moments=True))
        low, span = summaries.amin(0), summaries.amax(0) - summaries.amin(0)
        least = span.new_tensor(_LEAST_RANGES).repeat_interleave(len(vectors.moment_map.centre))
        span[: len(least)].clamp_min_(least)
        span = torch.maximum(span, 1e-6 * low.abs()).clamp_min(1e-30)
        actions = logged.classes.numpy(force=True)
        even = pick_evenly(actions, _references(logged.points.shape[1]), seed)
        both = np.union1d(rows, even)
        pairs = logged.take(torch.as_tensor(both, device=logged.points.device))
        return cls(
            vectors.embedder,
            vectors.moment_map,
            low,
            span,
            _neighbours((summaries - low) / span, runs[rows]),
            _neighbours(vectors.read(steps.state[rows[:1024]], CPU)[0], runs[rows[:1024]]),
            Neighbours.fit(
                pairs.points.cpu(), runs[both], np.searchsorted(both, even), pairs.classes.cpu()
            ),
            _ends(vectors, steps, rows[:_WITNESSES]).float(),
            steps.labels[steps.action[rows[:_WITNESSES]]].tolist(),
            torch.tensor(steps.reward[rows[:_WITNESSES]]),
        )

    def are_new(self, embeddings: Tensor, moments: Tensor, context: Tensor) -> np.ndarray:
        """Flags the populations that are unlike anything logged."""
        scaled = (_summaries(moments.cpu(), context.cpu()) - self.low) / self.span
        is_beyond = ((scaled - 0.5).abs() > 0.5 + _BEYOND_RANGE).any(1).numpy()
        return (
            is_beyond | self.summaries.are_strange(scaled) | self.embeddings.are_strange(embeddings)
        )

    def share_seen(self, vectors: Vectors, steps: Steps) -> float:
        """About what share of the model's transitions are among these, under its own maps."""
        is_seen = torch.zeros(len(self.rewards), dtype=torch.bool)
        witnesses, rewards = self.witnesses.double(), torch.tensor(steps.reward)
        is_its_action = steps.labels.astype(object)[:, None] == np.array(self.actions, object)
        for span in spans(len(steps), 4096):
            is_alike = torch.isclose(rewards[span, None], self.rewards, rtol=1e-6, atol=0)
            is_alike &= torch.from_numpy(is_its_action[steps.action[span]])
            if len(rows := is_alike.any(1).nonzero()[:, 0]):
                ends = _ends(vectors, steps, span.start + rows.numpy())
                is_near = torch.cdist(ends, witnesses, torch.inf) < _SAME
                is_seen |= (is_alike[rows] & is_near).any(0)
        return float(is_seen.double().mean())

    def to_tree(self) -> Tree:
        nested = ("embedder", "moment_map", *_NEIGHBOURS)
        return vars(self) | {name: getattr(self, name).to_tree() for name in nested}

    @classmethod
    def from_tree(cls, tree: Tree) -> "Experience":
        nested: Tree = {name: Neighbours(**tree[name]) for name in _NEIGHBOURS}
        nested["embedder"] = embedder_from_tree(tree["embedder"])
        nested["moment_map"] = Moments.from_tree(tree["moment_map"])
        return cls(**tree | nested)


def _summaries(moments: Tensor, context: Tensor) -> Tensor:
    return torch.cat([means_and_spreads(moments), context], dim=1)


def _references(width: int) -> int:
    return int(np.clip(_MOST_NUMBERS // width, 256, _MOST_ROWS // 2))


def _neighbours(points: Tensor, runs: np.ndarray) -> Neighbours:
    return Neighbours.fit(points, runs, np.arange(min(len(points), _references(points.shape[1]))))


def _ends(vectors: Vectors, steps: Steps, rows: np.ndarray) -> Tensor:
    numbers = steps.state[rows], steps.next_state[rows]
    return torch.cat([vectors.read(each, CPU, moments=True)[0] for each in numbers], dim=1)
