"""All the populations of a batch under one numbering."""

import numpy as np

from mf_scale.data.arrays import Array
from mf_scale.data.populations import Populations
from mf_scale.errors import InputError


class Store:
    """Named parts, numbered on from one to the next, so that none has to be copied."""

    def __init__(self, **parts: Populations) -> None:
        self.parts = parts
        self._ordered = list(parts.values())
        self._starts = np.cumsum([0] + [len(part) for part in self._ordered])
        self.width = self._ordered[0].width
        self.sizes = np.concatenate([part.sizes for part in self._ordered])
        self._require_alike("columns", [part.width for part in self._ordered])
        self.context = self._joined_context()
        self.allowed = self._joined_masks()

    def __len__(self) -> int:
        return int(self._starts[-1])

    def agents(self, population: int) -> tuple[Array, np.ndarray | None]:
        """One population's states and weights."""
        which = int(np.searchsorted(self._starts, population, side="right")) - 1
        part, row = self._ordered[which], population - self._starts[which]
        agents = slice(part.offsets[row], part.offsets[row + 1])
        return part.values[agents], None if part.weights is None else part.weights[agents]

    def require_finite(self) -> None:
        for name, part in self.parts.items():
            part.require_finite(name)

    def _require_alike(self, what: str, counts: list[int]) -> None:
        if len(set(counts)) > 1:
            found = " and ".join(f"{n} has {c}" for n, c in zip(self.parts, counts, strict=True))
            raise InputError(f"the number of {what} differs: {found}; give them the same width.")

    def _joined_context(self) -> np.ndarray:
        tables = [
            np.empty((len(part), 0)) if part.context is None else part.context
            for part in self._ordered
        ]
        self._require_alike("context columns", [table.shape[1] for table in tables])
        return np.concatenate(tables)

    def _joined_masks(self) -> np.ndarray | None:
        given = [part.allowed for part in self._ordered if part.allowed is not None]
        if not given:
            return None
        masks = [
            np.ones((len(part), given[0].shape[1]), dtype=bool)
            if part.allowed is None
            else part.allowed
            for part in self._ordered
        ]
        self._require_alike("allowed columns", [mask.shape[1] for mask in masks])
        return np.concatenate(masks)
