"""Finds rows that are copies of others, as in overlapping exports or a bootstrap resample.

A copy repeats its original's noise, which would pass for a signal if the two counted as independent.
"""

import numpy as np

from mf_scale.data.steps import ENOUGH_RUNS, Steps
from mf_scale.embedding.agent_sample import column_scales
from mf_scale.embedding.summaries import Summaries
from mf_scale.runtime.blocks import spans
from mf_scale.runtime.sampling import distinct, mix, pick_rows
from mf_scale.runtime.transfers import send

# A copy may have been rounded on export. These are the differences that count as none.
_SAME_MOMENTS, _SHARE_OF_NOISE = 1e-5, 0.01
_SAME_CONTEXT, _SAME_TARGET = 1e-3, 0.02  # In standard deviations.
_PROJECTIONS = 3
_NUMBERS_AT_ONCE = 2**18


def find_originals(
    summaries: Summaries,
    columns: list[np.ndarray],
    targets: np.ndarray,
    actions: np.ndarray | int = 0,
) -> np.ndarray:
    """For each row, the first row that it is a copy of, or else its own number.

    `columns` hold the numbers of each row's populations, beginning with its state. Rows with the
    same state are copies only if they all agree in everything else. A state that is seen with several
    outcomes recurs by nature, and then the counts of those outcomes are information.
    """
    keys = _keys(summaries, _SHARE_OF_NOISE * float(summaries.noise.moments.mean().sqrt()))
    order = np.argsort(keys[columns[0], 0])
    is_first, found = _changes(keys.take(columns[0][order], axis=0)), np.arange(len(order))
    is_shared = ~is_first | ~np.append(is_first[1:], True)
    if not is_shared.any():
        return found
    order, is_first = order[is_shared], is_first[is_shared]
    outcomes = _standardised(targets) / _SAME_TARGET, 2 * np.broadcast_to(actions, len(found))
    later = (keys[column[order]] for column in columns[1:])
    rest = np.column_stack([*later, *(each[order] for each in outcomes)])
    firsts, group = np.flatnonzero(is_first), np.cumsum(is_first) - 1
    varies = np.logical_or.reduceat(_changes(rest) & ~is_first, firsts)
    found[order] = np.where(varies[group], order, np.minimum.reduceat(order, firsts)[group])
    return found


def original_steps(summaries: Summaries, steps: Steps) -> np.ndarray:
    return find_originals(summaries, [steps.state, steps.next_state], steps.reward, steps.action)


def distinct_rows(originals: np.ndarray, most: int, seed: int) -> np.ndarray:
    """`pick_rows`, without those that are copies of earlier picks."""
    drawn = pick_rows(len(originals), most, seed)
    places, owners, first = (
        np.arange(len(drawn)),
        originals[drawn],
        np.full(originals.max() + 1, most),
    )
    np.minimum.at(first, owners, places)
    return drawn[first[owners] == places]


def independent_runs(steps: Steps, originals: np.ndarray) -> np.ndarray:
    """`Steps.runs`, with each copy in the run of its original if that leaves enough runs."""
    runs = steps.runs()
    merged, places = runs[originals], np.zeros(runs.max() + 1, np.int64)
    found = distinct(merged)
    places[found] = np.arange(len(found))
    return places[merged] if len(found) >= ENOUGH_RUNS else runs


def fingerprints(summaries: Summaries) -> np.ndarray:
    """A hash of each population's moments and context, without their last digits."""
    marks = np.zeros(len(summaries.sizes), np.uint64)
    for key in _keys(summaries).T:
        marks = mix(marks ^ (key.round() + 0.0).view(np.uint64))  # The sum turns -0.0 into 0.0.
    return marks


def _keys(summaries: Summaries, slack: float = 0.0) -> np.ndarray:
    """A few fixed projections of each population's moments and context, in units of tolerance."""
    count, width = summaries.moments.shape
    rng, context = np.random.default_rng(0), _standardised(summaries.context) / _SAME_CONTEXT
    keys = context @ rng.standard_normal((context.shape[1], _PROJECTIONS))
    tolerance = _SAME_MOMENTS + slack
    directions = rng.standard_normal((width, _PROJECTIONS)) / (tolerance * width**0.5)
    for rows in spans(count, max(_NUMBERS_AT_ONCE // width, 1)):
        moments, _ = summaries.read(
            np.arange(rows.start, rows.stop), summaries.device, moments=True
        )
        keys[rows] += (moments @ send(directions, moments.device)).numpy(force=True)
    return keys


def _standardised(table: np.ndarray) -> np.ndarray:
    """Logarithmic far out, so that one huge value hides no difference between the others."""
    table = table.astype(np.float64).clip(-1e100, 1e100)
    return (
        np.arcsinh((table - np.median(table, axis=0)) / column_scales(table))
        if table.size
        else table
    )


def _changes(table: np.ndarray) -> np.ndarray:
    return np.abs(np.diff(table.T.copy(), prepend=-np.inf)).max(axis=0) > 1
