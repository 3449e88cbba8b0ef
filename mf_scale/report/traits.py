"""Statistics of populations that a user would recognise, with their names."""

from typing import NamedTuple

import numpy as np
import torch

from mf_scale.backends.sums.moments_torch import squash
from mf_scale.data.arrays import to_numpy
from mf_scale.data.populations import Populations, read_agents, span_of
from mf_scale.data.store import Store
from mf_scale.embedding.maps.moments import means_and_spreads
from mf_scale.embedding.summaries import Summaries
from mf_scale.evaluation.data import EvaluationData
from mf_scale.runtime.blocks import spans
from mf_scale.runtime.devices import CPU

_ROUNDING = 1e-5


class Trait(NamedTuple):
    """One number for each population."""

    name: str
    values: np.ndarray
    is_share: bool = False

    def shown(self, value: float) -> str:
        if self.is_share:
            return f"{100 * value:.3g}%"
        return f"{value:,.0f}" if 1e3 <= abs(value) < 1e15 else f"{value:.3g}"


def traits_of(data: EvaluationData, numbers: np.ndarray) -> list[Trait]:
    """A 0/1 column's share, any other column's mean, spread and skewness, and the context."""
    summaries = data.summaries
    if isinstance(store := data.matched, Store):
        table, unit = np.empty((len(numbers), 3, store.width)), ""
        for place, (_, populations), row in store.find(numbers):
            table[place] = _statistics(populations, row)
    else:  # An embedded batch does not keep the data's own units.
        both = means_and_spreads(summaries.read(numbers, CPU, moments=True)[0]).numpy()
        table, unit = both.reshape(len(numbers), 2, -1), ", standardised"
    (state, context), traits = summaries.column_names(), []
    for name, own, shares in zip(state, table.T, _shares(summaries, numbers).T, strict=True):
        if np.isfinite(shares).all():
            traits.append(Trait(f"share with {name}", shares if unit else own[0], is_share=True))
        else:
            kinds = zip(("mean", "spread", "skewness"), own, strict=False)
            traits += [Trait(f"{kind} of {name}{unit}", values) for kind, values in kinds]
    return traits + list(map(Trait, context, summaries.context[numbers].T))


def _shares(summaries: Summaries, numbers: np.ndarray) -> np.ndarray:
    """(m, d) the share of ones in each column, or NaN where it holds more than zeros and ones."""
    moments = summaries.moment_map
    zero, one = (squash((each - moments.centre) / moments.scales) for each in (0, 1))
    means, squares = summaries.read(numbers, CPU, moments=True)[0].chunk(2, dim=1)
    # The mean of (u - zero) (u - one) is zero in every population only for such a column.
    is_flag = (squares - (zero + one) * means + zero * one).abs() < _ROUNDING * (one - zero) ** 2
    return torch.where(is_flag, ((means - zero) / (one - zero)).clamp(0, 1), torch.nan).numpy()


def _statistics(populations: Populations, row: int) -> np.ndarray:
    span = span_of(populations, row)
    first = to_numpy(read_agents(populations, slice(span.start, span.start + 1))[0])
    origin, total, sums = first.astype(np.float64), 0.0, np.zeros((3, populations.width))
    for run in spans(span.stop, 2**16, span.start):
        values, weights = read_agents(populations, run)
        shifted = to_numpy(values) - origin
        weights = np.ones(len(shifted)) if weights is None else weights
        total += weights.sum()
        sums += weights @ np.cumprod([shifted] * 3, axis=0)
    means, squares, cubes = sums / total
    spreads = np.sqrt((squares - means**2).clip(min=0))
    third = cubes - 3 * means * squares + 2 * means**3
    skewness = np.divide(third, spreads**3, out=np.zeros_like(third), where=spreads**3 > 0)
    return np.stack([origin[0] + means, spreads, skewness.round(6)])
