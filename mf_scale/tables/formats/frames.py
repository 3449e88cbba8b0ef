"""Reads pandas DataFrames. The named levels of the index count as columns."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from enum import Enum
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.api.types import is_list_like

from mf_scale.data.schema import Layout
from mf_scale.errors import DataWarning, InputError, warn
from mf_scale.runtime.blocks import spans
from mf_scale.runtime.text import folded
from mf_scale.tables.formats.part import RawBlock, TablePart
from mf_scale.tables.guessing.labels import canonical


class Frame(TablePart):
    def __init__(self, frame: pd.DataFrame, name: str) -> None:
        self.name, self._frame = name, frame
        self.header = [str(column) for column in frame.columns]
        self._levels = [
            level
            for level, label in enumerate(frame.index.names)
            if label is not None and str(label) not in self.header
        ]
        self.header += [str(frame.index.names[level]) for level in self._levels]

    def read(self, columns: Sequence[int], rows: int) -> Iterator[RawBlock]:
        for span in spans(len(self._frame), rows):
            part = self._frame.iloc[span]
            arrays = [_to_arrow(self._column(part, position)) for position in columns]
            yield np.arange(span.start, span.stop), arrays

    def _column(self, part: pd.DataFrame, position: int) -> pd.Series:
        if position < part.shape[1]:
            return part.iloc[:, position]
        return pd.Series(part.index.get_level_values(self._levels[position - part.shape[1]]))


def with_records_joined(given: Any, layout: Layout) -> Any:
    """Turn a list of dicts into one DataFrame if each dict is a row, and not a table of columns."""
    if not isinstance(given, list | tuple) or not given:
        return given
    if not all(isinstance(each, Mapping) for each in given):
        return [with_records_joined(each, layout) for each in given]
    frame = pd.DataFrame(list(given))

    def lists_in(*names: str | None) -> list[list[Any]]:
        columns = (frame[name] for name in _among(frame, names))
        found = ([*filter(is_list_like, each)] for each in columns if each.dtype == object)
        return [each for each in found if each]

    keys = *layout.episode, layout.step
    if lists_in(*keys, layout.action, layout.reward, layout.terminal, layout.propensity):
        return given
    lists = lists_in(*layout.state, *layout.context)
    if not lists or layout.lists or layout.widths:
        return frame
    # A list in a state cell holds a step's agents, unless it looks like one agent's position.
    if any(len(set(map(len, each))) > 1 for each in lists):
        return given
    if all(isinstance(each[0], tuple) for each in lists):
        return frame
    if not (found := _among(frame, keys)) or not frame.duplicated(found).any():
        return given
    warn(
        "several dicts share a step, so a list in one is read as the columns of one agent; say so "
        "with lists='columns', or give lists='agents' if each item is an agent.",
        DataWarning,
    )
    return frame


def _among(labels: Iterable[Any], names: Iterable[str | None]) -> list[Any]:
    wanted = {folded(name) for name in names if name is not None}
    return [label for label in labels if folded(str(label)) in wanted]


def as_frame(columns: Mapping[Any, Any], argument: str, used: Sequence[str]) -> pd.DataFrame:
    """Convert a dict of columns. It is one row if the `used` ones all hold single values."""
    columns = {k: list(v) if isinstance(v, Iterator) else v for k, v in columns.items()}
    lengths = {k: len(v) for k, v in columns.items() if is_list_like(v)}
    needed = {lengths[label] for label in _among(columns, used) or columns if label in lengths}
    if not needed:
        return pd.DataFrame([columns])
    try:
        return pd.DataFrame(
            {k: v for k, v in columns.items() if k not in lengths or lengths[k] in needed}
        )
    except ValueError as error:
        raise InputError(f"{argument} is no table ({error}); give equal columns.") from None


def _to_arrow(column: pd.Series) -> pa.Array:
    if isinstance(column.dtype, pd.CategoricalDtype):
        levels, codes = _to_arrow(pd.Series(column.cat.categories)), column.cat.codes.to_numpy()
        levels = levels.dictionary_decode() if pa.types.is_dictionary(levels.type) else levels
        return pa.DictionaryArray.from_arrays(codes, levels, mask=codes < 0)
    if isinstance(column.dtype, pd.PeriodDtype):
        column = column.dt.to_timestamp()
    elif isinstance(column.dtype, pd.IntervalDtype):
        column = column.map(str, na_action="ignore")
    elif isinstance(column.dtype, pd.SparseDtype):
        column = pd.Series(np.asarray(column))
    if column.dtype == object and any(isinstance(cell, Enum) for cell in column.dropna()[:1]):
        return _to_arrow(column.map(_plain, na_action="ignore")).dictionary_encode()
    try:
        array = pa.array(column, from_pandas=True)
    except (pa.ArrowException, OverflowError):  # Cells of mixed types are read as text.
        texts = column.astype(object).map(_as_text, na_action="ignore")
        array = pa.array(texts, pa.string(), from_pandas=True)
    return array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array


def _as_text(cell: Any) -> str:
    return cell if isinstance(cell, str) else canonical(str(cell))


def _plain(cell: Any) -> Any:
    if not isinstance(cell, Enum):
        return cell
    return cell.value if isinstance(cell.value, str | int | float) else cell.name
