"""Masks that know their actions by name, so that they suit a model with other actions."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from mf_scale.data.arrays import select_rows
from mf_scale.data.coded import Coded
from mf_scale.data.populations import Populations
from mf_scale.data.schema import Layout, Schema
from mf_scale.errors import InputError
from mf_scale.tables.formats.source import Source
from mf_scale.tables.guessing.names import named_in, place_of
from mf_scale.tables.names import folded, listed


class Permissions(NamedTuple):
    """`flags` has a column for each of `names`. Any other action follows `others`, if given."""

    names: tuple[str, ...]
    flags: np.ndarray
    others: np.ndarray | None

    def of(self, labels: np.ndarray, otherwise: np.ndarray | None = None) -> np.ndarray:
        """(m, len(labels)) flags. `otherwise` has those of actions that nothing here is about."""
        actions = as_texts(labels)
        allowed = np.ones((len(self.flags), len(actions)), dtype=bool)
        if self.others is not None:
            allowed[:] = self.others[:, None]
        elif otherwise is not None:
            allowed[:] = otherwise
        # Exact names come last, so that they win.
        for name, flags in sorted(
            zip(self.names, self.flags.T, strict=True), key=lambda pair: pair[0] in actions
        ):
            if (place := place_of(name, actions)) is not None:
                allowed[:, place] = flags
        return allowed


class TablePopulations(Populations):
    """They also keep the masks of actions that their own log never took."""

    _labels: np.ndarray
    _permissions: Permissions | None = None

    def __init__(
        self, values: Coded, offsets: np.ndarray, weights: np.ndarray | None, schema: Schema
    ) -> None:
        """The reader has checked these parts, so the base class's checks are skipped."""
        self.values, self.offsets, self.weights, self.schema = values, offsets, weights, schema
        self.context = self.allowed = None

    def permit(self, permissions: Permissions | None, labels: np.ndarray) -> None:
        self._permissions, self._labels = permissions, labels
        self.allowed = None if permissions is None else permissions.of(labels)

    def allowed_of(self, labels: np.ndarray) -> np.ndarray | None:
        if self._permissions is None or self.allowed is None:
            return self.allowed
        if not np.array_equal(self.allowed, self._permissions.of(self._labels)):  # Set by hand.
            own = Permissions(tuple(as_texts(self._labels)), self.allowed, None)
            is_own = self.allowed.shape[1] == len(self._labels)
            return own.of(labels, self._permissions.of(labels)) if is_own else self.allowed
        return self._permissions.of(labels)

    def __getitem__(self, rows: Any) -> Populations:
        chosen = super().__getitem__(rows)
        if self._permissions is not None and isinstance(chosen, TablePopulations):
            rows = select_rows(rows[0] if isinstance(rows, tuple) else rows, len(self))
            names, flags, others = self._permissions
            others = None if others is None else others[rows]
            chosen._permissions = Permissions(names, flags[rows], others)
        return chosen


def as_texts(labels: np.ndarray) -> list[str]:
    return [str(label) for label in labels.tolist()]


def by_name(given: Any, labels: np.ndarray, layout: Layout | None, populations: int) -> np.ndarray:
    """The argument `allowed` of a prediction, from a table, dict or Series, in label order."""
    if isinstance(given, pd.Series):
        given = given.to_frame().T.reset_index(drop=True)
    if isinstance(given, Mapping):
        given = {getattr(label, "value", label): flags for label, flags in given.items()}
    actions = as_texts(labels)
    is_unnamed = isinstance(getattr(given, "columns", None), pd.RangeIndex)
    if is_unnamed and given.columns.equals(pd.RangeIndex(len(actions))):
        given = given.set_axis(actions, axis=1)
    table, fitted = Source(given, "allowed", actions), {}
    if layout is not None and layout.allowed_for:
        fitted = dict(zip(map(folded, layout.allowed), layout.allowed_for, strict=True))
    names: list[str] = []
    for column in table.header:
        is_key = layout is not None and column in (layout.step, *layout.episode)
        name = None if is_key else fitted.get(folded(column)) or named_in(column, actions)
        if name is None or name in names:
            raise InputError(
                f"allowed has a column {column!r}; name each after another of the model's actions, "
                f"{listed(labels.tolist())}. Masks with an episode or step go in context=."
            )
        names.append(name)
    blocks = [
        np.column_stack([block[column].flags() != 0 for column in table.header])
        for _, block in (table.blocks(table.header, 2**16) if names else ())
    ]
    if not blocks:
        raise InputError("allowed is empty; give flags for the actions, or leave it out.")
    allowed = Permissions(tuple(names), np.concatenate(blocks), None).of(labels)
    return allowed.repeat(populations, axis=0) if len(allowed) == 1 else allowed
