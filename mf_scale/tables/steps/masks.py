"""Columns that say which actions were allowed. An empty cell forbids nothing."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from mf_scale.data.schema import Layout
from mf_scale.errors import InputError, warn
from mf_scale.tables.columns.encoders import Vocabulary
from mf_scale.tables.columns.retry import Hindsight
from mf_scale.tables.formats.cells import Cells
from mf_scale.tables.formats.source import Source
from mf_scale.tables.guessing.labels import FLAGS, MISSING, spelling
from mf_scale.tables.guessing.names import listed_in, named_in, place_of
from mf_scale.tables.names import listed, quoted
from mf_scale.tables.permissions import Permissions, as_texts
from mf_scale.tables.steps.values import Fact

_REMEDY = "what is allowed belongs to the step, so write the same on all its rows"


class Masks:
    """Has a fact for each of the layout's mask columns, in the table that is its `home`."""

    def __init__(self, layout: Layout, home: Callable[[str], Source], hindsight: Hindsight) -> None:
        self._layout, self._lists = layout, Vocabulary(str(layout.allowed), hindsight)
        read, show = (self._lists, self._lists.show) if self._is_listing else (Cells.flags, bool)
        self.facts = [Fact(name, home(name), read, _REMEDY, show) for name in layout.mask_columns]

    @property
    def _is_listing(self) -> bool:
        return isinstance(self._layout.allowed, str)

    def settle(self, labels: np.ndarray) -> Layout:
        """The layout with each flag column's label filled in."""
        actions = as_texts(labels)
        if self._is_listing:
            self._tell_flags_from_lists(actions)
        if not self._is_listing and not self._layout.allowed_for:
            labelled = _labels_of(self._layout.mask_columns, actions)
            self._layout = replace(self._layout, allowed_for=labelled)
        self.warn_of_unknown(labels, self._layout.allowed_for)
        return self._layout

    def warn_of_unknown(self, labels: np.ndarray, flagged: Sequence[str] = ()) -> None:
        actions = as_texts(labels)
        named = {*flagged, *(item for each in self._items(actions) for item in each or ())}
        if unknown := sorted(name for name in named if place_of(name, actions) is None):
            warn(
                f"allowed names {listed(unknown)}, but the logged actions are "
                f"{listed(labels.tolist())}; only those can be chosen.",
                UserWarning,
            )

    def permissions(self, steps: np.ndarray, labels: np.ndarray) -> Permissions | None:
        """None without mask columns."""
        if not self.facts:
            return None
        actions = as_texts(labels)

        def own(name: str) -> str:
            return name if (place := place_of(name, actions)) is None else actions[place]

        if not self._is_listing:
            flags = np.column_stack([fact.values[steps] != 0 for fact in self.facts])
            return Permissions(tuple(map(own, self._layout.allowed_for)), flags, None)
        lists = [None if each is None else set(map(own, each)) for each in self._items(actions)]
        names = tuple(sorted({*actions, *(name for each in lists for name in each or ())}))
        rows = np.array(
            [[each is None or name in each for name in (*names, None)] for each in [*lists, None]]
        )[np.nan_to_num(self.facts[0].values[steps], nan=-1).astype(int)]
        return Permissions(names, rows[:, :-1], rows[:, -1])

    def error(self, step: int | np.integer, label: object, complaint: str) -> InputError:
        """At the cell that is about `label`, or else at the first."""
        return self.facts[place_of(str(label), self._layout.allowed_for) or 0].error(
            step, complaint
        )

    def _items(self, actions: list[str]) -> list[list[str] | None]:
        """Those of each distinct cell, or None where it only says that it is missing."""
        return [
            None if text.lower() in MISSING and text not in actions else listed_in(text, actions)
            for text in (self._lists.labels if self._is_listing else ())
        ]

    def _tell_flags_from_lists(self, actions: list[str]) -> None:
        (fact,), cells = self.facts, self._items(actions)
        flags = [[FLAGS.get(spelling(item).lower()) for item in each or ()] for each in cells]
        given = [each for each in flags if each]
        if not given or any(None in each for each in given):
            return
        if all(len(each) == 1 for each in given):
            self._layout = replace(self._layout, allowed=(fact.name,))
            values = np.array([each[0] if each else np.nan for each in flags] + [np.nan])
            fact.values = values[np.nan_to_num(fact.values, nan=-1).astype(int)]
        elif any(len(set(each)) < len(each) for each in given):
            raise InputError(
                f"column {fact.name!r} of {fact.source.name} holds lists of flags; list the allowed "
                "actions themselves, or give a mapping from each action to its own column."
            )


def _labels_of(columns: tuple[str, ...], actions: list[str]) -> tuple[str, ...]:
    labels: list[str] = []
    for column in columns:
        if (label := named_in(column, actions)) is None or label in labels:
            raise InputError(
                f"the name of column {quoted(column)} does not say which of the logged actions, "
                f"{listed(actions)}, its flags are about; give allowed as a mapping from each action "
                "to its column."
            )
        labels.append(label)
    return tuple(labels)
