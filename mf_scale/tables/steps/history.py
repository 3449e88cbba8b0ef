"""Reads the order of the steps, and their actions, from a table that a model is asked about."""

import numpy as np

from mf_scale.data.actions import ActionSet
from mf_scale.data.history import UNSAID, History, Places
from mf_scale.data.labels import warn_of_spellings
from mf_scale.errors import DataWarning, InputError, warn
from mf_scale.runtime.text import quoted
from mf_scale.tables.columns.encoders import FittedLabelEncoder
from mf_scale.tables.columns.numbers import read_flags, read_lever
from mf_scale.tables.guessing.names import find_action
from mf_scale.tables.steps.masks import as_texts
from mf_scale.tables.steps.scan import Scan
from mf_scale.tables.steps.spacing import least_gap, length_of
from mf_scale.tables.steps.timeline import are_followed
from mf_scale.tables.steps.values import StepColumn, values_at

_REMEDY = "it belongs to the step, so write the same on all its rows"


class HistoryColumns:
    """The action's column or the levers', and the terminal flag's, as far as the table has them."""

    def __init__(self, scan: Scan, actions: ActionSet) -> None:
        self._scan, self._actions = scan, actions
        self._labels = FittedLabelEncoder([] if actions.levers else as_texts(actions.labels))
        tables, self._names = scan.tables, scan.layout.levers or (scan.layout.action,)
        sources = [each for each in tables[:2] if each is not None]

        def has(name: str | None) -> bool:
            return bool(scan.index.step and name and any(each.has(name) for each in sources))

        read, show = (read_lever, float) if actions.levers else (self._labels, self._label)
        self._taken = [
            StepColumn(name, tables.with_column(name), read, _REMEDY, show)
            for name in (self._names if any(map(has, self._names)) else ())
        ]
        self._ends = [
            StepColumn(name, tables.with_column(name), read_flags, _REMEDY, bool)
            for name in [scan.layout.terminal or ""]
            if has(name)
        ]
        self.columns = self._taken + self._ends

    def history(self, every: str | float | None) -> History | None:
        """None if no population has one. A gap between steps, or a terminal flag, ends a history."""
        scan, index = self._scan, self._scan.index
        if not index.step or not (np.diff(index.episodes(scan.populated)) == 0).any():
            return None
        if not self._taken:
            warn(
                f"{scan.agents.name} has several steps but no column {quoted(self._names[0])}, so each "
                "population is judged without its history; add the actions that were taken.",
                DataWarning,
            )
            return None
        warn_of_spellings(scan.agents.name, set(index.episode_labels(scan.order)))
        try:
            _require_steps_as_logged(scan, every)
            is_followed = are_followed(scan, every)[0]
        except InputError as error:
            raise InputError(
                f"{error} To judge each population alone, leave out column {quoted(self._names[0])}."
            ) from None
        has_agents = index.sizes[scan.order] > 0
        is_followed &= has_agents & np.roll(has_agents, -1)
        is_followed &= ~self._are_ends(scan.order)
        has_previous = np.roll(is_followed, 1)[has_agents]
        previous = np.where(has_previous, np.arange(len(has_previous)) - 1, -1)
        actions = np.full(len(scan.order), -1)
        if len(rows := np.flatnonzero(is_followed)):
            actions[rows] = self._numbers(rows)
        return History(previous, actions[has_agents])

    def added_to(self, places: Places) -> Places:
        """With the action and the flag that each population's own rows hold."""
        steps, actions = self._scan.populated, places.actions
        late = {each.name in self._scan.layout.late for each in self._taken}
        if len(late) == 1:  # One step's rows hold no whole action if only some levers are late.
            values = values_at(self._taken, steps)
            is_empty = np.isnan(values).all(axis=1) & (late == {False})
            actions = np.where(is_empty, UNSAID, self._known(values))
        return places._replace(actions=actions, ends=self._are_ends(steps), is_late=any(late))

    def _are_ends(self, steps: np.ndarray) -> np.ndarray:
        return (values_at(self._ends, steps) == 1).any(axis=1)

    def _label(self, code: float) -> str:
        return self._labels.labels[int(code)]

    def _numbers(self, rows: np.ndarray) -> np.ndarray:
        scan = self._scan
        steps = [scan.order[rows + (each.name in scan.layout.late)] for each in self._taken]
        values = np.hstack([values_at([c], s) for c, s in zip(self._taken, steps, strict=True)])
        numbers = self._known(values)
        if (is_unknown := numbers < 0).any():
            first = scan.index.describe(scan.order[rows[is_unknown.argmax()]])
            warn(
                f"The action is missing or unlike any fitted in {is_unknown.sum():,} earlier steps, "
                f"such as {first}, and counts as unknown there; give {self._actions.on_offer}.",
                DataWarning,
            )
        return numbers

    def _known(self, values: np.ndarray) -> np.ndarray:
        """The number of each row's action, or -1."""
        numbers, is_given = np.full(len(values), -1), ~np.isnan(values).any(axis=1)
        if self._actions.levers and is_given.any():
            numbers[is_given] = self._actions.places(values[is_given])
        for code, label in enumerate(self._labels.labels):
            if (found := find_action(label, as_texts(self._actions.labels))) is not None:
                numbers[values[:, 0] == code] = found
        return numbers


def _require_steps_as_logged(scan: Scan, every: str | float | None) -> None:
    index = scan.index
    if index.step and every and isinstance(every, str) != index.time_parser.has_times:
        kind = "dates or times" if isinstance(every, str) else "numbers"
        raise InputError(f"column {index.step!r} held {kind} in the log; write it so here.")


def places_of(scan: Scan, every: str | float | None, columns: HistoryColumns | None) -> Places:
    index, steps = scan.index, scan.populated
    is_named = bool(set(index.names) - {index.step})
    # Times of day begin again at midnight, so they give no order.
    is_timed = index.step and not index.time_parser.lacks_dates
    places = Places.unknown(len(steps))._replace(
        episodes=[*map(str, index.episode_labels(steps))] if is_named else None,
        times=index.times(steps) if is_timed else np.full(len(steps), np.nan),
        every=length_of(every) if every else np.inf,
        least_gap=least_gap(every) if every else np.inf,
    )
    if columns is None:
        return places
    _require_steps_as_logged(scan, every)
    return columns.added_to(places)
