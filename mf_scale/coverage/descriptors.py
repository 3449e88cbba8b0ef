"""A description of populations that no reward has shaped."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from mf_scale.backends.sums.moments_torch import SQUASH_LIMIT
from mf_scale.embedding.maps.moments import means_and_spreads
from mf_scale.embedding.summaries import Summaries
from mf_scale.runtime.blocks import spans
from mf_scale.runtime.devices import CPU

_LEAST_RANGES = 1e-5, 1e-3  # Of a mean and of a spread: well above their rounding errors.
_MOST_STRAYS = 0.025
_DIRECTIONS, _ROWS_FOR_DIRECTIONS = 8, 512
_NUMBERS_AT_ONCE = 2**19


@dataclass(frozen=True, eq=False)
class Descriptors:
    """Each column's mean and spread, the context, and the embedding's main directions.

    All is on the CPU.

    Attributes:
        low, span: the range of each of the `summaries_of` populations, without the strays.
    """

    low: Tensor
    span: Tensor
    directions: Tensor

    @classmethod
    def fit(cls, vectors: Summaries, numbers: np.ndarray) -> "Descriptors":
        usual = numbers[~are_strays(vectors, numbers)]
        summaries = summaries_of(*vectors.read(usual, CPU, moments=True))
        low, high = summaries.aminmax(dim=0)
        embeddings = vectors.read(usual[:_ROWS_FOR_DIRECTIONS], CPU)[0]
        return cls(low, _widths(low, high, vectors), _main_directions(embeddings))

    def scaled(self, moments: Tensor, context: Tensor) -> Tensor:
        """The summaries, from 0 to 1 within their range."""
        return (summaries_of(moments.cpu(), context.cpu()) - self.low) / self.span

    def __call__(self, embeddings: Tensor, moments: Tensor, context: Tensor) -> np.ndarray:
        """All of them, with the strays reined in."""
        summaries = self.scaled(moments, context).clamp(-0.25, 1.25)
        return torch.cat([summaries, embeddings.cpu() @ self.directions], dim=1).float().numpy()

    def read(self, vectors: Summaries, numbers: np.ndarray) -> np.ndarray:
        blocks = spans(len(numbers), max(_NUMBERS_AT_ONCE // len(self.directions), 1))
        return np.concatenate(
            [
                self(vectors.read(numbers[rows], CPU)[0], *vectors.read(numbers[rows], CPU, True))
                for rows in blocks
            ]
        )


def summaries_of(moments: Tensor, context: Tensor) -> Tensor:
    return torch.cat([means_and_spreads(moments), context], dim=1)


def are_strays(vectors: Summaries, numbers: np.ndarray) -> np.ndarray:
    """Flags the few populations, such as glitches, that lie a whole range beyond the bulk."""
    summaries = summaries_of(*vectors.read(numbers, CPU, moments=True))
    # Squashing has left even the wildest mean close to the others, so it is undone.
    means = summaries[:, : len(vectors.moment_map.centre)]
    means /= (1 - (means / SQUASH_LIMIT).square()).clamp_min(1e-6).sqrt()
    bulk = np.quantile(summaries.numpy(), [_MOST_STRAYS, 1 - _MOST_STRAYS], axis=0)
    low, high = torch.from_numpy(bulk)
    excess = torch.maximum(low - summaries, summaries - high) / _widths(low, high, vectors)
    remoteness = excess.amax(1).numpy()
    return remoteness > max(1, np.quantile(remoteness, 1 - _MOST_STRAYS, method="higher"))


def deviations(traits: np.ndarray) -> np.ndarray:
    """To standardise by. A trait that varies by rounding only stays small."""
    return traits.std(0, dtype=np.float64) + 1e-4


def _widths(low: Tensor, high: Tensor, vectors: Summaries) -> Tensor:
    widths = high - low
    least = widths.new_tensor(_LEAST_RANGES).repeat_interleave(len(vectors.moment_map.centre))
    widths[: len(least)].clamp_min_(least)
    return torch.maximum(widths, 1e-6 * low.abs()).clamp_min(1e-30)


def _main_directions(embeddings: Tensor) -> Tensor:
    """Roughly, by a few steps of subspace iteration."""
    centred = embeddings - embeddings.mean(0)
    directions = centred[:_DIRECTIONS].T
    for _ in range(3):
        directions = torch.linalg.qr(centred.T @ (centred @ directions))[0]
    return directions.contiguous()
