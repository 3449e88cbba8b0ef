"""The error in a population's summaries that comes from seeing only N of its agents."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from mf_scale.embedding.maps import Embedder
from mf_scale.embedding.maps.moments import Moments
from mf_scale.embedding.pilot import Pilot
from mf_scale.runtime.blocks import spans
from mf_scale.runtime.transfers import send
from mf_scale.storage.records import stored

_MOST_DRAWS, _FEWEST_DRAWS, _DRAWS_PER_POPULATION = 2**14, 32, 32
_MOST_EXACT_DRAWS = 512  # Each of those passes over every logged agent.
_MOST_NUMBERS = 2**23  # In all the draws together.
_AGENTS_PER_DRAW, _DRAWS_AT_ONCE = 4, 1024


@stored("factor", "draws", "moments")
@dataclass(frozen=True, eq=False)
class SamplingNoise:
    """The error of a typical population.

    Attributes:
        factor: (k, D), with k <= D. The embedding's error has covariance factor.T @ factor.
        draws: how many independent errors that estimate rests on.
        moments: (2 d,) the variance of each mean and spread.
    """

    factor: Tensor
    draws: int
    moments: Tensor

    @classmethod
    def measure(
        cls, pilot: Pilot, embedder: Embedder, moments: Moments, device: torch.device
    ) -> "SamplingNoise":
        count = draw_count(len(pilot.sizes), embedder.features)
        count = min(count, _MOST_EXACT_DRAWS) if embedder.needs_whole_populations else count
        draws = _draw_errors(pilot, embedder, count, device)
        if count > embedder.features:
            covariance = sum((block := each.double()).T @ block for each in draws)
            variances, directions = torch.linalg.eigh(covariance)
            factor = (directions * variances.clamp_min(0).sqrt()).T
        else:
            factor = torch.cat(list(draws))
        factor = (factor * count**-0.5).float().contiguous()
        return cls(factor, count, moments.sampling_variances(pilot))


def draw_count(populations: int, features: int) -> int:
    affordable = max(_MOST_NUMBERS // features, _FEWEST_DRAWS)
    return min(_MOST_DRAWS, _DRAWS_PER_POPULATION * populations, affordable)


def noise_bytes(populations: int, features: int) -> int:
    """The memory for measuring the noise."""
    count = draw_count(populations, features)
    return features * (32 * features + 20 * _DRAWS_AT_ONCE if count > features else 16 * count)


def _draw_errors(
    pilot: Pilot, embedder: Embedder, count: int, device: torch.device
) -> Iterator[Tensor]:
    """Blocks of vectors with the covariance of an embedding's error.

    Half the squared difference of two agents' features estimates their variance, so a draw is a
    feature sum with alternating signs.
    """
    populations, kept, width = pilot.agents.shape
    owners = np.arange(count) % populations
    picks = np.random.default_rng([embedder.seed, 3]).integers(kept, size=(count, _AGENTS_PER_DRAW))
    size = (_AGENTS_PER_DRAW * np.maximum(pilot.sizes[owners] - 1, 1)) ** -0.5
    signed = np.outer(size, np.resize([1, -1], _AGENTS_PER_DRAW))
    for rows in spans(count, _DRAWS_AT_ONCE):
        values = pilot.agents[owners[rows, None], picks[rows]].reshape(-1, width)
        offsets = np.arange(0, len(values) + 1, _AGENTS_PER_DRAW)
        weights = send(signed[rows].ravel(), device)
        yield embedder.sums(send(values, device), offsets, weights).to(embedder.dtype)
