"""Spreading a sum over ragged populations over a CPU's threads."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from mf_scale.runtime.blocks import clip_offsets, spans
from mf_scale.runtime.threads import in_parallel

_TASK = 2**14  # Agents per task. It is fixed, so that the thread count cannot change the rounding.

# Given offsets and an array, writes one row of sums for each population.
Writer = Callable[[np.ndarray, np.ndarray], None]


def sum_in_parallel(offsets: np.ndarray, width: int, write: Writer, task: int = _TASK) -> Tensor:
    """(m, width) sums. Tasks are runs of agents, so one large population uses every thread."""
    sums = np.empty((len(offsets) - 1, width))
    if offsets[-1] <= task:
        write(offsets, sums)
        return torch.from_numpy(sums)

    def run_task(agents: slice) -> tuple[int, np.ndarray]:
        """Write the populations that start in `agents`. Return an earlier one's partial sum."""
        first, ends = clip_offsets(offsets, agents)
        begun, share = int(offsets[first] < agents.start), np.zeros((1, width))
        if begun:
            write(ends[:2], share)
        write(ends[begun:], sums[first + begun :])
        return first, share[0]

    for first, share in in_parallel(run_task, list(spans(int(offsets[-1]), task))):
        sums[first] += share
    return torch.from_numpy(sums)
