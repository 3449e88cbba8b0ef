"""Takes populations out of the containers that pandas, Polars and scikit-learn hand over."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from mf_scale.errors import InputError


def unpacked(given: Any) -> Any:
    """A list of the populations in `given`, or `given` itself if it is an array or a table."""
    if _is_groupby(given):
        return [rows for _, rows in _groups(given)]
    if isinstance(given, Mapping):
        are_tables = bool(given) and all(_axes(each) == 2 for each in given.values())
        return list(given.values()) if are_tables else given
    if hasattr(given, "shape"):
        return _cells(given) if hasattr(given, "__array__") else given
    is_table = isinstance(given, str | bytes) or hasattr(given, "__arrow_c_stream__")
    if is_table or not isinstance(given, Iterable):
        return given
    items = list(given)
    return [rows for _, rows in _groups(items)] if all(map(_is_group, items)) else items


def without_keys(given: Any) -> Any:
    """`unpacked`, less the columns that a groupby is grouped by, which describe no agent."""
    if not _is_groupby(given) or not (groups := _groups(given)):
        return unpacked(given)

    def is_key(name: Any, place: int) -> bool:
        return all(set(rows[name].to_list()) == {key[place]} for key, rows in groups)

    key, first = groups[0]
    kept = [name for name in first.columns if not any(is_key(name, k) for k in range(len(key)))]
    return [rows[kept] for _, rows in groups]


def is_flat(given: Any) -> bool:
    """Whether `given` is one table or matrix of agents, and not several populations."""
    if isinstance(given, list | tuple):
        first: Any = given[0] if given else None
        is_row = isinstance(first, tuple) or _axes(first) == 1
        return is_row and all(map(np.isscalar, first))
    return _axes(given) == 2 and unpacked(given) is given


def require_same_order(populations: Any, y: Any) -> None:
    """Refuse a Series `y` whose index holds the keys of the `populations` in another order."""
    if not hasattr(y, "iloc") or not (_is_groupby(populations) or isinstance(populations, Mapping)):
        return
    keys = [*populations] if isinstance(populations, Mapping) else [k for k, _ in populations]
    keys = [key[0] if isinstance(key, tuple) and len(key) == 1 else key for key in keys]
    # A default index may hold the same numbers by chance.
    if list(y.index) not in (keys, list(range(len(y)))) and set(y.index) == set(keys):
        raise InputError(
            f"y is not in the order of the populations, which begins with {keys[:3]}; sort it alike."
        )


def _is_groupby(given: Any) -> bool:
    return type(given).__name__.endswith("GroupBy")


def _groups(pairs: Any) -> list[tuple[tuple[Any, ...], Any]]:
    if getattr(pairs, "maintain_order", True) is False:
        raise InputError("Polars gives these groups in a random order; pass maintain_order=True.")
    return [
        (
            key if isinstance(key, tuple) else (key,),
            rows.to_frame() if hasattr(rows, "to_frame") else rows,
        )
        for key, rows in pairs
    ]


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
