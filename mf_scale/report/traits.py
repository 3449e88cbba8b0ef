"""Statistics of populations that a user would recognise, with their names."""

from typing import NamedTuple

import numpy as np
import torch

from mf_scale.backends.sums.moments_torch import squash
from mf_scale.data.store import Store
from mf_scale.embedding.maps.moments import means_and_spreads
from mf_scale.embedding.summaries import Summaries
from mf_scale.evaluation.data import EvaluationData
from mf_scale.model.statistics import column_statistics
from mf_scale.runtime.devices import CPU

_ROUNDING = 1e-5


class Trait(NamedTuple):
    """One number for each population. `statistic` and `column` are as in a rule's `Condition`."""

    name: str
    values: np.ndarray
    statistic: str = "context"
    column: int = -1

    @property
    def is_share(self) -> bool:
        return self.statistic == "share"

    @property
    def varies(self) -> bool:
        return bool(np.ptp(self.values) > 1e-9 * np.abs(self.values).max())

    def shown(self, value: float) -> str:
        if self.is_share:
            return f"{100 * value:z.3g}%"
        return f"{value:,.0f}" if 1e3 <= abs(value) < 1e15 else f"{value:z.3g}"


def traits_of(data: EvaluationData, numbers: np.ndarray) -> list[Trait]:
    """A 0/1 column's share, any other column's mean and spread, and the context."""
    summaries = data.summaries
    if isinstance(store := data.matched, Store):
        table, unit = _statistics(store, numbers), ""
    else:  # An embedded batch does not keep the data's own units.
        both = means_and_spreads(summaries.read(numbers, CPU, moments=True)[0]).numpy()
        table, unit = both.reshape(len(numbers), 2, -1), ", standardised"
    (state, context), traits = summaries.column_names(), []
    columns = zip(state, table.T, _shares(summaries, numbers).T, strict=True)
    for column, (name, own, shares) in enumerate(columns):
        if np.isfinite(shares).all():
            traits.append(Trait(f"share with {name}", shares if unit else own[0], "share", column))
        else:
            kinds = zip(("mean", "spread"), own, strict=True)
            traits += [Trait(f"{k} of {name}{unit}", values, k, column) for k, values in kinds]
    known = summaries.context[numbers]
    return traits + [Trait(name, known[:, k], "context", k) for k, name in enumerate(context)]


def _shares(summaries: Summaries, numbers: np.ndarray) -> np.ndarray:
    """(m, d) the share of ones in each column, or NaN where it holds more than zeros and ones."""
    moments = summaries.moment_map
    zero, one = (squash((each - moments.centre) / moments.scales) for each in (0, 1))
    means, squares = summaries.read(numbers, CPU, moments=True)[0].chunk(2, dim=1)
    # The mean of (u - zero) (u - one) is zero in every population only for such a column.
    is_flag = (squares - (zero + one) * means + zero * one).abs() < _ROUNDING * (one - zero) ** 2
    return torch.where(is_flag, ((means - zero) / (one - zero)).clamp(0, 1), torch.nan).numpy()


def _statistics(store: Store, numbers: np.ndarray) -> np.ndarray:
    """(m, 2, d). Consecutive populations are read together."""
    wanted, places = np.unique(numbers, return_inverse=True)
    parts, found = np.searchsorted(store.firsts, wanted, side="right") - 1, []
    for index, (_, part) in store.select(set(parts.tolist())):
        rows = wanted[parts == index] - store.firsts[index]
        for run in np.split(rows, np.flatnonzero(np.diff(rows) > 1) + 1):
            found.append(column_statistics(part, range(run[0], run[-1] + 1)))
    return np.concatenate(found, axis=1).swapaxes(0, 1)[places]
