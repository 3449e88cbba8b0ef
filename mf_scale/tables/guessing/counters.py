"""Guesses whether a column counts the steps under another name."""

import re

import numpy as np
import pandas as pd

from mf_scale.tables.guessing.names import is_near_miss
from mf_scale.tables.names import folded

_TIME_WORDS = re.compile(
    r"step|tick|time|date|period|round|turn|iter|cycle|generation|index|unnamed|level_"
    r"|hour|day|week|month|year|^t?$"
)
_FEWEST_ROWS = 5  # Fewer rows may hold evenly spaced numbers by chance.


def contradicts_row_order(
    name: str, values: np.ndarray, step: str, episodes: np.ndarray, times: np.ndarray
) -> bool:
    """Return whether the column counts steps, but not in the order or at the `times` assumed."""
    rows = pd.DataFrame({"episode": episodes, "value": values})
    moves = rows.groupby("episode").value.diff().dropna()
    spacing = rows.sort_values("value").groupby("episode").value.diff().dropna()
    if spacing.empty or not 0 < 0.85 * spacing.max() < spacing.min():  # Months differ in length.
        return False
    if is_near_miss(name, step):
        return (moves < 0).any() or (np.nan_to_num(values - times) != 0).any()
    if _TIME_WORDS.search(folded(name)):
        return (moves < 0).any()
    # A column that only falls may be counting the agents that are left.
    return len(rows) >= _FEWEST_ROWS and moves.min() < 0 < moves.max()
