"""Puts a log's rows in time order, by matching each next population to a row's state."""

from typing import NamedTuple

import numpy as np

from mf_scale.data.steps import Steps
from mf_scale.embedding.repeats import fingerprints
from mf_scale.embedding.summaries import Summaries
from mf_scale.runtime.sampling import mix

# Populations that take few values match by chance, but unambiguously in at most a fifth of the rows.
_LEAST_MENDED, _FEWEST_MENDED = 0.4, 8


class Timeline(NamedTuple):
    """All rows in `order`, with two flags for each place in it.

    Attributes:
        follows: its row is known to follow the one before it.
        is_cut: only the sorting put the two side by side, so they are unrelated even if they match.
    """

    order: np.ndarray
    follows: np.ndarray
    is_cut: np.ndarray

    @classmethod
    def of(cls, summaries: Summaries, steps: Steps, distinct: np.ndarray) -> "Timeline":
        """The given order stays, unless matches among the `distinct` rows mend many of its breaks."""
        order = steps.in_time_order()
        episode = np.zeros(len(steps), np.int64) if steps.episode is None else steps.episode
        follows = _follows(steps.state[order], steps.next_state[order], steps.terminal[order])
        if follows[1:][np.diff(episode[order]) == 0].all():  # As in trajectories.
            return cls(order, follows, np.zeros_like(follows))
        marks, salt = fingerprints(summaries), mix(episode.astype(np.uint64))
        columns = marks[steps.state] ^ salt, marks[steps.next_state] ^ salt, steps.terminal
        is_distinct = np.bincount(distinct, minlength=len(steps))[order] > 0
        rows = order[is_distinct]
        if (previous := _predecessors(*(each[rows] for each in columns))) is None:
            return cls(order, _follows(*(each[order] for each in columns)), np.zeros_like(follows))
        places, follows = _along_chains(previous), np.zeros_like(follows)
        follows[1 : len(rows)] = previous[places[1:]] == places[:-1]
        return cls(np.concatenate([rows[places], order[~is_distinct]]), follows, ~follows)


def _follows(starts: np.ndarray, ends: np.ndarray, terminal: np.ndarray) -> np.ndarray:
    return np.append(False, (starts[1:] == ends[:-1]) & ~terminal[:-1])


def _predecessors(starts: np.ndarray, ends: np.ndarray, terminal: np.ndarray) -> np.ndarray | None:
    """Each row's previous row, or else its own number. None if the given order is about as good."""
    follows, going = _follows(starts, ends, terminal), np.flatnonzero(~terminal)
    needed = max(_LEAST_MENDED * np.count_nonzero(~follows), _FEWEST_MENDED)
    # A table of remainders spares the sort for logs that are in order, or have no order.
    slots, loose = 4 * len(starts), ends[~np.roll(follows, -1)]
    is_hit = np.zeros(slots, bool)
    is_hit[loose % slots] = True
    if np.count_nonzero(is_hit[starts[~follows] % slots]) < needed:
        return None
    later, earlier = _only_matches(starts, ends[going])
    earlier = going[earlier]
    if np.count_nonzero(~follows[later] & (earlier != later)) < needed:
        return None
    previous = np.arange(len(starts)) - follows
    previous[later] = earlier
    return previous


def _only_matches(left: np.ndarray, right: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The places in each array of the values that occur exactly once in both."""
    values = np.concatenate([left, right])
    order = values.argsort()
    is_edge = np.concatenate([[True], np.diff(values[order]) != 0, [True]])
    pairs = np.flatnonzero(is_edge[:-2] & ~is_edge[1:-1] & is_edge[2:])
    low, high = (pick(order[pairs], order[pairs + 1]) for pick in (np.minimum, np.maximum))
    is_across = (low < len(left)) & (high >= len(left))
    return low[is_across], high[is_across] - len(left)


def _along_chains(previous: np.ndarray) -> np.ndarray:
    """Chain after chain, by pointer jumping. A chain's first row is its own `previous`."""
    head, depth = previous, (previous != np.arange(len(previous))).astype(np.int64)
    for _ in range(len(head).bit_length()):  # A loop has no first row, and would never finish.
        if not (further := depth[head]).any():
            break
        head, depth = head[head], depth + further
    return np.argsort((head << 32) + depth, kind="stable")
