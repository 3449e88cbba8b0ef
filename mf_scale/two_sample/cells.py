"""A table of numbers, text and missing cells as one array.

Each text becomes a code that depends on that text alone, so samples and chunks need no shared
dictionary. The codes lie above all real measurements, and the least of them stands for a missing cell.
"""

from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy import sparse

from mf_scale.data.arrays import Array, as_numbers, require_plain
from mf_scale.errors import InputError
from mf_scale.tables.guessing.labels import as_seen

MISSING = 2.0**1000


def as_cells(name: str, given: Any) -> tuple[Array, list[str]]:
    """An (n, d) array, in which a missing cell may still be NaN, and the columns' own dtypes."""
    if isinstance(given, pd.Series):
        given = given.to_frame()
    elif np.ma.is_masked(given):
        given = pd.DataFrame(given)
    elif sparse.issparse(given):
        given = given.toarray()
    elif not isinstance(given, pd.DataFrame | np.ndarray | torch.Tensor):
        require_plain(name, given)
        given = np.asarray(given, dtype=None if hasattr(given, "__array__") else object)
    if given.ndim not in (1, 2) or 0 in given.shape[1:]:
        raise InputError(
            f"{name} has shape {tuple(given.shape)}; give (rows, columns), or an iterator of such chunks."
        )
    if isinstance(given, np.ndarray) and given.dtype.kind in "OSTU":
        given = pd.DataFrame(given, dtype=object)
    if not isinstance(given, pd.DataFrame):
        cells = as_numbers(name, given[:, None] if given.ndim == 1 else given)
        return cells, [str(cells.dtype).removeprefix("torch.")] * cells.shape[1]
    dtypes = [str(each) for each in given.dtypes]
    if set(dtypes) in ({"float32"}, {"float64"}):
        return given.to_numpy(), dtypes
    columns = [_coded(f"column {label!r} of {name}", each) for label, each in given.items()]
    return np.column_stack(columns), dtypes


def _coded(where: str, column: pd.Series) -> np.ndarray:
    if column.dtype.kind in "biuf":
        return column.to_numpy(np.float64, na_value=np.nan)
    if column.dtype.kind == "c":
        raise InputError(f"{where} holds complex values; give real numbers.")
    try:
        places, labels = pd.factorize(column)
    except TypeError as error:
        raise InputError(f"{where} holds more than numbers and text ({error}).") from None
    require_plain(where, labels := np.asarray(labels, dtype=object))
    numbers = pd.to_numeric(labels, errors="coerce").astype(np.float64)
    texts = pd.Series(labels[is_text := np.isnan(numbers)], dtype=object).map(str).map(as_seen)
    hashes = pd.util.hash_array(texts.to_numpy(object), categorize=False) % 2**40
    numbers[is_text] = np.where(texts == "", MISSING, MISSING * (1 + (hashes + 1) / 2**40))
    return np.append(numbers, MISSING)[places]
