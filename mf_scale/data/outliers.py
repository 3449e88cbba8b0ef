"""Finds the few values that lie so far from the rest that they would dominate a fit.

A glitch and a real rare event look alike, so a fit that they would steer asks which they are. The
far values of a heavy tail are told apart by the gaps between the values that come next.
"""

import math
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from mf_scale.data.arrays import to_numpy
from mf_scale.errors import InputError
from mf_scale.runtime import mapped
from mf_scale.runtime.blocks import spans
from mf_scale.runtime.options import one_of
from mf_scale.runtime.threads import in_parallel

# Each of these is how many times as far from the median as the next value.
_NOTABLE, _GLITCH, _REMOTE = 3, 10, 100
_CHANCE = 1e-4  # Of refusing a column whose tail is a power law.
_FEWEST_UNUSUAL, _FEWEST_TO_DOUBT, _MOST_SHARE = 5, 25, 0.1
_FAR = 8  # In the distance from the median that all but the square root of the rows stay within.
_CODE = re.compile(r"-?9{3,}(\.9+)?")  # As files write a missing value.
_PRICE = re.compile(r"[\d.]*9")
_BLOCK, _BLOCKS_AT_ONCE = 2**20, 8


class Far(NamedTuple):
    """The `worst` row of a `number` of far ones, its value, and the range of the others.

    If they are not `clear`, they are only worth a warning.
    """

    worst: int
    value: float
    number: int
    low: float
    high: float
    is_clear: bool = True

    @classmethod
    def of(cls, values: np.ndarray, rows: np.ndarray, is_clear: bool = True) -> "Far":
        rest, value = np.delete(values, rows), float(values[rows[0]])
        return cls(int(rows[0]), value, len(rows), float(rest.min()), float(rest.max()), is_clear)

    def described(self, where: str, noun: str) -> str:
        others = "the others" if self.number == 1 else f"all but {self.number:,}"
        return (
            f"{where} has the {noun} {self.value:.12g}, while {others} lie between "
            f"{self.low:.4g} and {self.high:.4g}"
        )

    def refusal(self, where: str, noun: str) -> InputError:
        return InputError(
            f"{self.described(where, noun)}, so it would dominate the result; correct or drop such "
            "rows, or give outliers='keep' if they are real."
        )


def keeps_outliers(option: Any) -> bool:
    return one_of("outliers", option, ("refuse", "keep")) == "keep"


def refuse_far_values(table: Any, noun: str, locate: Callable[[int, int], str]) -> None:
    """`table` is (n, c), and may be mapped. `locate` names a row and a column."""
    blocks, chance = _blocks(table)

    def screen(rows: slice) -> None:
        for column, values in enumerate(_read(table, rows).T):
            clear = (g for g in _gaps(values) if g.is_clear(_GLITCH * len(g.rows), chance))
            if far := _coded(values) or next((Far.of(values, gap.rows) for gap in clear), None):
                raise far.refusal(locate(rows.start + far.worst, column), noun)

    in_parallel(screen, blocks, _BLOCKS_AT_ONCE)


def refuse_far_weights(weights: np.ndarray, locate: Callable[[int], str]) -> None:
    """Those of a rare class only match the others together, and a survey's stratum has many rows."""
    for gap in _gaps(weights, centre=0.0):
        is_clear = gap.is_clear(_GLITCH * len(gap.rows) ** 2, _CHANCE)
        if is_clear and weights[gap.rows].sum() > 0.9 * weights.sum():
            far = Far.of(weights, gap.rows)
            raise far.refusal(locate(far.worst), "weight")


def far_rewards(rewards: Any, terminal: np.ndarray | None = None) -> Far | None:
    """Clear glitches, or else the first doubt. `rewards` may be mapped."""
    doubt, (blocks, chance) = None, _blocks(rewards)
    for rows in blocks:
        block = _read(rewards, rows)
        ends = np.zeros(len(block), bool) if terminal is None else terminal[rows]
        for far in _far_rewards(block, ends, chance):
            if far.is_clear:
                return far._replace(worst=rows.start + far.worst)
            doubt = doubt or far._replace(worst=rows.start + far.worst)
    return doubt


def screen_rewards(far: Far | None, locate: Callable[[int], str]) -> list[str]:
    """Refuses clear glitches, and returns a warning's text for the others."""
    if far is None:
        return []
    if far.is_clear:
        raise far.refusal(locate(far.worst), "reward")
    return [
        f"Extreme rewards: {far.described(locate(far.worst), 'reward')}. So few can steer the whole "
        "policy. Correct or drop them if they are errors, and otherwise log more such events."
    ]


def reined(values: Tensor, reach: Tensor | float) -> Tensor:
    """Unchanged within `reach` of zero, and never past twice that.

    Beside one huge point, the distances between the others would be lost to rounding.
    """
    size = values.abs()
    return values.where(size <= reach, values.sign() * reach * (2 - reach / size))


def without_remote(table: np.ndarray) -> np.ndarray:
    """(n,) or (n, c), with its few remote cells at their column's median, so that they set no scale."""
    result = table
    for column, values in enumerate(np.atleast_2d(table.T)):
        if remote := [gap.rows for gap in _gaps(values) if gap.ratio > _REMOTE]:
            result = table.copy() if result is table else result
            np.atleast_2d(result.T)[column, remote[-1]] = np.median(values)
    return result


class _Gap(NamedTuple):
    """The `rows` beyond it, the farthest first, lie `ratio` times as far out as the next.

    Attributes:
        below: the distances of all other rows, in falling order and without the zeros.
    """

    rows: np.ndarray
    ratio: float
    below: np.ndarray

    def is_clear(self, ratio: float, chance: float) -> bool:
        """Whether it is wider than `ratio`, and less likely than `chance` in a tail like the rest."""
        if self.ratio <= ratio or len(self.below) < _FEWEST_UNUSUAL:
            return False
        # In a power law, the logarithms of the gaps times their ranks are alike and exponential.
        count = max(math.isqrt(len(self.below)), min(len(self.below) // 2, 10))
        gaps = float(-np.diff(np.log(self.below[: count + 1])) @ (2 + np.arange(count)))
        return bool((gaps / (gaps + math.log(self.ratio))) ** count < chance)

    @property
    def is_notable(self) -> bool:
        place = math.isqrt(count := len(self.rows) + len(self.below)) - len(self.rows)
        is_judged = count >= _FEWEST_UNUSUAL and place >= 0
        return is_judged and bool(self.ratio * self.below[0] > _FAR * self.below[place])


def _gaps(values: np.ndarray, centre: float | None = None) -> Iterator[_Gap]:
    """The notable gaps that have only a few values beyond them, from the outside in."""
    values = values.astype(np.float64, copy=False)
    distances = np.abs(values - (np.median(values) if centre is None else centre))
    # If most values are equal, the others are the signal and set the scale.
    ranked = np.sort(distances[distances > 1e-9 * np.abs(values)])[::-1]
    top = ranked[: max(int(_MOST_SHARE * len(values)), 1) + 1]
    kinds = np.cumsum(top[:-1] > top[1:])
    for last in np.flatnonzero((top[:-1] / _NOTABLE > top[1:]) & (kinds**2 <= len(ranked))):
        rows = np.flatnonzero(distances >= top[last])
        ratio = float(top[last]) / float(top[last + 1])
        yield _Gap(rows[np.argsort(-distances[rows], kind="stable")], ratio, ranked[last + 1 :])


def _coded(values: np.ndarray) -> Far | None:
    """A code such as -9999 that stands apart is a glitch, however often and in whatever tail."""
    for end in (values.min(), values.max()):
        if _CODE.fullmatch(_written(end)) and len(rest := values[values != end]) > len(values) / 2:
            if end > 0 and all(_PRICE.fullmatch(_written(k)) for k in np.unique(rest) if k):
                continue
            # If the rest has only a few levels, its median may be the nearest of them.
            nearest, centre = rest.max() if end > 0 else rest.min(), np.median(rest)
            reach = abs(nearest - centre) or np.ptp(rest)
            if reach and abs(end - centre) > _NOTABLE * reach:
                return Far.of(values, np.flatnonzero(values == end))
    return None


def _written(value: float) -> str:
    """As it was typed, even if it has since been stored in float32."""
    return f"{value:.7g}" if abs(value) < 1e6 else f"{value:.12g}"


def _far_rewards(rewards: np.ndarray, ends: np.ndarray, chance: float) -> Iterator[Far]:
    if far := _coded(rewards):
        yield far
    # An episode's end often has its own, larger scale of reward, such as a prize.
    inner = np.flatnonzero(~ends)
    found = [(inner, gap, _GLITCH) for gap in (_gaps(rewards[inner]) if len(inner) else ())]
    for gap in _gaps(rewards) if ends.any() else ():
        if len(gap.rows) ** 2 < ends.sum():
            found.append((np.arange(len(rewards)), gap, _REMOTE))
    for rows, gap, ratio in found:
        # The more often it happens, the more a disaster or a prize is to be believed.
        is_clear = gap.is_clear(ratio * len(gap.rows) ** 2, chance)
        if len(beyond := rows[gap.rows]) > 1 and ends[beyond].all() and ends.mean() < 0.5:
            is_clear &= bool(np.ptp(rewards[beyond]))  # One prize, won several times.
        if is_clear or (gap.is_notable and len(rewards) >= _FEWEST_TO_DOUBT):
            far = Far.of(rewards[rows], gap.rows, is_clear)
            yield far._replace(worst=int(rows[far.worst]))


def _blocks(table: Any) -> tuple[list[slice], float]:
    """Even blocks of rows, and the share of the chance that each column of one gets."""
    columns = math.prod(table.shape[1:])
    count = math.ceil(len(table) / max(_BLOCK // columns, 2**12))
    return list(spans(len(table), math.ceil(len(table) / count))), _CHANCE / (count * columns)


def _read(table: Any, rows: slice) -> np.ndarray:
    return to_numpy(mapped.read(table, rows)).astype(np.float64, copy=False)
