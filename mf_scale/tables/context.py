"""Converts the argument `context` of a prediction to a table."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from mf_scale.data.arrays import to_numpy
from mf_scale.data.schema import Layout
from mf_scale.errors import InputError
from mf_scale.runtime.text import folded, listed
from mf_scale.tables.formats.frames import as_frame
from mf_scale.tables.formats.source import Source
from mf_scale.tables.names import not_found


def is_table(given: Any) -> bool:
    kinds = str | os.PathLike | pd.DataFrame | Mapping
    is_arrow = hasattr(given, "__arrow_c_stream__") and hasattr(given, "columns")
    return isinstance(given, kinds) or is_arrow


def are_tables(given: Any) -> bool:
    return isinstance(given, list | tuple) and bool(given) and all(map(is_table, given))


def is_array(context: Any) -> bool:
    """Return whether the context has no column names. A list of text holds categories, not paths."""
    is_named = is_table(context) or isinstance(context, pd.Series)
    return not (is_named or (are_tables(context) and not isinstance(context[0], str)))


def as_table(context: Any, layout: Layout) -> Any:
    """Return the context in a form that `Source` reads, and refuse one that the model cannot use."""
    if isinstance(context, pd.Series):
        context = _from_series(context, layout)
    if isinstance(context, Mapping):
        context = as_frame(context, "context", layout.names)
    if isinstance(context, pd.DataFrame) and isinstance(context.index, pd.DatetimeIndex):
        context = context.rename_axis(context.index.name or layout.step)
    if is_array(context):
        return _from_array(to_numpy(context), layout)
    table, wanted = Source.of(context, "context", layout), layout.context + layout.mask_columns
    if not table.has(layout.step):  # A log's table of steps is accepted even if it is not needed.
        _require_use(wanted)
        if not table.header:
            raise InputError(f"context is empty; give {listed(wanted)}, or leave it out.")
        for name in wanted:
            table.require_no_near_miss(name)
        if not any(map(table.has, wanted)):
            raise not_found(wanted[0], table.header, table.header_location)
    return context


def unnamed_index(table: Any) -> np.ndarray | None:
    """Return a DataFrame's unnamed index if it holds numbers other than the rows' positions."""
    if not isinstance(table, pd.DataFrame) or table.index.names != [None]:
        return None
    index = table.index.to_numpy()
    is_own = index.dtype.kind in "iuf" and (index != np.arange(len(index))).any()
    return index if is_own else None


def _from_series(series: pd.Series, layout: Layout) -> Any:
    """Read a Series as one row if its index names columns, and as one column otherwise."""
    known = set(map(folded, layout.names))
    if any(folded(str(label)) in known for label in series.index):
        return series.to_dict()
    if len(layout.context) == 1 and folded(str(series.name)) not in known:
        return series.to_frame(layout.context[0])
    return series.to_numpy() if series.name is None else series.to_frame()


def _from_array(array: np.ndarray, layout: Layout) -> pd.DataFrame:
    _require_use(wanted := layout.context)
    if array.ndim < 2 and array.size % len(wanted) == 0:
        array = array.reshape(-1, len(wanted))
    if array.ndim != 2 or array.shape[1] != len(wanted) or not array.size:
        raise InputError(
            f"context has shape {array.shape}; give one row per population, with the columns "
            f"{listed(wanted)}."
        )
    return pd.DataFrame(array, columns=list(wanted))


def _require_use(wanted: tuple[str, ...]) -> None:
    if not wanted:
        raise InputError("context is given, but the model was fitted without; leave it out.")
