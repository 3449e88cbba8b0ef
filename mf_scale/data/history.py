"""Where the populations of a table stand in their episodes."""

from typing import NamedTuple

import numpy as np

UNSAID = -2  # In place of an action's number, where a table says nothing.


class History(NamedTuple):
    """One entry per population in each field.

    Attributes:
        previous: the number of the population a step before, or -1 if there is none.
        actions: the number of the action that was taken, or -1 if it is unknown.
    """

    previous: np.ndarray
    actions: np.ndarray

    @classmethod
    def joined(cls, batches: list[tuple[int, "History | None"]]) -> "History":
        """For batches in a row, each given by its length and any history."""
        parts, first = [], 0
        for count, history in batches:
            previous, actions = history or np.full((2, count), -1)
            parts.append([np.where(previous < 0, -1, previous + first), actions])
            first += count
        return cls(*np.hstack(parts))


class Places(NamedTuple):
    """Each population's episode, if the table names them, and its time, or NaN.

    Attributes:
        actions: the number of the action in its rows, -1 if that is unknown, or UNSAID.
        ends: whether its terminal flag is set.
        is_late: whether the actions are those of the step before.
        every: the length of a step.
        least_gap: times that are so far apart, or further, are not consecutive.
    """

    episodes: list[str] | None
    times: np.ndarray
    actions: np.ndarray
    ends: np.ndarray
    is_late: bool = False
    every: float = np.inf
    least_gap: float = np.inf

    @classmethod
    def unknown(cls, count: int) -> "Places":
        return cls(None, np.full(count, np.nan), np.full(count, UNSAID), np.zeros(count, bool))
