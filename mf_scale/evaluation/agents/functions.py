"""A user's function from the agents of one population to their actions."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np

from mf_scale.data.actions import ActionSet
from mf_scale.data.agents import read_states
from mf_scale.data.arrays import to_numpy
from mf_scale.data.coded import Coded
from mf_scale.data.populations import Populations
from mf_scale.data.schema import Column, features
from mf_scale.errors import InputError
from mf_scale.evaluation.policies import as_probabilities

_COPIES = 4


def chances_by(
    function: Callable[[Any], Any],
    populations: Populations,
    labels: np.ndarray,
    weights: np.ndarray | None = None,
) -> np.ndarray:
    """(agents, A), from one call for each population.

    A function may rank its agents, and knows no `weights`. So with those, it gets several populations
    that are drawn by them, and each agent is in at least one.
    """
    table = as_table(populations)
    sums = np.zeros((len(table), len(labels)))
    for first, stop in pairwise(populations.offsets):
        draws = [np.arange(stop - first)] if weights is None else _resampled(weights[first:stop])
        for rows in (first + each for each in draws):
            is_array = isinstance(table, np.ndarray)
            agents = table[rows] if is_array else table.take(rows).reset_index(drop=True)
            np.add.at(sums, rows, as_chances(function(agents), len(rows), labels))
    return sums / sums.sum(1, keepdims=True)


def _resampled(weights: np.ndarray) -> np.ndarray:
    """(copies, agents) by systematic sampling. No agent's weight may fall short of one draw."""
    count = len(weights)
    extras = (_COPIES * weights / weights.mean() - 1).clip(min=0).cumsum()
    draws = np.diff(np.round(extras / extras[-1] * (_COPIES - 1) * count), prepend=0)
    return np.arange(count).repeat(1 + draws.astype(int)).reshape(count, _COPIES).T


def as_table(populations: Populations) -> Any:
    """A DataFrame with the columns as they were read, or an array if they have no names.

    The context comes last.
    """
    states, schema = (
        read_states(populations, slice(0, len(populations.values)))[1],
        populations.schema,
    )
    if schema is None and populations.names.state is None:
        return states
    import pandas as pd  # Slow to load.

    names = populations.column_names + populations.context_names
    columns = schema.state + schema.context if schema else ()
    columns += tuple(map(Column, names[len(features(columns)) :]))
    cells = Coded.undoing(states, columns).cells.astype(np.float64)
    return pd.DataFrame(
        {
            column.name: values
            if column.levels is None
            else np.array([*column.levels, None], object)[np.nan_to_num(values, nan=-1).astype(int)]
            for column, values in zip(columns, cells.T, strict=True)
        }
    )


def as_chances(answer: Any, count: int, labels: np.ndarray) -> np.ndarray:
    """From one label, a label for each agent, their chances of a 1, or a row of chances for each."""
    if hasattr(answer, "sort_index"):
        answer = _in_order(answer, count, labels)
    if np.isscalar(answer):
        answer = np.full(count, answer)
    if labels.tolist() == [0, 1] and getattr(answer, "shape", None) == (count,):
        ones = to_numpy(answer)
        if ones.dtype.kind == "f" and ((ones >= 0) & (ones <= 1)).all():
            return np.column_stack([1 - ones, ones]).astype(np.float64)
    return as_probabilities(answer, count, ActionSet(labels), "agent")


def _in_order(answer: Any, count: int, labels: np.ndarray) -> np.ndarray:
    """A pandas result is matched to the agents by its index, and to the actions by its columns."""
    if np.array_equal(answer.sort_index().index, np.arange(count)):
        answer = answer.sort_index()
    if answer.ndim == 1 or answer.columns.tolist() == list(range(len(labels))) != labels.tolist():
        return answer.to_numpy()
    if unknown := [each for each in answer.columns if each not in labels.tolist()]:
        raise InputError(
            f"the policy gave a table with the column {unknown[0]!r}; give a label for each agent, or "
            f"a column of chances for each of {labels.tolist()}."
        )
    places = ActionSet(labels).places(answer.columns.to_numpy())
    return answer.to_numpy(np.float64) @ np.eye(len(labels))[places]
