"""The targets of a regression, and their weights."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mf_scale.data.arrays import as_column, as_numbers, require_finite, require_squarable, to_numpy
from mf_scale.data.outliers import refuse_far_values, refuse_far_weights
from mf_scale.errors import InputError
from mf_scale.runtime import mapped
from mf_scale.runtime.blocks import spans
from mf_scale.storage import Tree
from mf_scale.storage.trees import digest


class Targets(NamedTuple):
    """The (n, c) `values` of the `rows` whose weight is not zero, and those weights, with mean 1.

    `kept` is None if those are all rows. `is_flat` says that a single target was given as a vector, and
    should be predicted as one. `unit` is the mean weight as it was given.
    """

    kept: np.ndarray | None
    values: np.ndarray
    weights: np.ndarray | None
    is_flat: bool
    unit: float = 1.0

    @classmethod
    def of(cls, y: Any, sample_weight: Any, count: int, noun: str) -> "Targets":
        """There are `count` inputs, and errors call one a `noun`."""
        given = to_numpy(as_numbers("y", y))
        if given.ndim not in (1, 2) or len(given) != count or not given.size:
            raise InputError(
                f"y has shape {given.shape}, but there are {count:,} {noun}s; give one entry per {noun}."
            )
        require_finite("y", given)
        values, kept, weights, unit = np.empty((count, given.size // count)), None, None, 1.0
        for span in spans(count, mapped.rows_per_window(given)):
            values[span] = mapped.read(given, span).reshape(values[span].shape)
        for column in values.T:
            require_squarable("y", column)
        if sample_weight is not None:
            weights = as_column("sample_weight", sample_weight, count, noun)
            require_finite("sample_weight", weights)
            if weights.min() < 0 or not weights.any():
                raise InputError(
                    "sample_weight has a negative weight, or all its weights are zero; give each "
                    f"{noun} zero or more."
                )
            kept = np.flatnonzero(weights)
            values, weights = values[kept], weights[kept] / (unit := weights[kept].mean())
        return cls(kept, values, weights, given.ndim == 1, unit)

    @property
    def rows(self) -> np.ndarray:
        return np.arange(len(self.values)) if self.kept is None else self.kept

    def rows_at(self, places: Any) -> Any:
        """What selects rows[places], without a list of all rows."""
        return places if self.kept is None else self.kept[places]

    def screen(self, locate: Callable[[int], str], are_labels: bool = False) -> None:
        """Refuse glitches. `locate` names an input by its number."""

        def locate_target(row: int, column: int) -> str:
            where = locate(self.rows_at(row))
            return f"{where}, in column {column} of y," if self.values.shape[1] > 1 else where

        if not are_labels:
            refuse_far_values(self.values, "target", locate_target)
        if self.weights is not None:
            refuse_far_weights(self.unit * self.weights, lambda row: locate(self.rows_at(row)))

    def on(self, device: torch.device) -> tuple[Tensor, Tensor | None]:
        """The values and the weights."""
        weights = None if self.weights is None else torch.as_tensor(self.weights, device=device)
        return torch.as_tensor(self.values, device=device), weights

    def fingerprint(self) -> Tree:
        weighted = None if self.weights is None else digest({"w": self.weights, "rows": self.rows})
        return {"the data's targets": digest({"y": self.values}), "sample_weight": weighted}
