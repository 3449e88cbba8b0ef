"""Holds populations whose masks name their actions, and so suit a model with other actions."""

from typing import Any, NamedTuple

import numpy as np

from mf_scale.data.arrays import select_rows
from mf_scale.data.coded import Coded
from mf_scale.data.populations import Populations
from mf_scale.data.schema import Layout, Schema
from mf_scale.data.weights import total_weights
from mf_scale.tables.guessing.names import find_action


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

    def __init__(
        self, values: Coded, offsets: np.ndarray, weights: np.ndarray | None, schema: Schema
    ) -> None:
        """The reader has checked these parts, so the base class's checks are skipped."""
        self.values, self.offsets, self.weights, self.schema = values, offsets, weights, schema
        self.context = self.allowed = None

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
            rows = select_rows(rows[0] if isinstance(rows, tuple) else rows, len(self))
            names, flags, others = self._masks
            others = None if others is None else others[rows]
            chosen._masks = NamedMasks(names, flags[rows], others)
        return chosen


def as_texts(labels: np.ndarray) -> list[str]:
    return [str(label) for label in labels.tolist()]


def with_size(context: np.ndarray, populations: Populations, layout: Layout) -> np.ndarray | None:
    """Append the log of each population's size if asked to. Return None if there is no context."""
    if layout.size:
        weights, offsets = populations.weights, populations.offsets
        sizes = populations.sizes if weights is None else total_weights(weights, offsets)
        context = np.column_stack([context, np.log(sizes)])
    return context if context.size else None
