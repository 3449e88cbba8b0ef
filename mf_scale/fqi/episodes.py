"""What a controller keeps of its running episodes between two steps."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mf_scale.data.arrays import to_numpy
from mf_scale.data.history import Places
from mf_scale.data.labels import warn_of_spellings
from mf_scale.data.populations import Populations
from mf_scale.errors import DataWarning, InputError, warn
from mf_scale.fqi.policy import GreedyPolicy
from mf_scale.storage.records import stored


@stored()
@dataclass(frozen=True, eq=False)
class Episodes:
    """One row per episode in each array.

    Attributes:
        beliefs: those of the policy's filter. Without a memory, they have no columns.
        actions: the number of the last action, or -1 if there was none or it is unknown.
        ages: the steps that have been taken, or the horizon less those that were said to be left.
        times: of the last step, or NaN if no table gave it.
        names: the episodes' labels, if a table gave them.
    """

    beliefs: np.ndarray
    actions: np.ndarray
    ages: np.ndarray
    times: np.ndarray
    names: list[str] | None
    horizon: int | None

    @classmethod
    def continued(
        cls,
        last: "Episodes | None",
        policy: GreedyPolicy,
        batches: list[Populations],
        taken: Any,
        steps_left: Any,
    ) -> "Episodes":
        """The episodes that these populations belong to, in their order."""
        names, times, least_gap = _places(batches)
        if last is None:
            width = policy.memory.filter.width if policy.memory else 0
            nothing = np.empty(0, np.int64)
            last = cls(np.empty((0, width)), nothing, nothing, np.empty(0), None, policy.horizon)
            rows = np.full(len(times), -1)
        else:
            rows = last._rows_of(names, len(times))
            if taken is not None:
                numbers = policy.actions.numbers_taken(taken, last.ages > 0)
                last = replace(last, actions=numbers)
        found = replace(last._take(rows), names=names)
        if (is_early := times <= found.times).any():
            raise InputError(
                f"this step of {found._name(is_early.argmax())} is no later than the last one; give "
                "the next step, or reset() an episode that begins again."
            )
        if policy.memory and (is_late := times - found.times >= least_gap).any():
            warn(
                f"Steps of {found._name(is_late.argmax())} were skipped, so its history begins anew; "
                "give the controller every step.",
                DataWarning,
            )
            found = replace(found._take(np.where(is_late, -1, range(len(rows)))), ages=found.ages)
        if (stages := policy.stages(batches, steps_left)) is not None:
            found = replace(found, ages=(policy.horizon or 0) - 1 - stages)
        elif found.left is not None and found.left.min() < 1:
            raise InputError(
                f"{found._name(found.left.argmin())} has reached its deadline; reset() it, or give "
                "steps_left."
            )
        return replace(found, times=times)

    @property
    def left(self) -> np.ndarray | None:
        """The steps until the deadline, if there is one."""
        return None if self.horizon is None else self.horizon - self.ages

    def after(self, actions: np.ndarray) -> "Episodes":
        return replace(self, actions=actions, ages=self.ages + 1)

    def reset(self, chosen: Any) -> "Episodes":
        rows, given = np.arange(len(self.ages)), to_numpy(chosen)
        try:
            rows[given if given.size else []] = -1
        except IndexError:
            raise InputError(
                f"episodes is {chosen!r:.60}; give numbers from 0 to {len(rows) - 1:,}, or a flag for "
                f"each of the {len(rows):,} episodes."
            ) from None
        return self._take(rows)

    def _take(self, rows: np.ndarray) -> "Episodes":
        """Row -1 is an episode that has not begun."""
        return replace(
            self,
            beliefs=np.pad(self.beliefs, [(0, 1), (0, 0)])[rows],
            actions=np.append(self.actions, -1)[rows],
            ages=np.append(self.ages, 0)[rows],
            times=np.append(self.times, np.nan)[rows],
        )

    def _rows_of(self, names: list[str] | None, count: int) -> np.ndarray:
        if names and self.names:
            warn_of_spellings("The list of episodes", {*names, *self.names})
            rows = {name: row for row, name in enumerate(self.names)}
            return np.array([rows.get(name, -1) for name in names])
        if count != len(self.ages):
            raise InputError(
                f"there are {count:,} populations, but {len(self.ages):,} episodes are running; give "
                "one for each, in the same order, or reset() to begin others."
            )
        return np.arange(count)

    def _name(self, row: int | np.integer) -> str:
        return f"episode {self.names[row]!r}" if self.names else f"episode {row}"


def _places(batches: list[Populations]) -> Places:
    """Episodes count as named only if every population has a name of its own."""
    names, times = [], []
    for batch in batches:
        own, when, least_gap = (
            batch.places() if batch.places else Places(None, np.full(len(batch), np.nan))
        )
        if batch.places and len(set(own or [""])) < len(batch):
            raise InputError(
                "the table has several steps of one episode; give the controller one step at a time, "
                "or give the whole history to the model's predict()."
            )
        names += own or []
        times.append(when)
    joined = np.concatenate(times)
    return Places(names if len(set(names)) == len(joined) else None, joined, least_gap)
