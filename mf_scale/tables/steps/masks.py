"""Reads and keeps the masks that say which actions are allowed. An empty cell forbids nothing."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from mf_scale.data.arrays import select_rows
from mf_scale.data.coded import Coded
from mf_scale.data.labels import mask_columns
from mf_scale.data.names import ColumnNames
from mf_scale.data.populations import Populations
from mf_scale.data.schema import Layout, Schema
from mf_scale.data.steps import Steps
from mf_scale.errors import InputError, warn
from mf_scale.runtime.text import listed, quoted
from mf_scale.tables.columns.encoders import LabelEncoder
from mf_scale.tables.columns.numbers import SWITCH, read_flags
from mf_scale.tables.columns.retry import ColumnTypes
from mf_scale.tables.guessing.labels import FLAGS, MISSING, canonical
from mf_scale.tables.guessing.names import action_in_name, find_action, split_actions
from mf_scale.tables.guessing.numbers import as_number
from mf_scale.tables.steps.tables import Tables
from mf_scale.tables.steps.values import StepColumn, values_at

_REMEDY = "what is allowed belongs to the step, so write the same on all its rows"


class NamedMasks(NamedTuple):
    """`flags` has a column for each of `names`. `others` applies to every other action."""

    names: tuple[str, ...]
    flags: np.ndarray
    others: np.ndarray | None

    def of(self, labels: np.ndarray, otherwise: np.ndarray | None = None) -> np.ndarray:
        """Return a column of flags for each label, using `otherwise` where nothing is known."""
        actions = as_texts(labels)
        allowed = np.ones((len(self.flags), len(actions)), dtype=bool)
        if self.others is not None:
            allowed[:] = self.others[:, None]
        elif otherwise is not None:
            allowed[:] = otherwise
        # Exact names come last, so that they win.
        pairs = zip(self.names, self.flags.T, strict=True)
        for name, flags in sorted(pairs, key=lambda pair: pair[0] in actions):
            if (k := find_action(name, actions)) is not None:
                allowed[:, k] = flags
        return allowed


class TablePopulations(Populations):
    """Populations that also keep the masks of actions that their own log never took."""

    _labels: np.ndarray
    _masks: NamedMasks | None = None
    # For a question about agents, each row's keys and name, or else its place in the table.
    agents: dict[str, np.ndarray] | None = None
    rows: np.ndarray | None = None

    def __init__(
        self,
        values: Coded | np.ndarray,
        offsets: np.ndarray,
        weights: np.ndarray | None,
        schema: Schema,
    ) -> None:
        """The reader has checked these parts, so the base class's checks are skipped."""
        self.values, self.offsets, self.weights, self.schema = values, offsets, weights, schema
        self.context = self.allowed = None
        self.names = ColumnNames(
            tuple(schema.state_features), tuple(schema.context_features) or None
        )

    def set_masks(self, masks: NamedMasks | None, labels: np.ndarray) -> None:
        self._masks, self._labels = masks, labels
        self.allowed = None if masks is None else masks.of(labels)

    def allowed_of(self, labels: np.ndarray) -> np.ndarray | None:
        if self._masks is None or self.allowed is None:
            return self.allowed
        if not np.array_equal(self.allowed, self._masks.of(self._labels)):  # A user set it.
            own = NamedMasks(tuple(as_texts(self._labels)), self.allowed, None)
            is_own = self.allowed.shape[1] == len(self._labels)
            return own.of(labels, self._masks.of(labels)) if is_own else self.allowed
        return self._masks.of(labels)

    def __getitem__(self, rows: Any) -> Populations:
        chosen = super().__getitem__(rows)
        if self._masks is not None and isinstance(chosen, TablePopulations):
            rows = select_rows(rows, len(self))
            names, flags, others = self._masks
            others = None if others is None else others[rows]
            chosen._masks = NamedMasks(names, flags[rows], others)
        return chosen


class MaskColumns:
    """Reads one column that lists the allowed actions, or a column of flags for each action."""

    def __init__(self, tables: Tables, types: ColumnTypes) -> None:
        self._layout, self._lists = tables.layout, LabelEncoder(str(tables.layout.allowed), types)
        read, show = (self._lists, self._lists.show) if self._is_listing else (read_flags, bool)
        self.columns = [
            StepColumn(name, tables.with_column(name), read, _REMEDY, show)
            for name in tables.layout.mask_columns
        ]

    @property
    def _is_listing(self) -> bool:
        return isinstance(self._layout.allowed, str)

    def resolve(self, labels: np.ndarray) -> Layout:
        """Return the layout with the action of each flag column filled in."""
        actions = as_texts(labels)
        if self._is_listing:
            self._tell_flags_from_lists(actions)
        maskable = {each.rpartition("=")[0] for each in actions}
        for key in self._layout.allowed_for if self._layout.levers else ():
            if key.rpartition("=")[0] not in maskable:
                raise InputError(
                    f"allowed names {key!r}, but a dial cannot be masked; leave it out."
                )
        if not self._is_listing and not self._layout.allowed_for:
            labelled = _labels_of(self._layout.mask_columns, actions)
            self._layout = replace(self._layout, allowed_for=labelled)
        return self._layout

    def at(
        self, steps: np.ndarray, labels: np.ndarray, flagged: Sequence[str] = ()
    ) -> NamedMasks | None:
        """Return the steps' masks, and warn of listed or `flagged` actions that are not `labels`."""
        if not self.columns:
            return None
        actions = as_texts(labels)
        items = self._items(actions)
        named = {*flagged, *(item for each in items for item in each or ())}
        if unknown := sorted(name for name in named if find_action(name, actions) is None):
            warn(
                f"allowed names {listed(unknown)}, but the logged actions are "
                f"{listed(labels.tolist())}; only those can be chosen.",
                UserWarning,
            )

        def own(name: str) -> str:
            return name if (k := find_action(name, actions)) is None else actions[k]

        values = values_at(self.columns, steps)
        if not self._is_listing:
            return NamedMasks(tuple(map(own, self._layout.allowed_for)), values != 0, None)
        lists = [None if each is None else set(map(own, each)) for each in items]
        names = tuple(sorted({*actions, *(name for each in lists for name in each or ())}))
        # The extra column is for any other action, and the extra row is for an empty cell.
        rows = np.array(
            [[each is None or name in each for name in (*names, None)] for each in [*lists, None]]
        )[np.nan_to_num(values[:, 0], nan=-1).astype(int)]
        return NamedMasks(names, rows[:, :-1], rows[:, -1])

    def check(self, allowed: np.ndarray, steps: Steps, populated: np.ndarray) -> None:
        """Refuse masks that forbid a logged action, or that allow none at a step that needs one."""
        if self._layout.allowed_binds == "log" and (breach := steps.first_breach(allowed)):
            label = mask_columns(steps.labels)[breach[1]].item()
            raise self._column_of(label).error(
                populated[steps.state[breach[0]]],
                f"this forbids {quoted(label)}, which the step took; correct the mask or the action, "
                "or give allowed_binds='policy' if the rule is new.",
            )
        if allowed.size and (stuck := ~allowed[steps.next_state].any(1) & ~steps.terminal).any():
            raise self._column_of(None).error(
                populated[steps.next_state[stuck.argmax()]],
                "this step allows no logged action; allow one, or flag the step as terminal.",
            )

    def _column_of(self, label: object) -> StepColumn:
        return self.columns[find_action(str(label), self._layout.allowed_for) or 0]

    def _items(self, actions: list[str]) -> list[list[str] | None]:
        """Return the actions that each distinct cell lists, or None for a missing cell."""
        return [
            None
            if text.lower() in MISSING and text not in actions
            else split_actions(text, actions)
            for text in (self._lists.labels if self._is_listing else ())
        ]

    def _tell_flags_from_lists(self, actions: list[str]) -> None:
        """Treat the column as flags if its cells hold true or false instead of actions."""
        (column,), cells = self.columns, self._items(actions)
        flags = [[FLAGS.get(canonical(item).lower()) for item in each or ()] for each in cells]
        given = [each for each in flags if each]
        if not given or any(None in each for each in given):
            return
        if all(len(each) == 1 for each in given):
            self._layout = replace(self._layout, allowed=(column.name,))
            values = np.array([each[0] if each else np.nan for each in flags] + [np.nan])
            column.values = values[np.nan_to_num(column.values, nan=-1).astype(int)]
        elif any(len(set(each)) < len(each) for each in given):
            raise InputError(
                f"column {column.name!r} of {column.source.name} holds lists of flags; list the allowed "
                "actions themselves, or give a mapping from each action to its own column."
            )


def _labels_of(columns: tuple[str, ...], actions: list[str]) -> tuple[str, ...]:
    labels: list[str] = []
    for column in columns:
        if (label := action_in_name(column, actions)) is None or label in labels:
            raise InputError(
                f"the name of column {quoted(column)} does not say which of the logged actions, "
                f"{listed(actions)}, its flags are about; give allowed as a mapping from each action "
                "to its column."
            )
        labels.append(label)
    return tuple(labels)


def mask_label(key: str, levers: Sequence[str]) -> str:
    """Spell a key such as "Lockdown = on" as a mask's column is named. A plain label stays as it is."""
    name, _, value = map(str.strip, key.rpartition("="))
    lever, number = find_action(name, levers), SWITCH.get(value.lower(), as_number(value))
    if len(levers) == 1:
        return key if lever is None else value
    if lever is None or number is None:
        raise InputError(
            f"allowed names {key!r}; name one of the levers {listed(levers)} and one of its values, "
            f"as in '{levers[-1]}=1'."
        )
    return f"{levers[lever]}={number:.15g}"


def as_texts(labels: np.ndarray) -> list[str]:
    return [str(label) for label in labels.tolist()]
