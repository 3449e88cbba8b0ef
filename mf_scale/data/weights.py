"""Checking the agents' weights. Mapped weights stay mapped, since there is one for each agent."""

from typing import Any

import numpy as np

from mf_scale.data.arrays import as_numbers, require_finite, to_numpy
from mf_scale.errors import InputError
from mf_scale.runtime import mapped
from mf_scale.runtime.blocks import clip_offsets, spans

_BLOCK = 2**20


def checked_weights(given: Any, offsets: np.ndarray) -> np.ndarray:
    """(M,) weights from a flat array, one shaped like the agents, or one array per population."""
    sizes, agents = np.diff(offsets), offsets[-1]
    if isinstance(given, list | tuple) and given and np.ndim(given[0]) == 1:
        parts = [to_numpy(as_numbers("weights", part)) for part in given]
        if [part.shape for part in parts] != [(size,) for size in sizes]:
            raise InputError("weights do not match the sizes; give one weight per agent.")
        given = np.concatenate(parts)
    weights = to_numpy(as_numbers("weights", given))
    if not mapped.is_mapped(weights):
        weights = weights.astype(np.float64)
    is_dense = weights.shape == (len(sizes), sizes[0]) and (sizes == sizes[0]).all()
    if weights.shape not in ((agents,), (agents, 1)) and not is_dense:
        raise InputError(
            f"weights has shape {weights.shape}, but there are {agents:,} agents; "
            "give one weight per agent."
        )
    require_finite("weights", weights)
    weights = weights.reshape(-1)
    if (totals := total_weights(weights, offsets)).min() == 0:
        raise InputError(
            f"weights are all zero in population {totals.argmin()}, which leaves it empty; "
            "give some agent a positive weight."
        )
    if np.isinf(totals.max()):
        raise InputError(
            f"the weights of population {totals.argmax()} add up to over 1e308; divide them all alike."
        )
    return weights


def total_weights(weights: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    totals = np.zeros(len(offsets) - 1)
    for agents in spans(offsets[-1], _BLOCK, start=offsets[0]):
        block = mapped.read(weights, agents).astype(np.float64, copy=False)
        if block.min() < 0:
            raise InputError(
                f"weights is negative for agent {agents.start + block.argmin()}; give zero or more."
            )
        first, ends = clip_offsets(offsets, agents)
        totals[first : first + len(ends) - 1] += np.add.reduceat(block, ends[:-1] - agents.start)
    return totals
