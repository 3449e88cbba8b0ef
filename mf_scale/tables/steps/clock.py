"""Matches steps whose times differ by rounding errors, or by the delays of meters."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class Clock:
    """A time within `tolerance` of one of the sorted `ticks` is that tick."""

    ticks: np.ndarray
    tolerance: float

    @classmethod
    def of(cls, times: np.ndarray, tolerance: float) -> "Clock":
        times = np.unique(times)
        return cls(times[np.diff(times, prepend=-np.inf) > tolerance], tolerance)

    def __call__(self, times: np.ndarray) -> np.ndarray:
        nearest = self.ticks[np.searchsorted((self.ticks[1:] + self.ticks[:-1]) / 2, times)]
        return np.where(np.abs(times - nearest) <= self.tolerance, nearest, times)
