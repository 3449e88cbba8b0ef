"""The values at which a column is cut, so that counts below them show how two samples differ."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy import special
from torch import Tensor

from mf_scale.two_sample.cells import MISSING
from mf_scale.two_sample.geometry import FAR, commonest

_QUANTILES = special.ndtr(np.linspace(-2.2, 2.2, 12))
_FENCES = FAR * 4.0 ** np.arange(4)
_MOST_REPEATED = 16, 256  # Numbers and labels.


@dataclass(frozen=True, eq=False)
class Marks:
    """`edges` rise. The other fields hold positions among them."""

    edges: Tensor
    quantiles: np.ndarray
    fences: np.ndarray  # Two rows, outwards from the centre. Each ends beyond all numbers.
    repeated: np.ndarray  # Two rows: just below each repeated value, and just above it.

    @classmethod
    def of(cls, pilot: np.ndarray, centre: float, scale: float, device: torch.device) -> "Marks":
        def around(values: np.ndarray) -> np.ndarray:
            """Many rows may tie at a value, and rounding to six digits must not split them."""
            slack = np.minimum(1e-5 * np.abs(values), 1e-3 * scale) + 1e-12 * scale
            return np.array([np.nextafter(values - slack, -np.inf), values + slack])

        ends = -np.inf, np.nextafter(MISSING, 0)
        kinds = pilot[pilot < MISSING], pilot[pilot > MISSING]
        parts = (
            around(np.sort(pilot)[np.rint(_QUANTILES * (len(pilot) - 1)).astype(int)]).ravel(),
            np.column_stack([centre + scale * np.outer([-1, 1], _FENCES), ends]),
            around(np.concatenate([*map(commonest, kinds, _MOST_REPEATED), [MISSING]])),
        )
        edges = np.unique(np.concatenate(parts, axis=None))
        return cls(torch.as_tensor(edges, device=device), *map(edges.searchsorted, parts))

    def counts(self, values: Tensor, groups: Tensor, count: int) -> Tensor:
        """(count, edges + 1) each group's histogram. The methods below take its running sums."""
        width = len(self.edges) + 1
        bins = torch.searchsorted(self.edges, values).add_(groups, alpha=width)
        return bins.bincount(minlength=count * width).view(count, width)

    def below_quantiles(self, counts: Tensor) -> Tensor:
        """Counts less their expected values, in deviations. Very far and missing cells are left out."""
        low, high, missing = (
            counts[:, k, None] for k in (*self.fences[:, 1], self.repeated[1, -1])
        )
        below = counts[:, np.r_[self.quantiles, len(self.edges)]]
        below = below - below.minimum(low) - (below.clamp(high, missing) - high)
        below, sizes = below[:, :-1], below[:, -1:]
        shares = below.sum(0) / sizes.sum()
        return ((below - shares * sizes) * (shares * (1 - shares)).rsqrt()).nan_to_num(0, 0, 0)

    def broken(self, counts: Tensor, are_apart: bool = False) -> Tensor:
        """Counts of the numbers beyond each fence, and of the cells that are no numbers.

        Numbers that `are_apart` have a gap between them and the rest, unlike a long tail.
        """
        low, high = counts[:, self.fences[0]], counts[:, self.fences[1]]
        beyond = torch.stack([low, high[:, -1:] - high], dim=1)
        # Fences with no value between them would count the same rows twice.
        is_empty = beyond.sum(0).diff() == 0
        kept = beyond[:, :, 1:][:, is_empty] if are_apart else beyond[:, :, :-1][:, ~is_empty]
        return torch.cat([kept, counts[:, -1:] - high[:, -1:]], dim=1)

    def repeats(self, counts: Tensor) -> Tensor:
        """Counts of each repeated value, and of all the labels that are too rare to be among them."""
        each = counts[:, self.repeated[1]] - counts[:, self.repeated[0]]
        last = self.fences[1, -1]
        listed = each[:, np.flatnonzero(self.repeated[0] >= last)].sum(1)
        return torch.column_stack([each, counts[:, -1] - counts[:, last] - listed])
