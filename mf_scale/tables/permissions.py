"""Matches the argument `allowed` of a prediction to a model's actions by name."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from mf_scale.data.schema import Layout
from mf_scale.errors import InputError
from mf_scale.runtime.text import folded, listed
from mf_scale.tables.columns.numbers import read_flags
from mf_scale.tables.formats.source import Source
from mf_scale.tables.guessing.names import action_in_name
from mf_scale.tables.steps.masks import NamedMasks, as_texts


def by_name(given: Any, labels: np.ndarray, layout: Layout | None, populations: int) -> np.ndarray:
    """Convert a table, dict or Series to flags with one column for each of `labels`."""
    if isinstance(given, pd.Series):
        given = given.to_frame().T.reset_index(drop=True)
    if isinstance(given, Mapping):
        given = {getattr(label, "value", label): flags for label, flags in given.items()}
    actions = as_texts(labels)
    is_unnamed = isinstance(getattr(given, "columns", None), pd.RangeIndex)
    if is_unnamed and given.columns.equals(pd.RangeIndex(len(actions))):
        given = given.set_axis(actions, axis=1)
    table, fitted = Source(given, "allowed", actions), {}
    if layout is not None and layout.allowed_for:
        fitted = dict(zip(map(folded, layout.allowed), layout.allowed_for, strict=True))
    names: list[str] = []
    for column in table.header:
        is_key = layout is not None and column in (layout.step, *layout.episode)
        name = None if is_key else fitted.get(folded(column)) or action_in_name(column, actions)
        if name is None or name in names:
            raise InputError(
                f"allowed has a column {column!r}; name each after another of the model's actions, "
                f"{listed(labels.tolist())}. Masks with an episode or step go in context=."
            )
        names.append(name)
    blocks = [
        np.column_stack([read_flags(block[column]) != 0 for column in table.header])
        for block in (table.blocks(table.header) if names else ())
    ]
    if not blocks:
        raise InputError("allowed is empty; give flags for the actions, or leave it out.")
    allowed = NamedMasks(tuple(names), np.concatenate(blocks), None).of(labels)
    return allowed.repeat(populations, axis=0) if len(allowed) == 1 else allowed
