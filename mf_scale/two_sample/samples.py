"""Two samples with the same columns, which are read a block of rows at a time."""

import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mf_scale.data.arrays import Array, to_floats, to_numpy
from mf_scale.data.names import Names, are_default, names_of, order_of, without_index
from mf_scale.errors import InputError
from mf_scale.runtime import mapped
from mf_scale.runtime.blocks import spans
from mf_scale.runtime.devices import CPU
from mf_scale.runtime.transfers import send
from mf_scale.two_sample.cells import MISSING, as_cells

_PILOT_ROWS, _NUMBERS_AT_ONCE = 4096, 2**20


@dataclass(frozen=True, eq=False)
class Samples:
    """Cells are as in `cells.py`.

    Attributes:
        columns: the names of a DataFrame's columns, or else their positions.
        has_labels: for each column, whether any of its cells is text or missing.
        edits: these are applied to all rows as they are read.
    """

    x: Array
    y: Array
    columns: list[Any]
    has_labels: np.ndarray
    edits: tuple[Callable[[Tensor], Tensor], ...] = ()

    @classmethod
    def of(cls, x: Any, y: Any) -> "Samples":
        labels = {str(each): each for each in getattr(x, "columns", ())}
        x, names, x_dtypes = _table("x", x, None)
        y, names, y_dtypes = _table("y", y, names)
        if x.shape[1] != y.shape[1]:
            raise InputError(
                f"x has {x.shape[1]} columns, but y has {y.shape[1]}; give both the same ones."
            )
        for name, rows in (("x", x), ("y", y)):
            if len(rows) < 2:
                raise InputError(f"{name} has fewer than two rows; give a larger sample.")
        columns: list[Any] = list(range(x.shape[1]))
        if names and not are_default(names) and len(set(names)) == len(names):
            columns = [labels.get(name, name) for name in names]
        samples = cls(x, y, columns, _has_labels(x) | _has_labels(y))
        if samples.has_labels.any():
            samples = samples.edited(
                lambda rows: rows.double().nan_to_num(MISSING, MISSING, MISSING)
            )
        return samples._in_one_precision(np.array([x_dtypes, y_dtypes]))

    @property
    def both(self) -> tuple[Array, Array]:
        return self.x, self.y

    def edited(self, edit: Callable[[Tensor], Tensor]) -> "Samples":
        return replace(self, edits=(*self.edits, edit))

    def blocks(self, rows: Array, device: torch.device) -> Iterator[Tensor]:
        return map(self._edit, _blocks(rows, device))

    def pilot(self, seed: int) -> np.ndarray:
        """Rows from both samples alike, so that nothing chosen from them can tell the two apart."""
        first, count = len(self.x), len(self.x) + len(self.y)
        rows = np.random.default_rng([seed, 20]).choice(
            count, min(count, _PILOT_ROWS), replace=False
        )
        parts = (self.x, rows[rows < first]), (self.y, rows[rows >= first] - first)
        return np.concatenate([self._take(*each) for each in parts])

    def spaced(self, rows: Array, stride: int | None = None) -> np.ndarray:
        """A few thousand evenly spaced rows from the start. By default they span the sample."""
        stride = stride or widest_stride(rows)
        return self._take(rows, np.arange(0, min(len(rows), stride * _PILOT_ROWS), stride))

    def _take(self, rows: Array, numbers: np.ndarray) -> np.ndarray:
        return self._edit(to_floats(mapped.gather(rows, numbers)).to(CPU)).double().numpy()

    def _edit(self, block: Tensor) -> Tensor:
        for edit in self.edits:
            block = edit(block)
        return block

    def _in_one_precision(self, dtypes: np.ndarray) -> "Samples":
        """Round each column as the coarser sample has it, since rounding is no difference."""
        # Numbers often come back from float32 storage as float64, so the values decide that case.
        seen = (torch.from_numpy(self.spaced(rows)) for rows in self.both)
        is_single = [((each.float() == each) | (each >= MISSING)).all(0).numpy() for each in seen]
        samples = self
        for dtype, (in_x, in_y) in (
            (torch.float32, is_single),
            (torch.float16, dtypes == "float16"),
            (torch.bfloat16, dtypes == "bfloat16"),
        ):
            if (differs := in_x != in_y).any():
                samples = samples.edited(partial(_rounded, dtype, torch.from_numpy(differs)))
        return samples


def widest_stride(rows: Array) -> int:
    return -(-len(rows) // _PILOT_ROWS)


def _rounded(dtype: torch.dtype, is_chosen: Tensor, block: Tensor) -> Tensor:
    rounded = block.to(dtype).to(block.dtype)
    return torch.where(is_chosen.to(block.device) & rounded.isfinite(), rounded, block)


def _blocks(rows: Array, device: torch.device) -> Iterator[Tensor]:
    for span in spans(len(rows), max(_NUMBERS_AT_ONCE // rows.shape[1], 1)):
        yield send(to_floats(mapped.read(rows, span)), device)


def _has_labels(rows: Array) -> np.ndarray:
    device = rows.device if isinstance(rows, Tensor) else CPU
    sums = torch.stack([each.sum(0) for each in _blocks(rows, device)]).double()
    return ~to_numpy(sums.abs().amax(0) < MISSING)


def _table(name: str, given: Any, wanted: Names) -> tuple[Array, Names, list[str]]:
    """The cells, and the names and dtypes of their columns, which come in the `wanted` order."""
    if isinstance(given := without_index(given), Iterator):
        return _spooled(name, given, wanted)
    (cells, dtypes), names = as_cells(name, given), names_of(given)
    if order := order_of(names, wanted, name):
        for k, extra in enumerate(names or ()):
            if k not in order and set(np.unique(to_numpy(cells[:, k]))) == {0, 1}:
                raise InputError(
                    f"only {name} has the 0/1 column {extra!r}, which may be a new category; give "
                    "categories as one column of text, or give both samples the same columns."
                )
        cells, dtypes = cells[:, order], [dtypes[k] for k in order]
    return cells, wanted or names, dtypes


def _spooled(name: str, chunks: Iterator[Any], wanted: Names) -> tuple[Array, Names, list[str]]:
    """The scales and the groups depend on all rows, so chunks wait in a temporary file."""
    spool, width = None, 0
    for number, chunk in enumerate(chunks):
        rows, wanted, dtypes = _table(f"chunk {number} of {name}", chunk, wanted)
        width = width or rows.shape[1]
        if rows.shape[1] != width:
            raise InputError(f"the chunks of {name} differ in their columns; give all the same.")
        spool = spool or mapped.Spool(Path(tempfile.gettempdir()), (width,), np.float64)
        spool.append(to_numpy(rows))
    if spool is None:
        raise InputError(f"{name} gave no chunks; give an iterator that has not been used up.")
    return spool.finish(), wanted, dtypes
