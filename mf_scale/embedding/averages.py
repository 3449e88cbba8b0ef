"""The one pass over the agents: the mean of some functions over each population."""

from collections.abc import Iterator, Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from mf_scale.data.arrays import to_floats
from mf_scale.data.populations import Populations
from mf_scale.data.weights import total_weights
from mf_scale.errors import InputError
from mf_scale.runtime.memory import Budget
from mf_scale.runtime.progress import Advance, ignore


class AgentMap(Protocol):
    """`features` functions of an agent that has `len(centre)` columns."""

    @property
    def centre(self) -> Tensor: ...

    @property
    def dtype(self) -> torch.dtype: ...

    @property
    def features(self) -> int: ...

    def sums(self, values: Tensor, offsets: np.ndarray, weights: Tensor | None) -> Tensor:
        """(m, features) weighted sums in float64. The arguments are those of `FeatureSums`."""


def averages(
    maps: Sequence[AgentMap],
    name: str,
    populations: Populations,
    budget: Budget,
    advance: Advance = ignore,
) -> Iterator[list[Tensor]]:
    """Each map's means in order, as blocks of rows, reading a bounded run of agents at a time."""
    if populations.width != len(maps[0].centre):
        raise InputError(
            f"{name} has {populations.width} columns, but the model was fitted on "
            f"{len(maps[0].centre)}; give the same columns in the same order."
        )
    device, weights = budget.device, populations.weights
    totals = populations.sizes if weights is None else total_weights(weights, populations.offsets)
    most_agents = budget.block_rows(
        populations.width * populations.values.itemsize + 16 * (weights is not None)
    )
    most_populations = budget.block_rows(16 * sum(each.features for each in maps))
    unfinished: list[Tensor | float] = [0.0] * len(maps)
    for block in populations.blocks(most_agents, most_populations):
        states, weights = populations._read(block.agents)
        values, total, shares = to_floats(states, device), totals[block.populations], None
        if weights is not None:
            shares = to_floats(weights / total.repeat(np.diff(block.offsets)), device)
        means = [each.sums(values, block.offsets, shares) for each in maps]
        for mean, begun in zip(means, unfinished, strict=True):
            if weights is None:
                mean *= to_floats(1 / total, device)[:, None]
            if not mean.sum().isfinite():
                populations.require_finite(name)
                raise InputError(f"{name} holds values so large that they overflow; rescale them.")
            mean[0] += begun
        is_cut = block.agents.stop < populations.offsets[block.populations.stop]
        unfinished = [mean[-1] if is_cut else 0.0 for mean in means]
        advance(len(values))
        if finished := len(total) - int(is_cut):
            yield [mean[:finished].to(maps[0].dtype) for mean in means]
