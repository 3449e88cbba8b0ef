"""Columns that say which actions were allowed. An empty cell forbids nothing."""

import re
from dataclasses import replace

import numpy as np

from mf_scale.data.schema import Layout
from mf_scale.errors import InputError, warn
from mf_scale.tables.cells import Cells, as_number, spelling
from mf_scale.tables.columns import Vocabulary
from mf_scale.tables.facts import Fact
from mf_scale.tables.names import folded, listed
from mf_scale.tables.scan import Scan

_REMEDY = "what is allowed belongs to the step, so write the same on all its rows"


class Masks:
    """Asks `scan` for the layout's mask columns."""

    def __init__(self, scan: Scan, layout: Layout) -> None:
        self._layout, self._lists = layout, Vocabulary()
        self._is_listing = isinstance(layout.allowed, str)
        read, show = (self._lists, self._lists.show) if self._is_listing else (Cells.flags, bool)
        self._facts = [
            scan.ask(Fact(name, scan.home(name), read, _REMEDY, show))
            for name in layout.mask_columns
        ]

    def settle(self, labels: np.ndarray) -> Layout:
        """The layout with each flag column's label filled in."""
        layout, keys = self._layout, _keys(labels)
        if not self._facts:
            return layout
        if self._is_listing:
            named = {key for text in self._lists.labels for key in _listed_keys(text, keys)}
        else:
            labelled = layout.allowed_for or _labels_of(layout.mask_columns, keys)
            self._layout = layout = replace(layout, allowed_for=labelled)
            named = set(map(_key, labelled))
        if unknown := sorted(named - set(keys)):
            warn(
                f"allowed names {listed(unknown)}, but the logged actions are "
                f"{listed(labels.tolist())}; only those can be chosen.",
                UserWarning,
            )
        return layout

    def table(self, steps: np.ndarray, labels: np.ndarray) -> np.ndarray | None:
        """(len(steps), len(labels)) flags, or None without mask columns."""
        if not self._facts:
            return None
        keys = _keys(labels)
        if self._is_listing:
            lists = [_listed_keys(text, keys) for text in self._lists.labels]
            rows = np.array([[key in each for key in keys] for each in [*lists, keys]])
            return rows[np.nan_to_num(self._facts[0].values[steps], nan=-1).astype(int)]
        allowed = np.ones((len(steps), len(keys)), dtype=bool)
        for label, fact in zip(self._layout.allowed_for, self._facts, strict=True):
            if _key(label) in keys:
                allowed[:, keys.index(_key(label))] = fact.values[steps] != 0
        return allowed

    def error(self, step: int | np.integer, label: object, complaint: str) -> InputError:
        """At the cell that is about `label`, or else at the first."""
        about = dict(zip(map(_key, self._layout.allowed_for), self._facts, strict=False))
        return about.get(_key(label), self._facts[0]).error(step, complaint)


def _key(label: object) -> str:
    """The same for 1, 1.0 and "1"."""
    text = spelling(str(label)) or str(label)
    return text if (number := as_number(text)) is None else f"{number:.15g}"


def _keys(labels: np.ndarray) -> list[str]:
    return [_key(label) for label in labels.tolist()]


def _listed_keys(text: str, known: list[str]) -> list[str]:
    """The labels in text such as `heat|cool` or `['heat', 'cool']`."""
    if _key(text) in known:
        return [_key(text)]
    keys = []
    for part in re.split("[|;,]", text.strip("[](){}")):
        key = _key(part.strip("'\" "))
        words = [_key(word.strip("'\"")) for word in part.split()]
        keys += words if key not in known and set(words) <= set(known) else [key]
    return keys


def _labels_of(columns: tuple[str, ...], keys: list[str]) -> tuple[str, ...]:
    """From names that end in a label, like `can_heat`. Otherwise the columns are in label order."""
    ends = [
        max(
            (
                key
                for key in keys
                if re.search(rf"(^|[\W_]){re.escape(folded(key))}$", folded(name))
            ),
            key=len,
            default="",
        )
        for name in columns
    ]
    if all(ends) and len(set(ends)) == len(ends):
        return tuple(ends)
    if len(columns) != len(keys):
        raise InputError(
            f"allowed names {len(columns)} columns, but the logged actions are {listed(keys)}; "
            "give a mapping from each action to its column."
        )
    return tuple(keys)
