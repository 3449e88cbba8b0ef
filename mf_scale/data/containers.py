"""Takes populations out of the containers that pandas, Polars and scikit-learn hand over."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from torch import Tensor


def unpacked(given: Any) -> Any:
    """A list of the populations in `given`, or `given` itself if it is an array or a table."""
    if isinstance(given, Mapping):
        are_tables = bool(given) and all(_axes(each) == 2 for each in given.values())
        return list(given.values()) if are_tables else given
    if hasattr(given, "shape"):
        return _cells(given) if hasattr(given, "__array__") else given
    is_table = isinstance(given, str | bytes) or hasattr(given, "__arrow_c_stream__")
    if is_table or not isinstance(given, Iterable):
        return given
    items = list(given)
    if not (items and all(map(_is_group, items))):
        return items
    return [group.to_frame() if hasattr(group, "to_frame") else group for _, group in items]


def without_keys(given: Any) -> Any:
    """`unpacked`, less the columns that a groupby is grouped by, which describe no agent."""
    groups = unpacked(given)
    if not type(given).__name__.endswith("GroupBy"):
        return groups
    keys = given.by if hasattr(given, "named_by") else [given.keys]  # Polars, or else pandas.
    keys = [key for each in keys for key in (each if isinstance(each, list) else [each])]
    names = {key for key in keys if isinstance(key, str | int)}
    return [each[[name for name in each.columns if name not in names]] for each in groups]


def _cells(array: Any) -> Any:
    """The cells of a Series or a single column, if they hold populations."""
    shape = tuple(array.shape)
    if isinstance(array, Tensor) or shape[1:] not in ((), (1,)) or shape[:1] in ((), (0,)):
        return array
    cells = array.to_list() if hasattr(array, "to_list") else np.asarray(array).reshape(-1)
    # A table's only column may hold each agent's position instead.
    return list(cells) if _axes(cells[0]) >= len(shape) else array


def _is_group(item: Any) -> bool:
    """Whether `item` is a key and its rows, as in a groupby or a dict's items."""
    return isinstance(item, tuple) and len(item) == 2 and _axes(item[0]) == 0 < _axes(item[1])


def _axes(item: Any) -> int:
    if isinstance(item, list):
        return 1 + (_axes(item[0]) if item else 0)
    return len(getattr(item, "shape", ()))
