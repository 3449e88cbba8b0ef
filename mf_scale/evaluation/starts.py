"""Whether the rows of a log's episodes are in time order, so that their starts are known."""

import numpy as np
from scipy import stats

from mf_scale.coverage.descriptors import statistics_of
from mf_scale.data.steps import Steps
from mf_scale.embedding.summaries import Summaries
from mf_scale.embedding.timeline import Timeline
from mf_scale.runtime.devices import CPU
from mf_scale.runtime.sampling import pick_rows

_ROUNDING, _NOISE_TAIL = 1e-8, 1e-4
_PROBES = 256
_BY_CHANCE = 1 / 3  # The noise is only roughly known, and a log may lack some steps.


def is_jumbled(steps: Steps, summaries: Summaries, timeline: Timeline, copies: int) -> bool:
    """Even in the `timeline`, which has put exact matches in order and the `copies` of rows last."""
    if steps.episode is None or steps.episode.min() == steps.episode.max():
        return False
    order, episode = timeline.order, steps.episode[timeline.order]
    if timeline.is_cut.any():
        return int(timeline.is_cut.sum()) - copies > len(np.unique(episode))
    noise = summaries.noise.moments.numpy(force=True)
    reach = noise * stats.chi2.isf(_NOISE_TAIL, len(noise)) / np.mean(1 / summaries.sizes)
    rounding = _ROUNDING * np.r_[np.ones(len(noise)), summaries.context.var(0)] + 1e-60

    def leads_to(row: int, others: np.ndarray) -> bool:
        """Whether its next population begins any of those rows, up to sampling noise."""
        numbers = np.r_[steps.next_state[row], steps.state[others]]
        table, rates = (
            statistics_of(*summaries.read(numbers, CPU, True)),
            1 / summaries.sizes[numbers],
        )
        variances = np.tile(rounding, (len(others), 1))
        variances[:, : len(noise)] += np.outer(rates[0] + rates[1:], reach)
        return bool((((table[1:] - table[0]).numpy() ** 2 / variances).sum(1) <= 1).any())

    def is_misplaced(place: int) -> bool:
        row, following = order[place : place + 2]
        if timeline.follows[place + 1] or leads_to(row, following[None]):
            return False
        others = order[(episode == episode[place]) & (order != row)]
        return leads_to(following, row[None]) or leads_to(row, others)

    places = np.flatnonzero((np.diff(episode) == 0) & ~steps.terminal[order[:-1]])
    probes = places[pick_rows(len(places), _PROBES, 0)]
    return sum(map(is_misplaced, probes)) > _BY_CHANCE * len(probes)
