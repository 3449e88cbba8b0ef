"""The actions that a policy chooses among, and which of them are alike."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy.spatial import KDTree

from mf_scale.data.arrays import to_numpy
from mf_scale.data.labels import (
    MAX_ACTIONS,
    as_labels,
    as_rows,
    given_names,
    is_missing,
    mask_labels,
    plain_action,
)
from mf_scale.data.levers import Lever, Levers, shared_out
from mf_scale.data.names import names_of, order_of
from mf_scale.data.propensities import are_densities, require_plausible
from mf_scale.data.spaces import Range, to_row
from mf_scale.data.steps import Steps
from mf_scale.errors import InputError

_MOST_REGIONS, _PARTS_OF_DIAL = 24, 4
_MOST_DEGREE, _MOST_TERMS = 5, 24
_DECAY = 0.3  # Of a term's prior variance, with each degree.
_CLEARLY_APART = 0.25  # Of a dial's levels.


@dataclass(frozen=True, eq=False)
class ActionSet:
    """Plain `labels`, which are all equally unlike, or else cells of the `levers`."""

    labels: np.ndarray
    levers: Levers | None = None

    def __len__(self) -> int:
        return len(self.labels)

    def for_user(self, labels: np.ndarray) -> np.ndarray:
        return as_rows(labels) if self.levers else labels

    @property
    def mask_labels(self) -> np.ndarray:
        """What the columns of a user's mask are about."""
        return mask_labels(self.levers.names, self.levers.masked) if self.levers else self.labels

    def places(self, actions: np.ndarray) -> np.ndarray:
        """The number of each label or row among these actions, or -1 if none stands for it."""
        if not self.levers:
            is_same = actions.astype(object)[:, None] == self.labels.astype(object)
            return np.where(is_same.any(axis=1), is_same.argmax(axis=1), -1)
        rows, reach = as_rows(actions), np.array([lever.reach for lever in self.levers.each])
        if rows.shape[1] != len(reach) or not np.isfinite(rows).all():
            raise InputError(
                f"the action is {rows[np.isfinite(rows).all(axis=1).argmin()].tolist()}; give one "
                f"number for each of the levers {self.levers.names}."
            )
        own = as_rows(self.labels) / reach
        nearest = KDTree(own).query(rows / reach)[1]
        return np.where(np.abs(rows / reach - own[nearest]).max(axis=1) <= 1, nearest, -1)

    def place_of(self, action: Any) -> int:
        is_nested = self.levers and isinstance(action, tuple) and any(map(np.ndim, action))
        action = to_row(action) if is_nested else action
        given = np.array([action]) if self.levers else np.fromiter([action], object)
        is_plain = given.dtype.kind in "biuf" if self.levers else not np.ndim(action)
        return int(self.places(given)[0]) if is_plain else -1

    def numbers_taken(self, taken: Any, counts: np.ndarray) -> np.ndarray:
        """The numbers of a user's actions. It is -1 for a missing one, and where nothing `counts`."""
        given = self._lever_rows(taken) if self.levers else as_labels("taken", taken)
        if len(given) != len(counts):
            raise InputError(
                f"taken has {len(given):,} actions; give one for each of the last step's "
                f"{len(counts):,} episodes."
            )
        if given.dtype == object:
            given = np.fromiter(map(plain_action, given), object)
        is_given = counts & (~np.isnan(given).any(axis=1) if self.levers else ~is_missing(given))
        numbers = np.full(len(given), -1)
        if is_given.any():
            numbers[is_given] = self.places(given[is_given])
        if (is_new := is_given & (numbers < 0)).any():
            raise InputError(
                f"taken[{is_new.argmax()}] is {given.tolist()[is_new.argmax()]!r}; give "
                f"{self.on_offer}, or None if it is unknown."
            )
        return numbers

    def _lever_rows(self, taken: Any) -> np.ndarray:
        assert self.levers
        names = self.levers.names
        order = order_of(names_of(taken), given_names(names), "taken")
        try:
            rows = [
                np.full(len(names), np.nan) if each is None else to_row(each)
                for each in (taken if isinstance(taken, list | tuple) else to_numpy(taken))
            ]
            return np.reshape(rows, (len(rows), len(names)))[:, order or slice(None)]
        except (TypeError, ValueError):
            raise InputError(
                f"taken is {taken!r:.60}; give a row for each episode, with a number for each of the "
                f"levers {names}."
            ) from None

    @property
    def on_offer(self) -> str:
        """For a message about an action that is not among these."""
        if not self.levers:
            return f"one of {self.labels.tolist()}"
        example = as_rows(self.labels)[len(self) // 2].tolist()
        return f"logged values of the levers {self.levers.names}, such as {example}"

    @cached_property
    def regions(self) -> np.ndarray:
        """(A,) numbers for groups of nearby actions. Coverage is judged for whole groups."""
        if not self.levers:
            return np.arange(len(self))
        counts = np.array([len(lever.levels) for lever in self.levers.each])
        are_dials = [lever.is_dial for lever in self.levers.each]
        wanted = np.where(are_dials, np.minimum(counts, _PARTS_OF_DIAL), counts)
        parts = np.maximum(shared_out(wanted, _MOST_REGIONS), 2)
        return np.unique(self._cells * parts // counts, axis=0, return_inverse=True)[1]

    @cached_property
    def in_region(self) -> np.ndarray:
        """(A, regions) ones and zeros."""
        return np.eye(self.regions.max() + 1)[self.regions]

    @cached_property
    def region_labels(self) -> np.ndarray:
        if not self.levers:
            return self.labels

        def described(rows: np.ndarray) -> str:
            assert self.levers
            ends = zip(self.levers.names, rows.min(axis=0), rows.max(axis=0), strict=True)
            return ", ".join(
                f"{name}={low:g} to {high:g}" if low < high else f"{name}={low:g}"
                for name, low, high in ends
            )

        return np.array([described(as_rows(self.labels[has > 0])) for has in self.in_region.T])

    @cached_property
    def are_rivals(self) -> np.ndarray:
        """(A, A) flags for the actions that differ clearly. A margin is over one of those."""
        if not self.levers:
            return ~np.eye(len(self), dtype=bool)
        least = [_CLEARLY_APART * (len(e.levels) - 1) if e.is_dial else 0 for e in self.levers.each]
        return (np.abs(self._cells[:, None] - self._cells) > least).any(axis=2)

    @cached_property
    def terms(self) -> tuple[np.ndarray, np.ndarray]:
        """Products of the levers' polynomials: their (A, K) values, and their degrees.

        The first is a constant. Effects of the actions are sums of these terms, which is how nearby
        values, and the settings of other levers, share what is learned.
        """
        assert self.levers
        # A discrete lever's values may have no order, so it keeps all its polynomials.
        most = _MOST_TERMS + sum(len(e.levels) for e in self.levers.each if not e.is_dial)
        terms = [(0, 0, np.ones(len(self)))]
        for lever, cells in zip(self.levers.each, self._cells.T, strict=True):
            terms = [
                (
                    total + (degree if lever.is_dial else min(degree, 2)),
                    used + (degree > 0),
                    old * new,
                )
                for total, used, old in terms
                for degree, new in enumerate(_polynomials(lever)[cells].T)
            ]
            terms = sorted((t for t in terms if t[0] <= _MOST_DEGREE), key=lambda t: t[:2])[:most]
        degrees, _, columns = zip(*terms, strict=True)
        return np.column_stack(columns), np.array(degrees)

    @property
    def loadings(self) -> np.ndarray | None:
        """(A, r) features whose inner products are the kernel on actions. Its mean diagonal is one."""
        if not self.levers or len(self) == 1:
            return None
        values, degrees = self.terms
        loadings = (values * _DECAY ** (degrees / 2))[:, 1:]
        return loadings / np.sqrt(np.square(loadings).sum(axis=1).mean())

    @cached_property
    def _cells(self) -> np.ndarray:
        assert self.levers
        return self.levers.cells(self.labels)


def levers_for(steps: Steps, ranges: Sequence[Range] | None) -> Levers | None:
    """None if the actions are plain labels."""
    if ranges or steps.labels.dtype.names:
        return Levers.fit(steps, ranges)
    if len(steps.labels) > MAX_ACTIONS:
        raise InputError(
            f"actions has {len(steps.labels):,} distinct labels, and the limit is {MAX_ACTIONS}; for "
            "a continuous action, give action_space=gymnasium.spaces.Box(low, high)."
        )
    if steps.propensity is not None and are_densities(steps.labels):
        require_plausible(steps)  # Until now, these actions might have been a dial's.
    return None


def _polynomials(lever: Lever) -> np.ndarray:
    """(levels, degrees) orthogonal over the levels, each with a mean square of one."""
    levels = np.array(lever.levels)
    degree = min(len(levels) - 1, _MOST_DEGREE if lever.is_dial else len(levels))
    scaled = np.interp(levels, levels[[0, -1]], [-1, 1])
    basis, triangle = np.linalg.qr(np.polynomial.legendre.legvander(scaled, degree))
    return basis * np.copysign(len(levels) ** 0.5, triangle.diagonal())
