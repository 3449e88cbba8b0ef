"""Results for the agents of a table."""

from typing import Any

import numpy as np
import pandas as pd

from mf_scale.data.containers import unpacked


def by_agent(rows: np.ndarray, given: Any, batches: list[Any], labels: np.ndarray | None) -> Any:
    """A Series of actions, or a DataFrame with a column for each of the `labels`.

    Its index has the agent, after the episode and the step if the table has those. A table that
    names no agents is answered in its own order, and a DataFrame under its own index.
    """
    tables = unpacked(given)
    if not isinstance(tables, list) or len(tables) != len(batches):
        tables = [given] * len(batches)
    indexes, orders, first = [], [], 0
    for table, batch in zip(tables, batches, strict=True):
        order = places = np.arange(len(batch.values))
        if (names := getattr(batch, "agents", None)) is not None:
            indexes.append(pd.DataFrame(names).infer_objects().set_index([*names]).index)
        else:
            if getattr(batch, "rows", None) is not None:
                places = batch.rows[order := np.argsort(batch.rows)]
            is_frame = isinstance(table, pd.DataFrame)
            indexes.append(table.index[places] if is_frame else pd.Index(places))
        orders.append(first + order)
        first += len(order)
    rows, index = rows[np.concatenate(orders)], indexes[0].append(indexes[1:])
    return (
        pd.Series(rows, index, name="action")
        if labels is None
        else pd.DataFrame(rows, index, labels)
    )


def ranked(columns: dict[str, np.ndarray], order: np.ndarray, places: Any) -> pd.DataFrame:
    """The rows in that order. If `places` is a Series of their numbers, its index names them."""
    index = places.sort_values().index if isinstance(places, pd.Series) else None
    return pd.DataFrame(columns, index).iloc[order]
