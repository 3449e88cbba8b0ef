"""Columns that count steps under another name, and so show that rows are out of order."""

import re

import numpy as np
import pandas as pd
import pyarrow as pa

from mf_scale.data.schema import Layout
from mf_scale.errors import InputError
from mf_scale.tables.formats.source import Source
from mf_scale.tables.guessing.labels import ISO_DATE
from mf_scale.tables.names import folded, is_near_miss

_TELLS_TIME = re.compile(
    r"step|tick|time|date|period|round|turn|iter|cycle|generation|index|unnamed|level_"
    r"|hour|day|week|month|year|^t?$"
)
_NO_COINCIDENCE = 5  # Fewer rows may hold evenly spaced numbers by chance.


def require_rows_in_order(
    table: Source, layout: Layout, episodes: np.ndarray, times: np.ndarray
) -> None:
    """Each row is about to be taken for a step of one of the `episodes`, at `times` unless NaN."""
    outcomes = (*layout.episode, layout.action, layout.reward, layout.terminal or layout.step)
    for name in table.header:
        if folded(name) in map(folded, outcomes):
            continue
        if (values := _values(table, name)) is None or len(values) != len(episodes):
            continue
        rows = pd.DataFrame({"episode": episodes, "value": values})
        moves = rows.groupby("episode").value.diff().dropna()
        spacing = rows.sort_values("value").groupby("episode").value.diff().dropna()
        if spacing.empty or not 0 < 0.85 * spacing.max() < spacing.min():  # Months vary a little.
            continue
        if is_near_miss(name, layout.step):
            is_wrong = (moves < 0).any() or (np.nan_to_num(values - times) != 0).any()
        elif _TELLS_TIME.search(folded(name)):
            is_wrong = (moves < 0).any()
        else:  # A count that only falls may well be one of agents.
            is_wrong = len(rows) >= _NO_COINCIDENCE and moves.min() < 0 < moves.max()
        if is_wrong:
            raise InputError(
                f"{table.name} has no column {layout.step!r}, so its rows would be paired with the "
                f"steps in order, but column {name!r} counts them otherwise; rename it to "
                f"{layout.step!r} if it holds the steps, or else add that column."
            )


def _values(table: Source, name: str) -> np.ndarray | None:
    """As numbers, or None for a column that holds neither those nor times."""
    parts = []
    try:
        for _, block in table.blocks([name], 2**16):
            cells = block[name].take(np.flatnonzero(block[name].is_given()))
            texts = cells.values.cast(pa.string()).to_pylist()
            if texts and all(map(ISO_DATE.match, texts)):
                times = pd.to_datetime(texts, format="ISO8601", utc=True)
                parts.append((times - pd.Timestamp(0, tz="UTC")).total_seconds().to_numpy())
            else:
                parts.append(cells.checked(cells.parse()))
    except ValueError:
        return None
    return np.concatenate(parts, dtype=np.float64) if parts else None
