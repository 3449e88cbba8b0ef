"""Feature sums on a GPU: projection, hardware sine and cosine, and the ragged sum in one kernel."""

import math
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice

from mf_scale.backends.setup.triton_setup import launch
from mf_scale.backends.sums.runs import sum_in_runs

# A warp takes 1 to 8 frequencies per thread, so the first columns' frequencies fit in registers.
_FEWEST_WAVES, _MOST_WAVES, _MOST_HELD_COLUMNS = 32, 256, 8
_BATCH = tl.constexpr(32)  # Agents per partial sum. A long float32 sum loses accuracy.
_REACH = tl.constexpr(32.0)  # A float32 phase is accurate enough up to this many turns.
_TURN = tl.constexpr(2 * math.pi)
# Adding and subtracting this rounds a float32. `rint` would compete with the sines for hardware.
_ROUNDER = tl.constexpr(1.5 * 2**23)
_IS_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def _cos_sin(turns: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    angles = (turns - ((turns + _ROUNDER) - _ROUNDER)) * _TURN
    if _IS_INTERPRETED:
        return tl.cos(angles), tl.sin(angles)
    return libdevice.fast_cosf(angles), libdevice.fast_sinf(angles)


@triton.jit
def _far_turns(
    agent: tl.tensor,
    centre: tl.tensor,
    exact: tl.tensor,
    count: tl.tensor,
    is_wave: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """One agent's phases, reduced in float64."""
    turns = tl.zeros(is_wave.shape, tl.float64)
    for column in range(WIDTH):
        centred = tl.load(agent + column).to(tl.float64) - tl.load(centre + column)
        turns += centred * tl.load(exact + column * count, is_wave, 0)
    return (turns - tl.floor(turns + 0.5)).to(tl.float32)


@triton.jit
def _column(
    column: tl.tensor,
    origin: tl.tensor,
    top: tl.tensor,
    rounded: tl.tensor,
    count: tl.tensor,
    is_wave: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    rates = tl.load(rounded + column * count, is_wave, 0)
    return tl.load(origin + column), tl.load(top + column), rates


@triton.jit
def _add_column(
    turns: tl.tensor, reach: tl.tensor, value: tl.tensor, column: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The phases with one more column, and a bound on their size."""
    scaled = ((tl.load(value) - column[0]) * column[1]).to(tl.float32)
    return turns + scaled * column[2], reach + tl.abs(scaled)


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["values", "weights"])
def sum_waves(
    values: tl.tensor,
    weights: tl.tensor,
    ends: tl.tensor,
    out: tl.tensor,
    centre: tl.tensor,
    exact: tl.tensor,
    origin: tl.tensor,
    top: tl.tensor,
    rounded: tl.tensor,
    start_phases: tl.tensor,
    count: tl.int64,
    WIDTH: tl.constexpr,
    HELD: tl.constexpr,
    WAVES: tl.constexpr,
) -> None:
    """One program sums `WAVES` of the `count` frequencies over one run of agents."""
    program, groups = tl.program_id(0).to(tl.int64), tl.cdiv(count, WAVES)
    run, waves = program // groups, program % groups * WAVES + tl.arange(0, WAVES)
    is_wave = waves < count
    at_origin = tl.load(start_phases + waves, is_wave, 0)
    held: tl.tuple = ()
    for column in tl.static_range(HELD):
        held += (_column(column, origin, top, rounded + waves, count, is_wave),)
    cosines, sines = tl.zeros([WAVES], tl.float32), tl.zeros([WAVES], tl.float32)
    agent, end = tl.load(ends + run), tl.load(ends + run + 1)
    while agent < end:
        batch_cosines, batch_sines = tl.zeros_like(cosines), tl.zeros_like(sines)
        batch_end = tl.minimum(agent + _BATCH, end)
        while agent < batch_end:
            state, turns, reach = values + agent * WIDTH, at_origin, tl.zeros([], tl.float32)
            for column in tl.static_range(HELD):
                turns, reach = _add_column(turns, reach, state + column, held[column])
            for other in range(HELD, WIDTH):
                loaded = _column(other, origin, top, rounded + waves, count, is_wave)
                turns, reach = _add_column(turns, reach, state + other, loaded)
            if reach > _REACH:
                turns = _far_turns(state, centre, exact + waves, count, is_wave, WIDTH)
            cos, sin = _cos_sin(turns)
            if weights is not None:
                weight = tl.load(weights + agent).to(tl.float32)
                cos, sin = cos * weight, sin * weight
            batch_cosines += cos
            batch_sines += sin
            agent += 1
        cosines += batch_cosines
        sines += batch_sines
    tl.store(out + 2 * run * count + waves, cosines, is_wave)
    tl.store(out + (2 * run + 1) * count + waves, sines, is_wave)


def constants(width: int, count: int = _MOST_WAVES) -> dict[str, Any]:
    waves = min(max(triton.next_power_of_2(count), _FEWEST_WAVES), _MOST_WAVES)
    return {"WIDTH": width, "HELD": min(width, _MOST_HELD_COLUMNS), "WAVES": waves, "num_warps": 1}


def feature_sums(
    values: Tensor, offsets: np.ndarray, weights: Tensor | None, centre: Tensor, frequencies: Tensor
) -> Tensor:
    """See `FeatureSums`."""
    (width, count), exact = frequencies.shape, frequencies.contiguous()
    # Agents are centred in their own dtype. The centre's rounding error becomes a starting phase.
    origin = centre.to(values.dtype)
    missed = (origin - centre) @ exact
    # Scaled by each column's highest frequency, both factors fit float32 whatever the units.
    top = exact.abs().amax(1).to(values.dtype).clamp_min(torch.finfo(values.dtype).tiny)
    near = origin, top, (exact / top[:, None]).float(), (missed - missed.round()).float()
    tables, fixed = (centre, exact, *near), constants(width, count)

    def write(ends: Tensor, out: Tensor) -> None:
        programs = len(out) * triton.cdiv(count, fixed["WAVES"])
        launch(sum_waves, programs, values, weights, ends, out, *tables, count, **fixed)

    return sum_in_runs(offsets, 2 * count, values.device, write)
