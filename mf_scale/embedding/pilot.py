"""A small sample of the agents, from which scales and bandwidths are set."""

from dataclasses import dataclass

import numpy as np

from mf_scale.data.arrays import to_numpy
from mf_scale.data.store import Store
from mf_scale.runtime.sampling import pick_rows

_MOST_POPULATIONS = 1024
_FEWEST_POPULATIONS = 16
_AGENTS_READ = 2**22  # No more populations are opened past this, once there are the fewest.
_AGENTS_KEPT = 2**15


@dataclass(frozen=True, eq=False)
class Pilot:
    """`agents` is (p, k, d), equally weighted. `sizes` is each population's effective size."""

    agents: np.ndarray
    sizes: np.ndarray

    @classmethod
    def draw(cls, store: Store, candidates: np.ndarray, seed: int) -> "Pilot":
        """Sample from the store's populations numbered `candidates`."""
        chosen = candidates[pick_rows(len(candidates), _MOST_POPULATIONS, seed)]
        affordable = np.searchsorted(np.cumsum(store.sizes[chosen]), _AGENTS_READ, side="right")
        chosen = chosen[: max(_FEWEST_POPULATIONS, int(affordable))]
        kept = _AGENTS_KEPT // len(chosen)
        rng = np.random.default_rng([seed, 0])
        direction = rng.uniform(1, 2, store.width)
        agents, sizes = [], []
        for population, shift in zip(chosen, rng.random(len(chosen)), strict=True):
            states, weights = store.agents(population)
            values = to_numpy(states)
            if not np.isfinite(values).all():
                store.require_finite()
            if weights is not None:
                values, weights = values[weights > 0], weights[weights > 0] / weights.max()
            agents.append(_thin(values, weights, direction, (np.arange(kept) + shift) / kept))
            sizes.append(
                len(values) if weights is None else weights.sum() ** 2 / (weights @ weights)
            )
        return cls(np.array(agents, dtype=np.float64), np.array(sizes, dtype=np.float64))

    @property
    def pooled(self) -> np.ndarray:
        return self.agents.reshape(-1, self.agents.shape[2])

    def centre(self) -> np.ndarray:
        return np.median(self.pooled, axis=0)

    def lengthscales(self, seed: int) -> np.ndarray:
        """The median distance between two unlike agents, in each column's own units."""
        scales = column_scales(self.pooled)
        partners = np.random.default_rng([seed, 1]).permutation(self.pooled)
        distances = np.linalg.norm((self.pooled - partners) / scales, axis=1)
        distances = distances[distances > 1e-9]
        return scales * (np.median(distances) if len(distances) else 1.0)


def column_scales(table: np.ndarray) -> np.ndarray:
    """A spread per column that outliers do not move: the standard deviation, if it is Gaussian."""
    least, low, first, third, high, most = np.quantile(
        table, [0, 0.02, 0.25, 0.75, 0.98, 1], axis=0
    )
    # The wider range takes over where most rows share nearly one value.
    scales = np.maximum((third - first) / 1.349, (high - low) / 8)
    rounding = 8 * np.spacing(np.abs(first))
    scales = np.where(scales > rounding, scales, (most - least) / 2)
    return np.where(scales > rounding, scales, np.maximum(np.abs(first), 1))


def _thin(
    values: np.ndarray, weights: np.ndarray | None, direction: np.ndarray, levels: np.ndarray
) -> np.ndarray:
    """The agents at the quantiles `levels` along a line through the population.

    The same agents come out whatever their order, whatever the columns' units, and whether weight
    is given as a number or by repetition.
    """
    position = np.zeros(len(values))
    for column, step in zip(values.T, direction, strict=True):
        column = column.astype(np.float64)
        column -= column.min()
        column *= step / (column.max() or 1.0)
        position += column
    if weights is None:
        ranks = (levels * len(values)).astype(np.int64).clip(max=len(values) - 1)
        return values[_rows_at(position, ranks)]
    order = np.argsort(position)
    cumulative = np.cumsum(weights[order])
    ranks = np.searchsorted(cumulative, levels * cumulative[-1], side="right")
    return values[order[ranks.clip(max=len(values) - 1)]]


def _rows_at(position: np.ndarray, ranks: np.ndarray) -> np.ndarray:
    """argsort(position)[ranks], up to ties. For millions of rows, a plain sort is far faster."""
    wanted = np.sort(position)[ranks]
    # A hash table of the wanted positions lets few other rows through.
    is_wanted = np.zeros(32 * len(ranks) + 1, dtype=bool)
    is_wanted[wanted.view(np.int64) % len(is_wanted)] = True
    rows = np.flatnonzero(is_wanted[position.view(np.int64) % len(is_wanted)])
    rows = rows[np.argsort(position[rows])]
    return rows[np.searchsorted(position[rows], wanted)]
