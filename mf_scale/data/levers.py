"""Numeric actions. Each lever gets a grid of levels, and a logged action counts as the nearest cell."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from mf_scale.data.labels import (
    MAX_ACTIONS,
    as_records,
    as_rows,
    given_names,
    is_dial,
    lever_names,
    masked_levels,
)
from mf_scale.data.spaces import Range
from mf_scale.data.steps import Steps
from mf_scale.errors import InputError
from mf_scale.storage.records import stored

_MOST_LEVELS, _FEWEST_LEVELS = 41, 3  # Of a dial.


@stored()
@dataclass(frozen=True)
class Lever:
    """A value that is within `reach` of one of the sorted `levels` can stand for it."""

    name: str
    levels: tuple[float, ...]
    is_dial: bool
    reach: float

    @classmethod
    def fit(cls, name: str, values: np.ndarray, span: Range, most: int) -> "Lever":
        levels = np.unique(values)
        width = float(levels[-1] - levels[0]) or 1.0
        if len(levels) <= most:
            reach = width / (_MOST_LEVELS - 1) if span.is_dial else 1e-6
            return cls(name, tuple(levels.clip(*span[:2]).tolist()), span.is_dial, reach)
        # Spaced partly by value and partly by rank, so that a long tail does not take them all.
        ranks = np.searchsorted(np.sort(values), levels, "right")
        scores = (levels - levels[0]) / width + (ranks - ranks[0]) / (ranks[-1] - ranks[0])
        digits = 2 - math.floor(math.log10(np.ptp(np.quantile(levels, [0.25, 0.75]))))
        grid = np.interp(np.linspace(0, 2, most), scores, levels)
        grid = grid.round(digits if (levels % 1).any() else 0).clip(levels[0], levels[-1])
        grid = np.unique(grid.clip(*span[:2]))
        return cls(name, tuple(grid.tolist()), True, float(np.diff(grid).max()))

    def nearest(self, values: np.ndarray) -> np.ndarray:
        """The numbers of their levels."""
        levels = np.array(self.levels)
        return np.searchsorted((levels[1:] + levels[:-1]) / 2, values)

    def stands_for(self, value: float) -> np.ndarray:
        """A flag for each level. None is set if the fitted rows never came near the value."""
        is_nearest = np.arange(len(self.levels)) == self.nearest(np.array(value))
        return is_nearest & (np.abs(np.array(self.levels) - value) <= self.reach)


@stored()
@dataclass(frozen=True)
class Levers:
    """`masked` has the lever and the value that each column of the log's masks is about."""

    each: tuple[Lever, ...]
    masked: tuple[tuple[float, ...], ...]

    @classmethod
    def fit(cls, steps: Steps, ranges: Sequence[Range] | None) -> "Levers":
        """Without `ranges`, the logged values say which levers are dials."""
        if steps.labels.dtype.kind == "U":
            raise InputError("the logged actions are text, and levers take numbers; number them.")
        names, logged = lever_names(steps.labels), as_rows(steps.labels)[steps.action]
        counts = [len(np.unique(column)) for column in logged.T]
        ranges = ranges or [Range(-math.inf, math.inf, is_dial(column)) for column in logged.T]
        _require_inside(logged, ranges, names)
        dials = np.flatnonzero([each.is_dial for each in ranges])
        room = MAX_ACTIONS / len(np.unique(np.delete(logged, dials, axis=1), axis=0))
        wanted = np.minimum(counts, _MOST_LEVELS)[dials]
        most = np.array(counts)
        most[dials] = shared_out(wanted, room)
        if room < 1 or (most[dials] < np.minimum(wanted, _FEWEST_LEVELS)).any():
            raise InputError(
                f"the {len(names)} levers need more than {MAX_ACTIONS} combinations of levels; use "
                "fewer levers, or give those with many ordered values as a Box."
            )
        each = tuple(map(Lever.fit, names, logged.T, ranges, most.tolist()))
        return cls(each, masked_levels(steps.labels))

    def refitted(self, steps: Steps) -> "Levers":
        """The same kinds of levers, with levels that suit another log."""
        self._require_same(steps)
        return self.fit(steps, [Range(-math.inf, math.inf, each.is_dial) for each in self.each])

    def _require_same(self, steps: Steps) -> None:
        names = lever_names(steps.labels)
        own, theirs = given_names(self.names), given_names(names)
        if len(names) != len(self.each) or (own and theirs and own != theirs):
            raise InputError(
                f"the log's levers are {names}, but the model's are {self.names}; give the same "
                "ones, in that order."
            )

    @property
    def names(self) -> list[str]:
        return [lever.name for lever in self.each]

    def snapped(self, steps: Steps, allowed: np.ndarray | None) -> tuple[Steps, np.ndarray | None]:
        """The same log with cells for labels, and with a column for each in its masks."""
        self._require_same(steps)
        cells, place = np.unique(self.cells(steps.labels), axis=0, return_inverse=True)
        rows = [np.array(lever.levels)[k] for lever, k in zip(self.each, cells.T, strict=True)]
        labels = as_records(np.column_stack(rows), self.names)
        if allowed is not None:
            own = replace(self, masked=masked_levels(steps.labels))
            allowed = own.allowed(allowed, labels)
        return replace(steps, labels=labels, action=place[steps.action]), allowed

    def cells(self, labels: np.ndarray) -> np.ndarray:
        """(A, k) the number of each label's level of each lever."""
        return np.column_stack(list(map(Lever.nearest, self.each, as_rows(labels).T)))

    def needs(self, labels: np.ndarray) -> np.ndarray:
        """(columns of a mask, A) flags for the actions that each column can forbid."""
        cells = self.cells(labels)
        flags = [self.each[int(k)].stands_for(v)[cells[:, int(k)]] for k, v in self.masked]
        return np.array(flags, bool).reshape(-1, len(labels))

    def allowed(self, masks: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """(m, A) flags, from masks on the levers' values."""
        return ~(~masks @ self.needs(labels))


def shared_out(wanted: np.ndarray, room: float) -> np.ndarray:
    """Counts up to those `wanted`, as even as can be, whose product is at most `room`."""
    counts = wanted.copy()
    for done, k in enumerate(np.argsort(wanted, kind="stable")):
        counts[k] = max(min(wanted[k], int(room ** (1 / (len(wanted) - done)) + 1e-9)), 1)
        room /= counts[k]
    return counts


def _require_inside(logged: np.ndarray, ranges: Sequence[Range], names: list[str]) -> None:
    if len(ranges) != len(names):
        raise InputError(
            f"action_space has {len(ranges)} levers, but the logged actions have {len(names)}; give "
            "one column of actions for each."
        )
    for name, values, (low, high, is_smooth) in zip(names, logged.T, ranges, strict=True):
        rounding = 1e-6 * np.abs(values)  # A Box has float32 bounds.
        is_outside = (values < low - rounding) | (values > high + rounding)
        if (is_outside := is_outside | ((values % 1 != 0) & (not is_smooth))).any():
            row, kind = is_outside.argmax(), "numbers" if is_smooth else "whole numbers"
            raise InputError(
                f"transition {row} has {values[row]:g} for {name}, where action_space takes {kind} "
                f"from {low:g} to {high:g}; widen the space, or put its levers in the log's order."
            )
