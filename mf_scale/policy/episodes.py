"""What a controller keeps of its running episodes between two steps."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mf_scale.data.actions import ActionSet
from mf_scale.data.arrays import to_numpy
from mf_scale.data.history import UNSAID, Places
from mf_scale.data.labels import warn_of_spellings
from mf_scale.data.populations import Populations
from mf_scale.errors import DataWarning, InputError, warn
from mf_scale.policy.greedy import GreedyPolicy
from mf_scale.storage.records import stored


@stored()
@dataclass(frozen=True, eq=False)
class Episodes:
    """One row per episode in each array.

    Attributes:
        beliefs: those of the policy's filter. Without a memory, they have no columns.
        actions: the number of the last action, or -1 if there was none or it is unknown.
        ages: the steps that have passed, or the horizon less those that were said to be left.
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
        places: Places,
        taken: Any,
        steps_left: Any,
    ) -> "Episodes":
        """The episodes that these populations belong to, in their order."""
        names, times = places.episodes, places.times
        if last is None:
            width = policy.memory.filter.width if policy.memory else 0
            nothing = np.empty(0, np.int64)
            last = cls(np.empty((0, width)), nothing, nothing, np.empty(0), None, policy.horizon)
            rows = np.full(len(times), -1)
        else:
            rows = last._rows_of(names, len(times))
            if taken is not None:
                last = replace(last, actions=last._numbers(taken, policy.actions, rows))
        found = replace(last._take(rows), names=names)
        if (is_early := times <= found.times).any():
            raise InputError(
                f"this step of {found._name(is_early.argmax())} is no later than the last one; give "
                "the next step, or reset() an episode that begins again."
            )
        passed = np.where(found.ages > 0, np.nan_to_num(times - found.times), 0)
        if policy.memory:
            found = found._told(
                places, passed >= places.least_gap, taken is not None, policy.actions
            )
        skipped = np.maximum(np.rint(passed / places.every) - 1, 0).astype(np.int64)
        found = replace(found, ages=found.ages + skipped)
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

    def after(self, advice: np.ndarray, places: Places) -> "Episodes":
        actions = np.where(places.is_late | (places.actions == UNSAID), advice, places.actions)
        running = replace(self, actions=actions, ages=self.ages + 1)
        return replace(running.reset(places.ends), times=self.times)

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

    def _told(
        self, places: Places, is_gap: np.ndarray, has_taken: bool, actions: ActionSet
    ) -> "Episodes":
        """With the histories as the table tells them."""
        found = self
        if is_gap.any():
            warn(
                f"Steps of {self._name(is_gap.argmax())} were skipped, so its history begins anew; "
                "give the controller every step.",
                DataWarning,
            )
            found = replace(self.reset(is_gap), ages=self.ages)
        is_read = places.actions != UNSAID
        if places.is_late:
            is_read &= (self.ages > 0) & ~is_gap & (not has_taken)
            found = replace(found, actions=np.where(is_read, places.actions, found.actions))
        if (is_unknown := is_read & (places.actions < 0)).any():
            warn(
                f"The action of {self._name(is_unknown.argmax())} is missing or unlike any fitted, "
                f"and counts as unknown; give {actions.on_offer}.",
                DataWarning,
            )
        return found

    def _numbers(self, taken: Any, actions: ActionSet, rows: np.ndarray) -> np.ndarray:
        """The number of each episode's action in `taken`. Those in `rows` go on."""
        if (keys := self._keys_of(taken)) is None:
            return actions.numbers_taken(taken, self.ages > 0)
        names = self.names or [*map(str, range(len(self.ages)))]
        needed = [names[row] for row in rows if row >= 0 and self.ages[row]]
        counts = Counter(keys)
        if wrong := [name for name in needed if counts[name] != 1]:
            raise InputError(
                f"taken has {counts[wrong[0]]} entries for episode {wrong[0]!r}; give one under each "
                "episode's name, or a list in the last step's order."
            )
        given = [*taken.values()] if isinstance(taken, Mapping) else taken
        numbers = dict(zip(keys, actions.numbers_taken(given, np.isin(keys, needed)), strict=True))
        return np.array([numbers.get(name, -1) for name in names])

    def _keys_of(self, taken: Any) -> list[str] | None:
        """The episodes that a dict or a pandas index names, or None if the order counts."""
        if isinstance(taken, Mapping):
            return [*map(_as_name, taken)]
        if not (self.names and hasattr(taken, "iloc")):
            return None
        keys = [*map(_as_name, taken.index)]
        if taken.index.name is not None or taken.index.dtype.kind not in "iu":
            return keys
        if sorted(keys) != sorted(self.names):  # These are row numbers.
            return None
        if keys != self.names and [*taken.index] == [*range(len(keys))]:
            raise InputError(
                "the index of taken may hold row numbers or episodes; give a list in the last step's "
                "order, or a dict by episode."
            )
        return keys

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


def _as_name(key: Any) -> str:
    return ", ".join(map(str, key)) if isinstance(key, tuple) else str(key)


def joined_places(batches: list[Populations]) -> Places:
    """Episodes count as named only if every population has a name of its own."""
    parts = [batch.places() if batch.places else Places.unknown(len(batch)) for batch in batches]
    for batch, part in zip(batches, parts, strict=True):
        if batch.places and len(set(part.episodes or [""])) < len(batch):
            raise InputError(
                "the table has several steps of one episode; give the controller one step at a time, "
                "or give the whole history to the model's predict()."
            )
    names = [name for part in parts for name in part.episodes or []]
    return parts[0]._replace(
        episodes=names if len(set(names)) == sum(map(len, batches)) else None,
        times=np.concatenate([part.times for part in parts]),
        actions=np.concatenate([part.actions for part in parts]),
        ends=np.concatenate([part.ends for part in parts]),
        is_late=any(part.is_late for part in parts),
    )
