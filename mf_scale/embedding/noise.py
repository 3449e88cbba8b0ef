"""The error in a population's summaries that comes from seeing only N of its agents."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mf_scale.embedding.agent_sample import AgentSample
from mf_scale.embedding.maps import Embedder
from mf_scale.embedding.maps.fourier import FourierEmbedder
from mf_scale.embedding.maps.moments import Moments
from mf_scale.runtime.blocks import spans
from mf_scale.runtime.devices import float32_products_are_safe
from mf_scale.runtime.transfers import send
from mf_scale.storage.records import stored

_MOST_DRAWS, _FEWEST_DRAWS, _DRAWS_PER_POPULATION = 2**14, 32, 32
_MOST_EXACT_DRAWS = 512  # Each of those passes over every logged agent.
_MOST_NUMBERS = 2**23  # In all the draws together.
_AGENTS_PER_DRAW, _DRAWS_AT_ONCE = 4, 1024
_MOST_JOINT_FEATURES = 1024


@stored()
@dataclass(frozen=True, eq=False)
class SamplingNoise:
    """The error of a typical population.

    Attributes:
        factor: (k, D), with k <= D. The embedding's error has covariance factor.T @ factor.
        draws: how many independent errors that estimate rests on.
        moments: (2 d,) the variance of each mean and spread.
        joint: (2 d, 2 d + D) the covariance of their errors with their own and the embedding's.
            It is measured only for a moderate number of columns and of Fourier features.
    """

    factor: Tensor
    draws: int
    moments: Tensor
    joint: Tensor | None = None

    @classmethod
    def measure(
        cls, sample: AgentSample, embedder: Embedder, moments: Moments, device: torch.device
    ) -> "SamplingNoise":
        count = draw_count(len(sample.sizes), embedder.features)
        count = min(count, _MOST_EXACT_DRAWS) if embedder.needs_whole_populations else count
        is_fourier = isinstance(embedder, FourierEmbedder)
        has_joint = is_fourier and is_joint(embedder.features, len(moments.centre))
        levels = moments.levels(sample)
        blocks, zero = [], torch.zeros((), dtype=torch.float64, device=device)
        covariance = joint = zero
        for draws in _draws(sample, count, embedder.seed):
            errors = draws.errors(sample, embedder, device)
            if count > embedder.features:
                block = errors if float32_products_are_safe(device) else errors.double()
                covariance = covariance + (block.T @ block).double()
            else:
                blocks.append(errors)
            if has_joint:
                own = send(draws.moment_errors(sample, moments, levels), device)
                joint = joint + torch.cat([own.T @ own, own.T @ errors.double()], dim=1) / count
        factor = torch.cat(blocks) if blocks else square_root(covariance)
        factor = (factor * count**-0.5).float().contiguous()
        return cls(factor, count, moments.sampling_variances(sample), joint if has_joint else None)

    @classmethod
    def mixed(cls, parts: list["SamplingNoise"], counts: list[int]) -> "SamplingNoise":
        """That of a log with so many rows from each part."""
        shares = np.divide(counts, sum(counts)).tolist()

        def mean(tables: list[Any]) -> Any:
            if any(each is None for each in tables):
                return None
            return sum(share * each.cpu() for share, each in zip(shares, tables, strict=True))

        factor = torch.cat(
            [w**0.5 * each.factor.cpu() for w, each in zip(shares, parts, strict=True)]
        )
        if len(factor) > factor.shape[1]:
            factor = torch.linalg.qr(factor, mode="r")[1].contiguous()
        draws = round(1 / sum(w**2 / each.draws for w, each in zip(shares, parts, strict=True)))
        return cls(
            factor,
            draws,
            mean([each.moments for each in parts]),
            mean([each.joint for each in parts]),
        )

    def joint_covariance(self) -> Tensor:
        """Of the errors in [means, spreads, embedding], on the CPU."""
        assert self.joint is not None
        top, factor = self.joint.cpu(), self.factor.cpu().double()
        return torch.cat([top, torch.cat([top[:, len(top) :].T, factor.T @ factor], dim=1)])


def square_root(covariance: Tensor) -> Tensor:
    """An F with F.T @ F = covariance, once any negative variances are raised to zero."""
    variances, directions = torch.linalg.eigh(covariance)
    return (directions * variances.clamp_min(0).sqrt()).T


def is_joint(features: int, columns: int) -> bool:
    """Whether the moments' and the embedding's errors are few enough to be measured together."""
    return max(features, 2 * columns) <= _MOST_JOINT_FEATURES


def draw_count(populations: int, features: int) -> int:
    affordable = max(_MOST_NUMBERS // features, _FEWEST_DRAWS)
    return min(_MOST_DRAWS, _DRAWS_PER_POPULATION * populations, affordable)


def noise_bytes(populations: int, features: int) -> int:
    """The memory for measuring the noise."""
    count = draw_count(populations, features)
    return features * (32 * features + 20 * _DRAWS_AT_ONCE if count > features else 16 * count)


class _Draws(NamedTuple):
    """A few agents of one population in each row, half with a positive and half a negative weight.

    The difference between the two halves' features has the covariance of that population's error.
    """

    owners: np.ndarray
    picks: np.ndarray
    weights: np.ndarray

    def errors(self, sample: AgentSample, embedder: Embedder, device: torch.device) -> Tensor:
        values = sample.agents[self.owners, self.picks].reshape(self.picks.size, -1)
        # Agents that came in float32 go back to it, so that no second loop is compiled for them.
        with np.errstate(over="ignore"):
            values = (
                narrow if np.array_equal(narrow := values.astype(np.float32), values) else values
            )
        offsets = np.arange(0, len(values) + 1, _AGENTS_PER_DRAW)
        weights = send(self.weights.ravel(), device)
        return embedder.sums(send(values, device), offsets, weights).to(embedder.dtype)

    def moment_errors(self, sample: AgentSample, moments: Moments, levels: Tensor) -> Tensor:
        """`levels` are the means and spreads of the sample's populations."""
        agents = sample.agents[self.owners, self.picks]
        influences = moments.influences(agents, levels[self.owners[:, 0]])
        return (torch.from_numpy(self.weights)[:, :, None] * influences).sum(1)


def _draws(sample: AgentSample, count: int, seed: int) -> Iterator[_Draws]:
    populations, kept, _ = sample.agents.shape
    owners = np.arange(count) % populations
    picks = np.random.default_rng([seed, 3]).integers(kept, size=(count, _AGENTS_PER_DRAW))
    size = (_AGENTS_PER_DRAW * np.maximum(sample.sizes[owners] - 1, 1)) ** -0.5
    signed = np.outer(size, np.resize([1, -1], _AGENTS_PER_DRAW))
    for rows in spans(count, _DRAWS_AT_ONCE):
        yield _Draws(owners[rows, None], picks[rows], signed[rows])
