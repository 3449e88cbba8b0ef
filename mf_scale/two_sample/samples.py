"""Two samples with the same columns, which are read a block of rows at a time."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mf_scale.data.arrays import Array, as_numbers, require_finite, to_floats, to_numpy
from mf_scale.data.names import Names, are_default, names_of, order_of, without_index
from mf_scale.embedding.pilot import Pilot
from mf_scale.errors import InputError
from mf_scale.runtime import mapped
from mf_scale.runtime.blocks import spans

_PILOT_ROWS, _NUMBERS_AT_ONCE = 4096, 2**20


class Samples(NamedTuple):
    """`columns` holds the names of a DataFrame's columns, or else their positions."""

    x: Array
    y: Array
    columns: list[Any]

    @classmethod
    def of(cls, x: Any, y: Any) -> "Samples":
        labels = {str(each): each for each in getattr(x, "columns", ())}
        x, names = _rows("x", x, None)
        y, names = _rows("y", y, names)
        if x.shape[1] != y.shape[1]:
            raise InputError(
                f"x has {x.shape[1]} columns, but y has {y.shape[1]}; give both the same ones."
            )
        for name, rows in (("x", x), ("y", y)):
            if len(rows) < 2:
                raise InputError(f"{name} has fewer than two rows; give a larger sample.")
            require_finite(name, rows)
        if not names or are_default(names) or len(set(names)) < len(names):
            return cls(x, y, list(range(x.shape[1])))
        return cls(x, y, [labels.get(name, name) for name in names])

    def pilot(self, seed: int) -> Pilot:
        """Rows from both samples alike, so that nothing chosen from them can tell the two apart."""
        first, count = len(self.x), len(self.x) + len(self.y)
        rows = np.random.default_rng([seed, 20]).choice(
            count, min(count, _PILOT_ROWS), replace=False
        )
        parts = (self.x, rows[rows < first]), (self.y, rows[rows >= first] - first)
        pooled = np.concatenate(
            [to_numpy(mapped.gather(*each)) for each in parts], dtype=np.float64
        )
        return Pilot(pooled[None], np.ones(1))


def blocks_of(rows: Array, device: torch.device) -> Iterator[Tensor]:
    for span in spans(len(rows), max(_NUMBERS_AT_ONCE // rows.shape[1], 1)):
        yield to_floats(mapped.read(rows, span)).to(device)


def _rows(name: str, given: Any, wanted: Names) -> tuple[Array, Names]:
    """An (n, d) array with its columns in the `wanted` order, and their names."""
    if isinstance(given := without_index(given), Iterator):
        return _spooled(name, given, wanted)
    rows, names = as_numbers(name, given), names_of(given)
    if rows.ndim not in (1, 2) or 0 in rows.shape[1:]:
        raise InputError(
            f"{name} has shape {tuple(rows.shape)}; give (rows, columns), or an iterator of such chunks."
        )
    if order := order_of(names, wanted, name):
        rows = rows[:, order]
    return rows[:, None] if rows.ndim == 1 else rows, wanted or names


def _spooled(name: str, chunks: Iterator[Any], wanted: Names) -> tuple[Array, Names]:
    """The scales and the groups depend on all rows, so chunks wait in a temporary file."""
    spool, width = None, 0
    for number, chunk in enumerate(chunks):
        rows, wanted = _rows(f"chunk {number} of {name}", chunk, wanted)
        width = width or rows.shape[1]
        if rows.shape[1] != width:
            raise InputError(f"the chunks of {name} differ in their columns; give all the same.")
        spool = spool or mapped.Spool(Path(tempfile.gettempdir()), (width,), np.float64)
        spool.append(to_numpy(rows))
    if spool is None:
        raise InputError(f"{name} gave no chunks; give an iterator that has not been used up.")
    return spool.finish(), wanted
