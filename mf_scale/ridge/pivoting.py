"""Choosing rows that stand for the rest, and the preconditioner that is built from them."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mf_scale.ridge.operator import KernelOperator
from mf_scale.runtime.memory import large_empty

_PIVOTS_PER_ROUND = 64


def most_pivots(rows: int) -> int:
    """The rank limit. It depends on n alone, and keeps the factor under 8 GiB and well under n^2."""
    return max(1, min(max(rows // 4, min(rows // 2, 256)), 2048, 2**30 // rows))


class LowRank(NamedTuple):
    """K ~ factor.T @ factor, built from the rows `pivots`, and the diagonal that it misses.

    Of the factor, each process has its own columns.
    """

    factor: Tensor
    pivots: Tensor
    missed: Tensor


def pivoted_cholesky(
    operator: KernelOperator, most: int, enough: Callable[[int], float], seed: int
) -> LowRank:
    """Draw up to `most` pivots in proportion to the missed diagonal, until its sum is `enough`.

    `enough` is given the number of pivots so far.
    """
    rng, partition = np.random.default_rng([seed, 4]), operator.partition
    missed = partition.whole(operator.diagonal())
    floor = 1e-12 * float(missed.max())
    factor, rank = large_empty((most, len(operator)), missed.dtype, missed.device), 0
    chosen = operator.pairs.classes[:0]
    while len(chosen) < most and missed.sum() > enough(len(chosen)) and missed.max() > floor:
        # Dividing by exponential draws samples in proportion to `missed`. Unlike with cumulative
        # sums, rounding in the data almost never changes which rows are drawn.
        speeds = missed / missed.new_tensor(rng.standard_exponential(len(missed)))
        count = min(_PIVOTS_PER_ROUND, most - len(chosen), int((missed > floor).sum()))
        pivots = speeds.where(missed > floor, 0).topk(count).indices.sort().values
        known = partition.collect(factor[:rank].T, pivots)
        rows = operator.rows(pivots).addmm_(known, factor[:rank], alpha=-1)
        # Pivots of one round may nearly repeat each other, so keep only their independent part.
        among = partition.collect(rows.T, pivots).T
        strengths, directions = map(partition.agreed, torch.linalg.eigh(among))
        independent = strengths > floor
        if not independent.any():
            break
        fresh = (directions[:, independent] * strengths[independent].rsqrt()).T @ rows
        factor[rank : rank + len(fresh)] = fresh
        rank, chosen = rank + len(fresh), torch.cat([chosen, pivots])
        missed = (missed - partition.whole(fresh.square().sum(0))).clamp_min(0)
        missed[pivots] = 0
    return LowRank(factor[:rank], chosen, missed)


def farthest_points(points: Tensor, most: int, spacing: float) -> Tensor:
    """Rows of CPU `points`, from their middle outward, until all are within `spacing` of one."""
    columns = points.numpy().T.copy()

    def squared_distances(point: np.ndarray) -> np.ndarray:
        gaps = columns - point[:, None]
        return np.einsum("kn,kn->n", gaps, gaps)

    rows = [int(squared_distances(columns.mean(1)).argmin())]
    distances = squared_distances(columns[:, rows[0]])
    while len(rows) < most and distances.max() > spacing**2:
        rows.append(int(distances.argmax()))
        distances = np.minimum(distances, squared_distances(columns[:, rows[-1]]))
    return points.new_tensor(rows, dtype=torch.int64)


class Preconditioner:
    """Applies the inverse of F.T @ F + diag(noise + what F misses), by Woodbury's identity."""

    def __init__(self, operator: KernelOperator, noise: Tensor, seed: int) -> None:
        partition, most = operator.partition, most_pivots(len(operator.everyone.points))
        enough = 0.01 * float(partition.min(noise))
        factor, _, missed = pivoted_cholesky(operator, most, lambda _: enough, seed)
        # The floor keeps the small matrix positive definite at any ridge.
        floor = 1e-13 * partition.sum(operator.diagonal())
        self._partition = partition
        self._scale = (noise + missed.mean()).clamp_min(floor).rsqrt()
        self._factor = factor.T.mul_(self._scale)
        core = partition.inner(self._factor, self._factor)
        core.diagonal().add_(1)
        self._lower = torch.linalg.cholesky(core)

    def __call__(self, residual: Tensor) -> Tensor:
        scaled = self._scale * residual
        projected = self._partition.inner(self._factor, scaled)
        halfway = torch.linalg.solve_triangular(self._lower, projected, upper=False)
        weights = torch.linalg.solve_triangular(self._lower.T, halfway, upper=True)
        return self._scale * (scaled - self._factor @ weights)
