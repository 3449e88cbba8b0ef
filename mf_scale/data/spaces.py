"""Gymnasium's action spaces, as a flat list of levers."""

from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from mf_scale.errors import InputError
from mf_scale.storage import Tree


class Range(NamedTuple):
    """A dial takes any number from `low` to `high`. Any other lever takes the whole ones."""

    low: float
    high: float
    is_dial: bool


def ranges_of(space: Any) -> list[Range]:
    if isinstance(space, spaces.Tuple) and len(space):
        return [each for part in space for each in ranges_of(part)]
    if isinstance(space, spaces.Box):
        low, high = space.low, space.high
    elif isinstance(space, spaces.Discrete):
        low, high = space.start, space.start + (space.n - 1)
    elif isinstance(space, spaces.MultiDiscrete):
        low, high = space.start, space.start + space.nvec - 1
    else:
        raise InputError(
            f"the action space is {space!r:.80}; give Gymnasium's Box, Discrete, MultiDiscrete or a "
            "Tuple of them."
        )
    ends = zip(np.ravel(low).tolist(), np.ravel(high).tolist(), strict=True)
    return [Range(*each, isinstance(space, spaces.Box)) for each in ends]


def to_action(space: Any, row: np.ndarray) -> Any:
    """The member of `space` with these values of its levers."""
    if not isinstance(space, spaces.Tuple):
        return row.astype(space.dtype).reshape(space.shape)[()]
    cuts = np.cumsum([len(ranges_of(part)) for part in space])[:-1]
    return tuple(map(to_action, space, np.split(row, cuts)))


def to_row(action: Any) -> np.ndarray:
    if isinstance(action, tuple | list):
        return np.concatenate(list(map(to_row, action)))
    return np.asarray(action, np.float64).reshape(-1)


def describe_space(space: Any) -> Tree:
    """For a file. Bounds are text, because JSON has no infinity."""
    ranges = ranges_of(space)
    if isinstance(space, spaces.Tuple):
        return {"parts": list(map(describe_space, space))}
    low, high, _ = ([*map(str, each)] for each in zip(*ranges, strict=True))
    kind = "Box" if ranges[0].is_dial else "MultiDiscrete" if space.shape else "Discrete"
    return {
        "kind": kind,
        "low": low,
        "high": high,
        "shape": [*space.shape],
        "dtype": space.dtype.name,
    }


def rebuild_space(tree: Tree) -> Any:
    if "parts" in tree:
        return spaces.Tuple(map(rebuild_space, tree["parts"]))
    dtype = tree["dtype"]
    texts = np.reshape([tree["low"], tree["high"]], (2, *tree["shape"]))
    ends = texts == "True" if dtype == "bool" else texts.astype(dtype)
    low, high = ends[0, ...], ends[1, ...]
    if tree["kind"] == "Box":
        return spaces.Box(low, high, dtype=dtype)
    if tree["kind"] == "Discrete":
        given = {} if dtype == "int64" else {"dtype": dtype}  # Gymnasium 1.0 has no other.
        return spaces.Discrete(int(high - low + 1), start=int(low), **given)
    return spaces.MultiDiscrete(high - low + 1, dtype, start=low)
