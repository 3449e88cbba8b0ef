"""The mean of some feature maps over each population, computed a block of agents at a time."""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import partial, reduce
from itertools import pairwise
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from mf_scale.data.arrays import to_floats
from mf_scale.data.populations import Populations, read_agents
from mf_scale.data.store import Part
from mf_scale.data.weights import total_weights
from mf_scale.errors import InputError
from mf_scale.runtime.blocks import clip_offsets, spans
from mf_scale.runtime.memory import Budget
from mf_scale.runtime.progress import Advance, ignore
from mf_scale.runtime.shrinking import Blocks
from mf_scale.runtime.transfers import Readback, Uploads, send

_LARGEST_UPLOAD = 2**26  # Bytes. More would only pin more of the host's memory.


class FeatureMap(Protocol):
    """`features` functions of an agent that has `len(centre)` columns."""

    @property
    def centre(self) -> Tensor: ...

    @property
    def dtype(self) -> torch.dtype: ...

    @property
    def features(self) -> int: ...

    @property
    def needs_whole_populations(self) -> bool:
        """Whether `sums` of two parts of a population would not add up to that of the whole."""

    def sums(self, values: Tensor, offsets: np.ndarray, weights: Tensor | None) -> Tensor:
        """(m, features) weighted sums in float64. The arguments are those of `FeatureSums`."""


def averages(
    maps: Sequence[FeatureMap],
    parts: Iterable[Part],
    budget: Budget,
    advance: Advance = ignore,
    only: range | None = None,
) -> Iterator[list[Tensor]]:
    """Each map's means in order, as blocks of rows, reading a bounded run of agents at a time.

    `only` names some rows of each part.
    A NaN among the agents is refused one block late, so that a GPU never waits for that check.
    """
    work, check = _Pass(maps, budget), None
    for part in parts:
        unfinished: list[Tensor] = []
        for agents, (means, total, is_cut) in work.blocks(part, only):
            earlier, check = check, _FiniteCheck(part, total)
            if earlier is not None:
                earlier.enforce()
            for mean, begun in zip(means, unfinished, strict=False):
                mean[0] += begun
            unfinished = [mean[-1] for mean in means if is_cut]
            advance(agents.stop - agents.start)
            if means[0].shape[0] > is_cut:
                yield [(mean[:-1] if is_cut else mean).to(maps[0].dtype) for mean in means]
    if check is not None:
        check.enforce()


class _PartialMeans(NamedTuple):
    """What a block of agents adds to the means. With `is_cut`, its last population continues."""

    means: list[Tensor]
    total: Readback
    is_cut: bool


class _FiniteCheck(NamedTuple):
    part: Part
    total: Readback

    def enforce(self) -> None:
        if not math.isfinite(self.total.result()):
            name, populations = self.part
            populations.require_finite(name)
            raise InputError(f"{name} holds values so large that they overflow; rescale them.")


class _Pass:
    def __init__(self, maps: Sequence[FeatureMap], budget: Budget) -> None:
        self._maps, self._budget, self._upload = maps, budget, Uploads(budget.device)
        # These are kept by planned size, so a block that shrank stays small.
        self._blocks: dict[int, Blocks] = {}

    def blocks(self, part: Part, only: range | None) -> Iterator[tuple[slice, _PartialMeans]]:
        name, populations = part
        if populations.width != (fitted := len(self._maps[0].centre)):
            raise InputError(
                f"{name} has {populations.width} columns, but the model was fitted on {fitted}; "
                "give the same columns in the same order."
            )
        offsets, weights = populations.offsets, populations.weights
        offsets = offsets if only is None else offsets[only.start : only.stop + 1]
        totals = offsets[1:] - offsets[:-1] if weights is None else total_weights(weights, offsets)
        means_of = partial(self._partial_means, populations, offsets, totals)
        if any(each.needs_whole_populations for each in self._maps):
            for start, stop in pairwise(offsets.tolist()):
                yield slice(start, stop), means_of(slice(start, stop))
            return
        planned = self._most_agents(populations)
        blocks = self._blocks.setdefault(planned, Blocks(planned))
        most_populations = self._budget.block_rows(16 * sum(each.features for each in self._maps))
        for rows in spans(len(totals), most_populations):
            start, stop = int(offsets[rows.start]), int(offsets[rows.stop])
            yield from blocks.map(means_of, stop, start)

    def _most_agents(self, populations: Populations) -> int:
        values = populations.values
        size = populations.width * values.itemsize + 16 * (populations.weights is not None)
        most = self._budget.block_rows(size)
        is_on_gpu = isinstance(values, Tensor) and values.is_cuda
        return most if is_on_gpu else min(most, max(_LARGEST_UPLOAD // size, 1))

    def _partial_means(
        self, populations: Populations, offsets: np.ndarray, totals: np.ndarray, agents: slice
    ) -> _PartialMeans:
        first, ends = clip_offsets(offsets, agents)
        stop, device = first + len(ends) - 1, self._budget.device
        states, weights = read_agents(populations, agents)
        values, total, shares = self._upload(to_floats(states)), totals[first:stop], None
        if weights is not None:
            shares = send(weights / total.repeat(np.diff(ends)), device)
        means = [each.sums(values, ends - agents.start, shares) for each in self._maps]
        if weights is None:
            reciprocals = send(1 / total[:, None], device)
            means = [mean.mul_(reciprocals) for mean in means]
        of_all = reduce(torch.add, map(torch.sum, means))
        return _PartialMeans(means, Readback(of_all), bool(agents.stop < offsets[stop]))
