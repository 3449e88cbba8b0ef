"""Each episode's first transition, also where the rows are not in time order."""

from typing import NamedTuple

import numpy as np
from scipy import stats
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

from mf_scale.coverage.descriptors import statistics_of
from mf_scale.data.steps import Steps
from mf_scale.embedding.summaries import Summaries
from mf_scale.runtime.devices import CPU
from mf_scale.runtime.sampling import pick_rows

_ROUNDING, _NOISE_TAIL = 1e-4, 1e-4
_PROBES = 64
_LONGEST = 2000  # Sorting out a longer episode would take seconds.
_BREAKS_BY_NOISE, _GAP_BY_NOISE = 0.25, 9  # Some populations are noisier than the typical one.
# A break is a next state that differs from the following row's state. If the best order leaves
# less than these shares of the breaks, the rows count as sorted out, or as out of order.
_MENDED, _DISORDERED = 0.1, 0.5
_MOST_UNSURE = 0.05
_FORBIDDEN = 1e9


class Starts(NamedTuple):
    rows: np.ndarray
    doubts: list[str]


def find_starts(steps: Steps, summaries: Summaries) -> Starts:
    """Take each episode's first row, unless another order links its rows far better."""
    first = steps.first_rows()
    is_chained = np.isin(steps.next_state, steps.state, kind="table").any()  # As in trajectories.
    if steps.episode is None or len(first) == len(steps) or is_chained:
        return Starts(first, [])
    order = np.lexsort([steps.state, steps.episode])
    episodes = np.split(order, np.flatnonzero(np.diff(steps.episode[order])) + 1)
    links, starts = _Links(steps, summaries), np.array([rows[0] for rows in episodes])
    to_previous = np.zeros(len(steps))
    to_previous[order[1:]] = links.gaps(order[:-1], order[1:])
    to_previous[starts] = 0
    given = left = unsure = 0
    for place, rows in enumerate(episodes):
        breaks = int((to_previous[rows] > 1).sum())
        is_slight = (
            breaks <= _BREAKS_BY_NOISE * len(rows) and to_previous[rows].max() < _GAP_BY_NOISE
        )
        if not breaks or (is_slight and not links.are_exact):
            continue
        given += breaks
        if len(rows) > _LONGEST:
            is_jumbled = breaks > _DISORDERED * len(rows)
            left, unsure = left + breaks * (not is_jumbled), unsure + int(is_jumbled)
            continue
        gaps = links.all_gaps(rows)
        start, fewest = _best_order(gaps, np.ones(len(rows), bool))
        left += fewest
        if fewest < breaks:
            starts[place], rivals = rows[start], links.unlike(rows[start], rows)
            unsure += fewest > 0 or (bool(rivals.any()) and _best_order(gaps, rivals)[1] == 0)
    if left >= _DISORDERED * given:
        return Starts(first, [])
    if left <= _MENDED * given and unsure <= _MOST_UNSURE * len(episodes):
        return Starts(np.sort(starts), [])
    doubt = (
        "The rows of the log's episodes are not in time order, and their populations do not show "
        "where each began; sort the rows by time."
    )
    return Starts(first, [doubt])


class _Links:
    """Squared distances between populations' statistics. A distance up to 1 means the same one."""

    def __init__(self, steps: Steps, summaries: Summaries) -> None:
        numbers = steps.state, steps.next_state
        before, after = (
            statistics_of(*summaries.read(each, CPU, True)).numpy() for each in numbers
        )
        noise = summaries.noise.moments.numpy(force=True)
        rounding = _ROUNDING * np.r_[np.ones(len(noise)), before[:, len(noise) :].std(0) + 1e-30]
        self._terminal = steps.terminal
        self.are_exact = _states_recur(before / rounding, after / rounding, steps)
        variances, rates = rounding**2, np.ones(len(summaries.sizes))
        if not self.are_exact:  # Each population was sampled anew.
            variances[: len(noise)] += noise * stats.chi2.isf(_NOISE_TAIL, len(noise))
            rates = 1 / summaries.sizes / np.mean(1 / summaries.sizes)
        self._before, self._after = before / np.sqrt(variances), after / np.sqrt(variances)
        self._before_rates, self._after_rates = (rates[each] for each in numbers)

    def gaps(self, earlier: np.ndarray, later: np.ndarray) -> np.ndarray:
        """From each earlier row's next state to the later row's state."""
        squares = np.square(self._after[earlier] - self._before[later]).sum(1)
        gaps = squares / (self._after_rates[earlier] + self._before_rates[later])
        return np.where(self._terminal[earlier], np.inf, gaps)

    def all_gaps(self, rows: np.ndarray) -> np.ndarray:
        squares = cdist(self._after[rows], self._before[rows], "sqeuclidean")
        gaps = squares / np.add.outer(self._after_rates[rows], self._before_rates[rows])
        gaps[self._terminal[rows]] = np.inf
        np.fill_diagonal(gaps, np.inf)
        return gaps

    def unlike(self, row: int, rows: np.ndarray) -> np.ndarray:
        """Flags the `rows` whose state is not that of `row`."""
        squares = np.square(self._before[rows] - self._before[row]).sum(1)
        return squares > self._before_rates[rows] + self._before_rates[row]


def _states_recur(before: np.ndarray, after: np.ndarray, steps: Steps) -> bool:
    """Whether states often equal another row's next state, up to a distance of 1."""
    assert steps.episode is not None
    recurs = []
    for row in pick_rows(len(steps), _PROBES, 0):
        others = np.setdiff1d(np.flatnonzero(steps.episode == steps.episode[row]), row)
        if len(others):
            recurs.append(np.square(after[others] - before[row]).sum(1).min() <= 1)
    return bool(recurs) and bool(np.mean(recurs) > 1 / 3)


def _best_order(gaps: np.ndarray, may_start: np.ndarray) -> tuple[int, int]:
    """Give each row but one a successor. Returns the first row, and the number of breaks."""
    costs = np.pad(np.where(gaps > 1, len(gaps), gaps), (0, 1))
    costs[-1] = np.where(np.append(may_start, False), 0, _FORBIDDEN)
    successors = linear_sum_assignment(costs)[1]
    return int(successors[-1]), int((costs[np.arange(len(gaps)), successors[:-1]] > 1).sum())
