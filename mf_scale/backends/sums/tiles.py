"""Summing a function of the agents over ragged populations in plain torch, a tile at a time."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from mf_scale.runtime.blocks import clip_offsets, spans
from mf_scale.runtime.transfers import send


def sum_in_tiles(
    values: Tensor,
    offsets: np.ndarray,
    weights: Tensor | None,
    width: int,
    halves: Callable[[Tensor], Sequence[Tensor]],
) -> Tensor:
    """(m, 2 width) weighted sums. `halves` maps some agents to two fresh (rows, width) tensors."""
    sums = values.new_zeros(len(offsets) - 1, 2, width, dtype=torch.float64)
    tile = 2**17 if values.device.type == "cpu" else 2**25
    for agents in spans(len(values), max(1, tile // width)):
        for half, terms in enumerate(halves(values[agents])):
            if weights is not None:
                terms *= weights[agents, None]
            add_segments(sums[:, half], terms, offsets, agents)
    return sums.flatten(1)


def add_segments(sums: Tensor, terms: Tensor, offsets: np.ndarray, rows: slice) -> None:
    """Add `terms`, the `rows` of a table that is cut at `offsets`, to their segments' `sums`."""
    first, ends = clip_offsets(offsets, rows)
    sizes = send(np.diff(ends), terms.device)
    # Unlike index_add_, this adds in a fixed order on a GPU.
    totals = torch.segment_reduce(terms, "sum", lengths=sizes, unsafe=True)
    sums[first : first + len(sizes)] += totals
