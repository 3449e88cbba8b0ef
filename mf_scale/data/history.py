"""Where the populations of a table stand in their episodes."""

from typing import NamedTuple

import numpy as np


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

    Times that are `least_gap` apart, or further, are not consecutive.
    """

    episodes: list[str] | None
    times: np.ndarray
    least_gap: float = np.inf
