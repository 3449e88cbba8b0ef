"""A small sample of the agents, from which scales and bandwidths are set."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mf_scale.data.arrays import to_numpy
from mf_scale.data.outliers import without_remote
from mf_scale.data.populations import read_agents, span_of
from mf_scale.data.store import Part, Store
from mf_scale.runtime.blocks import spans
from mf_scale.runtime.sampling import pick_rows

_MOST_POPULATIONS = 1024
_FEWEST_POPULATIONS = 16
_AGENTS_READ = 2**22  # Past the fewest populations, no more agents than this are read.
_AGENTS_KEPT = 2**15
_NUMBERS_AT_ONCE, _IN_CACHE = 2**22, 2**14
_COLUMNS_AT_ONCE = 4  # A wide sample is large, so no step copies it whole.


@dataclass(frozen=True, eq=False)
class AgentSample:
    """`agents` is (p, k, d), equally weighted. `sizes` is each population's effective size."""

    agents: np.ndarray
    sizes: np.ndarray

    @classmethod
    def draw(
        cls, store: Store, candidates: np.ndarray, seed: int, held: np.ndarray | None = None
    ) -> "AgentSample":
        """Sample from the store's populations numbered `candidates`.

        Populations that are not among `held` stay zero, for other ranks to fill in.
        """
        chosen = candidates[pick_rows(len(candidates), _MOST_POPULATIONS, seed)]
        affordable = np.searchsorted(np.cumsum(store.sizes[chosen]), _AGENTS_READ, side="right")
        chosen = chosen[: max(_FEWEST_POPULATIONS, int(affordable))]
        kept = _AGENTS_KEPT // len(chosen)
        rng = np.random.default_rng([seed, 0])
        direction = rng.uniform(1, 2, store.width)
        levels = (np.arange(kept) + rng.random((len(chosen), 1))) / kept
        agents, sizes = np.zeros((len(chosen), kept, store.width)), np.zeros(len(chosen))
        own = np.arange(len(chosen)) if held is None else np.flatnonzero(np.isin(chosen, held))
        for found, part, row in store.find(chosen[own]):
            place = own[found]
            agents[place], _, sizes[place] = _sample(part, row, direction, levels[place])
        return cls(agents, sizes)

    def rows(self, candidates: int, seed: int) -> np.ndarray:
        """The places of its populations, among the so many that `draw` was given."""
        return pick_rows(candidates, _MOST_POPULATIONS, seed)[: len(self.sizes)]

    @property
    def pooled(self) -> np.ndarray:
        return self.agents.reshape(-1, self.agents.shape[2])

    def centre(self) -> np.ndarray:
        return np.array([np.median(column) for column in self.pooled.T])

    def column_blocks(self) -> Iterator[slice]:
        return spans(self.agents.shape[2], _COLUMNS_AT_ONCE)

    def scales(self) -> np.ndarray:
        return np.concatenate(
            [column_scales(self.pooled[:, each]) for each in self.column_blocks()]
        )

    def wide_scales(self) -> np.ndarray:
        """At least the deviation. With a robust scale, a mostly zero column would drown the others."""
        return np.maximum(self.scales(), without_remote(self.pooled).std(0))

    def lengthscales(self, seed: int, scales: np.ndarray | None = None) -> np.ndarray:
        """The median distance between two unlike agents, in each column's own units."""
        pooled, scales = self.pooled, self.scales() if scales is None else scales
        partners = np.random.default_rng([seed, 1]).permutation(len(pooled))
        gaps = (
            (pooled[rows] - pooled[partners[rows]]) / scales for rows in spans(len(pooled), 256)
        )
        distances = np.concatenate(
            [np.linalg.norm(each.clip(-1e100, 1e100), axis=1) for each in gaps]
        )
        distances = distances[distances > 1e-9]
        return scales * (np.median(distances) if len(distances) else 1.0)


def agent_sample_bytes(columns: int) -> int:
    """The sample, and the blocks that are copied from it."""
    return 10 * _AGENTS_KEPT * columns


def column_scales(table: np.ndarray) -> np.ndarray:
    """A spread per column that outliers do not move: the standard deviation, if it is Gaussian."""
    least, low, first, third, high, most = np.quantile(
        without_remote(table), [0, 0.02, 0.25, 0.75, 0.98, 1], axis=0
    )
    # The wider range takes over where most rows share nearly one value.
    scales = np.maximum((third - first) / 1.349, (high - low) / 8)
    rounding = 8 * np.spacing(np.abs(first))
    scales = np.where(scales > rounding, scales, (most - least) / 2)
    return np.where(scales > rounding, scales, np.maximum(np.abs(first), 1))


class _Run(NamedTuple):
    """Thinned agents, with the total weight and effective size of those that they stand for."""

    agents: np.ndarray
    weight: float
    size: float


def _sample(part: Part, row: int, direction: np.ndarray, levels: np.ndarray) -> _Run:
    """One population, thinned. A huge one is thinned run by run first."""
    name, populations = part
    span = span_of(populations, row)
    runs: list[_Run] = []
    at_once = max(_NUMBERS_AT_ONCE // (populations.width + 4), 2 * len(levels))
    for run in spans(span.stop, at_once, span.start):
        states, weights = read_agents(populations, run)
        values = to_numpy(states)
        if not np.isfinite(values).all():
            populations.require_finite(name)
        total = size = float(len(values))
        if weights is not None:
            if not (total := weights.sum()):
                continue
            values, weights = values[weights > 0], weights[weights > 0] / weights.max()
            size = weights.sum() ** 2 / (weights @ weights)
        runs.append(_Run(_thin(values, weights, direction, levels), total, size))
        if len(runs) * len(levels) > at_once:
            runs = [_merged(runs, direction, levels)]
    return _merged(runs, direction, levels) if len(runs) > 1 else runs[0]


def _merged(runs: list[_Run], direction: np.ndarray, levels: np.ndarray) -> _Run:
    thinned, totals, sizes = zip(*runs, strict=True)
    shares = np.divide(totals, sum(totals))
    agents = _thin(np.concatenate(thinned), shares.repeat(len(levels)), direction, levels)
    return _Run(agents, sum(totals), 1 / (shares**2 / sizes).sum())


def _thin(
    values: np.ndarray, weights: np.ndarray | None, direction: np.ndarray, levels: np.ndarray
) -> np.ndarray:
    """The agents at the quantiles `levels` along a line through the population.

    The same agents come out whatever their order, whatever the columns' units, and whether weight
    is given as a number or by repetition.
    """
    position = np.zeros(len(values))
    for span in spans(len(direction), max(_IN_CACHE // len(values), 1)):
        columns = values.T[span].astype(np.float64, order="C")
        columns -= columns.min(axis=1, keepdims=True)
        ranges = columns.max(axis=1)
        columns *= (direction[span] / np.where(ranges, ranges, 1))[:, None]
        position += columns.sum(axis=0)
    if weights is None:
        ranks = (levels * len(values)).astype(np.int64).clip(max=len(values) - 1)
        return values[_rows_at(position, ranks)]
    order = np.argsort(position)
    cumulative = np.cumsum(weights[order])
    ranks = np.searchsorted(cumulative, levels * cumulative[-1], side="right")
    return values[order[ranks.clip(max=len(values) - 1)]]


def _rows_at(position: np.ndarray, ranks: np.ndarray) -> np.ndarray:
    """argsort(position)[ranks], up to ties. For millions of rows, a plain sort is far faster."""
    if len(position) <= _IN_CACHE:
        return np.argsort(position)[ranks]
    wanted = np.sort(position)[ranks]
    # A hash table of the wanted positions lets few other rows through.
    is_wanted = np.zeros(32 * len(ranks) + 1, dtype=bool)
    is_wanted[wanted.view(np.int64) % len(is_wanted)] = True
    rows = np.flatnonzero(is_wanted[position.view(np.int64) % len(is_wanted)])
    rows = rows[np.argsort(position[rows])]
    return rows[np.searchsorted(position[rows], wanted)]
