"""Results for the agents of a table."""

from typing import Any

import numpy as np
import pandas as pd


def by_agent(rows: np.ndarray, batches: list[Any], labels: np.ndarray | None) -> Any:
    """A Series of actions, or a DataFrame with a column for each of the `labels`.

    Its index has the agent, after the episode and the step if the table has those.
    """
    keys = pd.concat([pd.DataFrame(each.agents) for each in batches]).infer_objects()
    index = keys.set_index([*keys.columns]).index
    return (
        pd.Series(rows, index, name="action")
        if labels is None
        else pd.DataFrame(rows, index, labels)
    )
