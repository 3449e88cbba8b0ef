"""A general description of populations, which does not depend on the rewards."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from mf_scale.backends.sums.moments_torch import SQUASH_LIMIT
from mf_scale.embedding.maps.moments import means_and_spreads
from mf_scale.embedding.summaries import Summaries
from mf_scale.runtime.blocks import spans, tile_entries
from mf_scale.runtime.devices import CPU
from mf_scale.runtime.transfers import send
from mf_scale.storage.records import stored

_LEAST_RANGES = 1e-5, 1e-3  # Of a mean and of a spread: well above their rounding errors.
_LEAST_SPREAD = 1e-4  # Likewise along a direction, as a share of an embedding's length.
_CLIP = -0.25, 1.25
_MOST_OUTLIERS = 0.025
_DIRECTIONS, _ROWS_FOR_DIRECTIONS = 8, 512


@stored()
@dataclass(frozen=True, eq=False)
class Descriptors:
    """Each column's mean and spread, the context, and the embedding's main directions.

    Attributes:
        low, span: the range of each column of `statistics_of`, without the outliers.
    """

    low: Tensor
    span: Tensor
    directions: Tensor

    @classmethod
    def fit(cls, summaries: Summaries, numbers: np.ndarray) -> "Descriptors":
        usual = numbers[~are_outliers(summaries, numbers)]
        statistics = statistics_of(*summaries.read(usual, CPU, moments=True))
        low, high = statistics.aminmax(dim=0)
        embeddings = summaries.read(usual[:_ROWS_FOR_DIRECTIONS], CPU)[0]
        return cls(low, _widths(low, high, summaries), _main_directions(embeddings))

    def scaled(self, moments: Tensor, context: Tensor) -> Tensor:
        """The statistics, from 0 to 1 within their range."""
        return (statistics_of(moments.cpu(), context.cpu()) - self.low) / self.span

    def __call__(self, embeddings: Tensor, moments: Tensor, context: Tensor) -> np.ndarray:
        """All the descriptors. Statistics far outside their range are clipped."""
        statistics = self.scaled(moments, context).clamp(*_CLIP)
        along = embeddings @ send(self.directions, embeddings.device)
        return torch.cat([statistics, along.cpu()], dim=1).float().numpy()

    def read(self, summaries: Summaries, numbers: np.ndarray) -> np.ndarray:
        """The descriptors to learn from. A statistic that varies by rounding only is made constant.

        Trees and standardised features ignore scale, so they would take that rounding for a signal.
        """
        blocks, device = [], summaries.device
        for rows in spans(len(numbers), max(tile_entries(device) // len(self.directions), 1)):
            embeddings, _ = summaries.read(numbers[rows], device)
            blocks.append(self(embeddings, *summaries.read(numbers[rows], CPU, moments=True)))
        table, least = np.concatenate(blocks), np.repeat(_LEAST_RANGES, summaries.width)
        moments, is_flat = table[:, : len(least)], self.span[: len(least)].numpy() <= least
        moments[is_flat & (moments > _CLIP[0]) & (moments < _CLIP[1])] = 0
        return table


def statistics_of(moments: Tensor, context: Tensor) -> Tensor:
    return torch.cat([means_and_spreads(moments), context], dim=1)


def are_outliers(summaries: Summaries, numbers: np.ndarray) -> np.ndarray:
    """Flags the few populations, such as glitches, that lie a whole range beyond the bulk."""
    statistics = statistics_of(*summaries.read(numbers, CPU, moments=True))
    # The moments are squashed, which would hide even an extreme mean, so undo that.
    means = statistics[:, : summaries.width]
    means /= (1 - (means / SQUASH_LIMIT).square()).clamp_min(1e-6).sqrt()
    bulk = np.quantile(statistics.numpy(), [_MOST_OUTLIERS, 1 - _MOST_OUTLIERS], axis=0)
    low, high = torch.from_numpy(bulk)
    excess = torch.maximum(low - statistics, statistics - high) / _widths(low, high, summaries)
    remoteness = excess.amax(1).numpy()
    return remoteness > max(1, np.quantile(remoteness, 1 - _MOST_OUTLIERS, method="higher"))


def deviations(descriptors: np.ndarray) -> np.ndarray:
    """Scales for standardising. The floor keeps rounding errors from being magnified."""
    return descriptors.std(0, dtype=np.float64) + 1e-4


def _widths(low: Tensor, high: Tensor, summaries: Summaries) -> Tensor:
    widths = high - low
    least = widths.new_tensor(_LEAST_RANGES).repeat_interleave(summaries.width)
    widths[: len(least)].clamp_min_(least)
    return torch.maximum(widths, 1e-6 * low.abs()).clamp_min(1e-30)


def _main_directions(embeddings: Tensor) -> Tensor:
    """Roughly, by a few steps of subspace iteration. Those that only rounding would choose are zero."""
    centred = embeddings - embeddings.mean(0)
    directions, least = centred[:_DIRECTIONS].T, _LEAST_SPREAD * embeddings.norm(dim=1).mean()
    if torch.linalg.svdvals(directions)[-1] < least:
        # The first rows nearly repeat each other, so rounding would decide what they span.
        mixtures = np.random.default_rng(0).standard_normal((len(centred), directions.shape[1]))
        directions = centred.T @ centred.new_tensor(mixtures)
    for _ in range(3):
        directions = torch.linalg.qr(centred.T @ (centred @ directions))[0]
    return (directions * ((centred @ directions).square().mean(0).sqrt() > least)).contiguous()
