"""Signs in a log that agents affect each other.

Agents are sorted into cells by their action and by the range of each column. If they are independent,
how full the cells are at a step says nothing about anyone's luck at that step.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy import stats

from mf_scale.evaluation.agents.log import AgentLog

_FEWEST_STEPS, _BINS, _MOST_COLUMNS, _FALSE_ALARMS = 20, 4, 24, 0.02


@dataclass(frozen=True, eq=False)
class Interference:
    """What the steps of a log show. Effects are those of one spread of a cell, on the mean reward.

    Attributes:
        bins: (columns, n) each row's range. The first column has a single one.
        usual, spreads: (columns, bins, A + 1) the cells' shares over the steps. The last is any action.
        found: the largest clear effect, or 0 if none is clear.
        unseen: the largest effect that could hide in the noise.
    """

    bins: np.ndarray
    usual: np.ndarray
    spreads: np.ndarray
    found: float = 0.0
    unseen: float = math.inf

    @classmethod
    def of(cls, log: AgentLog, columns: np.ndarray, surprises: np.ndarray) -> "Interference":
        """The `surprises` are what each row's own state and action leave unexplained."""
        steps, actions = log.step.max() + 1, len(log.labels)
        masses = log.masses / np.bincount(log.step, log.masses).clip(min=1e-300)[log.step]
        room = min(_MOST_COLUMNS, len(log) // steps)  # This bounds the memory, if steps are tiny.
        bins = np.array([np.zeros(len(log), np.int8), *map(_binned, columns.T[:room])])

        def by_cell(values: np.ndarray) -> np.ndarray:
            places = ((log.step * _BINS + each) * actions + log.rows.actions for each in bins)
            sums = [np.bincount(each, values, steps * _BINS * actions) for each in places]
            return _with_any(np.reshape(sums, (-1, steps, _BINS, actions)).swapaxes(0, 1))

        shares, luck = by_cell(masses), by_cell(masses * surprises)
        usual, spreads = shares.mean(0), shares.std(0)
        if steps < _FEWEST_STEPS:
            return cls(bins, usual, spreads)
        fullness, luck = _in_spreads(shares - usual, spreads), luck - luck.mean(0)
        crowded = (luck * fullness).sum(2).reshape(steps, -1)
        found = max(
            _clearest(
                luck[:, 0, 0], fullness[:, 0, 0]
            ),  # The shares of the actions, as for a price.
            _clearest(luck[:, 0, 0], fullness.reshape(steps, -1)),  # Any cell, as for an infection.
            _clearest(crowded, np.ones((steps, 1))),  # Each cell on its own members.
        )
        return cls(bins, usual, spreads, found, 2 * float(luck[:, 0, 0, -1].std()) / steps**0.5)

    def shifts(self, chances: np.ndarray, visits: np.ndarray) -> np.ndarray:
        """How a policy with these chances and visits changes the cells' shares."""
        joint = chances.T * (visits / visits.sum())
        shares = [[np.bincount(each, own, _BINS) for own in joint] for each in self.bins]
        return _with_any(np.swapaxes(shares, 1, 2)) - self.usual

    def distance(self, shifts: np.ndarray) -> float:
        """The largest of them, in the log's own spreads."""
        return float(np.abs(_in_spreads(shifts, self.spreads)).max())


def _clearest(effects: np.ndarray, causes: np.ndarray) -> float:
    """The largest mean product of two columns that chance does not explain, by Bonferroni's bound."""
    steps = len(effects)
    means, squares = np.abs(effects.T @ causes) / steps, np.square(effects).T @ causes**2 / steps
    errors = np.sqrt((squares - means**2).clip(min=0) / (steps - 1))
    limit = stats.t.isf(_FALSE_ALARMS / 2 / (np.count_nonzero(squares) or 1), steps - 1)
    return float(means[means > limit * errors].max(initial=0))


def _in_spreads(shifts: np.ndarray, spreads: np.ndarray) -> np.ndarray:
    return shifts / np.where(spreads > 1e-9, spreads, np.inf)


def _binned(column: np.ndarray) -> np.ndarray:
    """By quantiles. The two values of a flag are apart, however rare either is."""
    edges = np.quantile(column[:: len(column) // 4096 + 1], np.arange(1, _BINS) / _BINS)
    return edges.clip(max=np.nextafter(column.max(), -np.inf)).searchsorted(column).astype(np.int8)


def _with_any(cells: np.ndarray) -> np.ndarray:
    return np.concatenate([cells, cells.sum(-1, keepdims=True)], axis=-1)
