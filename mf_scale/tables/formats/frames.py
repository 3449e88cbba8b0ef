"""Reads pandas DataFrames. The named levels of the index count as columns."""

from collections.abc import Iterator, Mapping, Sequence
from enum import Enum
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from mf_scale.errors import InputError
from mf_scale.runtime.blocks import spans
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


def as_frame(columns: Mapping[Any, Any], argument: str) -> pd.DataFrame:
    """Convert a dict of columns. A dict of single values becomes one row."""
    try:
        index = None if any(map(np.ndim, columns.values())) else [0]
        return pd.DataFrame(dict(columns), index=index)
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
