"""The sample of plain rows that a kernel is tuned on."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mf_scale.data.targets import Targets
from mf_scale.runtime import mapped
from mf_scale.runtime.sampling import pick_groups, pick_rows
from mf_scale.tuning.specimens import as_bytes, find_specimens, group_means

MOST_ROWS = 2**14
_FEWEST_GROUPS = 128


class RowSample(NamedTuple):
    """Some rows in random order, whose weights have mean 1.

    Attributes:
        groups: the number of each row's, if the user gave any.
        total: a ridge times this is the noise of one of these rows.
        specimens: for all rows. Those with the same number share their noise.
    """

    rows: Tensor
    targets: Tensor
    weights: Tensor
    groups: Tensor | None
    total: float
    specimens: np.ndarray | None

    @classmethod
    def draw(
        cls,
        rows: np.ndarray,
        targets: Targets,
        groups: np.ndarray | None,
        seed: int,
        device: torch.device,
    ) -> "RowSample":
        total = float(count := len(targets.values))
        if groups is None:
            picked = pick_rows(count, MOST_ROWS, seed)
        else:
            members = pick_groups(groups, MOST_ROWS, _FEWEST_GROUPS, seed)
            picked = members[pick_rows(len(members), MOST_ROWS, seed)]
            total *= len(picked) / len(members)  # A group's further rows tell little more.
        x = mapped.gather(rows, targets.rows_at(picked)).astype(np.float64)
        y = targets.values[picked]
        weights = np.ones(len(x)) if targets.weights is None else targets.weights[picked]
        specimens, own = groups, None
        if groups is None:
            specimens = find_specimens(x, picked, count)
            x, y, weights = _merged(x, y, weights, None if specimens is None else specimens[picked])
            order = pick_rows(len(x), len(x), seed)
            x, y, weights = x[order], y[order], weights[order]
        else:
            own = torch.as_tensor(np.unique(groups[picked], return_inverse=True)[1], device=device)
        inputs, outputs, shares = (
            torch.as_tensor(k, device=device) for k in (x, y, weights / weights.mean())
        )
        return cls(inputs, outputs, shares, own, total / weights.mean(), specimens)

    @property
    def independent(self) -> int:
        return len(self.rows) if self.groups is None else int(self.groups.max()) + 1

    def take(self, rows: Tensor | slice) -> "RowSample":
        groups = None if self.groups is None else self.groups[rows]
        return RowSample(self.rows[rows], self.targets[rows], self.weights[rows], groups, *self[4:])


def _merged(
    x: np.ndarray, y: np.ndarray, weights: np.ndarray, specimens: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Copies and repeated measurements share noise, which would pass for a signal.

    So they are merged, unless a row that is seen with several targets recurs by nature.
    """
    _, first, alike = np.unique(as_bytes(x), return_index=True, return_inverse=True)
    varies = np.bincount(alike, (y != y[first][alike]).any(1)) > 0
    keys = np.where(varies[alike], len(x) + np.arange(len(x)), alike)
    if specimens is not None:
        _, first, twins = np.unique(specimens, return_index=True, return_inverse=True)
        keys = keys[first][twins]
    merged = np.unique(keys, return_inverse=True)[1]
    x, y = (group_means(each, merged, weights) for each in (x, y))
    return x, y, np.bincount(merged, weights)
