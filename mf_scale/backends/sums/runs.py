"""Cutting ragged populations into short runs of agents, one for each program on a GPU."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from mf_scale.backends.sums.tiles import add_segments
from mf_scale.runtime.blocks import spans
from mf_scale.runtime.transfers import send

RUN = 1024  # Agents summed in float32 before the sum moves to float64.
_MOST_PARTIAL_SUMS = 2**25


def sum_in_runs(
    offsets: np.ndarray, width: int, device: torch.device, write: Callable[[Tensor, Tensor], None]
) -> Tensor:
    """(m, width) float64 sums. `write(ends, out)` fills one row of `out` for each run.

    Run i is the agents from ends[i] up to ends[i + 1]. No atomics are needed, so results repeat.
    """

    def summed(ends: np.ndarray) -> Tensor:
        out = torch.empty(len(ends) - 1, width, dtype=torch.float64, device=device)
        write(send(ends.astype(np.int64), device), out)
        return out

    counts = -(-np.diff(offsets) // RUN)
    if counts.max() == 1:
        return summed(offsets)
    firsts = np.r_[0, counts.cumsum()]
    starts = (offsets[:-1] - RUN * firsts[:-1]).repeat(counts) + RUN * np.arange(firsts[-1])
    ends = np.r_[starts, offsets[-1]]
    sums = torch.zeros(len(counts), width, dtype=torch.float64, device=device)
    for runs in spans(len(starts), max(_MOST_PARTIAL_SUMS // width, 1)):
        add_segments(sums, summed(ends[runs.start : runs.stop + 1]), firsts, runs)
    return sums
