"""Sums of each column's squashed values and of their squares, in one GPU kernel."""

from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from mf_scale.backends.setup.triton_setup import launch
from mf_scale.backends.sums.moments_torch import FARTHEST, SQUASH_LIMIT
from mf_scale.backends.sums.runs import sum_in_runs

_TILE, _MOST_COLUMNS = 1024, 32
_FARTHEST, _SOFTNESS = tl.constexpr(FARTHEST), tl.constexpr(SQUASH_LIMIT**-2)


@triton.jit(do_not_specialize_on_alignment=["values", "weights"])
def sum_powers(
    values: tl.tensor,
    weights: tl.tensor,
    ends: tl.tensor,
    out: tl.tensor,
    centre: tl.tensor,
    rates: tl.tensor,
    WIDTH: tl.constexpr,
    AGENTS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """One program sums `COLUMNS` columns over one run of agents."""
    program, groups = tl.program_id(0).to(tl.int64), tl.cdiv(WIDTH, COLUMNS)
    run, columns = program // groups, program % groups * COLUMNS + tl.arange(0, COLUMNS)
    is_column = columns < WIDTH
    middle, rate = tl.load(centre + columns, is_column, 0), tl.load(rates + columns, is_column, 0)
    firsts = tl.zeros([AGENTS, COLUMNS], tl.float32)
    seconds = tl.zeros([AGENTS, COLUMNS], tl.float32)
    start, end = tl.load(ends + run), tl.load(ends + run + 1)
    while start < end:
        agents = start + tl.arange(0, AGENTS)[:, None]
        is_there = (agents < end) & is_column[None, :]
        given = tl.load(values + agents * WIDTH + columns[None, :], is_there, 0).to(tl.float64)
        standard = tl.where(is_there, (given - middle[None, :]) * rate[None, :], 0)
        bounded = tl.minimum(tl.maximum(standard, -_FARTHEST), _FARTHEST)
        rounded = (bounded + 0 * standard).to(tl.float32)  # Infinity becomes NaN.
        squashed = rounded * tl.rsqrt(1 + rounded * rounded * _SOFTNESS)
        weighted = squashed
        if weights is not None:
            weighted *= tl.load(weights + agents, agents < end, 0).to(tl.float32)
        firsts += weighted
        seconds += weighted * squashed
        start += AGENTS
    tl.store(out + 2 * run * WIDTH + columns, tl.sum(firsts, 0), is_column)
    tl.store(out + (2 * run + 1) * WIDTH + columns, tl.sum(seconds, 0), is_column)


def constants(width: int) -> dict[str, Any]:
    columns = min(triton.next_power_of_2(width), _MOST_COLUMNS)
    return {"WIDTH": width, "AGENTS": _TILE // columns, "COLUMNS": columns, "num_warps": 4}


def moment_sums(
    values: Tensor, offsets: np.ndarray, weights: Tensor | None, centre: Tensor, scales: Tensor
) -> Tensor:
    """See `moments_torch.moment_sums`."""
    width, rates = len(centre), torch.reciprocal(scales)
    fixed = constants(width)

    def write(ends: Tensor, out: Tensor) -> None:
        programs = len(out) * triton.cdiv(width, fixed["COLUMNS"])
        launch(sum_powers, programs, values, weights, ends, out, centre, rates, **fixed)

    return sum_in_runs(offsets, 2 * width, values.device, write)
