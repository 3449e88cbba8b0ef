"""Matches steps that two tables write with different rounding errors."""

from dataclasses import dataclass

import numpy as np

_ROUNDING = 0.02  # As a share of the usual distance between steps.


@dataclass(frozen=True, eq=False)
class Clock:
    """A time within `tolerance` of one of the sorted `ticks` is that tick."""

    ticks: np.ndarray
    tolerance: float

    @classmethod
    def of(cls, times: np.ndarray, distances: np.ndarray) -> "Clock":
        """`distances` are those between the consecutive steps of episodes."""
        times = np.unique(times)
        distances = distances if len(distances) else np.diff(times)
        tolerance = _ROUNDING * float(np.median(distances)) if len(distances) else 0.0
        return cls(times[np.diff(times, prepend=-np.inf) > tolerance], tolerance)

    def __call__(self, times: np.ndarray) -> np.ndarray:
        nearest = self.ticks[np.searchsorted((self.ticks[1:] + self.ticks[:-1]) / 2, times)]
        return np.where(np.abs(times - nearest) <= self.tolerance, nearest, times)
