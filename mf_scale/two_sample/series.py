"""How consecutive rows depend on each other, and what a two-sample test must do about it.

A column's correlation time is the number of its rows that tell as much about a mean as one
independent row does. Its reach is how many rows the dependence spans. That is longer where a slow
part lies under noise.
"""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
import torch
from scipy import special, stats
from torch import Tensor

from mf_scale.data.arrays import Array
from mf_scale.two_sample.cells import MISSING
from mf_scale.two_sample.geometry import FAR, Geometry
from mf_scale.two_sample.samples import Samples, widest_stride

_FEWEST_BATCHES, _ENOUGH_ROWS = 32, 256
_FEWEST_ASSIGNMENTS = 200
_FEWEST_TIMES = 1.4  # In a block.
_FALSE_SERIES = 0.01  # About how often independent rows are taken for a series.
_LAG, _MOST_SORTED_LABELS = 16, 32


@dataclass(frozen=True, eq=False)
class Series:
    """How two samples are to be tested.

    Attributes:
        samples: without the ordinary values of any column that blocks cannot make independent.
        block: how many consecutive rows must be kept together.
        is_series: for each column, whether its rows depend on each other.
        level_p_values: for those columns the result of `_level_p_values`, and for others 1.
    """

    samples: Samples
    block: int
    is_series: np.ndarray
    level_p_values: np.ndarray

    @classmethod
    def of(cls, samples: Samples, seed: int) -> "Series":
        small, large = sorted(map(len, samples.both))
        longest = _longest_block(small, large)
        own, shared, reach = _correlation_times(samples)
        # A series cannot be exchanged with shuffled rows, whatever the blocks.
        is_unlike = (shared == 1) & (own.max(0) > 1)
        if is_unlike.any():
            x, y = (samples.spaced(rows, 1) for rows in samples.both)
            is_unlike &= (_is_smooth(x) & (y != y[0]).any(0)) | (_is_smooth(y) & (x != x[0]).any(0))
        # Times come out too short if they are near the samples' length, which the second term undoes.
        is_slow = 1 / shared - 2 / large < _FEWEST_TIMES / longest
        is_hidden, levels = is_unlike | (is_slow & (shared > 1)), np.ones(len(shared))
        if (is_series := is_unlike | (shared > 1)).any():
            geometry = Geometry.of(pilot := samples.pilot(seed), samples.has_labels)
            levels = _level_p_values(samples, geometry, np.maximum(own, shared), is_series)
            if is_hidden.any():
                is_text = (pilot > MISSING).mean(0) > 0.5
                samples = samples.edited(partial(_hidden, geometry, is_hidden, is_text))
                reach = _correlation_times(samples)[2]
        # This length balances the dependence between blocks against their number.
        block = (small * (reach - 1 / reach) ** 2) ** (1 / 3)
        return cls(samples, min(max(round(block), 1), longest), is_series, levels)


def _longest_block(small: int, large: int) -> int:
    """With longer blocks, no permutation test could give a small p-value."""
    for count in range(1, small):
        size = small // count
        if math.comb(count + large // size, count) >= _FEWEST_ASSIGNMENTS:
            return size
    return 1


def _correlation_times(samples: Samples) -> tuple[np.ndarray, np.ndarray, float]:
    """The samples' own (2, d) times, the (d,) times that they share, and the longest shared reach.

    A change within one sample looks like dependence too. So the least time counts, among the samples
    that are long enough to show it. `x` is the reference, and counts more readily.
    """
    own = np.array([_times_in(samples, rows) for rows in samples.both])
    x, y = map(len, samples.both)
    times, reaches = own[[x >= min(y, _ENOUGH_ROWS), y >= x]].min(0)
    return own[:, 0], times, reaches.max()


def _times_in(samples: Samples, rows: Array) -> np.ndarray:
    times = np.ones((2, rows.shape[1]))
    for stride in {1, widest_stride(rows)}:
        ranks, is_missing = _unsorted(samples.spaced(rows, stride))
        # A spread or an outage can persist where the values do not.
        found = np.max([_times(each) for each in (ranks, np.abs(ranks), is_missing)], axis=0)
        times = np.where(found > 1, np.maximum(times, stride * found), times)
    return times


def _times(values: np.ndarray) -> np.ndarray:
    """(2, d) times and reaches, from significant correlations of neighbouring means of 2^k rows."""
    width, variances = values.shape[1], values.var(0)
    scales = max(len(values) // _FEWEST_BATCHES, 1).bit_length()
    times, bar = np.ones((2, width)), -special.ndtri(_FALSE_SERIES / (3 * width * scales))
    for scale in range(scales if variances.any() else 0):
        count, values = len(values), values - values.mean(0)
        squares = np.einsum("ij,ij->j", values, values)
        products = values[1:] * values[:-1]
        correlations = _ratio(sums := products.sum(0), squares)
        # A few rare values that happen to be neighbours are no evidence.
        is_broad = sums**2 > 4 * np.einsum("ij,ij->j", products, products)
        # Weak dependence in many columns shows only in their mean.
        common = correlations.mean() * (correlations.mean() * (count * width) ** 0.5 > bar)
        kept = np.where(is_broad & (correlations * count**0.5 > bar), correlations, common)
        reaches = 2**scale * (1 + kept) / (1 - kept)
        found = np.array([reaches * _ratio(squares / count, variances), reaches])
        times = np.where(kept > 0, np.maximum(times, found), times)
        values = (values[:-1:2] + values[1::2]) / 2
    return times


def _ratio(above: np.ndarray, below: np.ndarray) -> np.ndarray:
    return np.divide(above, below, out=np.zeros_like(above), where=below > 0)


def _unsorted(cells: np.ndarray) -> np.ndarray:
    """Centred ranks and flags for missing cells, less what comes of sorting the rows by some columns."""
    both = np.array([stats.rankdata(cells.T, axis=1).T - (len(cells) + 1) / 2, cells == MISSING])
    keys = np.where(cells < MISSING, cells, np.nan)
    for k in np.flatnonzero((cells > MISSING).any(0)):
        codes = pd.factorize(cells[:, k])[0]
        keys[:, k] = codes if codes.max() < _MOST_SORTED_LABELS else np.nan
    steps, is_tied = np.nan_to_num(np.diff(keys, axis=0)), np.ones(len(cells) - 1, bool)
    while (is_key := (steps[is_tied] > 0).any(0) != (steps[is_tied] < 0).any(0)).any():
        k = is_key.argmax()
        # Even steps make a clock, and the other columns may well be series in its order.
        if not np.allclose(steps[is_tied, k], steps[is_tied, k].mean(), rtol=1e-3, atol=0):
            is_tied &= cells[1:, k] == cells[:-1, k]
        both[:, :, k] = steps[:, k] = 0
    if is_tied.all():
        return both
    starts = np.flatnonzero(np.r_[True, ~is_tied])
    lengths = np.diff(starts, append=len(cells))
    return both - (np.add.reduceat(both, starts, axis=1) / lengths[:, None]).repeat(lengths, axis=1)


def _is_smooth(cells: np.ndarray) -> np.ndarray:
    """Whether neighbours are more alike than rows a little apart. A jump or a burst gives False."""
    start, near, apart = cells[:-_LAG], cells[1 : 1 - _LAG], cells[_LAG:]
    if not len(start):
        return np.zeros(cells.shape[1], bool)
    votes = np.sign(np.abs(apart - start) - np.abs(near - start)).sum(0)
    return votes > -special.ndtri(_FALSE_SERIES / len(votes)) * len(start) ** 0.5


def _hidden(
    geometry: Geometry, is_chosen: np.ndarray, is_text: np.ndarray, cells: Tensor
) -> Tensor:
    """The chosen columns keep only their far and missing cells."""
    cells = cells.double()
    centre, reach = cells.new_tensor(geometry.centre), cells.new_tensor(FAR * geometry.scales)
    chosen, text = (torch.as_tensor(each, device=cells.device) for each in (is_chosen, is_text))
    is_ordinary = ((cells - centre).abs() <= reach) | (text & (cells > MISSING))
    return torch.where(chosen & is_ordinary, centre, cells)


def _level_p_values(
    samples: Samples, geometry: Geometry, times: np.ndarray, is_chosen: np.ndarray
) -> np.ndarray:
    """Cautious t-tests of the chosen columns' means and spreads, which allow for their number.

    A few long blocks have too few permutations to tell a huge jump from a small one.
    """
    chosen = np.flatnonzero(is_chosen[geometry.owners])
    owners, means, variances = geometry.owners[chosen], [], []
    both = [geometry.pilot(samples.spaced(rows)).pooled[:, chosen] for rows in samples.both]
    centre = np.median(np.concatenate(both), axis=0)
    scales = geometry.with_flags(geometry.scales)[chosen]
    for points in both:
        points = (points.clip(*np.quantile(points, [0.05, 0.95], axis=0)) - centre) / scales
        means.append([points.mean(0), np.abs(points).mean(0)])
        variances.append([points.var(0), np.abs(points).var(0)])
    # The times are rough, so they are doubled. Two halves of a random walk reach the upper limit.
    shares = (2 * times[:, owners] / [[len(rows)] for rows in samples.both]).clip(max=2)
    errors = np.sqrt(np.max(variances, axis=0) * shares.sum(0)) + 1e-3
    tails = special.stdtr(np.maximum(1 / shares.max(0), 4), -np.ptp(means, axis=0) / errors)
    result = np.ones(len(is_chosen))
    np.minimum.at(result, owners, 2 * tails.size * tails.min(0))
    return result
