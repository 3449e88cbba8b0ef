"""Finds columns that only ever rise, as timestamps do, so that later data will lie beyond the log."""

import numpy as np

from mf_scale.data.steps import Steps
from mf_scale.embedding.maps.moments import means_and_spreads
from mf_scale.embedding.summaries import Summaries
from mf_scale.errors import DataWarning
from mf_scale.fqi.bellman import Horizon
from mf_scale.runtime.devices import CPU
from mf_scale.runtime.sampling import pick_rows

_ROWS, _FEWEST_RISES = 1024, 10
_MOST_FALLS = 0.01  # For each rise.
_MOST_SPREAD = 0.2  # Among a population's agents, as a share of the spread between populations.
_FEWEST_RESTARTS = 3
_LEAST_DATE = 1e4  # Dates as days or seconds since any usual origin are larger than this.


def clock_warnings(summaries: Summaries, steps: Steps, seed: int) -> list[Warning]:
    rows = np.flatnonzero(~steps.terminal)
    rows = np.sort(rows[pick_rows(len(rows), _ROWS, seed)])
    if len(rows) <= _FEWEST_RISES:
        return []
    (before, spreads), (after, _) = (
        _read(summaries, each[rows]) for each in (steps.state, steps.next_state)
    )
    moves, span = after - before, np.ptp(before, axis=0)
    is_date = before.min(0) > _LEAST_DATE
    # A stamp on a whole transition or episode is the same in both states, and rises with the rows.
    fewest = np.where(is_date, _FEWEST_RISES, 0.9 * len(rows))
    is_stamp = ~moves.any(axis=0) & _rise(np.diff(before, axis=0), fewest)
    # A count of each episode's steps starts again and again, and will do so in future.
    restarts = (moves.mean(0) * len(steps) > _FEWEST_RESTARTS * span) & ~is_date
    is_clock = (_rise(moves, _FEWEST_RISES) & ~restarts) | is_stamp
    is_clock &= spreads.mean(0) < _MOST_SPREAD * before.std(0)
    state, context = summaries.column_names()
    return [
        DataWarning(
            f"A clock among the columns: {name} only ever rises, as a timestamp does. Later data will "
            "lie beyond anything logged, where the policy only guesses. Leave it out, or replace it "
            "with something that recurs, such as the hour of the day."
        )
        for name in np.array(state + context)[is_clock]
    ]


def deadline_doubts(
    summaries: Summaries, steps: Steps, horizon: Horizon | None, seed: int
) -> list[str]:
    """Terminal flags that only mark the deadline, which looks like chance if no column shows it."""
    if horizon is None or horizon.steps == 1 or steps.episode is None or not steps.terminal.any():
        return []
    lengths = np.bincount(steps.episode)[steps.episode]
    at_deadline = steps.terminal & (lengths == lengths.max())
    if at_deadline.sum() <= len(np.unique(steps.episode)) / 2 or steps.terminal.all():
        return []
    ends, others = (np.flatnonzero(each) for each in (at_deadline, ~steps.terminal))
    last, earlier = (
        _read(summaries, steps.state[np.sort(rows[pick_rows(len(rows), _ROWS, seed)])])[0]
        for rows in (ends, others)
    )
    if ((last.min(0) > earlier.max(0)) | (last.max(0) < earlier.min(0))).any():
        return []
    return [
        f"Most episodes are flagged terminal after exactly {lengths.max():,} steps. No column shows that "
        "coming, so it counts as a risk at every step. The horizon already stands for a deadline, so "
        "flag only real endings."
    ]


def _read(summaries: Summaries, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The means and spreads of the state and context columns, in roughly their own units."""
    moments, context = summaries.read(numbers, CPU, moments=True)
    means, spreads = means_and_spreads(moments).chunk(2, dim=1)
    context = context.clamp(-1e100, 1e100)  # Its square must not overflow.
    centre, scales = summaries.moment_map.centre, summaries.moment_map.scales
    return np.hstack([centre + scales * means, context]), np.hstack([scales * spreads, 0 * context])


def _rise(moves: np.ndarray, fewest: float | np.ndarray) -> np.ndarray:
    rises = (moves > 0).sum(0)
    return (rises >= fewest) & ((moves < 0).sum(0) <= _MOST_FALLS * rises)
