"""Feature sums on a CPU: projection, sine, cosine and the ragged sum in one compiled loop."""

from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from mf_scale.backends.cpu.compiling import compiled, inlined
from mf_scale.backends.cpu.lanes import LANES, load, remainder, store, zeros
from mf_scale.backends.sums.features_grid import Grid
from mf_scale.backends.sums.tasks import sum_in_parallel
from mf_scale.runtime.memory import aligned_zeros

_RUN = 128  # Agents summed in float32 before the sum moves to float64. It must be even.
_OUTLYING = 16  # A frequency this many times its column's median counts as high.
_WORTH_PLANNING = 1024  # Agents.
_REACH = 32.0  # A float32 phase is accurate enough up to this many turns.

# Minimax fits of sin(pi r) and cos(pi r) on |r| <= 1/2, good to 6e-7. Dividing out the leading
# coefficients saves work in the loop; they are multiplied back in after each population.
_SIN_LEAD, _COS_LEAD = -0.55463618, 0.21969786
_S0, _S1, _S2 = (c / _SIN_LEAD for c in (3.14158201, -5.16714287, 2.54189897))
_C0, _C1, _C2, _C3 = (c / _COS_LEAD for c in (0.99999994, -4.93479300, 4.05841208, -1.33188081))


class _Waves(NamedTuple):
    """The frequencies, laid out for the float64 loop and for the float32 loop."""

    centre: Any  # (d,)
    exact: Any  # (d, F) float64.
    top: Any  # (d,) each column's highest frequency.
    rounded: Any  # exact / top, which fits float32 in any units. Padded to a multiple of LANES.


class _Scratch(NamedTuple):
    run: Any  # (d, _RUN) float32 agents, centred and multiplied by `top`.
    run_weights: Any  # (_RUN,) float32.
    reach: Any  # (_RUN,) float32 bounds on the agents' phases.
    run_sums: Any  # (2, padded F) float32.
    sums: Any  # (2, padded F) float64: sin * sin and sin * cos of the half angles.
    turns: Any  # (F,) float64.


@inlined
def _accumulate(sin_sin: Any, sin_cos: Any, r: Any, weight: Any) -> tuple[Any, Any]:
    """Add one phase, reduced to |r| <= 1/2 turn. Half angles need shorter polynomials."""
    r2 = r * r
    sin = (((r2 + _S2) * r2 + _S1) * r2 + _S0) * r
    cos = (((r2 + _C3) * r2 + _C2) * r2 + _C1) * r2 + _C0
    weighted = sin * weight
    return sin_sin + weighted * sin, sin_cos + weighted * cos


@inlined
def _gather(agents: Any, waves: _Waves, scratch: _Scratch) -> None:
    """Centre in float64, and only then round to float32."""
    run, reach = scratch.run, scratch.reach
    for i in range(len(agents)):
        reach[i] = 0
    for column in range(agents.shape[1]):
        centre, top = waves.centre[column], waves.top[column]
        for i in range(len(agents)):
            run[column, i] = (agents[i, column] - centre) * top
        for i in range(len(agents)):
            reach[i] += abs(run[column, i])


@inlined
def _clear_slot(i: int, scratch: _Scratch) -> None:
    """Zero the agent at index `i` of the run, so that it adds nothing to the sums."""
    scratch.run_weights[i] = 0
    for column in range(len(scratch.run)):
        scratch.run[column, i] = 0


@inlined
def _add_run(count: int, frequencies: Any, scratch: _Scratch) -> None:
    """Add the gathered agents in float32, two at a time so that they share each load."""
    run, weights, _, run_sums, sums, _ = scratch
    width, padded = frequencies.shape
    if count % 2:
        _clear_slot(count, scratch)
    for start in range(0, padded, LANES):
        sin_sin = sin_cos = zeros()
        for agent in range(0, count, 2):
            i, k = np.uintp(agent), np.uintp(agent + 1)  # Unsigned indices skip numba's sign check.
            first = second = zeros()
            for column in range(width):
                frequency = load(frequencies, column * padded + start)
                first = first + run[column, i] * frequency
                second = second + run[column, k] * frequency
            sin_sin, sin_cos = _accumulate(sin_sin, sin_cos, remainder(first), weights[i])
            sin_sin, sin_cos = _accumulate(sin_sin, sin_cos, remainder(second), weights[k])
        store(run_sums, start, sin_sin)
        store(run_sums, padded + start, sin_cos)
    for row in range(2):
        for f in range(padded):
            sums[row, f] += run_sums[row, f]


@inlined
def _add_far(agent: Any, weight: float, waves: _Waves, scratch: _Scratch) -> None:
    """Add one agent in float64, because its phases are too large for float32."""
    turns, sums = scratch.turns, scratch.sums
    for f in range(len(turns)):
        turns[f] = 0
    for column in range(len(agent)):
        centred = agent[column] - waves.centre[column]
        for f in range(len(turns)):
            turns[f] += centred * waves.exact[column, f]
    for f in range(len(turns)):
        r = turns[f] - np.rint(turns[f])
        sums[0, f], sums[1, f] = _accumulate(sums[0, f], sums[1, f], r, weight)


@compiled("contract")
def _sum_populations(
    values: Any, offsets: Any, weights: Any, waves: _Waves, scratch: _Scratch, out: Any
) -> None:
    """Write each population's feature sums to `out`. An empty `weights` means all ones."""
    count, sums = waves.exact.shape[1], scratch.sums
    for population in range(len(offsets) - 1):
        total, end = 0.0, offsets[population + 1]
        for start in range(offsets[population], end, _RUN):
            agents = values[start : min(start + _RUN, end)]
            _gather(agents, waves, scratch)
            far = 0
            for i in range(len(agents)):
                weight = weights[start + i] if len(weights) else 1.0
                total += weight
                scratch.run_weights[i] = weight
                if not scratch.reach[i] <= _REACH:  # This is also true for NaN.
                    _add_far(agents[i], weight, waves, scratch)
                    _clear_slot(i, scratch)
                    far += 1
            if far < len(agents):
                _add_run(len(agents), waves.rounded, scratch)
        for f in range(count):
            out[population, f] = total - 2 * _SIN_LEAD * _SIN_LEAD * sums[0, f]
            sums[0, f] = 0
        for f in range(count):
            out[population, count + f] = 2 * _SIN_LEAD * _COS_LEAD * sums[1, f]
            sums[1, f] = 0


def _arrange(centre: np.ndarray, exact: np.ndarray) -> _Waves:
    width, count = exact.shape
    top = np.abs(exact).max(axis=1).clip(min=np.finfo(np.float64).tiny)
    rounded = aligned_zeros((width, -(-count // LANES) * LANES), np.float32)
    rounded[:, :count] = exact / top[:, None]
    return _Waves(centre, exact, top, rounded)


def _new_scratch(waves: _Waves) -> _Scratch:
    width, padded = waves.rounded.shape
    return _Scratch(
        np.zeros((width, _RUN), np.float32),
        np.zeros(_RUN, np.float32),
        np.zeros(_RUN, np.float32),
        np.zeros((2, padded), np.float32),
        np.zeros((2, padded)),
        np.zeros(waves.exact.shape[1]),
    )


def feature_sums(
    values: Tensor, offsets: np.ndarray, weights: Tensor | None, centre: Tensor, frequencies: Tensor
) -> Tensor:
    """See `FeatureSums`."""

    def summed(frequencies: Tensor) -> Tensor:
        if grid := Grid.plan(values, len(offsets) - 1, centre, frequencies):
            return grid.feature_sums(values, offsets, weights, _sum_directly)
        return _sum_directly(values, offsets, weights, centre, frequencies)

    if values.shape[0] < _WORTH_PLANNING:
        return _sum_directly(values, offsets, weights, centre, frequencies)
    sizes = np.abs(frequencies.numpy())
    # Each column's typical frequency is the median of those that are not zero.
    middle = (sizes.shape[1] - 1 + (sizes == 0).sum(axis=1, keepdims=True)) // 2
    typical = np.take_along_axis(np.sort(sizes, axis=1), middle, axis=1)
    is_high = (sizes > _OUTLYING * typical).any(axis=0)
    if is_high.all() or (sizes <= 4 * _OUTLYING * typical).all():
        return summed(frequencies)
    # Sum the few huge frequencies (as in Matern 1/2) apart, or every agent would need float64.
    sums = centre.new_empty(len(offsets) - 1, 2, len(is_high))
    for group in (is_high, ~is_high):
        sums[:, :, group] = summed(frequencies[:, group].contiguous()).unflatten(1, (2, -1))
    return sums.flatten(1)


def _sum_directly(
    values: Tensor, offsets: np.ndarray, weights: Tensor | None, centre: Tensor, frequencies: Tensor
) -> Tensor:
    waves, table = _arrange(centre.numpy(), frequencies.numpy()), values.numpy()
    weighting = np.empty(0) if weights is None else weights.numpy()

    def write(ends: np.ndarray, out: np.ndarray) -> None:
        _sum_populations(table, ends, weighting, waves, _new_scratch(waves), out)

    return sum_in_parallel(offsets, 2 * frequencies.shape[1], write)
