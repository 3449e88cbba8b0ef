"""Weights, and other values that come one for each agent. Mapped ones stay mapped."""

from typing import Any

import numpy as np

from mf_scale.data.arrays import as_numbers, require_finite, to_numpy
from mf_scale.data.labels import as_labels
from mf_scale.errors import InputError
from mf_scale.runtime import mapped
from mf_scale.runtime.blocks import clip_offsets, spans

_BLOCK = 2**20


def per_agent(name: str, given: Any, sizes: np.ndarray) -> np.ndarray:
    """One flat array, from a flat one, one shaped like the agents, or one for each population."""
    given = list(given) if getattr(given, "dtype", None) == np.dtype(object) else given
    count, shape = sizes.sum(), shape_of(given)
    if isinstance(given, list | tuple) and len(shape) > 1:
        flat = np.concatenate([as_labels(name, each) for each in given])
        fits = list(map(len, given)) == sizes.tolist()
    else:
        flat = to_numpy(given).reshape(-1)
        if isinstance(given, list | tuple) and flat.dtype.kind == "U":
            flat = as_labels(name, given)  # NumPy would turn a missing label into "nan".
        fits = shape[:2] == (len(sizes), sizes[0]) and not np.ptp(sizes)
    if len(flat) != count or not (fits or shape[:1] == (count,)):
        raise InputError(
            f"{name} has shape {shape}, but there are {len(sizes):,} populations with {count:,} "
            "agents in all; give one entry for each agent."
        )
    return flat


def shape_of(given: Any) -> tuple[int, ...]:
    """A ragged list is taken to be like its first item."""
    if isinstance(given, list | tuple) and given:
        return (len(given), *np.shape(given[0]))
    return tuple(np.shape(given))


def checked_weights(given: Any, offsets: np.ndarray) -> np.ndarray:
    weights = to_numpy(as_numbers("weights", per_agent("weights", given, np.diff(offsets))))
    if not mapped.is_mapped(weights):
        weights = weights.astype(np.float64)
    require_finite("weights", weights)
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
