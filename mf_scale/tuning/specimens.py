"""Finds the rows that are repeated measurements of one specimen.

They share that specimen's own deviation, which tuning would take for a signal: each is predicted
well from its twins, by a function that is useless for any other specimen.
"""

import numpy as np
import torch
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components

from mf_scale.data.outliers import without_remote
from mf_scale.embedding.maps.moments import means_and_spreads
from mf_scale.embedding.summaries import Summaries
from mf_scale.embedding.views.base import MOST_SAMPLED
from mf_scale.runtime.devices import CPU
from mf_scale.runtime.sampling import pick_rows

_FEWEST = 20  # Fewer distinct rows are the levels of an experiment, and too few to tune on.
_PROBES, _MOST_TWINS = 128, 128
_APART = 2.5  # The jump from a row's twins to other rows, in usual jumps.
_WITHIN = 0.1  # The share of any column's variance that may lie within specimens.
_CLEAR = 2 / _WITHIN  # In variances of the sampling noise.
_SAME, _ADJACENT = 1e-4, 2.5  # In standard deviations, and in steps of a grid.


def find_specimens(table: np.ndarray, rows: np.ndarray, count: int) -> np.ndarray | None:
    """For each of `count` rows, a row of its specimen. `table` is the sample of those `rows`.

    The result is None if rows do not repeat, or do so by nature.
    """
    clean = without_remote(table)
    varies = np.ptp(clean, axis=0) > 0
    if not varies.any():
        return None
    points = ((table - clean.mean(0))[:, varies] / clean.std(0)[varies]).clip(-1e3, 1e3)
    _, first, groups = np.unique(as_bytes(points), return_index=True, return_inverse=True)
    if len(first) >= 2 * _FEWEST:
        groups = _clusters(points[first])[groups]
    if not _FEWEST <= groups.max() + 1 < len(table) or _fills_a_grid(group_means(points, groups)):
        return None
    specimens = np.arange(count)
    _, first, sizes = np.unique(groups, return_index=True, return_counts=True)
    is_common = sizes > 2 * len(table) / _FEWEST  # Such as a row of zeros. It will recur too.
    specimens[rows] = np.where(is_common[groups], rows, rows[first][groups])
    return specimens


def find_set_specimens(summaries: Summaries, numbers: np.ndarray, seed: int) -> np.ndarray | None:
    """The same for the populations with those `numbers`, by their moments and context."""
    rows = pick_rows(len(numbers), MOST_SAMPLED, seed)
    moments, context = summaries.read(numbers[rows], CPU, moments=True)
    levels = means_and_spreads(moments)
    # If each measurement draws other members, only the moments that stand out of that noise agree.
    is_clear = levels.var(0, correction=0) > _CLEAR * summaries.noise.moments.to(levels)
    for own in (levels, levels[:, is_clear]):
        table = torch.cat([own, context], dim=1).numpy()
        if (specimens := find_specimens(table, rows, len(numbers))) is not None:
            return specimens
    return None


def group_means(
    table: np.ndarray, groups: np.ndarray, weights: np.ndarray | None = None
) -> np.ndarray:
    """A row for each group. It is exactly the group's row if all of those are equal."""
    first = table[np.unique(groups, return_index=True)[1]]
    weights = np.ones(len(table)) if weights is None else weights
    sums = np.zeros(first.shape)
    np.add.at(sums, groups, weights[:, None] * (table - first[groups]))
    return first + sums / np.bincount(groups, weights)[:, None]


def as_bytes(table: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(table).view(f"V{table[0].nbytes}")[:, 0]


def _clusters(points: np.ndarray) -> np.ndarray:
    """If most of these distinct rows have twins that differ only slightly, those share a number."""
    from sklearn.neighbors import NearestNeighbors  # Slow to load.

    alone, index = np.arange(len(points)), NearestNeighbors(algorithm="brute").fit(points)
    most = min(_MOST_TWINS, len(points) // _FEWEST + 4)
    probes = points[pick_rows(len(points), _PROBES, 0)]
    typical = _jumps(index.kneighbors(probes, most + 1)[0][:, 1:]).mean(0)
    if typical.max() <= (least := _APART * np.median(typical)):
        return alone
    distances, nearest = index.kneighbors(n_neighbors=min(2 * typical.argmax() + 4, most))
    jumps = _jumps(distances)
    twins = (jumps.argmax(1) + 1) * (jumps.max(1) > least)
    rows, places = np.nonzero(np.arange(nearest.shape[1]) < twins[:, None])
    links = csr_array((np.ones(len(rows)), (rows, nearest[rows, places])), (len(points),) * 2)
    groups = connected_components(links, connection="strong")[1]
    within = points - group_means(points, groups)[groups]
    return groups if (within.var(0) <= _WITHIN * points.var(0)).all() else alone


def _jumps(distances: np.ndarray) -> np.ndarray:
    """From each row's k-th neighbour to the next. For scattered rows, the mean is alike for all k."""
    return np.diff(np.log(distances.clip(_SAME))) * np.arange(1, distances.shape[1])


def _fills_a_grid(points: np.ndarray) -> bool:
    """As categories, counts and designed experiments do. New rows will then be the same ones."""
    from sklearn.metrics.pairwise import manhattan_distances

    gaps = np.diff(np.sort(points, axis=0), axis=0)
    steps = points / np.where(gaps > _SAME, gaps, np.inf).min(0)
    distances = manhattan_distances(steps[pick_rows(len(steps), _PROBES, 0)], steps)
    return bool(np.median(np.partition(distances, 1, axis=1)[:, 1]) < _ADJACENT)
